"""The framework's array operations that the portable path and the composites call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

type Array = Any
"""A JAX array, a PyTorch tensor or, inside a kernel, a Triton tensor."""

FLOATS = ("float16", "bfloat16", "float32", "float64")


def _scan_rows(
    body: Callable[..., Any], carry: Any, arrays: dict[str, Array], size: int
) -> tuple[Any, list[Any]]:
    """Run `carry, part = body(carry, chunk)` on each chunk of `size` rows of `arrays`.

    Returns the last carry, and the parts, which are to be concatenated along their rows.
    """
    parts = []
    for start in range(0, next(iter(arrays.values())).shape[0], size):
        carry, part = body(carry, {name: a[start : start + size] for name, a in arrays.items()})
        parts.append(part)
    return carry, parts


@dataclass(frozen=True)
class ArrayNamespace:
    """The operations whose API differs between JAX and PyTorch. Dtypes are names: "bfloat16"."""

    types: tuple[type, ...]
    where: Callable[[Array, Array, Array], Array]
    exp: Callable[[Array], Array]
    expm1: Callable[[Array], Array]
    erfc: Callable[[Array], Array]
    stack: Callable[[Sequence[Array], int], Array]
    concatenate: Callable[[Sequence[Array], int], Array]
    broadcast_to: Callable[[Array, Sequence[int]], Array]
    cast: Callable[[Array, str], Array]
    custom_jvp: Callable[[Callable[..., Any], Callable[..., Any]], Callable[..., Any]]
    """`custom_jvp(f, jvp)` is `f(options, *arrays)`, with `jvp(options, *arrays, *tangents)` for
    its value and tangent if the framework differentiates a portable forward pass."""
    arange: Callable[[int, Array], Array]
    """`arange(n, like)` is 0, 1, ..., n - 1 as 32-bit words, on the device of `like`."""
    segment_sum: Callable[[int, Array, Array], Array]
    """`segment_sum(n, index, terms)` has n rows. Row i is the sum of the terms with index i."""
    take_columns: Callable[[Array, Array], Array]
    """`take_columns(array, index)` gathers along the last axis, with an `index` for each row."""
    add_to_columns: Callable[[Array, Array, Array], Array]
    """`add_to_columns(array, index, terms)` is `array` with `terms` added at those elements."""
    multiply_wide: Callable[[Array, int], tuple[Array, Array]]
    """The high and low words of an unsigned 32 × 32-bit product."""
    zeros: Callable[[Sequence[int], str, Array], Array]
    """`zeros(shape, dtype, like)`, on the device of `like`."""
    amax: Callable[[Array], Array]
    """`amax(array)` is the maximum along the last axis."""
    stop_gradient: Callable[[Array], Array]
    column_sums: Callable[[Array], Array]
    """`column_sums(array)` is the sum over the rows, in at least float32."""
    matmul: Callable[[Array, Array, Array | None], Array]
    """`matmul(a, b, accumulator)` is `a · b` in at least float32. With an `accumulator`, which it
    may overwrite, it is `accumulator + a · b` in the dtype of `accumulator`."""
    matmul_transposed: Callable[[Array, Array, Array | None], Array]
    """`matmul_transposed(a, b, bias)` is `a · bᵀ + bias` for two matrices, in the dtype of `a`."""
    scaled_matmul: Callable[[Array, Array, Array, Array, Array | None, str, bool], Array]
    """`scaled_matmul(a, b, a_scales, b_scales, bias, dtype, portable)` is `a · bᵀ + bias` in
    `dtype`, for fp8 operands whose rows are to be multiplied by their scales. The sum runs over the
    axes that the scales lack."""
    linear: Callable[[Array, Array, Array | None], Array]
    """`linear(x, weight, bias)` is the framework's linear layer, with its weight layout."""
    linear_vjp_input: Callable[[Array, Array], Array]
    """`linear_vjp_input(d_y, weight)` is the gradient of `x` in `linear`."""
    linear_vjp_weight: Callable[[Array, Array, Array], Array]
    """`linear_vjp_weight(d_y, x, weight)` is the gradient of `weight` in `linear`."""
    add_matmul: Callable[[Array | None, Array, Array, float], Array]
    """`add_matmul(addend, a, b, scale)` is `addend + scale · a · b` in the dtype of `a`, which may
    have several leading axes. `addend` is None, a bias, or an array that it may overwrite."""
    sum_outer_products: Callable[[Array, Array, str], Array]
    """`sum_outer_products(a, b, dtype)` is `aᵀ · b` in `dtype`, summed over all leading axes."""
    concatenate_and_cast: Callable[[Sequence[Sequence[Array]], str], list[Array]]
    """`concatenate_and_cast(groups, dtype)` joins each group's matrices by rows, in `dtype`."""
    prefers_native_elementwise: Callable[[Array], bool] = lambda array: True
    """Whether the framework's elementwise operations on an array cost less than a kernel."""
    nonzero: Callable[[Array], Array | None] = lambda mask: None
    """The indices at which a mask is true, or None where no shape may depend on a value."""
    scan_rows: Callable[..., tuple[Any, list[Any]]] = _scan_rows
    """`_scan_rows`, as a loop in the compiled program if the framework has one."""
    optimization_barrier: Callable[[Any], Any] = lambda arrays: arrays
    """Returns `arrays`, and keeps a compiler from using any before all have been computed."""
    checkpoint: Callable[[Any], Any] = lambda function: function
    """Wraps `function` so that the framework's autodiff saves only its inputs."""
    elementary: Any = None
    """The module that has `log`, `log1p`, `sqrt`, `rsqrt`, `sin`, `cos` and `erf`."""
    check_indices: Callable[[Array, Array, str], Array] | None = None
    """`check_indices(indices, clamped, message)` stops the program unless the two arrays are equal,
    and returns their value. It is None in JAX, which cannot raise under `jit`."""
    fma: Callable[[Array, Any, Any], Array] = lambda a, b, c: a * b + c
    absolute: Callable[[Array], Array] | None = None
    clamp_max: Callable[[Array, float], Array] | None = None
    clamp_min: Callable[[Array, float], Array] | None = None
    full_like: Callable[[Array, float], Array] | None = None
    """Faster overrides of these four primitives, for arrays that are never differentiated."""
    is_active: Callable[[], bool] = lambda: True
    """Whether `get_namespace` may return this namespace at the moment."""


