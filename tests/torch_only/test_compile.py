import contextlib
import sys

import pytest
import torch
from torch.autograd import forward_ad

import torchact
from tests.support import reference
from tests.support.frameworks import assert_close, assert_same_bits
from tests.torch_only.functions import fused, with_gradients


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_every_public_function_traces(pt):
    names = list(reference.ACTIVATIONS)

    def everything(x, bias, step):
        key = torchact.fold_in(torchact.fold_in(7, step), 3)
        for name in names:
            x = x + getattr(torchact, name)(x / 8)
        x = torchact.bias_act(x, bias, torchact.Activation("leaky_relu", negative_slope=0.2))
        x = torchact.bias_dropout_add(torchact.bias_gelu(x, bias, "tanh"), bias, x, key=key)
        x = torchact.bias_dropout(x, bias, key=2**63 + 1) + torchact.dropout_mask(x.shape, 0.5, key)
        x = torchact.bilinear(torchact.glu(x, x), torchact.reglu(x, x))
        return torchact.get_activation("swiglu", "gate_last")(x), torchact.backend(x)

    arguments = pt.randn(4, 16), pt.randn(16), torch.tensor(5, device=pt.device)
    y, backend = torch.compile(everything, fullgraph=True, backend="aot_eager")(*arguments)
    assert_same_bits(y, everything(*arguments)[0])
    assert backend == torchact.backend(y)


def test_integer_keys_and_probabilities_may_change(pt):
    function = lambda x, p, key: torchact.dropout(x, p, key=key)
    compiled, x = torch.compile(function, fullgraph=True), pt.randn(4, 16)
    for p, key in [(0.5, 1), (0.5, 2), (0.5, 2**40 + 7), (0.25, 3), (0.125, 2**63 - 1)]:
        assert_same_bits(compiled(x, p, key), function(x, p, key))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"bias": torch.ones(15)}, ValueError, r"bias has shape \(15,\)"),
        ({"bias": torch.ones(16, dtype=torch.int32)}, TypeError, "bias has dtype int32"),
        ({"bias": torch.ones(16, device="meta")}, ValueError, "bias is on meta"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor"),
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"key": torch.ones(2)}, TypeError, "key"),
    ],
    ids=["shape", "dtype", "device", "number", "None", "key"],
)
@pytest.mark.versions(2)
def test_a_compiled_call_is_checked_like_an_eager_one(bad, error, message):
    function = lambda x, bias, key: torchact.bias_dropout(x, bias, key=key)
    compiled = torch.compile(function, backend="eager", dynamic=False)
    good = {"x": torch.ones(4, 16), "bias": torch.ones(16), "key": 1}
    assert_same_bits(compiled(**good), function(**good))
    with pytest.raises(error, match=message):
        compiled(**good | bad)


def test_calls_that_are_no_plain_pass_compile():
    function = lambda x: (torchact.dropout(x, 0.0), torchact.gelu(x[0]), torchact.gelu(x[:0]))
    x = torch.tensor([0.5, 2.0])
    same, scalar, empty = torch.compile(function, fullgraph=True, backend="eager")(x)
    assert same is x
    assert_close(scalar, torch.nn.functional.gelu(x[0]))
    assert empty.shape == (0,)


def test_portable_is_seen_by_the_compiler(pt):
    def function(x):
        with torchact.portable():
            return torchact.gelu(x), torchact.backend(x)

    x = pt.randn(4, 16)
    y, backend = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    assert backend == "portable"
    assert_close(y, torchact.gelu(x))


@pytest.mark.parametrize("backward", [False, True])
def test_opcheck(pt, backward):
    x, bias, dy = pt.randn(5, 16), pt.randn(16), pt.randn(5, 8)
    tensors = (x, None, bias, None, None, dy if backward else None, None, None, None)
    spec = ("gelu", None, "gate_last", 2.0, False, 1.0, 0.25, [0], 0, False, False)
    dtypes = (None, "float32", None, "float32", None) if backward else ("float32", *[None] * 4)
    torch.library.opcheck(torch.ops.torchact.fused.default, (*tensors, [1, 2], *spec, *dtypes))


def test_opcheck_of_fold_in(pt):
    key = torch.tensor([1, 2], dtype=torch.int32, device=pt.device)
    torch.library.opcheck(torch.ops.torchact.fold_in.default, (key, key[0].clone()))


