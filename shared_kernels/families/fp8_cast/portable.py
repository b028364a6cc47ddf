"""Both passes in array operations."""

import math

from shared_kernels.base.arrays import Array, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution.portable import Dropout
from shared_kernels.families.fp8_cast.options import SCALES


def run_forward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    requested, row_axes, results = dict(call.results), call.options.row_axes, {}
    rows = columns = arrays["x"]
    for i in range(row_axes):
        columns = columns.swapaxes(-1 - i, -2 - i)
    for cast, vectors, axes in (("by_row", rows, 1), ("by_col", columns, row_axes)):
        if (scales := SCALES[cast]) in requested:
            results[scales] = _amax_to_scale(_reduce_max(abs(vectors), axes))
        if cast in requested:
            scaled = vectors / arrays[scales][(..., *[None] * axes)]
            results[cast] = _pad_last_axis(scaled, call.options.multiple)
    return results


def _reduce_max(values: Array, axes: int) -> Array:
    """Return the maximum of `values` over its last `axes` axes, or zeros if it is empty."""
    xp = get_namespace(values)
    if 0 in values.shape:
        return xp.zeros(values.shape[:-axes], "float32", values)
    for _ in range(axes):
        values = xp.amax(values)
    return values


def _amax_to_scale(amax: Array) -> Array:
    """Return the smallest power of two that scales `amax` to at most 448, found by bisection.

    The kernel reads it from the exponent's bits. That is unsafe here, since XLA puts the elements
    in the wrong order when it folds a bitcast of a transposed constant.
    """
    xp = get_namespace(amax)
    scale = xp.where(amax < math.inf, 2.0**-126, amax)
    for step in (64, 64, 64, 32, 16, 8, 4, 2, 1):
        candidate = scale * 2.0 ** (step - 1)
        scale = xp.where(amax > 448 * candidate, 2 * candidate, scale)
    return xp.where(scale < math.inf, scale, math.inf)


def _pad_last_axis(vectors: Array, multiple: int) -> Array:
    if multiple == 1:
        return vectors
    xp, (*leading, length) = get_namespace(vectors), vectors.shape
    padding = xp.zeros((*leading, -length % multiple), "float32", vectors)
    return xp.concatenate([vectors, padding], -1)