_NAMESPACES: list[ArrayNamespace] = []


def add_namespace(namespace: ArrayNamespace, first: bool = False) -> None:
    """Register `namespace` for its array types. With `first`, it takes precedence over others."""
    _NAMESPACES.insert(0 if first else len(_NAMESPACES), namespace)


def get_namespace(array: Array) -> ArrayNamespace:
    """Return the operations of the framework that owns `array`."""
    for namespace in _NAMESPACES:
        if isinstance(array, namespace.types) and namespace.is_active():
            return namespace
    raise TypeError(f"no array library is registered for {type(array).__name__}")


def dtype_of(array: Array) -> str:
    """Return the name of the dtype of `array`, such as "float32"."""
    return str(array.dtype).removeprefix("torch.")


def as_matrix(array: Array) -> Array:
    """Flatten the leading axes of `array`. Unlike `reshape(-1, N)`, it works for an N of 0."""
    *leading, width = array.shape
    return array if len(leading) == 1 else array.reshape(math.prod(leading), width)


type NativeOp = Callable[..., Any]

NATIVE_OP_FINDERS: list[Callable[[str, Array], NativeOp | None]] = []
"""The lookup functions that `find_native_op` tries in order. A package appends its own."""


def find_native_op(name: str, like: Array) -> NativeOp | None:
    """Return the framework's version of the operation `name` for arrays like `like`, or None."""
    for find in NATIVE_OP_FINDERS:
        if (native_op := find(name, like)) is not None:
            return native_op
    return None
