"""Bias, activation, dropout and residual in one pass over memory."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._core.dispatch import apply
from jaxact.keys import Key
from shared_kernels.arguments.activation import ActivationLike, resolve_spec
from shared_kernels.arguments.activation_spec import gelu_variant
from shared_kernels.arguments.checks import check_mask_shape
from shared_kernels.families.act.calls import dropout_call, plain_call, with_params
from shared_kernels.families.scaled.calls import with_rows

type Params = Mapping[str, ArrayLike]


def bias_act_dropout(
    x: ArrayLike,
    bias: ArrayLike | None = None,
    activation: ActivationLike = None,
    p: float = 0.0,
    training: bool = True,
    *,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    residual: ArrayLike | None = None,
    params: Params | None = None,
    row_scale: Array | None = None,
    group_sizes: Array | None = None,
) -> Array:
    """Add a bias, apply an activation, apply dropout and add a residual, in one kernel.

        y = residual + dropout(activation(x + bias))

    Every step is optional. Dropout sets each element to 0 with probability `p`, and multiplies the
    others by `1 / (1 - p)`. The pattern of kept elements is the *mask*. A dropped element is 0
    before the residual is added, even if it held NaN, and so is its gradient.

    The mask is never stored, because the backward pass computes it again from the key. Only `x`,
    `bias`, any arrays in `params` and the key are saved for that pass, or only the key if there is
    no activation.

    Args:
        x: The input, of shape `(..., N)`.
        bias: An array of shape `(N,)`, or None.
        activation: None, a name such as `"gelu"`, or anything else that `Activation` lists.
        p: The probability of dropping an element, as a Python number from 0 to 1.
        training: A Python bool. False turns off the dropout and nothing else.
        key: The seed that decides the mask, such as an integer. Equal keys give equal masks, so use
            `fold_in` to make one for each step and layer. With `p=0` or `training=False`, no key is
            needed and none is drawn.
        broadcast_dims: The axes along which the mask repeats. For `x` of shape
            `(batch, sequence, N)`, `(1,)` drops the same columns at every position of a sequence.
        residual: An array of the shape of `x`, or None.
        params: The activation's parameters by name, such as `{"negative_slope": slope}`. A Python
            number is compiled into the kernel. An array of shape `()`, `(1,)` or `(N,)` is read at
            run time and gets a gradient.
        row_scale, group_sizes: A factor for each row, and a separate bias for each group of rows.
            They serve mixtures of experts, and `gated` describes them.

    Returns:
        An array of the shape of `x`. Its dtype is that of `x` promoted with that of `residual`.

    In JAX:
        A call that drops raises `ValueError` if it has no `key`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x, bias = jnp.array([[-2.0, 0.0, 1.0, 2.0]]), jnp.ones(4)
        >>> jaxact.bias_act_dropout(x, bias, "relu")
        Array([[0., 1., 2., 3.]], dtype=float32)
        >>> jaxact.bias_act_dropout(x, bias, "relu", p=0.5, key=7)
        Array([[0., 2., 4., 0.]], dtype=float32)
    """
    spec, arrays = resolve_spec(activation), {"x": x, "bias": bias, "residual": residual}
    if params is not None:
        spec, arrays = with_params(spec, arrays, params)
    call = dropout_call(spec, p, training, broadcast_dims)
    if row_scale is not None or group_sizes is not None:
        call, arrays = with_rows(call, arrays, row_scale, group_sizes)
    return apply(call, arrays, key)[0]


def bias_act(
    x: ArrayLike,
    bias: ArrayLike | None,
    activation: ActivationLike,
    *,
    params: Params | None = None,
) -> Array:
    """Compute `activation(x + bias)` in one kernel.

    `x` has shape `(..., N)`, and `bias` has shape `(N,)` or is None. The result has the shape and
    dtype of `x`. `activation` and `params` are as for `bias_act_dropout`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x, bias = jnp.array([[-3.0, 1.0]]), jnp.ones(2)
        >>> jaxact.bias_act(x, bias, "leaky_relu", params={"negative_slope": 0.25})
        Array([[-0.5,  2. ]], dtype=float32)
    """
    spec, arrays = resolve_spec(activation), {"x": x, "bias": bias}
    if params is not None:
        spec, arrays = with_params(spec, arrays, params)
    return apply(plain_call(*spec), arrays)[0]


def bias_gelu(x: ArrayLike, bias: ArrayLike | None, approximate: bool | str = False) -> Array:
    """Compute `gelu(x + bias, approximate)` in one kernel.

    `x` has shape `(..., N)`, and `bias` has shape `(N,)` or is None. The result has the shape and
    dtype of `x`. Megatron's `bias_gelu` takes the bias first and computes the tanh form, which is
    `approximate=True` here.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.bias_gelu(jnp.array([[-2.0, 1.0]]), jnp.ones(2))
        Array([[-0.15865527,  1.9544997 ]], dtype=float32)
    """
    return apply(plain_call(gelu_variant(approximate)), {"x": x, "bias": bias})[0]


def dropout(
    x: ArrayLike,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
) -> Array:
    """Set each element to 0 with probability `p`, and multiply the others by `1 / (1 - p)`.

    `x` may have any shape, and the result has its shape and dtype. `p=1` drops everything. The
    other arguments are as for `bias_act_dropout`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.dropout(jnp.ones(6), 0.5, key=7)
        Array([0., 2., 2., 0., 2., 0.], dtype=float32)
    """
    return bias_act_dropout(x, None, None, p, training, key=key, broadcast_dims=broadcast_dims)


def bias_dropout(
    x: ArrayLike,
    bias: ArrayLike | None,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
) -> Array:
    """Compute `dropout(x + bias)` in one kernel.

    `x` has shape `(..., N)`, and `bias` has shape `(N,)` or is None. The result has the shape and
    dtype of `x`. The other arguments are as for `bias_act_dropout`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.bias_dropout(jnp.ones((1, 6)), jnp.ones(6), 0.5, key=7)
        Array([[0., 4., 4., 0., 4., 0.]], dtype=float32)
    """
    return bias_act_dropout(x, bias, None, p, training, key=key, broadcast_dims=broadcast_dims)


def bias_dropout_add(
    x: ArrayLike,
    bias: ArrayLike | None,
    residual: ArrayLike | None,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
) -> Array:
    """Compute `residual + dropout(x + bias)` in one kernel.

    `x` and `residual` have shape `(..., N)`, and `bias` has shape `(N,)`. Both `bias` and
    `residual` may be None. The other arguments and the result are as for `bias_act_dropout`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x, bias, residual = jnp.ones((1, 6)), jnp.ones(6), jnp.full((1, 6), 10.0)
        >>> jaxact.bias_dropout_add(x, bias, residual, 0.5, key=7)
        Array([[10., 14., 14., 10., 14., 10.]], dtype=float32)
    """
    return bias_act_dropout(
        x, bias, None, p, training, key=key, broadcast_dims=broadcast_dims, residual=residual
    )


def dropout_mask(shape: Sequence[int], p: float, key: Key | None) -> Array:
    """Return the mask that dropout with this `p` and `key` applies to an array of `shape`.

    The result is a boolean array of that shape, which is True where an element is kept. For a given
    key it is the same in both packages, on every device and in every release.

    Example:
        >>> import jaxact
        >>> jaxact.dropout_mask((6,), 0.5, key=7)
        Array([False,  True,  True, False,  True, False], dtype=bool)
    """
    return dropout(jnp.ones(check_mask_shape(shape), jnp.bfloat16), p, key=key) != 0
