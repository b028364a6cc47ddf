"""What other code does to a model: finding dropout by type, `torch.fx`, ONNX, jagged tensors."""

import copy
import operator
import pickle
import pkgutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import torchact
from tests.contract.cases import CASES
from tests.support.frameworks import Torch, assert_close, assert_same_bits
from tests.support.markers import needs_onnxruntime


class WithResidual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, *, key=None):
        y, h = self.norm(x, residual=x * 2, key=key)
        return y + h


DROPPING = {
    "Dropout": lambda p: torchact.nn.Dropout(p),
    "Gated": lambda p: torchact.nn.Gated("swiglu", "gate_first", p=p),
    "BiasActDropout": lambda p: torchact.nn.BiasActDropout(16, "gelu", p),
    "FusedDropoutBias": lambda p: torchact.nn.FusedDropoutBias(p, 16),
    "MLP": lambda p: torchact.nn.MLP(16, 24, "swiglu", p),
    "LayerNorm": lambda p: WithResidual(torchact.nn.LayerNorm(16, p=p)),
    "RMSNorm": lambda p: WithResidual(torchact.nn.RMSNorm(16, p=p)),
}
PARENTS = [name for name in DROPPING if name != "Dropout"]


def build(name, p):
    torch.manual_seed(0)
    return DROPPING[name](p)


def dropout_in(module):
    ((path, child),) = [(n, m) for n, m in module.named_modules() if isinstance(m, nn.Dropout)]
    return path, child


@pytest.mark.parametrize("name", PARENTS)
def test_dropout_is_found_by_type(name):
    module, x = build(name, 0.5), torch.randn(4, 16)
    undropped, dropped = build(name, 0.0)(x), module(x, key=1)
    path, child = dropout_in(module)
    assert not torch.equal(dropped, undropped)

    child.p = 0
    assert_same_bits(module(x), undropped)
    child.p = 0.5
    module.eval()
    child.train()  # Monte Carlo dropout
    assert_same_bits(module(x, key=1), dropped)

    seen = []
    child.register_forward_hook(lambda *arguments: seen.append(arguments))
    assert_close(module(x, key=1), dropped)
    assert len(seen) == 1
    module.set_submodule(path, nn.Identity())
    assert_close(module.train()(x, key=1), undropped)
    module.set_submodule(path, nn.AlphaDropout())
    with pytest.raises(ValueError, match="key was given, but dropout is AlphaDropout"):
        module(x, key=1)


@pytest.mark.parametrize("name", PARENTS)
def test_the_parent_still_has_the_settings(name):
    module, x = build(name, 0.0), torch.randn(4, 16)
    parent, undropped = getattr(module, "norm", module), module(x)
    parent.p = 0.5
    assert (parent.p, parent.broadcast_dims) == (0.5, ())
    assert_same_bits(module(x, key=1), build(name, 0.5)(x, key=1))
    parent.broadcast_dims = [0]
    assert dropout_in(module)[1].broadcast_dims == (0,)
    parent.training = False
    assert_same_bits(module(x), undropped)


def test_a_norm_without_dropout_has_no_children():
    assert not list(torchact.nn.LayerNorm(4).children())


@pytest.mark.parametrize("name", DROPPING)
@pytest.mark.parametrize("place", ["root", "child", "hooked"])
def test_fx_traces_modules_that_drop(name, place):
    module, x = build(name, 0.5), torch.randn(4, 16)
    if place == "hooked":
        getattr(module, "norm", module).register_forward_pre_hook(lambda _, given: given[0] + 1)
    model = module if place == "root" else nn.Sequential(module)
    traced = fx.symbolic_trace(model)
    if place == "root":  # which PyTorch 2.11 cannot pickle, since its annotations are strings
        assert_close(traced(x, key=3), model(x, key=3))
    else:
        traced = pickle.loads(pickle.dumps(traced))
    assert not torch.equal(traced(x), traced(x))
    if (name, place) not in [("Dropout", "root"), ("Dropout", "hooked")]:  # as with `F.dropout`
        assert_close(traced.eval()(x), model.eval()(x))


