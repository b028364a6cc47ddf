"""JAX arrays, as the shared device functions and the portable path see them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact._core import matmul
from shared_kernels.base.arrays import FLOATS, ArrayNamespace, add_namespace, dtype_of


def as_array(name: str, value: Any) -> Array:
    """Accept what `jax.nn` accepts: JAX and NumPy arrays, Python scalars and NNX variables."""
    is_array = isinstance(value, (Array, np.ndarray, np.generic, float, int))
    if not (is_array or hasattr(value, "__jax_array__")):
        raise TypeError(f"{name} must be a JAX array, got {type(value).__name__}")
    if isinstance(value, np.ndarray) and value.dtype == np.int64:
        # Without x64, JAX would wrap an index that is out of range into one that is not.
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
        value = np.clip(value, limits.min, limits.max)
    array = jnp.asarray(value)
    # A weak type would not survive the kernels, and a gradient must have its input's type.
    return array.astype(array.dtype) if dtype_of(array) in FLOATS and array.weak_type else array


def is_weak(value: Any) -> bool:
    """Whether `value` is a Python float, or an array made of nothing else."""
    return type(value) is float or (getattr(value, "weak_type", False) and value.dtype.kind == "f")


@functools.partial(jax.jit, static_argnums=1)  # Philox's ten rounds then share two functions
def _multiply_wide(word: Array, factor: int) -> tuple[Array, Array]:
    # By 16-bit halves: 64-bit integers need x64, and `lax.mulhi` fails on a mesh in JAX 0.10.
    w_low, w_high = word & 0xFFFF, word >> 16
    f_low, f_high = factor & 0xFFFF, factor >> 16
    middle = w_high * f_low + ((w_low * f_low) >> 16)
    carry = (w_low * f_high + (middle & 0xFFFF)) >> 16
    return w_high * f_high + (middle >> 16) + carry, word * np.uint32(factor)


@functools.cache
def _custom_jvp(function: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    derived = jax.custom_jvp(function, nondiff_argnums=(0,))
    derived.defjvp(lambda options, primals, tangents: rule(options, *primals, *tangents))
    return derived


def _scan_rows(
    body: Callable[..., Any], carry: Any, arrays: dict[str, Array], size: int
) -> tuple[Any, list[Any]]:
    chunks = {name: a.reshape(len(a) // size, size, *a.shape[1:]) for name, a in arrays.items()}
    carry, stacked = jax.lax.scan(body, carry, chunks)
    return carry, [{name: jax.lax.collapse(a, 0, 2) for name, a in stacked.items()}]


add_namespace(
    ArrayNamespace(
        # JAX 0.10 hands NumPy arrays to a transform's rules as they are.
        types=(Array, jax.core.Tracer, np.ndarray, np.generic),
        where=jnp.where,
        exp=jnp.exp,
        expm1=jnp.expm1,
        erfc=jax.lax.erfc,
        stack=jnp.stack,
        concatenate=jnp.concatenate,
        broadcast_to=jnp.broadcast_to,
        cast=lambda array, dtype: array.astype(dtype),
        custom_jvp=_custom_jvp,
        arange=lambda n, _: jax.lax.iota(np.uint32, n),
        segment_sum=lambda n, index, terms: jax.ops.segment_sum(terms, index, n),
        take_columns=lambda array, index: jnp.take_along_axis(array, index, -1),
        add_to_columns=jnp.vectorize(lambda a, i, t: a.at[i].add(t), signature="(n),(k),(k)->(n)"),
        multiply_wide=_multiply_wide,
        zeros=lambda shape, dtype, like: jnp.zeros(shape, dtype),
        amax=lambda array: array.max(-1),
        stop_gradient=jax.lax.stop_gradient,
        column_sums=lambda a: a.sum(range(a.ndim - 1), dtype=jnp.promote_types(a.dtype, "float32")),
        matmul=matmul.matmul,
        matmul_transposed=matmul.matmul_transposed,
        scaled_matmul=matmul.scaled_matmul,
        linear=matmul.linear,
        linear_vjp_input=lambda d_y, weight: matmul.linear(d_y, weight.T),
        linear_vjp_weight=matmul.linear_vjp_weight,
        add_matmul=matmul.add_matmul,
        sum_outer_products=matmul.sum_outer_products,
        concatenate_and_cast=lambda groups, dtype: [
            jnp.concatenate(g, dtype=dtype) for g in groups
        ],
        scan_rows=_scan_rows,
        optimization_barrier=jax.lax.optimization_barrier,
        checkpoint=jax.checkpoint,
        elementary=jax.lax,
    )
)
