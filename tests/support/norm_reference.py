"""The norms in float64, written from their definitions, and the bound on results of sums."""

import ml_dtypes
import numpy as np

from tests.support import reference
from tests.support.frameworks import numpy_dtype


def f64(array, default=0.0):
    return np.asarray(default if array is None else array, np.float64)


def column_sums(array):
    return array.sum(tuple(range(array.ndim - 1)))


def norm(kind, h, weight, bias, dy, eps, weight_offset=0.0):
    """For "rms_norm" or "layer_norm": y, and the gradients of h, weight and bias."""

    def row_mean(array):
        return array.mean(-1, keepdims=True)

    def subtract_mean(array):
        return array - row_mean(array) if kind == "layer_norm" else array

    h, dy = subtract_mean(f64(h)), f64(dy)
    factor = 1.0 if weight is None else f64(weight) + weight_offset
    deviation = np.sqrt(row_mean(h * h) + eps)
    normalized, d_normalized = h / deviation, dy * factor
    dh = subtract_mean(d_normalized - normalized * row_mean(d_normalized * normalized)) / deviation
    return normalized * factor + f64(bias), dh, column_sums(dy * normalized), column_sums(dy)


def residual_sum(x, x_bias, residual, dh, p=0.0, key=None, broadcast_dims=()):
    """h, and the gradients of x, x_bias and residual."""
    return reference.fused(x, x_bias, residual, dh, None, p, key, broadcast_dims)


def assert_within_bound(actual, exact, dtype, name="result"):
    """Half an ulp of `dtype`, plus 1e-5 (1e-12 in float64) of the row's maximum in `exact`."""
    assert (actual.shape, actual.dtype) == (exact.shape, numpy_dtype(dtype)), name
    info = ml_dtypes.finfo(actual.dtype)
    exponent = np.frexp(np.maximum(abs(exact), float(info.tiny)))[1] - 1
    row_max = abs(exact).max(-1, keepdims=True, initial=0)
    bound = np.ldexp(0.5, exponent - info.nmant) + (1e-12 if dtype == "float64" else 1e-5) * row_max
    error = abs(f64(actual) - exact)
    assert (error <= bound).all(), f"{name} is off by {(error / bound).max():.3g} times the bound"
