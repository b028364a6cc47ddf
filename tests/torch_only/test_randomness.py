"""Dropout without a key follows PyTorch's generator, and its backward pass sees the same mask."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchact
from tests.torch_only.functions import with_gradients


def test_seeding(pt):
    x = torch.ones(8, 64, device=pt.device)
    torch.manual_seed(0)
    first, second = torchact.dropout(x), torchact.dropout(x)
    torch.manual_seed(0)
    with torch.random.fork_rng(devices=[0] if x.is_cuda else []):
        assert torch.equal(torchact.dropout(x), first)
    assert torch.equal(torchact.dropout(x), first)
    assert torch.equal(torchact.dropout(x), second)
    assert not torch.equal(first, second)


def test_nothing_is_drawn_unless_it_is_needed():
    x, state = torch.ones(8), torch.get_rng_state()
    (
        torchact.bias_dropout(x, x, 0.0),
        torchact.bias_dropout(x, x, 0.5, False),
        torchact.dropout(x, key=1),
    )
    with pytest.raises(ValueError, match="bias"):
        torchact.bias_dropout(x, x[:2])
    assert torch.equal(torch.get_rng_state(), state)


def test_keys_count_by_value(pt):
    x = torch.ones(8, 64, device=pt.device)
    keys = [torch.tensor([3, 4], device=device) for device in (pt.device, pt.device, "cpu")]
    assert len({torchact.dropout(x, key=key).cpu().numpy().tobytes() for key in keys}) == 1


def test_a_checkpoint_may_be_recomputed_under_a_dispatch_mode(pt):
    x = torch.ones(64, 64, device=pt.device, requires_grad=True)
    y = checkpoint.checkpoint(lambda x: torchact.dropout(x) * x, x, use_reentrant=False)
    with FlopCounterMode(display=False):
        y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


@pytest.mark.cuda
def test_drawing_a_key_launches_nothing():
    x = torch.ones(8, 64, device="cuda")
    torchact.dropout(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        torchact.dropout(x)
        torch.cuda.synchronize()
    kernels = [e.name for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert kernels == ["twinact_act_forward"]


def test_ranks_with_neighbouring_seeds_share_no_mask(pt):
    x, masks = torch.ones(4, 64, device=pt.device), set()
    for seed in range(8):
        torch.manual_seed(seed)
        masks |= {torchact.dropout(x).cpu().numpy().tobytes() for _ in range(8)}
    assert len(masks) == 64


@pytest.mark.parametrize(
    ("how", "budget"),
    [("plain", 1.0), ("checkpoint", 1.0), ("plain", 0.01), ("plain", 0.0), ("region", 1.0)],
)
@pytest.mark.versions(2)
def test_the_compiler_recomputes_with_the_same_mask(pt, how, budget):
    def block(x):
        return torchact.dropout(torchact.dropout(x)) * x

    def region(x):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return block(x)

    if how == "region" and torch.__version__ < "2.16":
        pytest.skip("region_activation_memory_budget is tested from PyTorch 2.16 on")
    checkpointed = functools.partial(checkpoint.checkpoint, block, use_reentrant=False)
    function = {"plain": block, "checkpoint": checkpointed, "region": region}[how]
    torch.compiler.reset()
    compiled, masks = torch.compile(lambda x: function(x), fullgraph=True), []
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for _ in range(2):
            x = torch.ones(64, 64, device=pt.device, requires_grad=True)
            y = compiled(x)
            y.sum().backward()
            assert torch.equal(x.grad, 2 * y)
            assert 0.2 < (y != 0).float().mean() < 0.3  # two different masks
            masks.append(y)
    assert not torch.equal(*masks)


@pytest.mark.cuda
def test_each_graph_replay_has_a_fresh_mask():
    x = torch.ones(64, 64, device="cuda", requires_grad=True)
    bias = torch.zeros(64, device="cuda", requires_grad=True)
    step = lambda: with_gradients(torchact.bias_dropout, x, bias)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        y, dx, d_bias = step()
    masks = set()
    for _ in range(3):
        graph.replay()
        assert torch.equal(dx, y)
        assert torch.equal(d_bias, y.sum(0))
        masks.add(y.detach().cpu().numpy().tobytes())
    assert len(masks) == 3


@pytest.mark.cuda
def test_no_kind_of_key_makes_the_host_wait():
    x = torch.ones(8, 64, device="cuda", requires_grad=True)
    on_device = torch.tensor(5, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for key in (
            None,
            5,
            torchact.fold_in(5, 1),
            on_device,
            torchact.fold_in(on_device, 1),
            torchact.fold_in(5, on_device),
        ):
            torchact.dropout(x, key=key, broadcast_dims=(0,)).sum().backward()
            torchact.dropout(x, key=key).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_traced_graph_draws_a_key_in_each_call(pt, pre_dispatch):
    x = torch.ones(8, 64, device=pt.device)
    torchact.dropout(x)
    traced = make_fx(lambda x: torchact.dropout(x), pre_dispatch=pre_dispatch)(x)
    assert not torch.equal(traced(x), traced(x))
