"""`patch(cuda_graphs=True)` against the same patch without graphs."""

import contextlib
import copy
import functools
import gc
import random
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

import torchact
from tests.hf import tiny
from tests.support.fake_graphs import emulate_graphs
from torchact.hf.transforms.cuda_graphs import cache

run_checkpointed = functools.partial(checkpoint, use_reentrant=False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    with emulate_graphs() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


class ToyLayer(GradientCheckpointingLayer):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function, self.scale = nn.Parameter(torch.ones(64)), function, 1.0
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        return self.function(self, x)


def build_toy(device, function=lambda layer, x: layer.scale * layer.weight * x):
    layer = ToyLayer(function).to(device)
    torchact.hf.patch(layer, cuda_graphs=True)
    return layer


def count_replays(function):
    with torchact.hf.record_fusions() as record:
        function()
    return record.counts["cuda_graphs"], " ".join(record.fallbacks)


def test_a_replay_overwrites_no_output_and_no_gradient(device):
    layer, outputs = build_toy(device), []

    def run_steps():
        for value in (1.0, 10.0):
            outputs.append(layer(torch.full((64,), value, device=device)))
            outputs[-1].sum().backward()

    assert count_replays(run_steps)[0] == 2
    assert [y[0].item() for y in outputs] == [1, 10]
    assert layer.weight.grad[0] == 11


def test_a_second_forward_pass_runs_eagerly_and_a_retained_graph_runs_twice(device):
    layer, x = (
        build_toy(device, lambda m, x: (m.weight * x).square()),
        torch.ones(64, device=device),
    )
    first = layer(2 * x).sum()
    first.backward(retain_graph=True)
    assert count_replays(lambda: layer(3 * x).sum().backward())[0] == 0
    first.backward()
    assert layer.weight.grad[0] == 8 + 18 + 8
    with pytest.raises(RuntimeError, match="second time"):
        first.backward()
    assert count_replays(lambda: layer(x))[0] == 1


def test_a_weight_that_is_modified_between_the_passes_raises(device):
    layer = build_toy(device)
    y = layer(torch.ones(64, device=device, requires_grad=True))
    with torch.no_grad():
        layer.weight += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


def test_a_class_attribute_is_not_fixed_at_capture_and_a_buffer_may_change(device):
    class ScaledLayer(ToyLayer):
        factor = 1.0

    layer = ScaledLayer(lambda m, x: m.factor * m.weight * x).to(device)
    torchact.hf.patch(layer, cuda_graphs=True)
    for ScaledLayer.factor in (1.0, 10.0):
        y = layer(torch.ones(64, device=device))
        layer.count += 1
        y.sum().backward()
    assert layer.weight.grad[0] == 11


def test_hooks_on_a_layer_and_on_a_parameter_run_in_every_step(device):
    layer, calls = build_toy(device), []
    layer.register_forward_hook(lambda *_: calls.append("layer"))
    layer.weight.register_hook(lambda _: calls.append("weight"))
    step = lambda: layer(torch.ones(64, device=device)).sum().backward()
    assert count_replays(lambda: [step() for _ in range(3)])[0] == 3
    assert calls == ["layer", "weight"] * 3


def rebind_buffer(layer, x):
    layer.count = layer.count + 1
    return layer.weight * x * layer.count


def increment_buffer(layer, x):
    return layer.weight * x * layer.count.add_(1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (increment_buffer, "writes to an input or a weight"),
        (rebind_buffer, "writes to an input or a weight"),
        (lambda m, x: m.weight * x * random.choice([1, 1]), "uses a CPU generator"),
    ],
)
def test_code_that_cannot_be_captured_runs_eagerly(function, reason, device):
    layer, stock = build_toy(device, function), ToyLayer(function).to(device)
    with torchact.hf.record_fusions() as record:
        for value in (1.0, 2.0, 3.0):
            x = torch.full((64,), value, device=device)
            assert torch.equal(layer(x), stock(x))
    assert reason in " ".join(record.fallbacks)
    assert not record.counts["cuda_graphs"]


@pytest.mark.cuda
def test_a_layer_that_waits_for_the_gpu_runs_eagerly():
    function = lambda layer, x: layer.weight * x.sum().item()
    test_code_that_cannot_be_captured_runs_eagerly(function, "waits for the GPU", "cuda")


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_backward_pass_has_the_forward_mask_and_steps_differ(is_checkpointed, device):
    def apply_dropout(layer, x):
        return nn.functional.dropout(torchact.dropout(layer.weight * x, 0.25), 0.25)

    layer, masks = build_toy(device, apply_dropout), set()
    layer.gradient_checkpointing = is_checkpointed
    layer._gradient_checkpointing_func = run_checkpointed

    def run_step():
        y = layer(torch.ones(64, device=device))
        torch.rand(1, device=device)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), layer.weight)[0], y)
        masks.add(tuple(y.tolist()))

    assert count_replays(lambda: [run_step() for _ in range(3)])[0] == len(masks) == 3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_second_checkpoint_around_a_layers_own_runs_eagerly(use_reentrant, device):
    layer = build_toy(device, lambda m, x: (m.weight * x).square())
    layer.gradient_checkpointing, layer._gradient_checkpointing_func = True, run_checkpointed
    x = torch.full((64,), 3.0, device=device, requires_grad=True)
    assert count_replays(lambda: layer(x).sum().backward())[0] == 1
    step = lambda: checkpoint(layer, x, use_reentrant=use_reentrant).sum().backward()
    assert count_replays(step)[0] == 0
    assert layer.weight.grad[0] == 18 + 18


