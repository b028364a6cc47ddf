"""Formulas in the kernels: what they compile to, and the same bits from both packages on a GPU."""

import numpy as np
import pytest

import jaxact
import torchact
from tests.families.test_formula_accuracy import check as check_accuracy
from tests.kernels import test_ptx as ptx
from tests.kernels.test_parity import both
from tests.support import formulas, reference
from tests.support.formulas import (
    AUTOGRAD,
    ORACLES,
    USER_FORMULAS,
    apply_dropout,
    compute_vjp,
    make_parameters,
)
from tests.support.frameworks import Jax, Torch, assert_close, assert_same_bits, normal


def test_ptx_has_nothing_for_ptxas_to_decide():
    f = torchact.formula

    @f.activation
    def mixed(x, a, b):
        return f.where(x > 0, f.log(x) * f.sin(a * x), f.sqrt(x / b))

    function = lambda x, a, b: torchact.bias_act(x, None, mixed, params={"a": a, "b": b})
    forward, backward, sums = ptx.compile_both_passes(
        function, ptx.tensor(999, 768), ptx.tensor(768), ptx.tensor(1).float()
    )
    ptx.check_ptx(forward, 2)
    ptx.check_ptx(backward, 3, bias_gradients=1)
    assert "f64" not in ptx.code(sums)


def test_jax_lowers_to_two_kernels_and_a_sum():
    function = ptx.gradient(lambda x, a: jaxact.xielu(x, a[0], a))
    text = ptx.lower_for_cuda(function, *ptx.arrays((1, 64), (64,)))
    assert text.count("custom_call @triton_kernel_call") == 3


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "kinds", "p"),
    [
        pytest.param("star", (2051, 1408), "bfloat16", "vs", 0.1, marks=pytest.mark.quick),
        ("star", (3, 173, 1000), "float32", "vv", 0.0),
        ("star", (70001, 3), "float32", "ss", 0.0),
        ("snake", (2051, 1408), "float32", "v", 0.1),
        ("snake", (1789, 259), "bfloat16", "v", 0.1),
        ("xielu", (2051, 1408), "float16", "vs", 0.1),
        ("xielu", (1789, 259), "float32", "sv", 0.1),
        ("xielu", (1, 600_000), "float32", "ss", 0.0),
    ],
    ids=str,
)
def test_users_activations_give_the_same_bits(name, shape, dtype, kinds, p):
    params = make_parameters(ORACLES[name], [shape[-1:] if kind == "v" else () for kind in kinds])
    arrays = normal(shape, dtype), normal(shape[-1], seed=1, scale=0.5), params
    dy = (1 + normal(shape, seed=2, scale=0.5)).astype(arrays[0].dtype)
    function = lambda m, x, b, q: m.bias_act_dropout(x, b, USER_FORMULAS[name], p, key=3, params=q)
    results = both(function, *arrays, dy=dy)
    exact = compute_vjp(lambda x, b, q: apply_dropout(ORACLES[name](x + b, **q), p, 3), arrays, dy)
    assert_close(results[:2], exact[:2], 1e-5 if dtype == "float32" else 2**-7)
    assert_close(results[2:], exact[2:])


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_give_the_same_bits(seed):
    oracle = formulas.random_expression(seed, AUTOGRAD)
    ours = torchact.formula.activation(formulas.random_expression(seed, torchact.formula))
    arrays, dy = (
        (normal((65, 136), scale=1), make_parameters(oracle, [(136,), ()])),
        np.ones((65, 136)),
    )
    results = both(lambda m, x, q: ours(x, **q), *arrays, dy=dy)
    assert_close(results, compute_vjp(lambda x, q: oracle(x, **q), arrays, dy), 1e-4)


@pytest.mark.cuda
def test_a_parameters_gradient_does_not_depend_on_the_packing():
    gate, up, dy = (normal((1031, 520), "bfloat16", seed) for seed in range(3))
    params = make_parameters(ORACLES["star"], [(), (520,)])
    function = lambda m, q, *x, **kind: m.gated(
        *x, activation=USER_FORMULAS["star"], params=q, **kind
    )
    pair = Torch("cuda").vjp(function, params, gate, up, dy=dy)
    packed = lambda m, q, x: function(m, q, x, packed="interleaved")
    results = both(packed, params, reference.pack("interleaved", gate, up), dy=dy)
    assert_same_bits(results[:2], pair[:2])


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["snake", "softplus", "laplace"])
def test_built_in_from_jax(name):
    fw = Jax("cuda")
    with fw.device_context():
        check_accuracy(fw, name, {}, "bfloat16", 0)
