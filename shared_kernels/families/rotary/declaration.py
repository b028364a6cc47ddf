"""The declaration of the family."""

from collections.abc import Collection
from typing import Any

from shared_kernels.arguments import checks
from shared_kernels.base.arrays import Array
from shared_kernels.base.family import Arrays, Axes, Call, Dtypes, Family, Pass, register_op
from shared_kernels.families.rotary import plan, portable
from shared_kernels.families.rotary.options import Options

_TABLES = dict.fromkeys(("cos", "sin"), "rows rotated")
_AXES = Axes({"x": "rows cols", "y": "rows cols", **_TABLES, "weight": "cols"}, ("cols", "rotated"))


def _check_arrays(call: Call, arrays: Arrays) -> Dtypes:
    x = arrays["x"]
    dtype = checks.check_rows(x, arrays.get("weight"), call.options.weight_offset)
    for name in ("cos", "sin"):
        if name not in arrays:
            raise TypeError(f"{name} is None; it must be an array of shape (..., R)")
        checks.check_float(name, arrays[name])
        _check_table(name, arrays[name], x)
    return {"y": dtype}


def _check_table(name: str, table: Array, x: Array) -> None:
    shape, x_shape = tuple(table.shape), tuple(x.shape)
    if not shape or shape[-1] % 2 or shape[-1] > x_shape[-1]:
        raise ValueError(
            f"{name} has shape {shape}; x of shape {x_shape} needs (..., R), with an entry for "
            f"each rotated column and R even and at most {x_shape[-1]}"
        )
    check_broadcast(name, table, x)


def check_broadcast(name: str, table: Array, x: Array) -> None:
    """Check that the leading axes of `table` broadcast to those of `x`."""
    if not can_broadcast(table, x):
        shape, leading = tuple(table.shape), tuple(x.shape[:-1])
        raise ValueError(f"{name} has shape {shape}; it must broadcast to {(*leading, shape[-1])}")


def can_broadcast(table: Any, x: Array) -> bool:
    """Whether `table` is an array whose leading axes broadcast to those of `x`."""
    if not 0 < getattr(table, "ndim", 0) <= x.ndim:
        return False
    pairs = zip(table.shape[:-1], x.shape[x.ndim - table.ndim : -1], strict=True)
    return all(dim == 1 or dim == size for dim, size in pairs)


def _select_saved(call: Call, needs_grad: Collection[str]) -> Collection[str]:
    reads_x = call.options.normed or "cos" in needs_grad or "sin" in needs_grad
    return ("x", "weight", "cos", "sin") if reads_x else ("cos", "sin")


ROTARY = register_op(
    Family(
        name="rotary",
        options=Options,
        axes=lambda options: _AXES,
        check=_check_arrays,
        forward=Pass(plan.plan_pass, portable.run_forward),
        backward=Pass(plan.plan_pass, portable.run_backward),
        save_for_backward=_select_saved,
        portable_gradients=("d_cos", "d_sin"),
        preserves_strides=True,
    )
)
