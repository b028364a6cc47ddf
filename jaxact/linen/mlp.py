"""Feed-forward blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict
from jax import Array
from jax.lax import PrecisionLike
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxact._core import compat
from jaxact._flax.mlp import DenseParams, FlaxApi, Layer, layer_options, run_mlp
from jaxact.keys import Key
from jaxact.linen.dropout import Dropout, dropout_options
from shared_kernels.arguments.activation import ActivationLike, resolve_gating
from shared_kernels.base import scalars

_DENSE_CALL = nn.Dense.__call__
_PLAIN_FIELDS = ("precision", "dot_general", "dot_general_cls", "promote_dtype")
"""The fields that a `Dense` must leave at their defaults to be fused."""


def feed_forward(
    inputs: Array,
    up_proj: Layer,
    down_proj: Layer,
    activation: ActivationLike,
    *,
    gate_proj: Layer | None = None,
    dropout: nn.Dropout | None = None,
    deterministic: bool | None = None,
    key: Key | None = None,
    fuse_layers: bool = False,
    out_sharding: Any = None,
) -> Array:
    """Run a feed-forward block from the layers that you already have, and fuse what lies between.

        y = down_proj(dropout(activation(up_proj(inputs))))
        y = down_proj(dropout(activation(gate_proj(inputs)) * up_proj(inputs)))      # gated

    Call it inside the module that owns the layers. Their parameters stay where they are, so the
    block's checkpoints still load. The layers' outputs are named `"gate_proj"`, `"up_proj"` and
    `"down_proj"`, for use with `jax.checkpoint_policies.save_only_these_names`.

    Args:
        inputs: An array of shape `(..., D)`.
        up_proj: A layer from width D to a hidden width N, such as an `nn.Dense`. A `Layer` is any
            callable from an array to an array.
        down_proj: A layer from width N to width M.
        activation: The activation. A gated name such as `"swiglu"` needs a `gate_proj`.
        gate_proj: A second layer from D to N, which makes the block gated, or None.
        dropout: Flax's `nn.Dropout` or `jaxact.linen.Dropout`, which gives the rate and the keys,
            or None.
        deterministic, key: These apply to `dropout`. A `key` without a `dropout` is refused.
        fuse_layers: If True, the parameters of each plain `nn.Dense` are used without calling it.
            Its bias is then added in the kernel, and the backward pass does not save the input of
            `down_proj`. Leave it off with a library such as Qwix, whose changes to a layer cannot
            be detected and would be skipped. A layer is still called if it is of another class, if
            its class's `__call__` has been replaced, if it has its own `precision`, `dot_general`,
            `dot_general_cls` or `promote_dtype`, or under `intercept_methods` and
            `capture_intermediates`.
        out_sharding: The sharding of the result on explicit mesh axes, or None.

    Returns:
        An array of shape `(..., M)`.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> from flax import linen as nn
        >>> class Block(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return jaxact.linen.feed_forward(x, nn.Dense(16), nn.Dense(8), "gelu_tanh")
        >>> y, variables = Block().init_with_output(jax.random.key(0), jnp.ones((2, 8)))
        >>> y.shape, list(variables["params"])
        ((2, 8), ['Dense_0', 'Dense_1'])
    """
    options: dict[str, Any] = {}
    if dropout is not None:
        if type(dropout) not in (nn.Dropout, Dropout):
            raise TypeError(f"dropout must be an nn.Dropout or None, got {type(dropout).__name__}")
        options = dropout_options(dropout, deterministic, key)
    elif key is not None:
        raise ValueError("key is given, but there is no dropout; pass dropout=nn.Dropout(rate)")
    layers = gate_proj, up_proj, down_proj
    return run_mlp(_LINEN, inputs, layers, activation, options, fuse_layers, out_sharding)


class MLP(nn.Module):
    """A transformer's feed-forward block, with or without gating.

        y = down_proj(dropout(activation(up_proj(x))))
        y = down_proj(dropout(activation(gate_proj(x)) * up_proj(x)))      # gated

    It runs `jaxact.linen.feed_forward` on its own `nn.Dense` layers, which are named `gate_proj`,
    `up_proj` and `down_proj`. The input has shape `(..., D)`, and the result has shape
    `(..., out_features)`.

    Args:
        hidden_features: The width between the layers.
        activation: The activation. A gated name such as `"swiglu"` also makes the block gated.
        rate, broadcast_dims, deterministic, rng_collection: The dropout after the activation.
        out_features: The width of the result. The default is D.
        gated: Whether the block is gated, with `activation` applied to the gate.
        use_bias, dtype, param_dtype, precision, dot_general: These go to every layer.
        kernel_init, bias_init: These go to every layer too. If they name axes for sharding, give
            those of `up_proj`. The kernel of `down_proj` gets them reversed, and its bias is
            replicated.
        gate_options, up_options, down_options: Keywords for the constructor of one layer, which
            override the shared ones. Initializers among them are used as they are.
        fuse_layers: As for `jaxact.linen.feed_forward`. With True, the block runs `act_linear`.

    Call:
        out_sharding: The sharding of the result on explicit mesh axes, or None.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> mlp = jaxact.linen.MLP(16, "swiglu")
        >>> y, variables = mlp.init_with_output(jax.random.key(0), jnp.ones((2, 8)))
        >>> y.shape, list(variables["params"])
        ((2, 8), ['gate_proj', 'up_proj', 'down_proj'])
    """

    hidden_features: int
    activation: ActivationLike = "gelu"
    rate: float = 0.0
    out_features: int | None = None
    gated: bool = False
    use_bias: bool = True
    broadcast_dims: Sequence[int] = ()
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros_init()
    _: dataclasses.KW_ONLY
    precision: PrecisionLike = None
    dot_general: Callable[..., Array] | None = None
    gate_options: Mapping[str, Any] | None = None
    up_options: Mapping[str, Any] | None = None
    down_options: Mapping[str, Any] | None = None
    fuse_layers: bool = False

    def __post_init__(self) -> None:
        for name in ("gate_options", "up_options", "down_options"):
            if isinstance(options := getattr(self, name), Mapping):
                object.__setattr__(self, name, FrozenDict(options))  # a module must be hashable
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        inputs: Array,
        *,
        deterministic: bool | None = None,
        key: Key | None = None,
        out_sharding: Any = None,
    ) -> Array:
        activation, gated = resolve_gating(self.activation, self.gated)
        hidden, out = scalars.check_size("hidden_features", self.hidden_features), inputs.shape[-1]
        if self.out_features is not None:
            out = scalars.check_size("out_features", self.out_features, 1)
        shared = {
            "use_bias": self.use_bias, "dtype": self.dtype, "param_dtype": self.param_dtype,
            "kernel_init": self.kernel_init, "bias_init": self.bias_init,
            "precision": self.precision, "dot_general": self.dot_general,
        }  # fmt: skip
        overrides = {"gate": self.gate_options, "up": self.up_options, "down": self.down_options}
        options = layer_options(shared, overrides, gated, _rename_axes)

        gate = nn.Dense(hidden, **options["gate"], name="gate_proj") if gated else None
        up = nn.Dense(hidden, **options["up"], name="up_proj")
        down = nn.Dense(out, **options["down"], name="down_proj")
        drop = dropout_options(self, deterministic, key)
        layers = gate, up, down
        return run_mlp(_LINEN, inputs, layers, activation, drop, self.fuse_layers, out_sharding)


def _get_linear_params(layer: Any, width: int) -> DenseParams | None:
    """Return the parameters of `layer`, which has `width` inputs, or None if it must be called."""
    is_unmodified = type(layer) is nn.Dense and nn.Dense.__call__ is _DENSE_CALL
    if not is_unmodified or layer.scope is None or compat.is_linen_intercepted():
        return None
    defaults = {field.name: field.default for field in dataclasses.fields(nn.Dense)}
    if any(getattr(layer, name) is not defaults[name] for name in _PLAIN_FIELDS):
        return None
    scope, features = layer.scope.rewound(), layer.features  # as after a call, which may follow
    kernel = scope.param("kernel", layer.kernel_init, (width, features), layer.param_dtype)
    bias = None
    if layer.use_bias:
        bias = scope.param("bias", layer.bias_init, (features,), layer.param_dtype)
    return DenseParams(kernel, bias, layer.dtype)


def _call_sharded(layer: Any, x: Array, sharding_for: Callable[[Array], Any]) -> Any:
    """Return `layer(x)` with the output sharding `sharding_for(kernel)`.

    `nn.Dense` takes no `out_sharding`, so a clone in the same scope passes it to the matmul.
    """
    is_dense = isinstance(layer, nn.Dense) and layer.scope is not None
    if not is_dense or layer.dot_general or layer.dot_general_cls:
        return layer(x)

    def dot_general(lhs: Array, rhs: Array, *args: Any, **kwargs: Any) -> Any:
        return jax.lax.dot_general(lhs, rhs, *args, **kwargs, out_sharding=sharding_for(rhs))

    return layer.clone(parent=layer.scope.rewound(), dot_general=dot_general)(x)


_LINEN = FlaxApi(_get_linear_params, _call_sharded)


def _rename_axes(value: Any, change: Callable[[Any], Any]) -> Any:
    return value.replace(names=change(value.names)) if isinstance(value, nn.Partitioned) else value
