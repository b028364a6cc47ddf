"""RMSNorm and LayerNorm over the last axis, alone or after the residual sum that feeds them."""

from collections.abc import Sequence

from jax import Array, dtypes
from jax.typing import ArrayLike, DTypeLike

from jaxact._core.dispatch import apply
from jaxact.keys import Key
from shared_kernels.arguments.checks import check_dtype_name
from shared_kernels.base.scalars import REQUIRED
from shared_kernels.families.norm import calls


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = REQUIRED,
    weight_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Array:
    """Divide each row by its root mean square, and multiply it by a weight (RMSNorm).

        y = x / sqrt(mean(x²) + eps) * (weight + weight_offset)

    The mean is taken over the last axis. A NaN spreads through its own row and into the gradient of
    `weight`. The backward pass saves only `x` and `weight`.

    Args:
        x: The input, of shape `(..., N)`. The kernels take N up to 65,536, and a wider array is
            refused on CUDA. If the last axis is split over devices, it is gathered first.
        weight: An array of shape `(N,)`, or None for no factor. Its dtype does not affect the
            result's.
        eps: A Python number, which may be 0. It has no default because the frameworks disagree:
            Flax uses 1e-6, and PyTorch uses 1e-5 for LayerNorm and `2**-23` for RMSNorm.
        weight_offset: A Python number that is added to `weight` in float32, so it needs a `weight`.
            Gemma uses 1.
        dtype: The dtype of the result. The default is that of `x`.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.rms_norm(jnp.array([[1.0, 7.0]]), jnp.ones(2), eps=1e-6)
        Array([[0.19999999, 1.3999999 ]], dtype=float32)
    """
    call = calls.norm_call(False, eps, weight_offset, _name_of(dtype))
    return apply(call, {"x": x, "weight": weight})[0]


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = REQUIRED,
    weight_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Array:
    """Give each row mean 0 and variance 1, and then apply a weight and a bias (LayerNorm).

        y = (x - mean(x)) / sqrt(var(x) + eps) * (weight + weight_offset) + bias

    The mean and the variance are taken over the last axis. The mean is subtracted before squaring,
    so a row of large, close values loses no accuracy. `bias` has shape `(N,)` or is None. The other
    arguments and the result are as for `rms_norm`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.layer_norm(jnp.array([[4096.0, 4097.0, 4098.0]]), eps=1e-5)
        Array([[-1.2247356,  0.       ,  1.2247356]], dtype=float32)
    """
    call = calls.norm_call(True, eps, weight_offset, _name_of(dtype))
    return apply(call, {"x": x, "weight": weight, "bias": bias})[0]


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike | None = None,
    *,
    eps: float = REQUIRED,
    x_bias: ArrayLike | None = None,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    weight_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Add a layer's output to the residual stream and normalise the sum, in one kernel.

        h = residual + dropout(x + x_bias)
        y = rms_norm(h, weight)

    The *residual stream* is the running sum to which each layer of a transformer adds its output.
    The forward pass gives the same bits as `bias_dropout_add` followed by `rms_norm` with the same
    result dtype. The backward pass saves only `h`, `weight` and the key.

    Args:
        x: The layer's output, of shape `(..., N)`.
        residual: The residual stream, of the shape of `x`, or None.
        weight, eps, weight_offset: As for `rms_norm`.
        x_bias: An array of shape `(N,)`, or None.
        p, training, key, broadcast_dims: Dropout, as for `bias_act_dropout`.
        dtype: The dtype of `y`. The default is that of `x`.

    Returns:
        The pair `(y, h)`, both of the shape of `x`. The dtype of `h` is that of `x` promoted with
        that of `residual`. So a float32 stream stays float32 while it feeds 16-bit layers.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x, stream = jnp.array([[1.0, 3.0]]), jnp.array([[0.0, 4.0]])
        >>> y, stream = jaxact.add_rms_norm(x, stream, jnp.ones(2), eps=1e-6)
        >>> y
        Array([[0.19999999, 1.3999999 ]], dtype=float32)
        >>> stream
        Array([[1., 7.]], dtype=float32)
    """
    call = calls.fused_call(False, eps, weight_offset, _name_of(dtype), p, training, broadcast_dims)
    y, h = apply(call, {"x": x, "residual": residual, "weight": weight, "x_bias": x_bias}, key)
    return y, h


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = REQUIRED,
    x_bias: ArrayLike | None = None,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    weight_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Add a layer's output to the residual stream and apply LayerNorm to the sum, in one kernel.

        h = residual + dropout(x + x_bias)
        y = layer_norm(h, weight, bias)

    `bias` belongs to the norm, and has shape `(N,)` or is None. The other arguments and the result
    `(y, h)` are as for `add_rms_norm`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x, stream = jnp.array([[1.0, 3.0]]), jnp.array([[0.0, 4.0]])
        >>> y, h = jaxact.add_layer_norm(x, stream, bias=jnp.full((2,), 10.0), eps=0.0)
        >>> y
        Array([[ 9., 11.]], dtype=float32)
    """
    call = calls.fused_call(True, eps, weight_offset, _name_of(dtype), p, training, broadcast_dims)
    arrays = {"x": x, "residual": residual, "weight": weight, "bias": bias, "x_bias": x_bias}
    y, h = apply(call, arrays, key)
    return y, h


def _name_of(dtype: DTypeLike | None) -> str | None:
    if dtype is None:
        return None
    try:
        return check_dtype_name(dtypes.canonicalize_dtype(dtype).name)
    except TypeError:
        return check_dtype_name(str(dtype))
