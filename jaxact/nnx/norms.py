"""RMSNorm and LayerNorm."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array
from jax.nn.initializers import Initializer, zeros
from jax.typing import DTypeLike

from jaxact._flax.norms import check_defaults, initial_scale, run_norm
from jaxact.keys import Key
from jaxact.nnx.dropout import DropoutParent, Rngs, check_rngs

_NO_METADATA: Mapping[str, Any] = MappingProxyType({})
_NORM_DEFAULTS = {
    "axis_name": None,
    "axis_index_groups": None,
    "promote_dtype": dtypes.promote_dtype,
}
"""The options of Flax's norms that must keep their defaults."""


class _Norm(DropoutParent):
    """The `__call__` and the dropout that `RMSNorm` and `LayerNorm` add to Flax's classes."""

    num_features: int
    _parameter_names: tuple[str, ...]

    def __call__(
        self,
        x: Array,
        mask: Array | None = None,
        *,
        residual: Array | None = None,
        x_bias: Array | None = None,
        deterministic: bool | None = None,
        rngs: Rngs | Array | None = None,
        key: Key | None = None,
    ) -> Any:
        check_defaults(self, _NORM_DEFAULTS)
        if jnp.shape(x)[-1:] != (self.num_features,):
            raise ValueError(f"x has shape {jnp.shape(x)}; it must be (..., {self.num_features})")
        variables = (getattr(self, name) for name in self._parameter_names)
        parameters: Any = tuple(None if v is None else v[...] for v in variables)
        options = functools.partial(self._resolve_dropout, deterministic, rngs, key)
        return run_norm(self, x, parameters, mask, residual, x_bias, key, options)


class RMSNorm(_Norm, nnx.RMSNorm):
    """A `flax.nnx.RMSNorm` that runs `rms_norm`, and can also take the residual sum before it.

        y = x / sqrt(mean(x²) + epsilon) * (scale + weight_offset)

    It has the arguments and the parameter `scale` of Flax's module, so its checkpoints load. `x`
    has shape `(..., num_features)`. The added arguments, the refused ones, the call and the result
    are as for `jaxact.linen.RMSNorm`, and `promote_dtype` must keep its default too. Flax's own
    module rounds its input and its parameters to `dtype` first, whereas this one rounds only the
    result.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> from flax import nnx
        >>> norm = jaxact.nnx.RMSNorm(2, rngs=nnx.Rngs(0))
        >>> y, h = norm(jnp.array([[1.0, 3.0]]), residual=jnp.array([[0.0, 4.0]]))
        >>> y
        Array([[0.19999999, 1.3999999 ]], dtype=float32)
    """

    _parameter_names = ("scale",)

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_scale: bool = True,
        scale_init: Initializer | None = None,
        reduction_axes: int | Sequence[int] = -1,
        feature_axes: int | Sequence[int] = -1,
        axis_name: str | None = None,
        axis_index_groups: Any = None,
        use_fast_variance: bool = True,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        scale_metadata: Mapping[str, Any] = _NO_METADATA,
        weight_offset: float = 0.0,
        rate: float = 0.0,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
    ) -> None:
        check_rngs(rngs)
        nnx.RMSNorm.__init__(
            self, num_features, epsilon=epsilon, dtype=dtype, param_dtype=param_dtype,
            use_scale=use_scale, scale_init=initial_scale(scale_init, weight_offset),
            scale_metadata=scale_metadata, reduction_axes=reduction_axes, feature_axes=feature_axes,
            axis_name=axis_name, axis_index_groups=axis_index_groups,
            use_fast_variance=use_fast_variance, promote_dtype=promote_dtype, rngs=rngs,
        )  # fmt: skip
        super().__init__(rate, broadcast_dims, deterministic, rng_collection, rngs)
        self.weight_offset = weight_offset
        check_defaults(self, _NORM_DEFAULTS)


class LayerNorm(_Norm, nnx.LayerNorm):
    """A `flax.nnx.LayerNorm` that runs `layer_norm`, and can also take the residual sum before it.

        y = (x - mean(x)) / sqrt(var(x) + epsilon) * (scale + weight_offset) + bias

    `use_bias`, `bias_init` and `bias_metadata` are Flax's. The other arguments, the call and the
    result are as for `jaxact.nnx.RMSNorm`. With a `residual` it runs `add_layer_norm`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> from flax import nnx
        >>> jaxact.nnx.LayerNorm(2, rngs=nnx.Rngs(0))(jnp.array([[1.0, 7.0]]))
        Array([[-0.99999994,  0.99999994]], dtype=float32)
    """

    _parameter_names = ("scale", "bias")

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = zeros,
        scale_init: Initializer | None = None,
        reduction_axes: int | Sequence[int] = -1,
        feature_axes: int | Sequence[int] = -1,
        axis_name: str | None = None,
        axis_index_groups: Any = None,
        use_fast_variance: bool = True,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Mapping[str, Any] = _NO_METADATA,
        scale_metadata: Mapping[str, Any] = _NO_METADATA,
        weight_offset: float = 0.0,
        rate: float = 0.0,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
    ) -> None:
        check_rngs(rngs)
        nnx.LayerNorm.__init__(
            self, num_features, epsilon=epsilon, dtype=dtype, param_dtype=param_dtype,
            use_bias=use_bias, bias_init=bias_init, bias_metadata=bias_metadata,
            use_scale=use_scale, scale_init=initial_scale(scale_init, weight_offset),
            scale_metadata=scale_metadata, reduction_axes=reduction_axes, feature_axes=feature_axes,
            axis_name=axis_name, axis_index_groups=axis_index_groups,
            use_fast_variance=use_fast_variance, promote_dtype=promote_dtype, rngs=rngs,
        )  # fmt: skip
        super().__init__(rate, broadcast_dims, deterministic, rng_collection, rngs)
        self.weight_offset = weight_offset
        check_defaults(self, _NORM_DEFAULTS)