def test_the_compiler_does_not_keep_the_output_of_act_linear(pt):
    function = torch.compile(lambda m, x, w: m.act_linear(x, w, activation="gelu"), fullgraph=True)
    x, weight = pt.randn(16, 32).detach().cpu().numpy(), pt.randn(4, 32).detach().cpu().numpy()
    pt.get_saved_shapes(function, x, weight)  # the first call also saves tensors while it traces
    assert pt.get_saved_shapes(function, x, weight).count((16, 32)) == 1


def test_vmap_inside_compile(pt):
    x, bias = pt.randn(3, 5, 16).detach(), pt.randn(3, 16).detach()
    function = torch.func.vmap(lambda x, bias: fused(x, bias, 1))
    assert_same_bits(
        torch.compile(function, fullgraph=True, backend="aot_eager")(x, bias), function(x, bias)
    )


def _by_dual_tensors(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def _by_jvp(function, x):
    return torch.func.jvp(function, (x,), (x,))[1]


def _by_vjp(function, x):
    return torch.func.vjp(function, x)[1](x)[0]


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("derive", [_by_dual_tensors, _by_jvp, _by_vjp])
@pytest.mark.versions
def test_derivatives_inside_compile(pt, derive, portable, monkeypatch):
    # Only beside a GPU would Dynamo take the shared formulas for Triton kernels.
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: "triton" in sys.modules)
    x, key = pt.randn(4, 16).detach(), torch.tensor([0, 7], dtype=torch.int32, device=pt.device)

    def function(x):
        with torchact.portable() if portable else contextlib.nullcontext():
            return torchact.bias_act_dropout(x, None, "gelu", 0.5, key=key)

    compiled = torch.compile(derive, fullgraph=derive is _by_vjp, backend="aot_eager")
    values = x.cpu().numpy()
    assert_close(
        compiled(function, x), reference.fused(values, None, None, values, "gelu", p=0.5, key=7)[1]
    )


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_vmap(pt, strict):
    class Model(torch.nn.Module):
        def forward(self, x, bias):
            return torch.func.vmap(lambda x, bias: fused(x, bias, 1))(x, bias)

    x, bias = pt.randn(3, 5, 16).detach(), pt.randn(3, 16).detach()
    exported = torch.export.export(Model(), (x, bias), strict=strict).module()
    assert_same_bits(
        exported(x, bias), torch.stack([fused(*one, 1) for one in zip(x, bias, strict=True)])
    )


def test_forward_mode_is_refused_in_a_full_graph(pt):
    function = lambda x: _by_jvp(torchact.gelu, x)
    with pytest.raises(RuntimeError, match="forward mode only outside"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(pt.randn(4).detach())


def test_opcheck_of_run(pt):
    call = '{"family":"norm","options":{"adds":true},"p":0.5,"arrays":["x","weight"],'
    call += '"results":[["y","float32"],["h","float32"]]}'
    arguments = call, [pt.randn(5, 16), pt.randn(16)], [1, 2]
    torch.library.opcheck(torch.ops.torchact.run.default, arguments)


def test_a_call_from_a_later_release_is_refused():
    call = '{"family":"act","options":{"novel":1},"arrays":["x"],"results":[["y","float32"]]}'
    with pytest.raises(ValueError, match="exported by a later release"):
        torch.ops.torchact.run(call, [torch.ones(3)])


def test_a_compiled_graph_takes_the_kernels_on_every_call(pt_kernels):
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    for seed in range(3):
        x, bias = pt_kernels.randn(5, 16, seed=seed), pt_kernels.randn(16)
        assert_same_bits(*(with_gradients(f, x, bias, 1) for f in (compiled, fused)))


def test_a_portable_export_holds_standard_operators_only(pt):
    model, x = torchact.nn.GELU(), pt.randn(5, 16).detach()
    with torchact.portable():
        program = torch.export.export(model, (x,))
    assert "torchact.run" not in program.graph_module.code
    assert_close(program.module()(x), model(x))


def test_compiled_autograd_takes_an_eager_forward_pass(pt):
    x, bias = pt.randn(5, 16), pt.randn(16)
    y = fused(x, bias, 1)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        y.backward(x.detach())
    assert_close((y, x.grad, bias.grad), with_gradients(fused, x, bias, 1))
