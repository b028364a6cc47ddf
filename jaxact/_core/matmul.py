"""JAX's matmuls. `ArrayNamespace` documents those that the composites use."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxact._core import sharding
from shared_kernels.math.scales import apply_scales


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight + bias`, also where explicit mesh axes split the sum."""
    weight = sharding.restrict_reduced_axes(x, weight)
    return plus_bias(jnp.dot(x, weight, out_sharding=sharding.matmul_sharding(x, weight)), bias)


def plus_bias(y: Array, bias: Array | None) -> Array:
    """`y + bias` in the dtype of `y`."""
    return y if bias is None else y + sharding.shard_as_row(y, bias.astype(y.dtype))


def linear_vjp_weight(d_y: Array, x: Array, weight: Array) -> Any:
    return jax.linear_transpose(functools.partial(linear, x), weight)(d_y)[0]


def add_matmul(addend: Array | None, a: Array, b: Array, scale: float) -> Array:
    y = linear(a, b) if scale == 1 else linear(a, b) * scale
    if addend is None:
        return y
    align = sharding.shard_as_row if addend.ndim < y.ndim else sharding.shard_like
    total: Array = y + align(y, addend.astype(y.dtype))
    return total


def sum_outer_products(a: Array, b: Array, dtype: str) -> Array:
    leading = tuple(range(a.ndim - 1))
    out_sharding = sharding.matmul_sharding(jnp.moveaxis(a, -1, 0), b, len(leading))
    return jax.lax.dot_general(
        a,
        b,
        ((leading, leading), ((), ())),
        preferred_element_type=dtype,
        out_sharding=out_sharding,
    )


def matmul_transposed(a: Array, b: Array, bias: Array | None) -> Array:
    return plus_bias(jax.lax.dot_general(a, b, (((1,), (1,)), ((), ()))), bias)


def matmul(a: Array, b: Array, accumulator: Array | None) -> Array:
    y = jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, "float32"))
    return y if accumulator is None else (accumulator.astype(y.dtype) + y).astype(accumulator.dtype)


_MIN_FP8_SIZE = 256
"""The least size of each of a product's three axes. XLA's fp8 product fails on an axis of size 1,
and this leaves room for a mesh to split an axis without reaching that."""


def scaled_matmul(
    a: Array,
    b: Array,
    a_scales: Array,
    b_scales: Array,
    bias: Array | None,
    dtype: str,
    portable: bool,
) -> Array:
    """XLA's fp8 product takes no vector of scales, so they are applied to its result.

    That is exact for powers of two, also after rounding to bfloat16, which has float32's range.
    """
    summed = b.ndim - 1
    dot = functools.partial(
        jax.lax.dot_general,
        dimension_numbers=((range(a.ndim - summed, a.ndim), range(1, b.ndim)), ((), ())),
        out_sharding=sharding.matmul_sharding(a, b.T, summed),
    )

    def fp8_matmul(a: Array, b: Array) -> Array:
        # This algorithm adds in float32, and goes to cuBLAS. Without it, XLA generates fp8 products
        # of its own, which take over a minute to compile.
        algorithm = jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32
        return dot(a, b, precision=algorithm, preferred_element_type=dtype).astype(jnp.float32)

    def bf16_matmul(a: Array, b: Array) -> Array:
        # The first barrier keeps XLA from dropping a rounding that is widened again at once, and
        # the second from turning the product back into one of its own fp8 products.
        a, b = jax.lax.optimization_barrier((a, b))
        a, b = jax.lax.optimization_barrier((a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)))
        return dot(a, b, preferred_element_type=jnp.float32)

    sizes = a_scales.size, b_scales.size, math.prod(b.shape[1:])
    if portable or not all(isinstance(size, int) and size >= _MIN_FP8_SIZE for size in sizes):
        y = bf16_matmul(a, b)
    else:
        y = jax.lax.platform_dependent(a, b, cuda=fp8_matmul, default=bf16_matmul)
    y = apply_scales(y, a_scales[..., None], sharding.shard_as_row(y, b_scales))
    biased: Array = y if bias is None else y + sharding.shard_as_row(y, bias)
    return biased.astype(dtype)


def allows_tf32(dtype: object) -> bool:
    """Whether JAX's own products of this dtype would round their operands to TensorFloat-32."""
    coarse = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32")
    return dtype == jnp.float32 and jax.config.jax_default_matmul_precision in coarse
