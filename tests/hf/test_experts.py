"""Mixtures of experts, against transformers' own loop over the experts."""

import copy
import pickle
import runpy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.integrations import moe as interface

import torchact
from tests.hf import tiny
from tests.hf.spies import fused_calls

FAMILIES = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]
TOKENS, CHOICES, EXPERTS, WIDTH = 7, 2, 4, 16


def by_loop(model):
    stock = copy.deepcopy(model)
    stock.set_experts_implementation("eager")
    return tiny.output_and_gradients(stock)


def check_against_stock(family, device):
    model = tiny.build(family, device, experts_implementation="grouped_mm")
    expected = by_loop(model)
    report = torchact.hf.patch(model)
    names = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    assert {report.kinds[name] for name in names} == {("experts",)}
    assert fused_calls(tiny.output, model)["feed_forward"] == len(names)

    ours = tiny.output_and_gradients(model)
    tiny.assert_same_results(ours, expected)
    routers = [name for name in expected[1] if name.endswith((".gate.weight", ".router.weight"))]
    assert len(routers) == len(names)
    for name in routers:  # too small for the bound above to say much
        size = expected[1][name].abs().max().item()
        assert size > 0
        torch.testing.assert_close(ours[1][name], expected[1][name], rtol=0, atol=1e-3 * size)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_main_families_match_stock(pt, family):
    check_against_stock(family, pt.device)


def experts_class(gate=None, **flags):
    """A class of experts that no table lists. Its own `forward` must never run."""

    class Mine(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, nn.GELU()
            self.bound, self.unset, self.slope = 0.7, None, 1.3
            first = "gate_up_proj" if flags.get("has_gate", True) else "up_proj"
            for name, size in ((first, WIDTH * (1 + ("gate" in first))), ("down_proj", WIDTH)):
                shape = (WIDTH, size) if flags.get("is_transposed") else (size, WIDTH)
                setattr(self, name, nn.Parameter(torch.randn(EXPERTS, *shape) / 4))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, size)))

        def forward(self, *inputs):
            raise AssertionError

    if gate is not None:
        Mine._apply_gate = gate
    return interface.use_experts_implementation(Mine, **flags)


def build(gate=None, implementation="grouped_mm", **flags):
    torch.manual_seed(0)
    return experts_class(gate, **flags)(SimpleNamespace(_experts_implementation=implementation))


def routed(like, seed=0, highest=EXPERTS):
    """Tokens, their choices and the weights of those."""
    generator = torch.Generator().manual_seed(seed)
    x, weights = (torch.randn(TOKENS, n, generator=generator).to(like) for n in (WIDTH, CHOICES))
    choices = torch.randint(highest, (TOKENS, CHOICES), generator=generator).to(like.device)
    return x.requires_grad_(), choices, weights.requires_grad_()


def one_by_one(module, x, choices, weights):
    def linear(name, expert, row):
        weight = getattr(module, name)[expert]
        y = row @ (weight if module.is_transposed else weight.T)
        return y + getattr(module, f"{name}_bias")[expert] if module.has_bias else y

    def output(expert, row):
        if module.has_gate:
            row = module._apply_gate(linear("gate_up_proj", expert, row))
        else:
            row = module.act_fn(linear("up_proj", expert, row))
        return linear("down_proj", expert, row)

    def mixed(row, experts, shares):
        pairs = zip(experts, shares, strict=True)
        return sum((share * output(e, row) for e, share in pairs if e < EXPERTS), 0 * row)

    return torch.stack([*map(mixed, x, choices.tolist(), weights)])


def results(forward, module, x, choices, weights):
    y = forward(x, choices, weights)
    return y, *torch.autograd.grad(y.sin().sum(), [x, weights, *module.parameters()])


def assert_right(module, highest=EXPERTS):
    exact = copy.deepcopy(module).double()
    ours = results(module, module, *routed(module.down_proj, highest=highest))
    given = routed(exact.down_proj, highest=highest)
    expected = results(lambda *inputs: one_by_one(exact, *inputs), exact, *given)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def is_fused(module):
    return bool(fused_calls(module, *routed(module.down_proj))["feed_forward"])


def gate_last(self, both):
    up, gate = torch.chunk(both, 2, -1)
    return up * F.silu(gate.float()).to(both.dtype)


