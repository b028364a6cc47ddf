"""A patched model stays right when hooks, code and classes change around it."""

import contextlib
import copy
import functools
import gc
import inspect
import pickle
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP

import torchact
from tests.hf import tiny
from tests.hf.spies import fused_calls
from tests.hf.user_code import calls_once_patched


def watch(module):
    return module.register_forward_hook(lambda *_: None)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters()}


def checkpointed(family, reentrant, device="cpu", **changes):
    model = tiny.build(family, device, **changes).train()
    torchact.hf.patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("path", ["mlp", "mlp.dropout", "mlp.act", "attn", "ln_2"])
@pytest.mark.sampled(cpu=2, cuda=3)
def test_a_hook_that_comes_or_goes_before_the_backward_pass(pt, path, reentrant):
    model = checkpointed("gpt2", reentrant, pt.device)
    child, loss = model.transformer.h[0].get_submodule(path), lambda: tiny.output(model).sin().sum()
    with watch(child):
        expected, hooked = gradients(model, loss()), loss()
    tiny.assert_same_results(gradients(model, hooked), expected)

    expected, bare = gradients(model, loss()), loss()
    with watch(child):
        tiny.assert_same_results(gradients(model, bare), expected)


@pytest.mark.parametrize(
    ("family", "reentrant"), [("gpt2", True), ("gpt2", False), ("llama", False)]
)
def test_two_forward_passes_with_different_hooks_and_one_backward_pass(family, reentrant):
    def results(model):
        torch.manual_seed(0)
        run = lambda: model(**tiny.inputs(model))[0].sin().sum()
        first = run()
        with contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                if name.endswith((".mlp", ".act_fn")):
                    hooks.enter_context(watch(module))
            second = run()
        return gradients(model, first + 2 * second)

    model = checkpointed(family, reentrant)
    found = results(model)
    model.gradient_checkpointing_disable()
    tiny.assert_same_results(found, results(model))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.outside_portable
def test_a_backward_pass_outside_portable(reentrant):
    model = checkpointed("gpt2", reentrant)
    with torchact.portable():
        expected = gradients(model, tiny.output(model).sin().sum())
        loss = tiny.output(model).sin().sum()
    tiny.assert_same_results(gradients(model, loss), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["up_proj", "dropout"])
def test_our_own_mlp_is_recomputed_as_it_ran(name, reentrant):
    mlp, x = torchact.nn.MLP(8, 16), torch.randn(4, 8, requires_grad=True)
    mlp.dropout = nn.Dropout(0.5)

    def loss():
        torch.manual_seed(0)
        return checkpoint(mlp, x, use_reentrant=reentrant).sin().sum()

    with watch(mlp.get_submodule(name)):
        expected, hooked = gradients(mlp, loss()), loss()
    tiny.assert_same_results(gradients(mlp, hooked), expected)


def test_a_hook_still_runs_in_a_checkpoint_that_does_not_restore_the_generator():
    model = tiny.build("llama").train()
    mlp, x = model.model.layers[0].mlp, torch.randn(2, 256, requires_grad=True)
    mlp.act_fn.register_forward_hook(lambda _, __, y: 3 * y)
    expected = torch.autograd.grad(mlp(x).sum(), x)
    torchact.hf.patch(model)
    y = checkpoint(mlp, x, use_reentrant=True, preserve_rng_state=False)
    torch.rand(1)
    y.sum().backward()
    torch.testing.assert_close((x.grad,), expected)


@pytest.mark.parametrize(
    "body",
    [
        "h = x + self.a(x)\nh += self.b(self.rms(h))\nreturn h",
        "h = self.a(x)\nv = h.view(-1, 8)\ny = self.rms(h)\nv[0] = 0\nreturn y + h",
        "h = self.a(x)\nreturn self.rms(h) + self.overwrite(h)",
        "h = self.a(x)\nfor _ in range(2):\n    h.add_(self.b(self.rms(h)))\nreturn h",
    ],
)
def test_a_norm_whose_input_is_overwritten_trains(define, body):
    module = define(body).bfloat16()
    assert not calls_once_patched(module, torch.bfloat16)
    assert "overwritten" in torchact.hf.patch(module).left["rms"]


