"""Linear layers whose matmuls run in 8 bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact._core import composites, dispatch, sharding
from jaxact._core.arrays import as_array
from jaxact._core.interception import check_no_qwix_rule
from shared_kernels.base.family import Call
from shared_kernels.composites.fp8_linear import FP8_LINEAR, Options

_AxisPairs = tuple[Sequence[int], Sequence[int]]


def fp8_linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """Apply a linear layer whose three matmuls run on 8-bit operands.

        y = x @ weight + bias      # with weight.T in PyTorch

    Before each matmul, forward and backward, both operands are rounded to float8 e4m3. Each of
    their vectors along the summed axis is first divided by a *scale*: the least power of two that
    brings it within ±448. The scales come from the values at hand, so there is no state. A matmul
    of normal random numbers is then about 4% off. [Train in fp8](fp8.md) says when that pays.

    Results and gradients have the dtype of `x`, and the backward pass saves `x` in 8 bits. The
    gradient of `bias` is summed without rounding. A vector with a NaN or an infinity gives no
    finite result. There are no second derivatives and no forward mode.

    On a GPU it needs bfloat16 and sm_89 or later, and raises otherwise. The portable path makes the
    same casts on any device, and also takes float16 and float32.

    Args:
        x: The input, of shape `(..., K)`.
        weight: The matrix, in the dtype of `x`, laid out as in the framework's linear layers:
            `(K, N)` in JAX and `(N, K)` in PyTorch.
        bias: An array of shape `(N,)`, or None.

    Returns:
        An array of shape `(..., N)`.

    Example:
        >>> import jax.numpy as jnp, jaxact
        >>> x = jnp.array([[17.0, 2.0]], jnp.bfloat16)  # in 8 bits, 17 becomes 16
        >>> jaxact.fp8_linear(x, jnp.ones((2, 1), jnp.bfloat16))
        Array([[18]], dtype=bfloat16)
    """
    check_no_qwix_rule("fp8_linear")
    inputs = {"x": x, "weight": as_array("weight", weight), "bias": bias}
    call, arrays = dispatch.prepare_call(Call(FP8_LINEAR, Options(input_axis=0)), inputs, None)
    if arrays["x"].ndim == 1:
        return fp8_linear(arrays["x"][None], weight, bias)[0]
    y: Array = composites.apply(call, arrays)[0]
    return y


def fp8_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: tuple[_AxisPairs, _AxisPairs],
    precision: None = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Compute `jax.lax.dot_general` as `fp8_linear` does, for a Flax layer's `dot_general=`.

    It serves `Dense` and `DenseGeneral` of Linen, and `Linear` and `LinearGeneral` of NNX. Their
    parameters stay as they are. Give the layer `dtype=jnp.bfloat16`. Under `jit`, layers that read
    the same input share its cast.

    Args:
        lhs: The layer's input.
        rhs: Its kernel, in the same dtype.
        dimension_numbers: The summed axes and the batch axes, as for `jax.lax.dot_general`.
        precision: It must be None, since an 8-bit matmul has no precision to choose.
        preferred_element_type: None, or the dtype of the operands.
        out_sharding: The sharding of the result on explicit mesh axes, or None.

    Returns:
        An array with the batch axes, the other axes of `lhs`, and then those of `rhs`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxact
        >>> from flax import linen as nn
        >>> layer = nn.Dense(32, dtype=jnp.bfloat16, dot_general=jaxact.fp8_dot_general)
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((4, 16)))
        >>> y.shape, y.dtype
        ((4, 32), dtype(bfloat16))
    """
    check_no_qwix_rule("fp8_dot_general")
    lhs, rhs = as_array("lhs", lhs), as_array("rhs", rhs)
    if precision is not None:
        raise ValueError(f"precision is {precision}, but fp8 matmuls have none to choose")
    if preferred_element_type is not None and jnp.dtype(preferred_element_type) != lhs.dtype:
        raise ValueError(
            f"preferred_element_type is {jnp.dtype(preferred_element_type)}; it must be None or "
            f"the dtype of the operands, {lhs.dtype}"
        )
    shapes = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (lhs, rhs))
    jax.eval_shape(lambda a, b: jax.lax.dot_general(a, b, dimension_numbers), *shapes)  # its checks
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    summed, batch = len(left_summed), len(left_batch)

    def run_matmul(x: Array, weight: Array) -> Array:
        rows = sharding.merge_axes(x, *[1] * (x.ndim - summed), summed)
        y = fp8_linear(rows, sharding.merge_axes(weight, summed, weight.ndim - summed))
        shape = *y.shape[:-1], *weight.shape[summed:]
        return jax.lax.reshape(y, shape, out_sharding=sharding.matmul_sharding(x, weight, summed))

    batched = run_matmul
    for _ in range(batch):
        batched = jax.vmap(batched)
    y = batched(
        jnp.moveaxis(lhs, (*left_batch, *left_summed), (*range(batch), *range(-summed, 0))),
        jnp.moveaxis(rhs, (*right_batch, *right_summed), range(batch + summed)),
    )
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
