"""Dropout, alone or after a bias and an activation."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxact._flax.learnable import any_bias_act_dropout
from jaxact.fused import dropout
from jaxact.keys import Key
from shared_kernels.arguments.activation import ActivationLike
from shared_kernels.base.scalars import check_flag, check_probability


def dropout_options(module: Any, deterministic: bool | None, key: Key | None) -> dict[str, Any]:
    """Return `p`, `key` and `broadcast_dims` for one call of `module`.

    `module` has the fields of `nn.Dropout`. A key is drawn only if `key` is None and dropout is on.
    """
    rate = check_probability(module.rate, "rate")
    if rate:
        deterministic = nn.merge_param("deterministic", module.deterministic, deterministic)
        rate = 0.0 if check_flag("deterministic", deterministic) else rate
    if rate and key is None:
        key = 0 if rate == 1 else module.make_rng(module.rng_collection)
    return {"p": rate, "key": key, "broadcast_dims": module.broadcast_dims}


class Dropout(nn.Dropout):
    """A `flax.linen.Dropout` that runs `dropout`, and so stores no mask.

    Unless it is deterministic, it sets each element to 0 with probability `rate` and multiplies the
    others by `1 / (1 - rate)`. In a call, `rng` and `key` mean the same, so pass at most one.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> drop = jaxact.linen.Dropout(0.5, deterministic=False)
        >>> drop.apply({}, jnp.ones(6), key=7)
        Array([0., 2., 2., 0., 2., 0.], dtype=float32)
    """

    @nn.compact
    def __call__(
        self,
        inputs: Array,
        deterministic: bool | None = None,
        rng: Key | None = None,
        *,
        key: Key | None = None,
    ) -> Array:
        if rng is not None and key is not None:
            raise ValueError("rng and key mean the same; pass only one of them")
        return dropout(inputs, **dropout_options(self, deterministic, rng if key is None else key))


class BiasActDropout(nn.Module):
    """A module that holds a bias and runs `bias_act_dropout`.

        y = residual + dropout(activation(inputs + bias))

    Put it after an `nn.Dense` with `use_bias=False`. `inputs`, the optional `residual` and the
    result all have shape `(..., N)`. The parameter `bias` has shape `(N,)` and starts as
    `bias_init` says. With `use_bias=False` there is no bias.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> layer, x = jaxact.linen.BiasActDropout("relu"), jnp.array([[-1.0, 2.0]])
        >>> variables = layer.init(jax.random.key(0), x)
        >>> layer.apply(variables, x, residual=jnp.ones((1, 2)))
        Array([[1., 3.]], dtype=float32)
    """

    activation: ActivationLike = None
    rate: float = 0.0
    broadcast_dims: Sequence[int] = ()
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    use_bias: bool = True
    param_dtype: DTypeLike = jnp.float32
    bias_init: Initializer = nn.initializers.zeros_init()

    @nn.compact
    def __call__(
        self,
        inputs: Array,
        residual: Array | None = None,
        *,
        deterministic: bool | None = None,
        key: Key | None = None,
    ) -> Array:
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, inputs.shape[-1:], self.param_dtype)
        options = dropout_options(self, deterministic, key)
        return any_bias_act_dropout(inputs, bias, self.activation, residual=residual, **options)
