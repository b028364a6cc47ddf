"""To all other code, a patched module looks and behaves like the stock one."""

import copy
import functools
import inspect
import io
import pickle
import sys
import traceback

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.bert import modeling_bert
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP

import torchact
from tests.hf import tiny
from tests.hf.spies import fused_calls, spying


def pair(family, **changes):
    """A stock model and its patched twin."""
    stock = tiny.build(family, **changes)
    patched = copy.deepcopy(stock)
    torchact.hf.patch(patched, recompute=True)
    return stock, patched


def assert_alike(patched, stock):
    tiny.assert_same_results(*map(tiny.output_and_gradients, (patched, stock)))


def test_nothing_but_the_given_model_changes():
    def snapshot():
        classes = [v for v in vars(modeling_llama).values() if isinstance(v, type)]
        return [dict(vars(scope)) for scope in (modeling_llama, *classes, nn.Linear)]

    other = tiny.build("llama")
    tiny.output(other)
    before = snapshot()
    torchact.hf.patch(model := tiny.build("llama"))
    assert fused_calls(tiny.output, model)
    assert snapshot() == before
    assert not fused_calls(tiny.output, other)


def test_signatures_names_and_tracebacks_are_stock():
    stock, patched = pair("gpt2")
    assert repr(patched) == repr(stock)
    for ours, theirs in zip(patched.modules(), stock.modules(), strict=True):
        assert isinstance(ours, type(theirs))
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    with pytest.raises(RuntimeError) as error:
        patched.transformer.h[0].mlp(torch.ones(3, 5))
    assert any("self.c_fc(" in frame.line for frame in traceback.extract_tb(error.tb))


def test_layers_that_differ_still_share_a_class():
    """FSDP's wrap policies take the class of the first layer to find the others."""
    model = tiny.build("gpt2")
    model.transformer.h[0].ln_1 = nn.Identity()
    torchact.hf.patch(model)
    assert len({type(layer) for layer in model.transformer.h}) == 1


def test_attention_functions_get_the_real_module(monkeypatch):
    _, model = pair("llama")
    model.set_attn_implementation("eager")
    seen, attend = [], modeling_llama.eager_attention_forward

    def spy(module, query, key, *args, **kwargs):
        seen.append((module, type(query), type(key)))
        return attend(module, query, key, *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", spy)
    tiny.output(model)
    assert seen == [(layer.self_attn, torch.Tensor, torch.Tensor) for layer in model.model.layers]


class Halve(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x / 2)
    backward = staticmethod(lambda ctx, dy: dy / 2)


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("llama", "model.layers.0.mlp"),
        ("llama", "model.layers.0.mlp.act_fn"),
        ("llama", "model.layers.0.mlp.down_proj"),
        ("qwen3", "model.layers.0.self_attn.q_norm"),
        ("gpt2", "transformer.h.0.mlp"),
        ("gpt2", "transformer.h.0.mlp.c_fc"),
        ("gpt2", "transformer.h.0.mlp.dropout"),
        ("gpt2", "transformer.h.0.ln_2"),
    ],
)
def test_a_forward_that_changes_on_its_class_after_the_patch_is_called(monkeypatch, family, path):
    stock, patched = pair(family)
    kind, calls = type(stock.get_submodule(path)), []
    original = kind.forward

    def forward(self, x):
        calls.append(type(x))
        return Halve.apply(original(self, x))

    monkeypatch.setattr(kind, "forward", forward)
    assert_alike(patched, stock)
    ours, theirs = calls[: len(calls) // 2], calls[len(calls) // 2 :]
    assert ours == theirs == [torch.Tensor] * len(theirs) != []


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_rotary_functions_that_change_after_the_patch_are_called(monkeypatch, name):
    stock, patched = pair("qwen3")
    changed = (lambda x: x.flip(-1)) if name == "rotate_half" else (lambda q, k, *_: (2 * q, k))
    monkeypatch.setattr(sys.modules[type(stock).__module__], name, changed)
    assert_alike(patched, stock)


def test_a_norm_s_helper_and_settings_are_read_in_each_call(monkeypatch):
    stock, patched = pair("gemma2")
    for model in (stock, patched):
        model.model.layers[0].pre_feedforward_layernorm.eps = 0.5
    assert_alike(patched, stock)
    monkeypatch.setattr(type(stock.model.norm), "_norm", lambda self, x: x.tanh())
    assert_alike(patched, stock)


def test_unpatching_after_accelerate_has_wrapped_the_forwards():
    import accelerate

    stock, model = pair("gpt2")
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook(), append=True)
    assert_alike(model, stock)
    torchact.hf.unpatch(model)
    assert not fused_calls(tiny.output, model)
    assert torch.equal(tiny.output(model), tiny.output(stock))


