"""Users' formulas and learnable parameters, against float64 autograd."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import formulas, reference
from tests.support.formulas import (
    AUTOGRAD,
    ORACLES,
    USER_FORMULAS,
    apply_dropout,
    compute_vjp,
    make_parameters,
)
from tests.support.frameworks import assert_close, assert_same_bits, normal
from torchact import formula


def check(fw, ours, oracle, shape, shapes, p=0.25, tolerance=1e-5):
    arrays = (
        normal(shape, scale=1),
        normal(shape[-1], seed=1, scale=1),
        make_parameters(oracle, shapes),
    )
    dy = 1 + normal(shape, seed=2, scale=0.5)
    function = lambda m, x, b, params: m.bias_act_dropout(x, b, ours, p, key=3, params=params)
    exact = compute_vjp(
        lambda x, b, params: apply_dropout(oracle(x + b, **params), p, 3), arrays, dy
    )
    assert_close(fw.vjp(function, *arrays, dy=dy), exact, tolerance)


@pytest.mark.sampled(jax=3)
@pytest.mark.parametrize(
    ("name", "shape", "shapes", "p"),
    [
        ("star", (2, 97, 72), [(72,), ()], 0.25),
        ("snake", (2, 131), [(131,)], 0.0),
        ("xielu", (5, 131), [(1,), (131,)], 0.0),
    ],
)
def test_users_activations(fw, name, shape, shapes, p):
    check(fw, USER_FORMULAS[name], ORACLES[name], shape, shapes, p)


@pytest.mark.sampled(jax=4, cuda=3)
@pytest.mark.parametrize("seed", range(12))
def test_random_expressions(fw, seed):
    ours = formula.activation(formulas.random_expression(seed, formula))
    shapes = [(8,), ()] if seed % 2 else [(1,), (8,)]
    check(fw, ours, formulas.random_expression(seed, AUTOGRAD), (8, 8), shapes, 0.0, 2e-5)


def test_both_packages_give_the_same_bits(twins):
    arrays = normal((3, 24), "bfloat16"), make_parameters(ORACLES["xielu"], [(), (24,)])
    function = lambda m, x, params: m.bias_act(x, None, USER_FORMULAS["xielu"], params=params)
    assert_same_bits(*(fw.vjp(function, *arrays) for fw in twins))


@pytest.mark.sampled(cpu=2)
@pytest.mark.parametrize(("layout", "after"), [("interleaved", True), ("stacked", False)])
def test_gated(fw, layout, after):
    gate, up, dy = (normal((5, 12), seed=seed) for seed in range(3))
    params = make_parameters(ORACLES["star"], [(12,), (1,)])

    def oracle(gate, up, params):
        value = ORACLES["star"](gate if after else gate.clamp(max=2), **params)
        return apply_dropout(
            (value.clamp(max=2) if after else value) * (up.clamp(-2, 2) + 1), 0.25, 3
        )

    def function(m, x, params):
        options = {"limit": 2, "limit_after": after, "up_offset": 1, "p": 0.25, "key": 3}
        return m.gated(x, activation=USER_FORMULAS["star"], packed=layout, params=params, **options)

    y, d_gate, d_up, d_params = compute_vjp(oracle, (gate, up, params), dy)
    results = fw.vjp(function, reference.pack(layout, gate, up), params, dy=dy)
    assert_close(results, (y, reference.pack(layout, d_gate, d_up), d_params))


def test_act_linear(fw):
    arrays, dy = (normal((5, 8)), normal((8, 8), seed=1), normal(8, seed=2)), normal((5, 8), seed=3)

    def function(m, x, weight, slope):
        weight = weight.T if m.__name__ == "torchact" else weight
        return m.act_linear(x, weight, activation="leaky_relu", params={"negative_slope": slope})

    exact = compute_vjp(lambda x, weight, slope: F.prelu(x, slope) @ weight, arrays, dy)
    assert_close(fw.vjp(function, *arrays, dy=dy), exact)


BUILT_IN = {
    "leaky_relu": lambda x, a: torch.where(x > 0, x, a * x),
    "swish": lambda x, a: x * torch.sigmoid(a * x),
    "smelu": lambda x, a: torch.where(x > a, x, (x + a).relu() ** 2 / (4 * a)),
    "celu": lambda x, a: torch.where(x > 0, x, a * torch.expm1(x / a)),
    "softplus": lambda x, a: torch.log1p(torch.exp(a * x)) / a,
    "hardtanh": lambda x, a: torch.clamp(x, a, torch.ones(())),
    "snake": lambda x, a: x + torch.sin(a * x) ** 2 / a,
}


@pytest.mark.sampled(interpreter=3, cuda=2)
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_activations_take_arrays(pt_all, name):
    arrays, dy = (normal((6, 8)), np.linspace(0.2, 0.9, 8, dtype="f4")), normal((6, 8), seed=1)
    results = pt_all.vjp(lambda m, x, a: getattr(m, name)(x, a), *arrays, dy=dy)
    assert_close(results, compute_vjp(BUILT_IN[name], arrays, dy))


def test_snake_has_its_limit_at_alpha_0(pt_all):
    x = np.float32([-2, 1, 3])
    results = pt_all.vjp(lambda m, x, a: m.snake(x, a), x, np.zeros(3, "f4"))
    assert_close(results, (x, np.ones(3), x * x))


UNTAKEN = {
    "overflow": (
        lambda x: formula.where(x > 0, 0.8 * x * x, 0.8 * (formula.expm1(x) - x)) + 0.5 * x,
        (100.0, 160.5, 1.6),
    ),
    "domain": (lambda x: formula.where(x > 0, formula.sqrt(x), x * x), (-4.0, -8.0, 2.0)),
    "pole": (
        lambda x: formula.where(x != 0, formula.sin(x) / x, 1 - x * x / 6),
        (0.0, 0.0, -1 / 3),
    ),
    "root of a kink": (lambda x: formula.sqrt(2 * formula.relu(x)) + x * x, (-1.0, -2.0, 2.0)),
    "root of two kinks": (
        lambda x: formula.sqrt(formula.relu(x) + formula.relu(x - 1)) + x * x,
        (-1.0, -2.0, 2.0),
    ),
    "root of a choice of kinks": (
        lambda x: formula.sqrt(3 * formula.minimum(formula.relu(x), 1 + 0.1 * x)) + x * x,
        (-1.0, -2.0, 2.0),
    ),
    "power of a kink": (lambda x: formula.maximum(x, 0) ** 0.7 + x * x, (-1.0, -2.0, 2.0)),
}


@pytest.mark.sampled(jax=5, cuda=2)
@pytest.mark.parametrize("case", UNTAKEN)
def test_the_branch_not_taken_leaves_no_nan(fw, case):
    function, (x, slope, curvature) = UNTAKEN[case]
    ours, x = formula.activation(function), np.float32([x])
    assert fw.vjp(lambda m, x: ours(x), x)[1] == pytest.approx(slope)
    assert fw.second_derivative(lambda m, x: ours(x), x) == pytest.approx(curvature)


def test_a_dropped_nan_reaches_no_parameter(fw):
    x = normal((4, 8))
    params = make_parameters(ORACLES["xielu"], [(), (8,)])
    function = lambda m, x, q: m.bias_act_dropout(
        x, None, USER_FORMULAS["xielu"], 0.5, key=1, params=q
    )
    poisoned = np.where(reference.mask(x.shape, 0.5, 1), x, np.float32("nan"))
    assert_close(fw.vjp(function, poisoned, params), fw.vjp(function, x, params), 0)


def test_formulas_that_ignore_an_input(pt_all):
    x, a = normal((3, 4)), np.float32([2])
    for function, expected in [
        (lambda x, a: x, (x, np.ones_like(x), 0 * a)),
        (lambda x, a: a, (0 * x + 2, 0 * x, 6 * a)),
        (lambda x, a: 1.5, (0 * x + 1.5, 0 * x, 0 * a)),
        (lambda x, a: x > a, (1.0 * (x > a), 0 * x, 0 * a)),
    ]:
        assert_close(
            pt_all.vjp(lambda m, *v, f=function: formula.activation(f)(*v), x, a), expected
        )


def test_scalars_and_empty_arrays(host):
    function = lambda m, x, a: m.leaky_relu(x, a)
    assert host.vjp(function, np.array(-2, "f4"), np.array(0.5, "f4")) == (-1, 0.5, -2)
    assert host.vjp(function, np.zeros((0, 3), "f4"), np.array(0.5, "f4"))[2] == 0


def test_first_and_second_derivatives_in_float64():
    tensors = [torch.tensor(normal(s, "float64"), requires_grad=True) for s in ((2, 3), 3, ())]
    assert torch.autograd.gradcheck(USER_FORMULAS["xielu"], tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(USER_FORMULAS["xielu"], tensors)
