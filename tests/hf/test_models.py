"""Tiny models of the common shapes against stock. `tools/hf_coverage.py --check` does them all."""

from unittest import mock

import pytest
import torch

import torchact
from tests.hf import tiny
from tests.hf.spies import fused_calls, spying

# The fused calls of one forward pass in training, counted from each architecture. Most have two
# layers; Gemma and Qwen3.5 have one more for their second kind of attention.
LLAMA = {"rms_norm": 3, "rope": 4, "add_rms_norm": 2, "gated": 2}
BERT = {"add_layer_norm": 4, "bias_act_dropout": 2}
PRE_NORM = {"add_layer_norm": 2, "bias_act_dropout": 2, "bias_dropout_add": 2}
PARALLEL = {"rope": 4, "bias_act_dropout": 2, "bias_dropout_add": 2}
FAMILIES = {
    "llama": ({"mlp_bias": True, "attention_bias": True}, LLAMA),
    "qwen3": ({}, {"rms_norm": 3, "rms_norm_rope": 4, "add_rms_norm": 2, "gated": 2}),
    "gpt2": ({}, PRE_NORM),
    "bert": ({}, {**BERT, "bias_act_dropout": 3}),
    "qwen2": ({}, LLAMA),
    "mistral": ({}, LLAMA),
    "phi3": ({"resid_pdrop": 0.1}, {**LLAMA, "bias_dropout_add": 2}),
    "glm4": ({}, {**LLAMA, "rms_norm": 7}),
    "olmo2": ({}, {"rms_norm": 9, "rope": 4, "gated": 2}),
    "cohere": ({}, {"layer_norm": 3, "rope": 4, "gated": 2}),
    "gemma2": ({}, {"rms_norm": 10, "rope": 6, "add_rms_norm": 3, "gated": 3}),
    "gemma3_text": ({}, {"rms_norm": 10, "rms_norm_rope": 6, "add_rms_norm": 3, "gated": 3}),
    "gemma4_text": ({}, {"rms_norm": 17, "rms_norm_rope": 6, "add_rms_norm": 3, "gated": 6}),
    "qwen3_5_text": ({}, {"rms_norm": 4, "rms_norm_rope": 4, "add_rms_norm": 3, "gated": 3}),
    "gpt_neox": ({"hidden_dropout": 0.1}, PARALLEL),
    "phi": ({"resid_pdrop": 0.1}, PARALLEL),
    "modernbert": ({"mlp_dropout": 0.1}, {"rope": 6, "add_layer_norm": 3, "gated": 3}),
    "deberta": ({}, {**BERT, "layer_norm": 1}),
    "deberta-v2": ({}, BERT),
    "distilbert": ({}, BERT),
    "t5": ({}, {"rms_norm": 12, "bias_act_dropout": 4, "bias_dropout_add": 10}),
    "bart": ({"activation_dropout": 0.1}, {"add_layer_norm": 10, "bias_act_dropout": 4}),
    "vit": ({"hidden_dropout_prob": 0.1}, {**PRE_NORM, "bias_act_dropout": 3}),
    "clip": ({}, {"add_layer_norm": 4, "bias_act_dropout": 4}),
    # These two encoders carry a transposed residual, whose layout only a stock sum keeps.
    "siglip": ({}, {"add_layer_norm": 2, "bias_act_dropout": 5}),
    "whisper": ({}, {"bias_act_dropout": 4, "bias_dropout_add": 6}),
}  # fmt: skip


def check_against_stock(family, device):
    changes, calls = FAMILIES[family]
    model = tiny.build(family, device, **changes)
    expected, keys = tiny.output_and_gradients(model), list(model.state_dict())
    for recompute in (True, False):
        torchact.hf.patch(model, recompute=recompute)
        tiny.assert_same_results(tiny.output_and_gradients(model), expected)
    assert list(model.state_dict()) == keys
    assert fused_calls(tiny.output, model.train()) == calls

    torchact.hf.unpatch(model.eval())
    assert not fused_calls(tiny.output, model)
    assert torch.equal(tiny.output(model), expected[0])


@pytest.mark.parametrize("family", list(FAMILIES)[:4])
def test_main_families_match_stock(pt, family):
    check_against_stock(family, pt.device)


