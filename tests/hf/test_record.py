"""`record_fusions`. The expected counts follow from the architectures, which have two layers."""

import pytest
import torch
from torch import nn

import torchact
from tests.hf import spies, tiny
from torchact.hf import patch, record_fusions
from torchact.hf.transforms import fp8

LLAMA = {"loss": 1, "mlp": 2, "norm": 5, "residual": 2, "rope": 2}


def record_step(model, **options):
    """The record of a forward pass in which only `model` itself is in training mode."""
    model.training = True
    with record_fusions() as record:
        model(**tiny.labelled(model) | options)
    return record


def add_adapters(model, **options):
    import peft

    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", **options))


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("llama", {}, LLAMA),
        ("llama", {"logits": False, "recompute": True}, LLAMA | {"logits": 1, "recompute": 2}),
        ("qwen3", {}, LLAMA | {"norm": 9}),
        ("qwen3", {"norm": False, "loss": False}, {"mlp": 2, "rope": 2}),
        ("mixtral", {"rope": False}, {"experts": 2, "loss": 1, "norm": 5, "residual": 2}),
    ],
)
def test_each_fused_call_is_counted(pt, family, options, expected):
    model = tiny.build(family, pt.device)
    patch(model, **options)
    record = record_step(model)
    assert (record.counts, record.fallbacks) == (expected, {})


def test_sums_without_a_norm_are_counted():
    model = tiny.build("gpt2").train()
    patch(model)
    with record_fusions() as record:
        calls = spies.fused_calls(tiny.output, model)
    assert record.counts["residual"] == calls["add_layer_norm"] + calls["bias_dropout_add"] == 4


def test_each_projection_is_counted(monkeypatch):
    model = tiny.build("llama")
    add_adapters(model)
    patch(model)
    assert record_step(model).counts == LLAMA | {"lora": 14}

    for name in ("MIN_LAYER_WIDTH", "MIN_WEIGHT_SIZE", "MIN_MODEL_WIDTH"):
        monkeypatch.setattr(fp8, name, 1)
    model = tiny.build("llama")
    patch(model, fp8=True)
    assert record_step(model).fallbacks == {
        "fp8: its input has fewer than 1024 tokens, or its weight is quantized": 14
    }
    monkeypatch.setattr(fp8, "MIN_TOKEN_COUNT", 1)
    assert record_step(model).counts == LLAMA | {"fp8": 14}


def add_hook(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *_: None)


def replace_activation_forward(model):
    model.model.layers[0].mlp.act_fn.forward = torch.tanh


def replace_activation(model):
    model.model.layers[0].mlp.act_fn = nn.Softmax(-1)


def replace_loss(model):
    model.loss_function = lambda logits, **_: logits.sum()


@pytest.mark.parametrize(
    ("change", "kind", "fused_count", "reason", "fallback_count"),
    [
        (add_hook("model.layers.0.mlp.act_fn"), "mlp", 1, "SiLUActivation has hooks", 1),
        (add_hook("model.layers.1.post_attention_layernorm"), "residual", 1, "Norm has hooks", 1),
        (add_hook("lm_head"), "logits", 0, "logits: its head has hooks", 1),
        (replace_activation_forward, "mlp", 1, "has a replaced or compiled forward", 1),
        (replace_activation, "mlp", 1, "its activation, Softmax,", 1),
        (replace_loss, "logits", 0, "its loss_function has been replaced", 1),
        (lambda model: add_adapters(model, use_dora=True), "lora", 0, "such as DoRA", 14),
    ],
)
def test_a_fallback_names_its_cause(change, kind, fused_count, reason, fallback_count):
    model = tiny.build("llama")
    patch(model, logits=False)
    change(model)
    record = record_step(model)
    assert record.counts[kind] == fused_count
    ((actual, count),) = record.fallbacks.items()
    assert reason in actual
    assert count == fallback_count
    assert f"  fell back {count} × {actual}" in str(record)


def test_a_fallback_names_the_dtype():
    model = tiny.build("llama").double()
    patch(model)
    record = record_step(model)
    assert not record.counts
    assert record.fallbacks == {
        f"{kind}: its input is torch.float64, which no kernel takes": count
        for kind, count in LLAMA.items()
    }


def test_a_fallback_names_the_implementation_of_experts():
    model = tiny.build("mixtral")
    patch(model)
    model.set_experts_implementation("eager")
    ((reason, count),) = record_step(model).fallbacks.items()
    assert "its experts_implementation is 'eager'" in reason
    assert count == 2


def test_a_fallback_names_a_replaced_method(monkeypatch):
    model = tiny.build("llama")
    stock_class = type(model.model.layers[0].mlp)
    patch(model)
    monkeypatch.setattr(stock_class, "forward", lambda self, x: x)
    expected = {"LlamaMLP.forward has been replaced since the patch": 2}
    assert record_step(model).fallbacks == expected


@pytest.mark.outside_portable
def test_a_fallback_names_the_device():
    model = tiny.build("llama")
    patch(model)
    record = record_step(model)
    assert not record.counts
    assert record.fallbacks
    assert all("the device cpu has no kernels" in reason for reason in record.fallbacks)


def test_a_block_counts_only_its_own_calls():
    model = tiny.build("llama")
    patch(model)
    with record_fusions() as outer:
        first, second = record_step(model), record_step(model)
    with pytest.raises(KeyError), record_fusions() as interrupted:
        raise KeyError
    tiny.output(model)
    assert (first.counts, second.counts) == (LLAMA, LLAMA)
    assert outer.counts == first.counts + second.counts
    assert str(interrupted) == "no patched code ran outside torch.compile"
    assert str(first).splitlines()[:2] == ["12 calls ran fused, 0 fell back", "  fused 1 × loss"]


def test_a_block_does_not_affect_compiled_code():
    torch.compiler.reset()
    mlp = tiny.build("llama").model.layers[0].mlp
    torchact.hf.patch(mlp)
    mlp.compile(fullgraph=True, backend="eager")
    x = torch.randn(3, mlp.hidden_size)
    with record_fusions() as record:
        expected = mlp(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(mlp(x), expected)
        with record_fusions():
            assert torch.equal(mlp(x), expected)
    assert not record.counts
