"""PEFT's LoRA layers in a patched model, against PEFT's own code."""

import copy
import pickle
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import torchact
from tests.hf import tiny

either_order = pytest.mark.parametrize("patch_first", [False, True], ids=["adapters", "patch"])


def add_adapters(model, **settings):
    torch.manual_seed(1)
    defaults = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.inject_adapter_in_model(peft.LoraConfig(**defaults | settings), model)


def make_pair(model, patch_first=False, options=None, **settings):
    """PEFT's model, and a patched copy."""
    stock, patched = (copy.deepcopy(model) for _ in range(2))
    if patch_first:
        torchact.hf.patch(patched, **options or {})
    for each in (stock, patched):
        add_adapters(each, **settings).train(model.training)
    if not patch_first:
        torchact.hf.patch(patched, **options or {})
    return stock, patched


def get_group_sizes(function, *args):
    """The number of projections in each fused call that `function(*args)` makes."""
    siblings = torchact.lora.lora_linear_siblings
    with mock.patch.object(torchact.lora, "lora_linear_siblings", wraps=siblings) as spy:
        function(*args)
    return [len(call.args[1]) for call in spy.call_args_list]


def assert_like_peft(patched, stock, tolerance=2e-4):
    tiny.assert_same_results(*map(tiny.output_and_gradients, (patched, stock)), tolerance)


GROUPS = {"qwen3": [3, 1, 2, 1], "qwen2": [3, 1, 2, 1], "gpt2": [1] * 4, "phi3": [1] * 4}


@either_order
@pytest.mark.parametrize("family", GROUPS)
@pytest.mark.sampled(cpu=2, cuda=2)
def test_models(pt, family, patch_first):
    stock, patched = make_pair(tiny.build(family, pt.device), patch_first)
    assert_like_peft(patched, stock)
    assert get_group_sizes(tiny.output, patched) == 2 * GROUPS[family]


@either_order
def test_an_encoder(patch_first):
    targets = ["query", "value", "output.dense"]
    stock, patched = make_pair(tiny.build("bert"), patch_first, target_modules=targets)
    assert_like_peft(patched, stock)
    assert get_group_sizes(tiny.output, patched) == 2 * [2, 1, 1]


def test_the_report_and_the_switch():
    stock, patched = make_pair(tiny.build("llama"), target_modules=["q_proj"])
    assert torchact.hf.patch(patched).kinds["model.layers.0.self_attn.q_proj"] == ("lora",)
    assert patched.state_dict().keys() == stock.state_dict().keys()
    assert get_group_sizes(tiny.output, pickle.loads(pickle.dumps(patched))) == [1, 1]
    assert "model.layers.0.self_attn.q_proj" not in torchact.hf.patch(patched, lora=False).kinds
    assert get_group_sizes(tiny.output, patched) == []
    torchact.hf.patch(patched)
    torchact.hf.unpatch(patched)
    assert list(map(type, patched.modules())) == list(map(type, stock.modules()))


class Unit(nn.Module):
    """One 1 × 1 layer whose weight is 1."""

    def __init__(self, layer_class=nn.Linear):
        super().__init__()
        self.layer = layer_class(1, 1)
        nn.init.ones_(self.layer.weight), nn.init.zeros_(self.layer.bias)

    def forward(self, x):
        return self.layer(x)


def make_unit(patch_first, layer_class=nn.Linear, names=("default",), **settings):
    """`Unit` with adapters of ones and a scale of 1, which gives 2 for each input of 1."""
    model, defaults = Unit(layer_class), {"r": 1, "lora_alpha": 1, "target_modules": ["layer"]}
    if patch_first:
        torchact.hf.patch(model)
    for name in names:
        peft.inject_adapter_in_model(peft.LoraConfig(**defaults | settings), model, name)
    for name, parameter in model.named_parameters():
        if "lora" in name:
            nn.init.ones_(parameter)
    if not patch_first:
        torchact.hf.patch(model)
    return model