def test_a_write_through_a_name_from_an_assignment_expression(define):
    module = define("y = self.rms(h := self.a(x))\nh += y\nreturn h").bfloat16()
    assert not calls_once_patched(module, torch.bfloat16)


def test_a_write_in_the_caller_reaches_the_norms_beneath_it(define):
    outer = define("h = self.a(x)\nh += self.inner(h)\nreturn h")
    outer.inner = define("return self.b(self.rms(x))")
    assert not calls_once_patched(outer.bfloat16(), torch.bfloat16)
    before = define("h = self.inner(x)\nh += x\nreturn self.inner(h)")
    before.inner = outer.inner
    assert calls_once_patched(before.bfloat16(), torch.bfloat16) == {"rms_norm": 2}


def test_a_model_that_was_patched_is_freed(define):
    def used(unpatch):
        scope = vars(sys.modules[type(module := define("return self.act(self.a(x))")).__module__])
        scope["model"] = module
        assert torchact.hf.patch(module).changed
        if unpatch:
            torchact.hf.unpatch(module)
        del scope["model"]
        return weakref.ref(module)

    models = [used(False), used(True)]
    gc.collect()
    assert [model() for model in models] == [None, None]


def test_a_forward_that_autoreload_has_changed(define, tmp_path):
    module, x = define("return self.act(self.a(x))"), torch.randn(2, 8)
    stock = type(module)
    torchact.hf.patch(module)
    (path,) = tmp_path.glob("*.py")
    path.write_text(path.read_text().replace("self.act(self.a(x))", "-self.act(self.b(x))"))
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    stock.forward.__code__ = scope[stock.__name__].forward.__code__

    expected = -F.silu(module.b(x))
    torch.testing.assert_close(module(x), expected)
    assert torchact.hf.patch(module).kinds[""] == ("mlp",)
    torch.testing.assert_close(module(x), expected)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("llama", "rotate_half", lambda x: x.flip(-1)),
        ("llama", "apply_rotary_pos_emb", lambda q, k, cos, sin, _: (2 * q, k)),
        ("gemma2", "Gemma2RMSNorm._norm", lambda self, x: x.tanh()),
        ("gpt2", "Conv1D.forward", lambda self, x: x @ self.weight),
    ],
)
def test_other_code_that_is_changed_in_place(monkeypatch, family, name, value):
    stock = tiny.build(family)
    torchact.hf.patch(model := copy.deepcopy(stock))
    function = functools.reduce(getattr, name.split("."), sys.modules[type(stock).__module__])
    if isinstance(function, nn.Module):  # the kernels package wraps the function in a module
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    monkeypatch.setattr(inspect.unwrap(function), "__code__", value.__code__)
    tiny.assert_same_results(*map(tiny.output_and_gradients, (model, stock)))


def test_an_activation_s_setting_that_changes_after_the_patch():
    stock = tiny.build("bert")
    torchact.hf.patch(model := copy.deepcopy(stock))
    for each in (stock, model):
        each.bert.encoder.layer[0].intermediate.intermediate_act_fn.act = torch.cos
    tiny.assert_same_results(*map(tiny.output_and_gradients, (model, stock)))


def test_a_copy_keeps_a_class_that_was_derived_from_ours():
    model = tiny.build("llama")
    torchact.hf.patch(model)
    mlp, x = model.model.layers[0].mlp, torch.randn(2, 256)

    class Steered(type(mlp)):
        def forward(self, x):
            return super().forward(x) + 1

    mlp.__class__ = Steered
    twin = copy.deepcopy(mlp)
    assert type(twin) is Steered
    assert torch.equal(twin(x), mlp(x))


REGISTRY = {}