@pytest.mark.parametrize("family", list(FAMILIES)[4:])
def test_other_families_match_stock(family):
    check_against_stock(family, "cpu")


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_both_towers_of_qwen_vl_match_stock(family):
    model = tiny.build(family)
    visual = model.visual
    patch = visual.patch_embed
    pixels = torch.randn(16, patch.in_channels * patch.temporal_patch_size * patch.patch_size**2)

    def results():
        y = visual(pixels, grid_thw=torch.tensor([[1, 4, 4]])).pooler_output
        names, parameters = zip(*visual.blocks.named_parameters(), strict=True)
        gradients = torch.autograd.grad(y.square().sum(), parameters)
        return (y, dict(zip(names, gradients, strict=True))), tiny.output_and_gradients(model)

    expected = results()
    assert not torchact.hf.patch(model).left
    for pair in zip(results(), expected, strict=True):
        tiny.assert_same_results(*pair)
    calls = fused_calls(results)
    assert calls["rope"] + calls["rms_norm_rope"] == 8


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "bert", "bart", "phi3", "t5"])
def test_dropout_is_where_stock_has_it(family, recompute):
    """Stock, with each dropout drawing torchact's mask, meets the same keys in the same order."""
    model = tiny.build(family, **FAMILIES[family][0]).train()
    with mock.patch.object(
        torch._VF, "dropout", lambda x, p, training: torchact.dropout(x, p, training), create=True
    ):
        expected = tiny.output_and_gradients(model)
        torchact.hf.patch(model, recompute=recompute)
        tiny.assert_same_results(tiny.output_and_gradients(model), expected)
    assert not torch.allclose(tiny.output(model.eval()), expected[0], atol=1e-2)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_neox", {"use_parallel_residual": False}),
        (
            "t5",
            {"feed_forward_proj": "gated-gelu", "is_gated_act": True, "dense_act_fn": "gelu_new"},
        ),
        ("phi", {"qk_layernorm": True}),
        ("opt", {"do_layer_norm_before": False}),
        ("apertus", {}),
        ("exaone4", {}),
        ("gptj", {}),
        ("granitemoeshared", {"shared_intermediate_size": 16}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_configurations_match_stock(family, changes):
    model = tiny.build(family, **changes)
    expected = tiny.output_and_gradients(model)
    assert any("mlp" in kinds for kinds in torchact.hf.patch(model).kinds.values())
    tiny.assert_same_results(tiny.output_and_gradients(model), expected)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "bert", "t5"])
def test_every_layer_has_the_dtypes_of_stock(pt, family, weights):
    model = tiny.build(family, pt.device).to(weights)

    def results():
        with torch.autocast(pt.device, torch.bfloat16, enabled=weights == torch.float32):
            cached = {"use_cache": True} if family == "qwen3" else {}
            output = model(**tiny.inputs(model) | cached, output_hidden_states=True)
        keys = [layer.keys for layer in output.past_key_values.layers] if cached else []
        return [output[0], *output.get("hidden_states", ()), *keys]

    expected = results()
    torchact.hf.patch(model, recompute=True)
    for ours, stock in zip(results(), expected, strict=True):
        torch.testing.assert_close(ours, stock, rtol=0, atol=0.04 * stock.abs().max().item())


@pytest.mark.parametrize(
    ("off", "calls"),
    [
        ("mlp", {"rms_norm": 3, "rms_norm_rope": 4, "add_rms_norm": 2}),
        ("norm", {"rope": 4, "gated": 2}),
        ("residual", {"rms_norm": 5, "rms_norm_rope": 4, "gated": 2}),
        ("rope", {"rms_norm": 7, "add_rms_norm": 2, "gated": 2}),
    ],
)
def test_a_keyword_switches_off_its_kind_alone(off, calls):
    model = tiny.build("qwen3")
    expected = tiny.output_and_gradients(model)
    torchact.hf.patch(model)
    report = torchact.hf.patch(model, **{off: False})
    assert fused_calls(tiny.output, model) == calls
    assert not report.left
    assert not any(off in kinds for kinds in report.kinds.values())
    tiny.assert_same_results(tiny.output_and_gradients(model), expected)


def test_without_norms_torch_s_layer_norm_is_called_too():
    model = tiny.build("bert").train()
    torchact.hf.patch(model, norm=False)
    assert fused_calls(tiny.output, model) == {"bias_dropout_add": 4, "bias_act_dropout": 3}


def test_wrong_arguments_are_refused():
    model = torch.nn.Identity()
    with pytest.raises(TypeError, match="rope must be True or False, got 'no'"):
        torchact.hf.patch(model, rope="no")
    with pytest.raises(ValueError, match="needs mlp=True"):
        torchact.hf.patch(model, recompute=True, mlp=False)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        torchact.hf.patch("gpt2")


def test_a_packed_projection_is_gated_in_place():
    model = tiny.build("phi3")
    torchact.hf.patch(model)
    with spying() as spies:
        tiny.output(model)
    assert spies["gated"].call_args.kwargs["packed"] == "gate_first"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_recompute_keeps_one_wide_tensor_less_in_each_layer(family):
    model = tiny.build(family, n_inner=tiny.INNER)

    def wide_tensors(recompute):
        kept = []
        torchact.hf.patch(model, recompute=recompute)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), id):
            tiny.output(model)
        return kept.count(tiny.BATCH * tiny.LENGTH * tiny.INNER)

    assert wide_tensors(False) - wide_tensors(True) == 2


def test_the_report_groups_by_class_and_gives_reasons():
    model = tiny.build("apertus")
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.Tanhshrink()
    report = torchact.hf.patch(model, residual=False)
    assert report.changed["model.layers.1.self_attn"] == "ApertusAttention"
    assert set(report.left) == {"model.layers.0.mlp", "model.layers.1.mlp"}
    assert sorted(str(report).splitlines()) == [
        "  fused 1 × ApertusForCausalLM: loss",
        "  fused 2 × ApertusAttention: rope",
        "  fused 9 × ApertusRMSNorm: norm",
        "  left 2 × ApertusMLP: its activation, Tanhshrink, is not one that torchact fuses",
        "fused 12 modules, left 2",
    ]
    assert torchact.hf.patch(model, residual=False) == report