def test_a_class_that_another_wrapper_made_is_not_swapped():
    model = tiny.build("llama")
    wrap = lambda module: torch.nn.utils.parametrize.register_parametrization(
        module, "weight", nn.Tanh()
    )
    wrap(model.model.norm)
    assert "before wrappers" in torchact.hf.patch(model).left["model.norm"]
    layer = model.model.layers[1]
    layer.__class__ = type("Wrapped", (type(layer),), {})
    with pytest.raises(ValueError, match=r"model\.layers\.1 has become a Wrapped"):
        torchact.hf.unpatch(model)
    assert fused_calls(tiny.output, model)["gated"] == 2


def test_unpatching_keeps_a_later_parametrization():
    stock, model = pair("llama")
    norms = [twin.model.norm for twin in (stock, model)]
    for norm in norms:
        torch.nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh())
    torchact.hf.unpatch(model)
    assert not fused_calls(tiny.output, model)
    assert torch.equal(tiny.output(model), tiny.output(stock))
    torch.nn.utils.parametrize.remove_parametrizations(norms[1], "weight")
    assert type(norms[1]) is modeling_llama.LlamaRMSNorm


def test_a_feed_forward_is_chunked_when_stock_s_would_be(monkeypatch):
    stock, model = pair("bert")
    whole = fused_calls(tiny.output, model)["bias_act_dropout"]

    for twin in (stock, model):
        twin.bert.encoder.layer[0].chunk_size_feed_forward = 1
    assert fused_calls(tiny.output, model)["bias_act_dropout"] == whole + tiny.LENGTH - 1
    assert_alike(model, stock)

    monkeypatch.setattr(modeling_bert, "apply_chunking_to_forward", lambda f, _, __, x: 2 * f(x))
    assert_alike(model, stock)


def test_a_layer_without_a_fused_mlp_keeps_its_class():
    model = tiny.build("bert")
    for layer in model.bert.encoder.layer:
        layer.intermediate.intermediate_act_fn = nn.Tanhshrink()
    assert "BertLayer" not in torchact.hf.patch(model).changed.values()


def test_what_others_have_changed_is_left_and_named(monkeypatch):
    class Doubled(LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(LlamaMLP):
        pass

    model = tiny.build("llama", num_hidden_layers=4)
    mlps = [layer.mlp for layer in model.model.layers]
    mlps[0].__class__, mlps[3].__class__ = Doubled, Renamed
    mlps[1].forward = lambda x: x
    mlps[2].act_fn = nn.Tanhshrink()
    expected = tiny.output_and_gradients(model)
    report = torchact.hf.patch(model)
    assert report.changed["model.layers.3.mlp"] == "Renamed"
    assert report.left == {
        "model.layers.0.mlp": "its forward matches no known pattern of an MLP",
        "model.layers.1.mlp": "its forward has been replaced",
        "model.layers.2.mlp": "its activation, Tanhshrink, is not one that torchact fuses",
    }
    tiny.assert_same_results(tiny.output_and_gradients(model), expected)

    monkeypatch.setattr(LlamaMLP, "forward", functools.wraps(LlamaMLP.forward)(lambda self, x: x))
    left = torchact.hf.patch(tiny.build("llama")).left
    assert set(left.values()) == {"its forward has been wrapped by tests"}


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "bert"])
def test_each_hook_sees_and_changes_what_it_did(family):
    def hooked(model, name):
        seen = []

        def hook(module, inputs, output):
            first = output[0] if isinstance(output, tuple) else output
            seen.extend([*(x for x in inputs if isinstance(x, torch.Tensor)), first])
            return (1.25 * first, *output[1:]) if isinstance(output, tuple) else 1.25 * first

        with model.get_submodule(name).register_forward_hook(hook), torch.no_grad():
            return tiny.output(model), seen

    stock, patched = pair(family)
    for name, _ in stock.named_modules():
        if ".0." in name:
            torch.testing.assert_close(
                hooked(patched, name), hooked(stock, name), rtol=0, atol=1e-4
            )


