"""PyTorch's autograd, transforms, checkpoints and CUDA graphs."""

import functools

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchact
from tests.contract.cases import (
    MAPPED,
    dot,
    every_case,
    every_case_that_drops,
    every_smooth_case,
    named,
    passes,
)
from tests.support.frameworks import Torch, assert_close, assert_same_bits

pytestmark = pytest.mark.quick


def by_position(case, key):
    return lambda *tensors: case.in_torch(dict(zip(case.axes, tensors, strict=True)), key)


def by_vjp(case, tensors, key, **options):
    results, pull = func.vjp(lambda tensors: case.in_torch(tensors, key), tensors)
    return named(results, *pull(tuple(result + 1 for result in results), **options))


@every_smooth_case
def test_gradcheck(pt, case, pytestconfig):
    """The expert layer has so many second derivatives that a sample checks one direction."""
    tensors = [t.requires_grad_() for t in case.arrays(pt, (1, 2), 4, "float64").values()]
    call = by_position(case, 1)
    assert torch.autograd.gradcheck(call, tensors, check_forward_ad=True, check_batched_grad=True)
    is_sample = pytestconfig.getoption("grid") != "full" and case.family == "feed_forward"
    assert torch.autograd.gradgradcheck(call, tensors, check_fwd_over_rev=True, fast_mode=is_sample)


@every_smooth_case
def test_double_backward_through_the_kernels(pt_all, case):
    def second(dtype):
        tensors = [t.to(dtype).requires_grad_() for t in case.arrays(pt_all).values()]
        results = by_position(case, 1)(*tensors)
        (d_x,) = torch.autograd.grad(dot(results, results), tensors[0], create_graph=True)
        return torch.autograd.grad(d_x.square().sum(), tensors)

    assert_close(second(torch.float32), second(torch.float64))


@every_case
@pytest.mark.parametrize("mapped", MAPPED)
@pytest.mark.sampled(interpreter=3, cuda=3)
def test_vmap_of_vjp_equals_a_loop(pt_all, case, mapped):
    keys = torch.tensor([[0, 1], [0, 2]], device=pt_all.device)
    batched = case.arrays(pt_all, batch=(2,)) | {"key": keys}
    names = {"all": list(batched), "last": list(case.axes)[-1:]}.get(mapped, [mapped])
    axes = {name: int(mapped != "all") if name in names else None for name in batched}

    def one(run, tensors):
        return run({name: tensors[name] for name in case.axes}, tensors["key"])

    given = {n: t[0] if axes[n] is None else t.movedim(0, axes[n]) for n, t in batched.items()}
    found = func.vmap(functools.partial(one, functools.partial(by_vjp, case)), (axes,))(given)
    singles = [{n: t[i if n in names else 0] for n, t in batched.items()} for i in range(2)]
    loop = [one(functools.partial(passes, case.in_torch), single) for single in singles]
    expected = {name: torch.stack([own[name] for own in loop]) for name in found}
    (case.assert_alike if pt_all.kernels else assert_close)(found, expected)


@every_case
def test_what_a_transform_leaves_behind(pt_all, case):
    tensors, leaked = case.arrays(pt_all), []
    expected = passes(case.in_torch, tensors, 1)
    case.assert_alike(by_vjp(case, tensors, 1, create_graph=False), expected)
    func.grad(lambda x: leaked.append(x * 1) or x.sum())(tensors["x"])
    case.assert_alike({"y0": case.in_torch(tensors | {"x": leaked[0]}, 1)[0]}, expected)


@every_case
def test_functionalize(pt_all, case):
    tensors = case.arrays(pt_all)
    found = func.functionalize(functools.partial(by_vjp, case, key=1))(tensors)
    case.assert_alike(found, passes(case.in_torch, tensors, 1))


@every_smooth_case
@pytest.mark.parametrize("portable", [False, True])
def test_forward_mode(pt, case, portable):
    tensors = case.arrays(pt)
    found = passes(case.in_torch, tensors, 1)
    with torchact.portable() if portable else pt.device_context():
        results, tangents = func.jvp(lambda t: case.in_torch(t, 1), (tensors,), (tensors,))
        with forward_ad.dual_level():
            duals = case.in_torch({n: forward_ad.make_dual(t, t) for n, t in tensors.items()}, 1)
            assert_close([forward_ad.unpack_dual(dual).tangent for dual in duals], tangents)
    expected = dot({name: found[f"d_{name}"] for name in tensors}, tensors)
    incoming = [result + 1 for result in results]
    assert_close((results[0], dot(tangents, incoming)), (found["y0"], expected))