class Registering(type):
    def __init__(cls, name, *args, **kwargs):
        REGISTRY[f"by metaclass: {name}"] = cls


class Registered(nn.Module, metaclass=Registering):
    def __init_subclass__(cls, *, key):
        REGISTRY[key] = cls


class Listed(LlamaMLP, Registered, key="listed"):
    pass


def test_a_registry_of_classes_is_left_alone():
    before, module = dict(REGISTRY), Listed(tiny.configuration("llama"))
    assert torchact.hf.patch(module).changed
    assert fused_calls(pickle.loads(pickle.dumps(module)), torch.randn(2, 256)) == {"gated": 1}
    assert before == REGISTRY


@pytest.mark.parametrize("family", ["bert", "qwen3", "mixtral"])
@pytest.mark.outside_portable
def test_without_kernels_stock_s_operations_run(family):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen[-1].append(function)
            return function(*args, **kwargs or {})

    model, seen = tiny.build(family).train(), []
    for _ in range(2):
        seen.append([])
        with Operations():
            tiny.output_and_gradients(model)
        assert torchact.hf.patch(model).changed
    assert seen[0] == seen[1]


def test_the_report_says_why_an_mlp_is_not_recomputed():
    import peft

    model = tiny.build("llama")
    assert not torchact.hf.patch(model, recompute=True).left
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["down_proj"]))
    reasons = torchact.hf.patch(model, recompute=True).left
    assert "down_proj to be a plain linear layer" in reasons["model.layers.0.mlp"]
    reasons = torchact.hf.patch(tiny.build("bert"), recompute=True).left
    assert "in one method" in reasons["bert.encoder.layer.0.intermediate"]


CHANGES = {
    "unpatch": torchact.hf.unpatch,
    "other options": functools.partial(torchact.hf.patch, residual=False),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("family", ["gpt2", "bert"])
@pytest.mark.sampled(cpu=2, cuda=2)
def test_a_patch_that_changes_before_the_backward_pass_raises(pt, family, change, reentrant):
    model = checkpointed(family, reentrant, pt.device)
    loss = tiny.output(model).sin().sum()
    CHANGES[change](model)
    with pytest.raises(RuntimeError, match=r"between the forward pass .* and its backward pass"):
        loss.backward()
    tiny.output(model).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_patch_that_comes_before_the_backward_pass(pt, reentrant):
    model = checkpointed("gpt2", reentrant, pt.device)
    tiny.output(model).sum().backward()
    torchact.hf.unpatch(model)
    expected, loss = (
        gradients(model, tiny.output(model).sin().sum()),
        tiny.output(model).sin().sum(),
    )
    torchact.hf.patch(model)
    tiny.assert_same_results(gradients(model, loss), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_unpatching_one_model_leaves_the_checkpoints_of_another(reentrant):
    model, other = checkpointed("gpt2", reentrant), checkpointed("gpt2", reentrant)
    expected, loss = (
        gradients(model, tiny.output(model).sin().sum()),
        tiny.output(model).sin().sum(),
    )
    torchact.hf.unpatch(other)
    tiny.assert_same_results(gradients(model, loss), expected)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_patched_class_can_be_pickled(family):
    model = tiny.build(family)
    torchact.hf.patch(model, logits=False)
    classes = [type(module) for module in model.modules()]
    assert pickle.loads(pickle.dumps(classes)) == classes


def test_a_pickled_module_whose_code_no_longer_matches_runs_that_code(define, monkeypatch):
    class Layer(transformers.modeling_layers.GradientCheckpointingLayer):
        def forward(self, x):
            return -self.a(x)

    module, x = define("return self.act(self.a(x))"), torch.randn(2, 8)
    torchact.hf.patch(module)
    stored = pickle.dumps(module)
    monkeypatch.setattr(sys.modules[type(module).__module__], "Mine", Layer)
    assert torch.equal(pickle.loads(stored)(x), -module.a(x))