@pytest.mark.parametrize("kind", [torchact.nn.LayerNorm, torchact.nn.RMSNorm])
def test_fx_leaves_a_norm_its_optional_arguments(kind):
    norm, (x, residual) = kind(16, p=0.5), torch.randn(2, 4, 16)
    traced = fx.symbolic_trace(norm)
    assert_same_bits(traced(x), norm(x))
    assert_same_bits(traced(x, residual=residual, key=1), norm(x, residual=residual, key=1))


def functions(x, w, key):
    y, h = torchact.add_rms_norm(torchact.gelu(x), x, w, eps=1e-6, p=0.25, key=key)
    y = torchact.rope(torchact.swiglu(y, h, limit=2.0), w, w, pairs="halves")
    y = torchact.act_linear(torchact.elu(y), w[:, None] * w, activation="swish", params={"beta": w})
    return torchact.bias_dropout(torchact.leaky_relu(y, 0.2), w, key=torchact.fold_in(key, 1))


def test_fx_traces_functions():
    x, w = torch.randn(4, 16, requires_grad=True), torch.randn(16)
    traced = fx.symbolic_trace(functions)
    twins = [functions, traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))]
    expected, *found = [(y := f(x, w, 5), *torch.autograd.grad(y.sum(), x)) for f in twins]
    for results in found:
        assert_same_bits(results, expected)
    with pytest.raises(ValueError, match="weight has shape"):
        traced(x, w[:8], 5)


def test_fx_records_public_functions():
    nodes = fx.symbolic_trace(functions).graph.nodes
    called = {node.target for node in nodes if node.op == "call_function"}
    public = {getattr(torchact, name) for name in torchact.__all__}
    assert len(called & public) == 9
    assert called - public == {operator.getitem, operator.mul}


@pytest.mark.parametrize("name", CASES)
def test_fx_traces_every_family(name):
    case = CASES[name]
    arrays = case.arrays(Torch("cpu"))
    traced = fx.symbolic_trace(lambda given: case.in_torch({n: given[n] for n in arrays}, 3))
    assert_same_bits(traced(arrays), case.in_torch(arrays, 3))


@pytest.mark.parametrize("name", ["PReLU", "XIELU", "Learnable"])
def test_fx_traces_learnable_activations(name):
    arguments = {"Learnable": ("swish", {"beta": 2.0}), "PReLU": (8,)}.get(name, ())
    module, x = getattr(torchact.nn, name)(*arguments), torch.randn(2, 8)
    for model in (module, nn.Sequential(module), torchact.nn.MLP(8, 8, module)):
        assert_close(fx.symbolic_trace(model)(x), model(x))


@pytest.mark.slow
def test_timm_extracts_features():
    import timm
    from timm.models import create_feature_extractor

    def vit(**layers):
        torch.manual_seed(0)
        sizes = {"img_size": 32, "embed_dim": 24, "depth": 2}
        return timm.create_model("vit_tiny_patch16_224", **sizes, **layers).eval()

    x, nodes = torch.randn(2, 3, 32, 32), ["blocks.0.mlp.act", "blocks.1.norm2"]
    ours = vit(act_layer=torchact.nn.GELU, norm_layer=torchact.nn.LayerNorm)
    stock = vit(act_layer=nn.GELU, norm_layer=nn.LayerNorm)
    found, expected = (create_feature_extractor(model, nodes)(x) for model in (ours, stock))
    assert_close([found[node] for node in nodes], [expected[node] for node in nodes])


def patched_bert():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    stock = transformers.BertModel(config).eval()
    patched = copy.deepcopy(stock)
    torchact.hf.patch(patched)
    assert type(patched.encoder.layer[0].output) is not type(stock.encoder.layer[0].output)
    return patched, stock


class FeedForward(nn.Module):
    """The part of BERT that the patch changes. `torch.fx` cannot trace the rest of stock BERT."""

    def __init__(self, bert):
        super().__init__()
        self.layer = bert.encoder.layer[0]

    def forward(self, x):
        return self.layer.feed_forward_chunk(self.layer.attention.output(x, x))


@pytest.mark.slow
def test_fx_traces_a_patched_model():
    (patched, stock), x = map(FeedForward, patched_bert()), torch.randn(2, 5, 16)
    assert_close(fx.symbolic_trace(patched)(x), stock(x))