@every_case
def test_a_result_may_be_changed_in_place(pt_all, case):
    def doubled(change):
        function = lambda tensors, key: (change(case.in_torch(tensors, key)[0], 2),)
        return passes(function, case.arrays(pt_all), 1)

    assert_close(doubled(torch.Tensor.mul_), doubled(torch.mul))


@every_case
def test_autocast(pt, case):
    tensors = {n: t.bfloat16() if t.ndim == 3 else t for n, t in case.arrays(pt).items()}
    with torch.autocast(pt.device, torch.bfloat16):
        found = passes(case.in_torch, tensors, 1)
    assert found["y0"].dtype == (torch.float32 if case.is_loss else torch.bfloat16)
    assert all(found[f"d_{name}"].dtype == tensor.dtype for name, tensor in tensors.items())
    if "all" in case.inexact and not case.only_dtype:
        wide = {name: tensor.float() for name, tensor in tensors.items()}
        assert_close(found, passes(case.in_torch, wide, 1), 2**-6)
    else:
        assert_same_bits(found, passes(case.in_torch, tensors, 1))


@every_case
def test_inference_mode(pt, case):
    tensors = {name: tensor.requires_grad_() for name, tensor in case.arrays(pt).items()}
    expected = case.in_torch(tensors, 1)
    with torch.inference_mode():
        results = case.in_torch(tensors, 1)
    assert not any(result.requires_grad for result in results)
    assert_same_bits(results, expected)


@every_case
def test_meta_and_fake_tensors(case):
    real = case.arrays(Torch("cpu"))

    def shapes(device):
        tensors = {name: torch.empty(t.shape, device=device) for name, t in real.items()}
        return {name: t.shape for name, t in passes(case.in_torch, tensors, None).items()}

    with FakeTensorMode():
        fake = shapes("cpu")
    assert fake == shapes("meta") == shapes("cpu")


@every_case
def test_a_dispatch_mode_sees_a_call_that_has_a_short_cut(pt_kernels, case):
    tensors, seen = case.arrays(pt_kernels), []
    expected = passes(case.in_torch, tensors, 1)
    count = lambda *arguments, **_: seen.append(arguments) or 0
    with FlopCounterMode(display=False, custom_mapping={torch.ops.torchact.run: count}):
        assert_same_bits(passes(case.in_torch, tensors, 1), expected)
    assert len(seen) >= 2


@every_case
def test_a_tracer_sees_a_call_that_has_a_short_cut(pt_kernels, case):
    tensors = case.arrays(pt_kernels)
    step = lambda tensors: passes(case.in_torch, tensors, 1)
    step(tensors)
    traced, others = make_fx(step)(tensors), {name: t + 1 for name, t in tensors.items()}
    case.assert_alike(traced(others), step(others))


def recompute_everything():
    policy = lambda *_, **__: checkpoint.CheckpointPolicy.MUST_RECOMPUTE
    return checkpoint.create_selective_checkpoint_contexts(policy)


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": recompute_everything},
}


@every_case
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_without_a_key(pt, case, kind):
    def run(wrapper):
        torch.manual_seed(0)
        tensors = [tensor.requires_grad_() for tensor in case.arrays(pt).values()]
        results = wrapper(by_position(case, None), *tensors)
        torch.autograd.backward(results, [result.detach() + 1 for result in results])
        return results, [tensor.grad for tensor in tensors]

    checkpointed = functools.partial(checkpoint.checkpoint, **CHECKPOINTS[kind])
    assert_same_bits(run(checkpointed), run(lambda function, *tensors: function(*tensors)))


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


@every_case
@pytest.mark.cuda
def test_a_cuda_graph_follows_its_inputs_and_its_key(case):
    tensors, key = case.arrays(Torch("cuda")), torch.tensor([1, 2], device="cuda").int()
    graph, found = captured(lambda: passes(case.in_torch, tensors, key))
    for tensor in (key, *tensors.values()):
        tensor += 1
    graph.replay()
    case.assert_alike(found, passes(case.in_torch, tensors, key))


@every_case_that_drops
@pytest.mark.cuda
def test_each_replay_without_a_key_has_a_fresh_mask(case):
    tensors, seen = case.arrays(Torch("cuda")), set()
    graph, found = captured(lambda: passes(case.in_torch, tensors, None))
    for _ in range(3):
        graph.replay()
        seen.add(found["y0"].detach().cpu().numpy().tobytes())
    assert len(seen) == 3
