"""Shape and dtype checks that several families share. `name` is the array's name in errors."""

from typing import Any

from shared_kernels.base.arrays import FLOATS, Array, dtype_of
from shared_kernels.base.family import Call, Shape

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")


def check_dtype(name: str, array: Array, allowed: tuple[str, ...]) -> str:
    """Check that the dtype of `array` is in `allowed`, and return that dtype."""
    if (dtype := dtype_of(array)) not in allowed:
        raise TypeError(f"{name} has dtype {dtype}; it must be one of {', '.join(allowed)}")
    return dtype


def check_float(name: str, array: Array) -> str:
    """Check that `array` has a floating-point dtype, and return that dtype."""
    return check_dtype(name, array, FLOATS)


def check_integer(name: str, array: Array) -> None:
    """Check that `array` has an integer dtype, as indices and counts need."""
    check_dtype(name, array, _INTEGERS)


def promote_dtypes(name: str, array: Array, main_name: str, main: Array) -> str:
    """Check that `array` has the shape of `main`, and return the promoted dtype of the two."""
    dtype, other = check_float(main_name, main), check_float(name, array)
    if array.shape != main.shape:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; "
            f"it must have the shape of {main_name}, {tuple(main.shape)}"
        )
    return dtype if dtype == other else "float64" if "float64" in (dtype, other) else "float32"


def check_vector(name: str, array: Array, main_name: str, main: Array, trailing: int = 1) -> None:
    """Check that `array` is floating-point and has the last `trailing` axes of `main` as shape."""
    check_float(name, array)
    shape, main_shape = tuple(array.shape), tuple(main.shape)
    expected = main_shape[-trailing:] or (1,)
    if shape != expected:
        hint = ""
        if name == "bias" and len(shape) > 1 and main_shape == shape[-1:]:
            hint = ". The arguments look swapped: the order is (x, bias), not Megatron's (bias, x)"
        message = f"{name} has shape {shape}; {main_name} of shape {main_shape} needs {expected}"
        raise ValueError(message + hint)


def check_rows(x: Array, weight: Array | None, weight_offset: float) -> str:
    """Check the input `x` of a row-wise operation and its `weight`, and return the dtype of `x`."""
    dtype = check_float("x", x)
    if x.ndim == 0:
        raise ValueError("x has shape (); it needs at least one axis")
    if weight is not None:
        check_vector("weight", weight, "x", x)
    elif weight_offset:
        raise ValueError(f"weight_offset is {weight_offset}, but there is no weight to add it to")
    return dtype


def check_dtype_name(dtype: str) -> str:
    """Check that `dtype`, the name of a `dtype=` argument, is in `FLOATS`, and return it."""
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}; it must be None or one of {', '.join(FLOATS)}")
    return dtype


def check_mask_axes(call: Call, shape: Shape) -> None:
    """Check that each of `call.broadcast_dims` is an axis of a result of `shape`."""
    rank = max(len(shape), 1)
    for axis in call.broadcast_dims:
        if not -rank <= axis < rank:
            raise ValueError(f"broadcast_dims has axis {axis}, but the result has shape {shape}")


def check_mask_shape(shape: Any) -> Shape:
    """Check the `shape` argument of `dropout_mask`, and return it as a tuple."""
    shape = shape.tolist() if hasattr(shape, "tolist") else shape
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if any(isinstance(size, bool) or not hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"shape must be a tuple of integers, got {shape!r}")
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must have no negative size, got {shape!r}")
    return sizes