def run_unit(model, fused_count=1):
    """The distinct outputs for 64 inputs of 1, which must take `fused_count` adapters' terms."""
    outputs, x = [], torch.ones(64, 1, dtype=model.layer.base_layer.weight.dtype)
    assert sum(get_group_sizes(lambda: outputs.append(model(x)))) == fused_count
    return set(outputs[0].flatten().tolist())


@either_order
@pytest.mark.parametrize("layer_class", [nn.Linear, Conv1D])
def test_dropout_reaches_only_the_adapter(patch_first, layer_class):
    model = make_unit(patch_first, layer_class, lora_dropout=0.5)
    assert run_unit(model.train()) == {1, 3}
    assert run_unit(model.eval()) == {2}


@either_order
def test_the_scale_is_read_from_the_layer(patch_first):
    model = make_unit(patch_first, r=4, lora_alpha=4, use_rslora=True)
    assert run_unit(model) == {9}
    model.layer.scale_layer(0.5)
    assert run_unit(model) == {5}
    model.layer.scaling["default"] = torch.tensor(2.0)
    assert run_unit(model, 0) == {9}


@either_order
def test_siblings_with_different_settings(patch_first):
    patterns = {"alpha_pattern": {"k_proj": 3}, "rank_pattern": {"up_proj": 2}}
    stock, patched = make_pair(tiny.build("llama"), patch_first, **patterns)
    assert_like_peft(patched, stock)
    assert get_group_sizes(tiny.output, patched) == 2 * [2, 1, 1, 1, 1, 1]


@either_order
@pytest.mark.parametrize(
    ("settings", "expected"), [({"use_dora": True}, 1), ({"lora_bias": True}, 3)]
)
def test_a_variant_runs_pefts_code(patch_first, settings, expected):
    model = make_unit(patch_first, **settings)
    assert run_unit(model, 0) == {expected}
    assert "is a variant of LoRA" in torchact.hf.patch(model).left["layer"]


@either_order
def test_the_state_of_the_adapters_is_read_in_each_call(patch_first):
    model = make_unit(patch_first, names=["one", "two"], lora_dropout=0.5).eval()
    model.layer.set_adapter(["one", "two"])
    assert run_unit(model, 2) == {3}
    assert run_unit(model.train(), 2) == {1, 3, 5}  # each has its own mask
    model.layer.merge(adapter_names=["one"])
    assert run_unit(model.eval(), 0) == {2}
    model.layer.enable_adapters(False)
    assert run_unit(model, 0) == {1}
    model.layer.enable_adapters(True)
    model.layer.set_adapter("two")
    assert run_unit(model) == {2}


@either_order
@pytest.mark.parametrize(
    ("path", "expected", "fused_count"),
    [
        ("base_layer", 11, 1),
        ("lora_A.default", 11, 0),
        ("lora_dropout.default", 11, 0),
        ("", 20, None),
    ],
)
def test_hooks_run(patch_first, path, expected, fused_count):
    model = make_unit(patch_first)
    model.layer.get_submodule(path).register_forward_hook(lambda _, __, y: 10 * y)
    assert run_unit(model, int(not patch_first) if fused_count is None else fused_count) == {
        expected
    }


@either_order
def test_float32_adapters_are_not_rounded_without_autocast(patch_first):
    model = make_unit(patch_first)
    model.layer.base_layer.bfloat16().weight.data.neg_()
    model.layer.lora_A.default.weight.data += 2**-10
    assert run_unit(model) == {2**-10}