def clamped(self, both):
    a, b = both[..., 0::2], both[..., 1::2]
    a = a.clamp(min=None, max=self.bound)
    return (1 + b.clamp(min=-self.bound, max=self.bound)) * (a * torch.sigmoid(self.slope * a))


def clamped_after(self, both):
    gate, up = both.chunk(2, dim=-1)
    gate = self.act_fn(gate)
    if self.bound is not None:
        gate = gate.clamp(max=self.bound)
        up = up.clamp(min=-self.bound, max=self.bound)
    return gate * up


def clamped_by_two_bounds(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.slope)) * up.clamp(min=-self.bound, max=self.bound)


def clamped_in_one_half(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.bound)) * up


def clamped_on_another_condition(self, both):
    gate, up = both.chunk(2, dim=-1)
    if self.unset is not None:
        gate = gate.clamp(max=self.bound)
        up = up.clamp(min=-self.bound, max=self.bound)
    return self.act_fn(gate) * up


def one_half_twice(self, both):
    return self.act_fn(both[..., ::2]) * both[..., ::2]


def shifted_by_itself(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate) * (up + gate)


@pytest.mark.parametrize("gate", [gate_last, clamped, clamped_after])
def test_twins_of_a_known_gate_are_fused(gate):
    torchact.hf.patch(module := build(gate))
    assert is_fused(module)
    assert_right(module)
    module.slope, module.bound = 0.5, None if gate is clamped_after else 0.2
    assert is_fused(module)
    assert_right(module)


@pytest.mark.parametrize(
    "gate",
    [
        clamped_by_two_bounds,
        clamped_in_one_half,
        clamped_on_another_condition,
        one_half_twice,
        shifted_by_itself,
    ],
)
def test_near_misses_stay_stock(gate):
    assert torchact.hf.patch(module := build(gate)).left == {
        "": "its gate matches no known pattern"
    }
    assert not is_fused(module)


@pytest.mark.parametrize(
    "flags",
    [{}, {"has_bias": True, "is_transposed": True}, {"has_gate": False}],
    ids=["gated", "biased", "plain"],
)
def test_choices_of_another_rank_s_experts_add_nothing(pt_all, flags):
    """Expert parallelism gives them the index E."""
    torchact.hf.patch(module := build(**flags).to(pt_all.device))
    assert is_fused(module)
    assert_right(module, highest=EXPERTS + 1)


def test_a_routing_weight_does_not_overflow_in_float16(pt):
    module = build().to(pt.device, torch.float16)
    with torch.no_grad():
        module.gate_up_proj.fill_(6)  # gate and up are 96 each, and their product 9216
        module.down_proj.fill_(2**-10)
    x, choices, weights = routed(module.down_proj)
    torchact.hf.patch(module)
    assert is_fused(module)
    y = module(torch.ones_like(x), choices, torch.full_like(weights, 9.6))
    torch.testing.assert_close(y, torch.full_like(y, CHOICES * 9.6 * 9216 * WIDTH / 1024))


@pytest.mark.parametrize("name", ["post_expert_norm", "_apply_post_expert_norm"])
def test_either_name_for_the_norm_after_an_expert_is_understood(name, tmp_path, monkeypatch):
    """transformers 5.20 to 5.25 have the first, and later releases the second."""
    (tmp_path / "their_moe.py").write_text(
        "def grouped(self, rows):\n"
        "    rows = _grouped_linear(rows, self.down_proj)\n"
        f"    return self.{name}(rows) if self.has_post_expert_norm else rows\n"
    )
    function = runpy.run_path(tmp_path / "their_moe.py", run_name="transformers.moe")["grouped"]
    function.__globals__["__name__"] = "transformers.moe"
    monkeypatch.setattr(torchact.hf.transforms.experts, "_GROUPED", function)
    assert torchact.hf.transforms.experts._is_grouped_supported.__wrapped__()


def test_an_activation_s_own_parameters_are_learnt():
    module = build()
    module.act_fn = nn.PReLU()
    torchact.hf.patch(module)
    assert is_fused(module)
    assert_right(module, highest=EXPERTS + 1)