@pytest.mark.parametrize(
    ("function", "use_reentrant", "reason"),
    [
        (lambda m, x: m.weight * x * random.choice([1, 1]), False, "uses a CPU generator"),
        (lambda m, x: m.weight * x, True, "reentrant"),
    ],
)
def test_a_layer_that_cannot_replay_keeps_its_checkpoint(function, use_reentrant, reason, device):
    layer = build_toy(device, lambda m, x: function(m, x).square())
    layer.gradient_checkpointing = True
    layer._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=use_reentrant)
    x = torch.full((64,), 3.0, device=device, requires_grad=True)
    with torchact.hf.record_fusions() as record:
        y = layer(x)
    assert [(reason in why, count) for why, count in record.fallbacks.items()] == [(True, 1)], (
        record
    )
    layer.weight.data = 2 * layer.weight.data  # only a recomputation sees it
    y.sum().backward()
    assert layer.weight.grad[0] == 36


@pytest.mark.versions
def test_a_checkpoint_from_before_the_patch_replays_compiles_and_survives_unpatch(device):
    torch.compiler.reset()
    layer = ToyLayer(lambda m, x: (m.weight * x).square()).to(device)
    layer.gradient_checkpointing, layer._gradient_checkpointing_func = True, run_checkpointed
    x = torch.full((64,), 3.0, device=device, requires_grad=True)
    torchact.hf.patch(layer, cuda_graphs=True)
    assert count_replays(lambda: layer(x).sum().backward())[0] == 1
    torch.compile(layer, backend="eager")(x).sum().backward()
    assert layer.weight.grad[0] == 18 + 18
    torchact.hf.unpatch(layer)
    assert layer._gradient_checkpointing_func is run_checkpointed
    assert not [name for name in vars(layer) if "torchact" in name]


def test_one_of_several_equal_layers_warms_up_for_a_new_shape(device):
    def multiply(layer, x):
        return layer.weight * x

    layers = nn.Sequential(*[build_toy(device, multiply) for _ in range(3)])
    with mock.patch.object(cache, "warm_up", wraps=cache.warm_up) as warm_up:
        for row_count, warm_up_count in ((2, 3), (1, 3 + 1)):
            x = torch.ones(row_count, 64, device=device, requires_grad=True)
            assert count_replays(lambda x=x: layers(x).sum().backward())[0] == 3
            assert warm_up.call_count == warm_up_count
    assert [layer.weight.grad[0] for layer in layers] == [3, 3, 3]


@pytest.mark.cuda
def test_a_graph_survives_the_deletion_of_another_and_unpatch_frees_its_memory():
    def multiply(layer, x):
        return (x * layer.weight) @ (x.T @ x)

    x = torch.randn(2**16, 64, device="cuda") / 2**8
    expected = multiply(ToyLayer(multiply).cuda(), x)
    gc.collect()
    torch.cuda.empty_cache()
    reserved_bytes = torch.cuda.memory_reserved()
    layers = [build_toy("cuda", multiply) for _ in range(2)]
    for layer in layers:
        layer(x).sum().backward()
    torchact.hf.unpatch(layers[0])
    torch.cuda.empty_cache()
    torch.testing.assert_close(layer(x), expected)
    torchact.hf.unpatch(layer)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved_bytes + 2**21


def make_batch(lengths, device):
    generator = torch.Generator().manual_seed(sum(lengths))
    ids = torch.randint(3, tiny.VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}
    return {name: x.to(device) for name, x in batch.items()} | {"use_cache": False}


def run_step(model, batches, dtype):
    """The loss and the gradients, after one backward pass for all of `batches`."""
    with torch.autocast(model.device.type, dtype, dtype is not None):
        loss = sum(model(**batch).loss for batch in batches)
    (64 * loss).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return loss.detach(), gradients


def get_projection(model):
    return model.get_base_model().model.layers[1].mlp.up_proj


def toggle_hook(model):
    if handle := vars(model).pop("handle", None):
        return handle.remove()
    model.handle = get_projection(model).register_forward_hook(lambda _, __, y: 2 * y)


