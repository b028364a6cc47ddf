"""Runs a family's portable implementation: plain array operations, for either framework.

The framework also differentiates it for forward mode and for second derivatives. It is elementwise
along "rows": an input that lacks those axes arrives with axes of size 1 in their place, and a
result that lacks them, such as a bias gradient, is returned as the terms of its sum.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from shared_kernels.base.arrays import FLOATS, Array, dtype_of, get_namespace
from shared_kernels.base.family import MASK_AXES, Arrays, Call, Shape, get_pass
from shared_kernels.base.geometry import Geometry, get_geometry
from shared_kernels.execution.composite import is_composite, run_composite
from shared_kernels.random import dropout


class Dropout(NamedTuple):
    """A call's dropout mask `keep` and probability `p`. It is a no-op if `keep` is None.

    A portable pass calls `apply_mask` before its arithmetic too, or a dropped NaN would come back
    in a second derivative as 0 × NaN.
    """

    keep: Array | None
    p: float

    def apply_mask(self, array: Array) -> Array:
        return array if self.keep is None else get_namespace(array).where(self.keep, array, 0.0)

    def apply_scale(self, array: Array) -> Array:
        return array if self.keep is None else array * dropout.keep_scale(self.p)


def is_required(call: Call, arrays: Arrays) -> bool:
    """Whether `call` needs the portable path even on a GPU: on request, if empty, or in float64."""
    for array in arrays.values():
        if 0 in array.shape or dtype_of(array) == "float64":
            return True
    return call.portable or "float64" in dict(call.results).values()


def compute_dtype(call: Call, arrays: Arrays) -> str:
    """Return "float64" if one of `arrays` or `call.results` has that dtype, and else "float32"."""
    dtypes = [*map(dtype_of, arrays.values()), *(dtype for _, dtype in call.results)]
    return "float64" if "float64" in dtypes else "float32"


def run_portable(call: Call, arrays: Arrays) -> Arrays:
    """Run `call` on `arrays` in array operations, and return its results in their dtypes."""
    if is_composite(call):
        return run_composite(run_portable, call, arrays)
    xp, geometry = get_namespace(next(iter(arrays.values()))), get_geometry(call, arrays)
    dtype, batch = compute_dtype(call, arrays), call.batch_dims

    def upcast_input(name: str, array: Array) -> Array:
        array = xp.cast(array, dtype) if dtype_of(array) in FLOATS else array
        return pad_rank(geometry, name, array)

    def reduce_result(name: str, terms: Array) -> Array:
        shape, missing = geometry.shapes[name], len(geometry.rows) - geometry.row_ranks[name]
        rows = range(batch, batch + len(geometry.rows))
        summed = [i for i in rows if i < batch + missing or terms.shape[i] != shape[i - missing]]
        total = terms.sum(tuple(summed)) if summed else terms
        return total if tuple(total.shape) == shape else total.reshape(shape)

    inputs = {name: upcast_input(name, a) for name, a in arrays.items() if name not in MASK_AXES}
    drop = Dropout(compute_mask(call, geometry.mask_shape(), arrays) if call.p else None, call.p)
    results = get_pass(call).portable(call, inputs, drop)
    return {n: xp.cast(reduce_result(n, results[n]), out_dtype) for n, out_dtype in call.results}


def pad_rank(geometry: Geometry, name: str, array: Array) -> Array:
    """Return `array`, the input `name`, with an axis of size 1 for each row axis that it lacks."""
    missing = len(geometry.rows) - geometry.row_ranks[name]
    return array[(slice(None),) * len(geometry.batch) + (None,) * missing] if missing else array


def compute_mask(
    call: Call, shape: Shape, arrays: Arrays, compare: Any = dropout.compare_draws
) -> Array:
    """Return the dropout keep mask for an array of `shape`, or for the rows in "row_ids"."""
    key = arrays["key"]
    rows = arrays["row_ids"] if "row_ids" in arrays else dropout.row_positions(call, shape, key)
    if dropout.shares_columns(call, len(shape)):
        return dropout.keep_mask(key, rows, None, 1, call.p, compare)
    return dropout.keep_mask(key, rows, arrays.get("col_ids"), shape[-1], call.p, compare)


def maybe_add(array: Array, other: Array | None) -> Array:
    """Return `array + other`, or `array` if `other` is None."""
    return array if other is None else array + other