def test_recording_outputs_costs_no_fusion():
    stock, model = pair("gpt2")
    for each in (stock, model):
        each.set_attn_implementation("eager")
    options = {"output_hidden_states": True, "output_attentions": True}
    ours, theirs = (each(**tiny.inputs(each), **options) for each in (model, stock))
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=1e-4)

    with spying() as spies:
        tiny.output(model.train())
    assert [call.kwargs["p"] for call in spies["add_layer_norm"].call_args_list] == [0.1, 0.1]
    assert [call.args[3] for call in spies["bias_dropout_add"].call_args_list] == [0.1, 0.1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_masks(reentrant):
    _, model = pair("gpt2")

    def gradients():
        model.train().zero_grad()
        y = tiny.output(model, output_attentions=True)
        y.square().sum().backward()
        return y, {name: p.grad for name, p in model.named_parameters()}

    model.set_attn_implementation("eager")
    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tiny.assert_same_results(gradients(), expected)
    assert fused_calls(gradients)["add_layer_norm"] == 4


def test_dropout_is_switched_off_by_type():
    stock, patched = pair("gpt2")
    for module in patched.train().modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    assert_alike(patched, stock)


def test_a_jagged_tensor_passes():
    stock, patched = pair("llama", mlp_bias=True)
    x = torch.nested.nested_tensor([torch.randn(n, 256) for n in (2, 5)], layout=torch.jagged)
    ours, theirs = (model.model.layers[0].mlp(x) for model in (patched, stock))
    assert torch.equal(ours.values(), theirs.values())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(2, 3, 4, 256).to(memory_format=torch.channels_last),
        lambda: torch.randn(2, 3, 4, 256).transpose(1, 2),
        lambda: torch.randn(3, 4, 512)[..., :256],
        lambda: torch.randn(256).expand(3, 4, 256),
        lambda: torch.randn(0, 256),
        lambda: torch.randn(256),
    ],
    ids=["channels_last", "heads", "slice", "expanded", "empty", "vector"],
)
def test_results_have_the_layout_of_stock(make, dtype):
    def results(llama, bert):
        layer = llama.model.layers[0]
        return layer.mlp(x), layer.input_layernorm(x), bert.output(bert.intermediate(x), x)

    x = make().to(dtype)
    llamas = [model.to(dtype) for model in pair("llama")]
    berts = [m.bert.encoder.layer[0].to(dtype) for m in pair("bert", hidden_size=256)]
    ours, theirs = results(llamas[1], berts[1]), results(llamas[0], berts[0])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4, check_stride=x.numel() > 0)


def test_fx_and_export_see_stock_operations():
    stock, patched = (model.transformer.h[0].mlp for model in pair("gpt2"))
    x = torch.randn(2, 3, 128)
    program = torch.export.export(patched, (x,))
    assert "torchact" not in str(program.graph)
    assert torch.equal(program.module()(x), stock(x))

    stock, patched = (model.model.layers[0].mlp for model in pair("llama"))
    assert str(torch.fx.symbolic_trace(patched).graph) == str(torch.fx.symbolic_trace(stock).graph)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("targets", [["up_proj", "q_proj"], ["gate_proj", "down_proj"]], ids=str)
def test_lora(patch_first, targets):
    import peft

    stock, model = tiny.build("qwen3"), tiny.build("qwen3")
    if patch_first:
        torchact.hf.patch(model, recompute=True)
    for each in (stock, model):
        torch.manual_seed(1)
        peft.get_peft_model(each, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    if not patch_first:
        torchact.hf.patch(model, recompute=True)
    calls = fused_calls(tiny.output, model)
    assert (calls["gated"] + calls["act_linear"], calls["rms_norm_rope"]) == (2, 4)
    assert_alike(model, stock)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_copying_saving_and_generating(tmp_path, family):
    stock, model = pair(family)
    generate = lambda m: m.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=5, do_sample=False)
    assert torch.equal(generate(model), generate(stock))

    logits, calls = tiny.output(model), fused_calls(tiny.output, model)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.save_pretrained(tmp_path)
    for parameter in model.parameters():
        parameter.data.zero_()
    for twin in twins:
        assert fused_calls(tiny.output, twin) == calls
        assert torch.equal(tiny.output(twin), logits)
    assert_alike(AutoModelForCausalLM.from_pretrained(tmp_path), stock)


@pytest.mark.parametrize("recompute", [False, True])
def test_pickles_of_version_0_1_load(recompute):
    class Released(pickle.Pickler):
        def reducer_override(self, value):
            if type(value).__name__ not in ("GPT2MLP", "GPT2Attention", "GPT2Block"):
                return NotImplemented
            return torchact.hf.fusing._blank, (type(value), recompute), value.__getstate__()

    stock, file = tiny.build("gpt2"), io.BytesIO()
    Released(file).dump(stock)
    model = pickle.loads(file.getvalue())
    assert_alike(model, stock)
    mlp = "act_linear" if recompute else "bias_act_dropout"
    assert fused_calls(tiny.output, model) == {mlp: 2, "add_layer_norm": 2, "bias_dropout_add": 2}
    torchact.hf.unpatch(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