def rebind_data(model):
    weight = get_projection(model).base_layer.weight
    weight.data = -weight.data


def rebind_parameter(model):
    adapter = get_projection(model).lora_B["default"]
    adapter.weight = nn.Parameter(1.5 * adapter.weight.detach())


def toggle_checkpointing(model):
    if model.is_gradient_checkpointing:
        return model.gradient_checkpointing_disable()
    model.gradient_checkpointing_enable({"use_reentrant": False})


def update_weights(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1.05


CHANGES = [
    toggle_hook,
    rebind_data,
    rebind_parameter,
    toggle_checkpointing,
    update_weights,
    lambda model: get_projection(model).scale_layer(1.5),
    lambda model: model.set_adapter({"default": "other", "other": "default"}[model.active_adapter]),
    lambda model: get_projection(model).base_layer.requires_grad_(True),
    lambda model: setattr(model.get_base_model().model.layers[0].self_attn, "scaling", 0.5),
    lambda model: model.eval()(**make_batch([5], model.device)) and model.train(),
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled(cpu=3)
def test_random_changes_between_steps_match_eager(seed, device):
    generator = random.Random(seed)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    eager = peft.get_peft_model(tiny.build("qwen3", device, head_dim=16), config)
    eager.add_adapter("other", config)
    graphed = copy.deepcopy(eager.train())
    torchact.hf.patch(eager, unpad=True)
    torchact.hf.patch(graphed, unpad=True, cuda_graphs=True)
    dtype, tolerance = (torch.float16, 3e-2) if device == "cuda" else (None, 2e-4)
    changes, replay_count = generator.sample(CHANGES, len(CHANGES)), 0
    for step in range(90 if device == "cuda" else 24):
        if step % 6 == 5:
            change = changes[step // 6 % len(changes)]
            change(eager), change(graphed)
        sizes = [(40, 9), (12, 30), (70, 20), (16, 16)]
        batches = [make_batch(generator.choice(sizes), device) for _ in range(1 + (step % 7 == 3))]
        with torchact.hf.record_fusions() as record:
            actual = run_step(graphed, batches, dtype)
        tiny.assert_same_results(actual, run_step(eager, batches, dtype), tolerance)
        replay_count += record.counts["cuda_graphs"]
    assert replay_count > 20


@pytest.mark.cuda
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "fp8"])
def test_all_weights_train_under_autocast_and_lengths_share_graphs(model_type, is_checkpointed):
    is_fp8 = model_type == "fp8"
    sizes = {"hidden_size": 2048, "intermediate_size": 2048} if is_fp8 else {}
    eager = tiny.build("llama" if is_fp8 else model_type, "cuda", **sizes).train()
    for module in eager.modules():
        module.p = 0.0
    if is_checkpointed:
        eager.gradient_checkpointing_enable({"use_reentrant": False})
    graphed = copy.deepcopy(eager)
    torchact.hf.patch(eager, unpad=True, fp8=is_fp8)
    torchact.hf.patch(graphed, unpad=True, fp8=is_fp8, cuda_graphs=True)
    dtype = torch.bfloat16 if is_fp8 else torch.float16
    for lengths in [(40, 9), (90, 20), (12, 30), (33, 14), (50, 70)]:
        batches = [make_batch(lengths * (64 if is_fp8 else 1), "cuda")]
        with torchact.hf.record_fusions() as record:
            actual = run_step(graphed, batches, dtype)
        tiny.assert_same_results(actual, run_step(eager, batches, dtype), 0.2 if is_fp8 else 4e-2)
        assert record.counts["cuda_graphs"] == eager.config.num_hidden_layers, record
        assert bool(record.counts["fp8"]) == is_fp8
        update_weights(eager), update_weights(graphed)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_ddp_replays_and_fsdp_runs_eagerly(wrapper, device, tmp_path):
    from torch.distributed.fsdp import fully_shard

    model = tiny.build("llama", device).train()
    batches = [make_batch((12, 5), device)]
    expected = run_step(model, batches, None)
    torchact.hf.patch(model, unpad=True, cuda_graphs=True)
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh(device, (1,))
        wrapped = (
            nn.parallel.DistributedDataParallel(model)
            if wrapper == "ddp"
            else fully_shard(model, mesh=mesh)
        )
        for _ in range(3):
            model.zero_grad()
            count, reasons = count_replays(lambda: (64 * wrapped(**batches[0]).loss).backward())
        gradients = {
            n: p.grad if wrapper == "ddp" else p.grad.full_tensor()
            for n, p in model.named_parameters()
        }
    finally:
        torch.distributed.destroy_process_group()
    tiny.assert_same_results((expected[0], gradients), expected)
    assert "unpad" not in reasons
    assert (count, "FSDP" in reasons) == ((2, False) if wrapper == "ddp" else (0, True))