on_each_runtime = pytest.mark.parametrize(
    "runtime",
    [
        # Not `slow`, since CI has onnxruntime only on the oldest versions.
        pytest.param("onnxruntime.InferenceSession", marks=needs_onnxruntime),
        pytest.param("onnx.reference.ReferenceEvaluator", marks=pytest.mark.slow),
    ],
)


def through_onnx(runtime, model, examples, **options):
    """The operators of the exported model, and a function that runs it in the class `runtime`."""
    proto = torch.onnx.export(model, examples, verbose=False, **options).model_proto
    assert not proto.functions
    assert {node.domain for node in proto.graph.node} == {""}
    session = pkgutil.resolve_name(runtime)(proto.SerializeToString())

    def run(*inputs):
        named = {i.name: t.numpy() for i, t in zip(proto.graph.input, inputs, strict=True)}
        return torch.from_numpy(session.run(None, named)[0])

    return [node.op_type for node in proto.graph.node], run


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        ours = torchact.nn
        self.first = nn.Sequential(ours.LayerNorm(16), ours.GELU(), ours.MLP(16, 8, "swiglu", 0.5))
        self.others = nn.ModuleList([ours.ReLU(), ours.Mish(), ours.Tanh(), ours.GELU("tanh")])
        self.learnt = ours.MLP(16, 8, ours.PReLU(init=0.3))
        self.norm, self.last = ours.RMSNorm(16, p=0.5), ours.BiasActDropout(16, "smelu", 0.5)

    def forward(self, x):
        y, h = self.norm(self.first(x), residual=sum(other(x) for other in self.others))
        y = torchact.rope(y, x.cos(), x.sin(), pairs="interleaved")
        return self.last(y, h) + torchact.dropout(x, key=7) + self.learnt(x)


@on_each_runtime
@pytest.mark.parametrize("exported_first", [False, True])
@pytest.mark.versions
def test_onnx_of_modules(runtime, exported_first):
    model, x = Everything().eval(), torch.randn(3, 16)
    shapes = {"dynamic_shapes": ({0: torch.export.Dim("batch")},)}
    if exported_first:
        _, run = through_onnx(runtime, torch.export.export(model, (x,), **shapes), ())
    else:
        _, run = through_onnx(runtime, model, (x,), **shapes)
    x = torch.randn(5, 16)
    assert_close(run(x), model(x))


@on_each_runtime
def test_onnx_of_a_patched_model(runtime):
    (patched, stock), ids = patched_bert(), torch.randint(50, (2, 7))
    operators, run = through_onnx(runtime, patched, (ids,))
    assert (operators.count("Gelu"), operators.count("LayerNormalization")) == (1, 3)
    assert_close(run(ids), stock(ids).last_hidden_state)


class ExpertSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = (nn.Parameter(torch.randn(3, width)) for width in (16, 8))

    def forward(self, x, experts, weights):
        moe = torchact.moe
        routes = moe.route(experts, 3)
        scaling = {"row_scale": moe.sort(weights, routes), "group_sizes": routes.group_sizes}
        rows = torchact.swiglu(
            moe.dispatch(x, routes), packed="gate_first", bias=self.first, **scaling
        )
        return moe.combine(rows, routes, weights, bias=self.last)


@on_each_runtime
def test_onnx_of_the_experts_steps(runtime):
    model = ExpertSteps().eval()
    example, other = (
        (torch.randn(20, 16), torch.randint(-1, 4, (20, 2)), torch.rand(20, 2)) for _ in range(2)
    )
    assert_close(through_onnx(runtime, model, example)[1](*other), model(*other))


def jagged(values, lengths=None):
    offsets = torch.tensor([0, 2, 2, 7], device=values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths)


ON_ROWS = {
    "silu": lambda x, w: torchact.silu(x),
    "swiglu": lambda x, w: torchact.swiglu(x, x * 2, bias=(w, None)),
    "GLU": lambda x, w: torchact.nn.GLU()(x),
    "dropout": lambda x, w: torchact.bias_dropout_add(x, w, x, key=1, broadcast_dims=(-2,)),
    "add_layer_norm": lambda x, w: torchact.add_layer_norm(x, x * x, w, eps=1e-5)[0],
    "RMSNorm": lambda x, w: torchact.nn.RMSNorm(16, device=w.device)(x),
    "act_linear": lambda x, w: torchact.act_linear(x, w[:, None] * w, activation="relu", bias=w),
    "learnt": lambda x, w: torchact.leaky_relu(x, w),
    "rope": lambda x, w: torchact.rope(x, w[None, None], x * 2, pairs="halves"),
}