def test_what_stays_stock_has_a_reason():
    modules = nn.ModuleList([build(), build(implementation="batched_mm"), build(), build()])
    modules[0].down_proj = nn.Parameter(modules[0].down_proj.to(torch.float8_e4m3fn))
    modules[2].act_fn = nn.Softmax(-1)
    modules[3].has_post_expert_norm = True
    modules.append(type("PackedExperts", (nn.Module,), {"forward": gate_last})())
    report = torchact.hf.patch(modules)
    assert not report.changed
    assert list(report.left.values()) == [
        "its weights are quantized or sharded",
        "its experts_implementation is 'batched_mm', and only 'grouped_mm' is fused",
        "its activation is not one that torchact fuses",
        "it has a norm after each expert",
        "its forward matches no known pattern of experts",
    ]
    assert not torchact.hf.patch(modules, experts=False).left


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module.config, "_experts_implementation", "batched_mm"),
        lambda module: setattr(module, "_apply_gate", gate_last.__get__(module)),
        lambda module: setattr(module._fusion.stock, "_apply_gate", gate_last),
        lambda module: module.act_fn.register_forward_hook(lambda _, x, y: 2 * y),
    ],
    ids=["implementation", "gate", "gate of the class", "hook"],
)
def test_changes_after_the_patch_are_followed(change):
    torchact.hf.patch(module := build())
    assert is_fused(module)
    change(module)
    assert not is_fused(module)
    assert_right(module)


def test_the_keyword_switches_off_the_experts_alone():
    model = tiny.build("deepseek_v3")
    torchact.hf.patch(model)
    calls = fused_calls(tiny.output, pickle.loads(pickle.dumps(model)))
    torchact.hf.patch(model, experts=False)
    assert calls - fused_calls(tiny.output, model) == {"feed_forward": 1}


def test_lora_on_the_experts_weights():
    import peft

    stock, model = tiny.build("qwen3_moe"), tiny.build("qwen3_moe")
    torchact.hf.patch(model)
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    for each in (stock, model):
        torch.manual_seed(1)
        peft.get_peft_model(each, peft.LoraConfig(**targets, init_lora_weights=False))
    assert fused_calls(tiny.output, model)["feed_forward"] == 2
    tiny.assert_same_results(*map(tiny.output_and_gradients, (model, stock)))


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_results_have_the_dtypes_of_stock_under_autocast(pt, weights):
    module = build(clamped, has_bias=True).to(pt.device, weights)
    given = routed(module.down_proj.float())
    with torch.autocast(pt.device, torch.bfloat16):
        expected = module(*given)
        assert torchact.hf.patch(module).changed
        torch.testing.assert_close(module(*given), expected, rtol=0.03, atol=0.1)


@pytest.mark.slow
def test_compiled_experts_match_eager_ones(pt):
    torch.compiler.reset()
    torchact.hf.patch(module := build(clamped).to(pt.device, torch.bfloat16))
    assert is_fused(module)
    backend = "inductor" if pt.device == "cuda" else "aot_eager"
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    given = routed(module.down_proj)
    ours, expected = (results(forward, module, *given) for forward in (compiled, module))
    torch.testing.assert_close(ours, expected, rtol=0.02, atol=0.03)


def test_a_gate_that_is_set_after_compiling_is_called():
    torch.compiler.reset()
    torchact.hf.patch(module := build(clamped).to(torch.bfloat16))
    compiled, given = torch.compile(module, backend="eager"), routed(module.down_proj)
    assert compiled(*given).any()
    module._apply_gate = lambda both: 0 * both.chunk(2, -1)[0]
    assert not compiled(*given).any()


@pytest.mark.cuda
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_captured_layer_follows_other_routes(has_bias):
    torchact.hf.patch(module := build(has_bias=has_bias).to("cuda", torch.bfloat16))
    static, graph, stream = routed(module.down_proj), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(module, module, *static)
        with torch.cuda.graph(graph, stream=stream):
            captured = results(module, module, *static)
        for seed, highest in ((1, EXPERTS), (2, 1), (3, EXPERTS + 1)):
            given = routed(module.down_proj, seed, highest)
            for old, new in zip(static, given, strict=True):
                old.detach().copy_(new)
            graph.replay()
            torch.testing.assert_close(captured, results(module, module, *given), rtol=0, atol=0)
        assert is_fused(module)  # last, as spies keep a graph alive that a capture must not meet
