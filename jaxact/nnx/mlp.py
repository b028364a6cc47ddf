"""Feed-forward blocks."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array
from jax.lax import PrecisionLike
from jax.nn.initializers import Initializer, lecun_normal, zeros
from jax.typing import DTypeLike

from jaxact._flax.mlp import DenseParams, FlaxApi, Layer, layer_options, run_mlp
from jaxact.keys import Key
from jaxact.nnx.dropout import Dropout, DropoutParent, Rngs, dropout_options
from shared_kernels.arguments.activation import ActivationLike, resolve_gating
from shared_kernels.base import scalars
from shared_kernels.base.scalars import check_flag

_LECUN_NORMAL = lecun_normal()
_LINEAR_CALL = nnx.Linear.__call__


def feed_forward(
    inputs: Array,
    up_proj: Layer,
    down_proj: Layer,
    activation: ActivationLike,
    *,
    gate_proj: Layer | None = None,
    dropout: nnx.Dropout | None = None,
    deterministic: bool | None = None,
    rngs: Rngs | Array | None = None,
    key: Key | None = None,
    fuse_layers: bool = False,
    out_sharding: Any = None,
) -> Array:
    """Run a feed-forward block from the layers that you already have, and fuse what lies between.

        y = down_proj(dropout(activation(up_proj(inputs))))
        y = down_proj(dropout(activation(gate_proj(inputs)) * up_proj(inputs)))      # gated

    This is `jaxact.linen.feed_forward` for NNX layers, with the same shapes. Only the arguments
    below differ.

    Args:
        dropout: Flax's `nnx.Dropout` or `jaxact.nnx.Dropout`, which gives the rate and the keys, or
            None.
        deterministic, rngs, key: These apply to `dropout`. A `key` without a `dropout` is refused.
        fuse_layers: If True, the parameters of each plain `nnx.Linear` are used without calling it,
            with the same gain and the same risk as in Linen. A layer is still called if it is of
            another class, such as `nnx.LoRALinear`, if its class's `__call__` has been replaced, or
            if it has its own `precision`, `dot_general`, `promote_dtype` or
            `preferred_element_type`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> up, down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)
        >>> jaxact.nnx.feed_forward(jnp.ones((2, 8)), up, down, "gelu_tanh").shape
        (2, 8)
    """
    options: dict[str, Any] = {}
    if dropout is not None:
        if type(dropout) not in (nnx.Dropout, Dropout):
            raise TypeError(f"dropout must be an nnx.Dropout or None, got {type(dropout).__name__}")
        options = dropout_options(dropout, deterministic, rngs, key)
    elif key is not None:
        raise ValueError("key is given, but there is no dropout; pass an nnx.Dropout")
    layers = gate_proj, up_proj, down_proj
    return run_mlp(_NNX, inputs, layers, activation, options, fuse_layers, out_sharding)


class MLP(DropoutParent):
    """A transformer's feed-forward block, with or without gating.

        y = down_proj(dropout(activation(up_proj(x))))
        y = down_proj(dropout(activation(gate_proj(x)) * up_proj(x)))      # gated

    It runs `jaxact.nnx.feed_forward` on its own `nnx.Linear` layers `gate_proj`, `up_proj` and
    `down_proj`, any of which you may replace or wrap later. The input has shape
    `(..., in_features)`. The result has shape `(..., out_features)`, which by default is the same.

    The other arguments are as for `jaxact.linen.MLP`. A `kernel_metadata` among the options of one
    layer is used as it is.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> from flax import nnx
        >>> mlp = jaxact.nnx.MLP(8, 16, "swiglu", rngs=nnx.Rngs(0))
        >>> mlp(jnp.ones((2, 8))).shape
        (2, 8)
    """

    fuse_layers = False  # for pickles that lack it

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        activation: ActivationLike = "gelu",
        rate: float = 0.0,
        *,
        out_features: int | None = None,
        gated: bool = False,
        use_bias: bool = True,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        bias_init: Initializer = zeros,
        precision: PrecisionLike = None,
        dot_general: Callable[..., Array] | None = None,
        gate_options: Mapping[str, Any] | None = None,
        up_options: Mapping[str, Any] | None = None,
        down_options: Mapping[str, Any] | None = None,
        fuse_layers: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        width = out = scalars.check_size("in_features", in_features)
        hidden = scalars.check_size("hidden_features", hidden_features)
        if out_features is not None:
            out = scalars.check_size("out_features", out_features, 1)
        super().__init__(rate, broadcast_dims, deterministic, rng_collection, rngs)
        self.activation, gated = resolve_gating(activation, gated)
        self.dtype, self.fuse_layers = dtype, check_flag("fuse_layers", fuse_layers)
        shared = {
            "use_bias": use_bias, "dtype": dtype, "param_dtype": param_dtype,
            "kernel_init": kernel_init, "bias_init": bias_init,
            "precision": precision, "dot_general": dot_general or jax.lax.dot_general,
        }  # fmt: skip
        overrides = {"gate": gate_options, "up": up_options, "down": down_options}
        options = layer_options(shared, overrides, gated, _rename_axes)

        gate = nnx.Linear(width, hidden, **options["gate"], rngs=rngs) if gated else None
        self.gate_proj = nnx.data(gate)
        self.up_proj = nnx.Linear(width, hidden, **options["up"], rngs=rngs)
        self.down_proj = nnx.Linear(hidden, out, **options["down"], rngs=rngs)

    def __setattr__(self, name: str, value: Any) -> None:
        """Propagate a new `dtype` to the layers that had the previous one."""
        if name == "dtype" and vars(self).get(name, value) is not value:
            for layer in (self.gate_proj, self.up_proj, self.down_proj):
                if isinstance(layer, nnx.Linear) and layer.dtype is self.dtype:
                    layer.dtype = value
        super().__setattr__(name, value)

    def __call__(
        self,
        inputs: Array,
        *,
        deterministic: bool | None = None,
        rngs: Rngs | Array | None = None,
        key: Key | None = None,
        out_sharding: Any = None,
    ) -> Array:
        layers = self.gate_proj, self.up_proj, self.down_proj
        drop = self._resolve_dropout(deterministic, rngs, key)
        return run_mlp(_NNX, inputs, layers, self.activation, drop, self.fuse_layers, out_sharding)


def _get_linear_params(layer: Any, width: int) -> DenseParams | None:
    """Return the parameters of `layer`, or None if it must be called."""
    if type(layer) is not nnx.Linear or nnx.Linear.__call__ is not _LINEAR_CALL:
        return None
    is_default = (
        layer.dot_general is jax.lax.dot_general
        and layer.promote_dtype is dtypes.promote_dtype
        and layer.precision is None
        and layer.preferred_element_type is None
    )
    if not is_default:
        return None
    bias = None if layer.bias is None else layer.bias[...]
    return DenseParams(layer.kernel[...], bias, layer.dtype)


def _call_sharded(layer: Any, x: Array, sharding_for: Callable[[Array], Any]) -> Any:
    kernel: Any = layer.kernel if isinstance(layer, nnx.Linear) else None
    kernel = kernel.get_value() if isinstance(kernel, nnx.Variable) else kernel
    if isinstance(kernel, Array) and "out_sharding" in inspect.signature(layer).parameters:
        return layer(x, out_sharding=sharding_for(kernel))
    return layer(x)


_NNX = FlaxApi(_get_linear_params, _call_sharded)


def _rename_axes(value: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(value, nnx.VariableMetadata):
        return value
    names = ("out_sharding", "sharding_names", "sharding")
    metadata = {k: change(v) if k in names else v for k, v in value.metadata.items()}
    return dataclasses.replace(value, metadata=metadata)