@pytest.mark.parametrize("name", ON_ROWS)
def test_jagged_tensors_work_on_their_values(pt, name):
    values, w = pt.randn(7, 3, 16), pt.randn(16)
    x = jagged(values)
    y = ON_ROWS[name](x, w)
    assert y.shape[:-1] == x.shape[:-1]
    found, expected = (
        (z, torch.autograd.grad(z.square().sum(), [values, w], materialize_grads=True))
        for z in (y.values(), ON_ROWS[name](values, w))
    )
    assert_close(found, expected)


def test_jagged_tensors_of_other_forms():
    x = jagged(torch.randn(7, 3, 16))
    holes = jagged(torch.randn(7, 16), torch.tensor([1, 0, 3]))
    for form in (x.transpose(1, 2), holes, jagged(torch.randn(7))):
        assert_close(torchact.silu(form).unbind(), F.silu(form).unbind())


ERRORS = {
    "nn.MLP(8, 8, out_features=0)": (ValueError, "out_features must be at least 1, got 0"),
    "nn.MLP(8, 8, gated='no')": (TypeError, "gated must be True or False"),
    "m.smelu(torch.ones(2), 1e-39)": (ValueError, "beta"),
    "m.dropout_mask(np.ones(2), 0.5, 0)": (TypeError, "shape must be"),
    "nn.MLP(8, 8.0)": (TypeError, "hidden_features must be a Python integer, got float"),
    "nn.MLP(-1, 8)": (ValueError, "in_features must be at least 0"),
    "nn.MLP(8, 8, bias='no')": (TypeError, "bias must be True or False"),
    "nn.MLP(8, 8, broadcast_dims=0)": (TypeError, "broadcast_dims must be a tuple of axes"),
    "nn.Dropout(broadcast_dims='0')": (TypeError, "broadcast_dims must be a tuple of axes"),
    "nn.RMSNorm(8, broadcast_dims=0)": (TypeError, "broadcast_dims must be a tuple of axes"),
    "nn.RMSNorm(8, -1.0)": (ValueError, "eps must not be negative"),
    "nn.LayerNorm(8, elementwise_affine='no')": (TypeError, "elementwise_affine must be True"),
    "nn.BiasActDropout('gelu')": (TypeError, "features must be a Python integer, got str"),
    "nn.Gated('silu', limit=-1)": (ValueError, "limit must be positive"),
    "nn.Gated('silu', limit_after='no')": (TypeError, "limit_after must be True or False"),
    "setattr(nn.MLP(8, 8), 'p', 2)": (ValueError, "p must be between 0 and 1"),
    "m.swiglu(x, x.values())": (ValueError, "up has shape .* must share the offsets of gate"),
    "m.swiglu(x, jagged(x.values()))": (ValueError, "must share the offsets"),
    "m.swiglu(x.values(), x)": (TypeError, "up is a jagged tensor"),
    "m.dropout(x, broadcast_dims=(1,))": (ValueError, "broadcast_dims has axis 1"),
    "m.rms_norm(jagged(torch.ones(7)), eps=0)": (ValueError, "rows of one width"),
    "m.bias_gelu(jagged(x.values(), torch.tensor([1, 0, 3])), torch.ones(4))": (
        ValueError,
        "x has holes",
    ),
    "m.gelu(torch.nested.nested_tensor([torch.ones(2)]))": (TypeError, "layout=torch.jagged"),
}


@pytest.mark.parametrize("call", ERRORS)
def test_errors_name_the_argument(call):
    kind, message = ERRORS[call]
    scope = {"m": torchact, "nn": torchact.nn, "torch": torch, "np": np, "jagged": jagged}
    with pytest.raises(kind, match=message):
        eval(call, {**scope, "x": jagged(torch.ones(7, 4))})
