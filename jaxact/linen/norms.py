"""RMSNorm and LayerNorm."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.nn.initializers import Initializer

from jaxact._flax.norms import check_defaults, initial_scale, run_norm
from jaxact.keys import Key
from jaxact.linen.dropout import dropout_options

_SUPPORTED_FIELDS = {
    "epsilon", "dtype", "param_dtype", "use_bias", "use_scale", "bias_init", "scale_init",
    "reduction_axes", "feature_axes", "use_fast_variance", "parent", "name",
}  # fmt: skip
"""The fields of Flax's norms that need not keep their defaults."""


class _Norm(nn.Module):
    """The `__call__` that `RMSNorm` and `LayerNorm` share."""

    @nn.compact
    def __call__(
        self,
        x: Array,
        *,
        mask: Array | None = None,
        residual: Array | None = None,
        x_bias: Array | None = None,
        deterministic: bool | None = None,
        key: Key | None = None,
    ) -> Any:
        fields = dataclasses.fields(nn.RMSNorm if isinstance(self, RMSNorm) else nn.LayerNorm)
        check_defaults(self, {f.name: f.default for f in fields if f.name not in _SUPPORTED_FIELDS})

        def get_parameter(name: str, init: Initializer, used: bool) -> Array | None:
            return self.param(name, init, jnp.shape(x)[-1:], self.param_dtype) if used else None

        scale_init = initial_scale(self.scale_init, self.weight_offset)
        parameters: Any = (get_parameter("scale", scale_init, self.use_scale),)
        if isinstance(self, LayerNorm):
            parameters += (get_parameter("bias", self.bias_init, self.use_bias),)
        options = functools.partial(dropout_options, self, deterministic, key)
        return run_norm(self, x, parameters, mask, residual, x_bias, key, options)


class RMSNorm(_Norm, nn.RMSNorm):
    """A `flax.linen.RMSNorm` that runs `rms_norm`, and can also take the residual sum before it.

        y = x / sqrt(mean(x²) + epsilon) * (scale + weight_offset)

    It has the fields and the parameter `scale` of Flax's module, so its checkpoints load. The
    fields that are not listed here mean what they mean in Flax.

    Args:
        dtype: The dtype of `y`. The default is that of the array that is normalised, promoted with
            those of the parameters.
        scale_init: With None, `scale + weight_offset` starts at 1, whatever the offset.
        reduction_axes, feature_axes: Only the last axis is accepted.
        axis_name, axis_index_groups, force_float32_reductions: Only the defaults are accepted.
        use_fast_variance: It has no effect: both values give the numerically stable variance.
        weight_offset: A number that is added to `scale`; Gemma uses 1.
        rate, broadcast_dims, deterministic, rng_collection: The dropout of a call that has a
            `residual`. Other calls drop nothing.

    Call:
        x: The input, of shape `(..., N)`.
        mask: Only None is accepted.
        residual: An array of the shape of `x`. With it, the module runs `add_rms_norm`, and
            normalises `h = residual + dropout(x + x_bias)` in place of `x`.
        x_bias, key: A bias of shape `(N,)` and a dropout key. Both need a `residual`.

    Returns:
        `y`, or the pair `(y, h)` if there is a `residual`.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> norm, x = jaxact.linen.RMSNorm(), jnp.array([[1.0, 3.0]])
        >>> variables = norm.init(jax.random.key(0), x)
        >>> y, h = norm.apply(variables, x, residual=jnp.array([[0.0, 4.0]]))
        >>> y
        Array([[0.19999999, 1.3999999 ]], dtype=float32)
    """

    scale_init: Initializer | None = None  # type: ignore[assignment]
    _: dataclasses.KW_ONLY
    weight_offset: float = 0.0
    rate: float = 0.0
    broadcast_dims: Sequence[int] = ()
    deterministic: bool | None = None
    rng_collection: str = "dropout"


class LayerNorm(_Norm, nn.LayerNorm):
    """A `flax.linen.LayerNorm` that runs `layer_norm`, and can take the residual sum before it.

        y = (x - mean(x)) / sqrt(var(x) + epsilon) * (scale + weight_offset) + bias

    `use_bias` and `bias_init` are Flax's. The other fields, the call and the result are as for
    `jaxact.linen.RMSNorm`. With a `residual` it runs `add_layer_norm`.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> norm, x = jaxact.linen.LayerNorm(), jnp.array([[1.0, 7.0]])
        >>> norm.apply(norm.init(jax.random.key(0), x), x)
        Array([[-0.99999994,  0.99999994]], dtype=float32)
    """

    scale_init: Initializer | None = None  # type: ignore[assignment]
    _: dataclasses.KW_ONLY
    weight_offset: float = 0.0
    rate: float = 0.0
    broadcast_dims: Sequence[int] = ()
    deterministic: bool | None = None
    rng_collection: str = "dropout"
