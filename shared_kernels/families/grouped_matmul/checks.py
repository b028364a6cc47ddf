"""The checks on the shapes and dtypes of a call's arrays."""

from shared_kernels.arguments.checks import check_float, check_integer
from shared_kernels.base.arrays import Array, dtype_of
from shared_kernels.base.family import Arrays, Call, Dtypes, Shape

LABELS = {"x": "rows", "matrices": "weights"}


def check_arrays(call: Call, arrays: Arrays) -> Dtypes:
    """Check the arrays of `moe.matmul`, and return the dtype of its result."""
    x, sizes = arrays["x"], arrays["group_sizes"]
    dtype = check_float("rows", x)
    if x.ndim != 2:
        raise ValueError(f"rows has shape {tuple(x.shape)}; it must be (R, D)")
    shape = check_stack("weights", arrays["matrices"], call.options.transposed, "rows", dtype)
    if shape[1] != x.shape[1]:
        raise ValueError(
            f"weights has shape {shape}; rows of shape {tuple(x.shape)} need (E, {x.shape[1]}, N)"
        )
    check_integer("group_sizes", sizes)
    if tuple(sizes.shape) != shape[:1]:
        raise ValueError(
            f"group_sizes has shape {tuple(sizes.shape)}; weights of shape {shape} need {shape[:1]}"
        )
    return {"y": dtype}


def check_stack(name: str, matrices: Array, transposed: bool, other: str, dtype: str) -> Shape:
    """Check that `matrices` is a 3-D stack of `dtype`, and return its shape as (E, D, N).

    If `transposed`, it is stored as (E, N, D). Errors call it `name`, and the left operand `other`.
    """
    if check_float(name, matrices) != dtype:
        raise TypeError(f"{name} has dtype {dtype_of(matrices)}; {other} has {dtype}")
    shape = tuple(matrices.shape)
    if len(shape) != 3 or shape[0] == 0:
        raise ValueError(f"{name} has shape {shape}; it must be a stack of one or more matrices")
    return (shape[0], shape[2], shape[1]) if transposed else shape