def test_a_batch_with_several_adapters_runs_pefts_code():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.build("llama"), config).eval()
    run = lambda: (
        model(torch.tensor([[5, 6], [5, 6]]), adapter_names=["default", "__base__"]).logits
    )
    expected = run()
    torchact.hf.patch(model)
    torch.testing.assert_close(run(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_under_autocast_are_as_close_to_float64_as_pefts(pt, dtype):
    stock, patched = make_pair(tiny.build("qwen3", pt.device).to(dtype), r=16)
    exact = copy.deepcopy(stock).double()
    # With two rows, the ratio of the two errors varies by a tenth from one batch to the next.
    ids = torch.randint(tiny.VOCABULARY, (64, 12), generator=torch.Generator().manual_seed(0))
    ids = ids.to(pt.device)

    def compute_gradients(model):
        for parameter in model.parameters():
            if parameter.requires_grad and model is not exact:
                parameter.data = parameter.data.float()
        with torch.autocast(pt.device, torch.bfloat16, enabled=model is not exact):
            loss = model(ids, labels=ids).loss
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained)])

    expected = compute_gradients(exact)
    errors = [(compute_gradients(model) - expected).norm() for model in (patched, stock)]
    assert errors[0] <= errors[1] <= 0.1 * expected.norm()


@either_order
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_masks(pt, patch_first, reentrant):
    _, model = make_pair(tiny.build("qwen3", pt.device).train(), patch_first, lora_dropout=0.3)
    model.enable_input_require_grads()

    def run_step():
        model.zero_grad()
        (loss := tiny.output(model).sin().sum()).backward()
        return loss.detach(), {n: p.grad for n, p in model.named_parameters() if p.requires_grad}

    expected = run_step()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tiny.assert_same_results(run_step(), expected)


@either_order
def test_with_recompute(patch_first):
    settings = {"target_modules": ["gate_proj", "up_proj"]}
    stock, patched = make_pair(tiny.build("llama"), patch_first, {"recompute": True}, **settings)
    with mock.patch.object(torchact, "act_linear", wraps=torchact.act_linear) as act_linear:
        assert_like_peft(patched, stock)
    assert (act_linear.call_count, get_group_sizes(tiny.output, patched)) == (2, [2, 2])


@either_order
@pytest.mark.slow
@pytest.mark.costly(2)
def test_compiled_as_a_whole(pt, patch_first):
    stock, patched = make_pair(
        tiny.build("llama", pt.device).train(), patch_first, lora_dropout=1e-9
    )
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    patched.compile(backend=backend, fullgraph=True)
    assert_like_peft(patched, stock)
    assert '"family":"dropout_matmul"' in graphs[0]


@either_order
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for _ in range(2):\n    x = self.a(x) if self.on else x\nreturn x", [1, 1]),
        ("q = self.a(x)\nif self.off:\n    q = self.rms(q)\nreturn q + self.b(x)", [2]),
        ("h = x * 2\nh += self.a(h) + self.b(h)\nreturn h", []),
    ],
)
def test_other_code(define, patch_first, body, expected):
    """The adapters' dropout makes PEFT save a copy of the input, which may then be overwritten."""
    settings = {"target_modules": ["a", "b"], "lora_dropout": 1e-9}
    stock, patched = make_pair(define(body), patch_first, **settings)
    del stock.rms, patched.rms
    x = torch.randn(3, 8, requires_grad=True)
    assert get_group_sizes(patched, x) == expected
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (patched, stock)))


@either_order
def test_a_replaced_part_of_an_adapter_runs_pefts_code(patch_first):
    model = make_unit(patch_first)
    model.layer.lora_B["default"] = nn.Sequential(model.layer.lora_B["default"])
    assert run_unit(model, 0) == {2}
    assert "have been replaced" in torchact.hf.patch(model).left["layer"]


def test_a_hooked_sibling_leaves_the_others_fused():
    _, model = make_pair(tiny.build("llama"), patch_first=True, target_modules=["q_proj", "v_proj"])
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
    assert get_group_sizes(tiny.output, model) == [1, 2]


def test_the_report_names_a_large_rank_and_an_adapter_on_the_head():
    _, model = make_pair(tiny.build("llama"), r=257, target_modules=["lm_head"])
    reasons = torchact.hf.patch(model, logits=False).left
    assert reasons["lm_head"] == "its adapter 'default' has rank 257; the maximum is 256"
    assert reasons[""].startswith("its head is a layer with an adapter")
