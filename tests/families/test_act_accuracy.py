"""The accuracy table of docs/numerics.md."""

from unittest import mock

import ml_dtypes
import mpmath
import numpy as np
import pytest

from shared_kernels.math.activations import HANDWRITTEN
from tests.support import reference
from tests.support.frameworks import Torch, numpy_dtype
from torchact._core.portable import activations

pytestmark = pytest.mark.slow

CASES = [(name, {}) for name in reference.ACTIVATIONS] + [
    ("swish", {"beta": 1.702}),
    ("swish", {"beta": 0.05}),
    ("swish", {"beta": -3.0}),
    ("swish", {"beta": 0.0}),
    ("smelu", {"beta": 0.75}),
    ("leaky_relu", {"negative_slope": 0.0}),
    ("leaky_relu", {"negative_slope": -0.3}),
]
every_activation = pytest.mark.parametrize(("name", "parameters"), CASES, ids=str)


def inputs(dtype, count):
    if dtype.endswith("16"):
        return np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype))
    random = np.random.default_rng(0)
    everywhere = random.integers(2**32, size=count // 4, dtype=np.uint32).view(np.float32)
    near = [random.uniform(-reach, reach, count // 4) for reach in (4, 14, 110)]
    special = [0, -0.0, np.inf, -np.inf, np.nan, 3.4e38, -3.4e38]
    with np.errstate(invalid="ignore"):
        return np.concatenate([everywhere, *near, special]).astype(dtype)


def allowed_error(true, dtype, near_root):
    size = np.abs(true)
    if dtype.endswith("16"):
        info = ml_dtypes.finfo(numpy_dtype(dtype))
        binade = 2 ** np.floor(np.log2(np.maximum(size, float(info.tiny))))
        bound, absolute = binade * float(info.eps), 1e-5
    elif dtype == "float32":
        bound, absolute = size * np.where(size < 0.01, 5e-5, 2e-6), 1e-6
    else:
        bound, absolute = size * 1e-12, 1e-15
    return np.maximum(np.maximum(bound, absolute * near_root), 2.0**-100)


@np.errstate(all="ignore")
def check(fw, name, parameters, dtype, count):
    x = inputs(dtype, count)
    results = fw.vjp(lambda m, x: getattr(m, name)(x, **parameters), x)
    x = x.astype(np.float64)
    z = x * parameters.get("beta", 1) if name == "swish" else x
    exact = reference.activation(name, x, **parameters)
    flushed = reference.activation(name, np.where(abs(x) < 2.0**-126, 0, x), **parameters)
    linear = (name.endswith("relu") and name != "squared_relu") or parameters.get("beta") == 0

    for part, (got, near_root) in enumerate(zip(results, (False, (z > -2) & (z < 0)), strict=True)):
        assert got.dtype == numpy_dtype(dtype)
        good = np.isnan(x) & (np.isnan(got.astype(np.float64)) | bool(part and linear))
        for true in (exact[part], flushed[part]):
            error = abs(got.astype(np.float64) - true)
            good |= np.isfinite(true) & (error <= allowed_error(true, dtype, near_root))
            good |= got == true.astype(got.dtype)  # overflow and infinities
            if np.isinf(x).any():
                assert (got == true.astype(got.dtype))[np.isinf(x)].all(), "limits are exact"
        worst = np.flatnonzero(~good)[:5]
        assert good.all(), (("value", "slope")[part], x[worst], got[worst], exact[part][worst])


@every_activation
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.sampled(jax=2, interpreter=3, cuda=2)
@pytest.mark.optimised
def test_table(fw, name, parameters, dtype):
    check(fw, name, parameters, dtype, 2**21 if fw.device == "cuda" else 2**16)


@every_activation
def test_table_in_float64(host, name, parameters):
    with host.x64():
        check(host, name, parameters, "float64", 2**14)


@pytest.mark.parametrize("by_erfc", [False, True])
def test_both_forms_of_gelu_on_a_cpu(by_erfc):
    with mock.patch.object(activations, "_has_fast_erfc", return_value=by_erfc) as asked:
        check(Torch("cpu"), "gelu", {}, "float32", 2**20)
    assert asked.called


def test_every_formula_has_a_reference():
    assert set(HANDWRITTEN) == {*reference.ACTIVATIONS, "identity"}


DEFINITIONS = {
    "gelu": lambda x: x * mpmath.ncdf(x),
    "gelu_tanh": lambda x: (
        x / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)))
    ),
    "quick_gelu": lambda x: x / (1 + mpmath.exp(-mpmath.mpf("1.702") * x)),
    "silu": lambda x: x / (1 + mpmath.exp(-x)),
    "mish": lambda x: x * mpmath.tanh(mpmath.log(1 + mpmath.exp(x))),
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "tanh": mpmath.tanh,
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_reference_against_the_definition_in_80_digits(name):
    x = [-9.0, -4.5, -2.25, -0.125, 1e-9, 0.5, 3.0, 20.0]
    with mpmath.workdps(80):
        true = [
            [float(mpmath.diff(DEFINITIONS[name], mpmath.mpf(v), n)) for v in x] for n in (0, 1)
        ]
    np.testing.assert_allclose(reference.activation(name, x), true, rtol=1e-13)


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.sampled(jax=2, cuda=2)
def test_second_derivative(fw, name):
    x = np.array([-30, -3, -0.5, -0.0, 0, 0.5, 3, 30], np.float32)
    with mpmath.workdps(40):
        true = [float(mpmath.diff(DEFINITIONS[name], float(v), 2)) for v in x]
    got = fw.second_derivative(lambda m, x: getattr(m, name)(x), x)
    np.testing.assert_allclose(got, true, rtol=1e-5, atol=1e-6)
