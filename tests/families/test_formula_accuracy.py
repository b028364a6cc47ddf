"""The accuracy of the traced built-ins, and of the elementary functions in docs/formulas.md."""

import numpy as np
import pytest
import scipy.special

from shared_kernels.formulas.built_in import TRACED
from tests.families.test_act_accuracy import allowed_error, inputs
from tests.support import reference
from torchact import formula

CASES = [(name, {}) for name in reference.TRACED] + [
    ("celu", {"alpha": 0.3}),
    ("softplus", {"beta": 2.5}),
    ("hardtanh", {"min_val": -0.25, "max_val": 3.0}),
]

# Where the value, and where the slope, is near a zero that terms cancel in.
NEAR_ROOT = {
    "hardswish": lambda x: (False, (x > -2) & (x < -1)),
    "gelu_10": lambda x: (False, (x > -2) & (x < 0)),
    "star_relu": lambda x: ((x > 0.5) & (x < 0.9), False),
    "snake": lambda x: (False, np.sin(2 * x) < -0.5),
    "xielu": lambda x: ((x > -4) & (x < -1.5), (x > -2) & (x < 0)),
}


def within(got, true, bound):
    rounded = true.astype(got.dtype)  # which covers overflow and infinities
    return (got == rounded) | (np.isfinite(true) & (abs(got.astype(np.float64) - true) <= bound))


@np.errstate(all="ignore")
def check(fw, name, parameters, dtype, count):
    x = inputs(dtype, count)
    results = fw.vjp(lambda m, x: getattr(m, name)(x, **parameters), x)
    x = x.astype(np.float64)
    exact = reference.activation(name, x, **parameters)
    flushed = reference.activation(name, np.where(abs(x) < 2.0**-126, 0, x), **parameters)
    for part, near_root in enumerate(NEAR_ROOT.get(name, lambda x: (False, False))(x)):
        got = results[part]
        good = np.isnan(x) & (np.isnan(got.astype(np.float64)) | bool(part))
        for true in (exact[part], flushed[part]):
            good |= within(got, true, allowed_error(true, dtype, near_root))
        worst = np.flatnonzero(~good)[:5]
        assert good.all(), (("value", "slope")[part], x[worst], got[worst], exact[part][worst])


@pytest.mark.parametrize(("name", "parameters"), CASES, ids=str)
def test_built_in(pt_all, name, parameters):
    if pt_all.kernels and pt_all.device == "cpu":  # the interpreter is slow
        check(pt_all, name, parameters, "float32", 2**12)
        return
    check(pt_all, name, parameters, "float32", 2**21 if pt_all.kernels else 2**15)
    for dtype in ("bfloat16", "float16"):
        check(pt_all, name, parameters, dtype, 0)
    if not pt_all.kernels:
        check(pt_all, name, parameters, "float64", 2**12)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", reference.TRACED)
@pytest.mark.parametrize("jx_cpu", ["jax-portable"], indirect=True)
def test_built_in_in_xla(jx_cpu, name):
    check(jx_cpu, name, {}, "float32", 2**15)


def test_every_built_in_has_a_reference():
    assert set(TRACED) == {*reference.ACTIVATIONS, *reference.TRACED, "identity"}


# The truth, and the relative error allowed in units of 1e-7.
ELEMENTARY = {
    "exp": (np.exp, lambda x: 3 + 0.8 * abs(x)),
    "expm1": (np.expm1, lambda x: 8 + 0.8 * np.maximum(x, 0)),
    "log": (np.log, lambda x: 5),
    "log1p": (np.log1p, lambda x: 5),
    "sqrt": (np.sqrt, lambda x: 2),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 2),
    "sin": (np.sin, lambda x: 3 + 2 * (abs(x) >= 2**17) / abs(np.sin(x))),
    "cos": (np.cos, lambda x: 3 + 2 * (abs(x) >= 2**17) / abs(np.cos(x))),
    "erf": (scipy.special.erf, lambda x: 6),
}


@pytest.mark.parametrize("name", ELEMENTARY)
@np.errstate(all="ignore")
def test_elementary_function(pt_kernels, name):
    x = inputs("float32", 2**22 if pt_kernels.device == "cuda" else 2**13)
    x = x[~((abs(x) < 2.0**-125) & (x != 0))]
    ours = formula.activation(lambda x: getattr(formula, name)(x))
    got, (function, allowed) = pt_kernels.run(lambda m, x: ours(x), x), ELEMENTARY[name]
    x = x.astype(np.float64)
    true = function(x)
    good = within(got, true, np.maximum(1e-7 * allowed(x) * abs(true), 2.0**-125))
    good |= np.isnan(true) & np.isnan(got)
    error = (abs(got / true - 1) / allowed(x) * 1e7)[~good]
    assert good.all(), (x[~good][:5], got[~good][:5], true[~good][:5], error.max())


@np.errstate(all="ignore")
def test_powers(pt_all):
    x, a = np.meshgrid(np.float32([-2, -1, 0, 0.3, 1, 7]), np.float32([-3, -0.5, 0, 1, 2, 2.5]))
    got = pt_all.run(lambda m, x, a: formula.activation(lambda x, a: x**a)(x, a), x.T, a[:, 0])
    np.testing.assert_allclose(got, x.T.astype(np.float64) ** a[:, 0], rtol=2e-6)


def test_division(pt_kernels):
    a, b = np.float32(2 ** np.random.default_rng(0).uniform(-60, 60, (2, 4096)))
    got = pt_kernels.run(lambda m, a, b: formula.activation(lambda x, b: x / b)(a, b), a, b)
    np.testing.assert_allclose(got, a.astype(np.float64) / b, rtol=3e-7)
