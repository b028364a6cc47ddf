"""What the Linen and NNX feed-forward blocks share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.nn.initializers import Initializer
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxact._core import sharding
from jaxact._core.matmul import linear
from jaxact._flax.learnable import BoundAct, fused_activation
from jaxact.fused import bias_act, bias_act_dropout
from jaxact.gating import gated
from jaxact.projection import act_linear
from shared_kernels.arguments.activation import resolve_gating
from shared_kernels.base.scalars import check_flag

Layer = Callable[[Array], Array]
Relabel = Callable[[Any, Callable[[Any], Any]], Any]
"""`relabel(value, change)` applies `change` to the axis names that an initializer has attached."""


class DenseParams(NamedTuple):
    """The parameters of a layer that is known to compute exactly `x @ kernel + bias`."""

    kernel: Array
    bias: Array | None
    dtype: DTypeLike | None

    def dtype_for(self, *inputs: Array) -> DTypeLike:
        """Return the dtype in which the layer computes on `inputs`, by Flax's promotion rule."""
        arrays = (array for array in (*inputs, self.kernel, self.bias) if array is not None)
        return jnp.dtype(self.dtype or jnp.result_type(*arrays))


class FlaxApi(NamedTuple):
    """The operations on layers that differ between Linen and NNX."""

    get_linear_params: Callable[[Any, int], DenseParams | None]
    """`(layer, in_features)` gives the parameters of a plain linear layer, and otherwise None."""
    call_sharded: Callable[[Any, Array, Callable[[Array], Any]], Array]
    """`(layer, x, sharding_for)` calls `layer` with `out_sharding=sharding_for(kernel)`."""


def run_mlp(
    api: FlaxApi,
    x: Array,
    layers: tuple[Layer | None, Layer, Layer],
    activation: Any,
    dropout: Mapping[str, Any] | Layer,
    fuse_layers: bool,
    out_sharding: Any,
) -> Array:
    """`down(dropout(activation(up(x))))`, or with `activation(gate(x)) * up(x)`.

    Libraries such as Qwix change what a layer does without touching it, so nothing can tell that a
    call is safe to skip. Layers are therefore called, unless the user has set `fuse_layers`.

    Args:
        layers: The gate, up and down projections.
        dropout: The arguments of fused dropout, or a layer to call.
    """
    gate, up, down = layers
    fuse_layers = check_flag("fuse_layers", fuse_layers)
    activation, is_gated = resolve_gating(activation, gate is not None)
    if gate is None and is_gated:
        raise ValueError("activation names a gated function, so gate_proj must be given")

    def call_layer(layer: Layer, y: Array, target: Any = None) -> Array:
        if not jax.typeof(y).sharding.mesh.explicit_axes:
            return layer(y)
        infer = functools.partial(sharding.matmul_sharding, y)
        return api.call_sharded(layer, y, infer if target is None else lambda _: target)

    def project_input(name: str, layer: Layer) -> tuple[Array, Array | None]:
        """Return `layer(x)`, with the checkpoint name `name`, and the bias that is yet to be added.

        The bias is None unless the layer is fused. Then the kernel adds it without rounding.
        """
        params = api.get_linear_params(layer, jnp.shape(x)[-1]) if fuse_layers else None
        if params is None:
            return checkpoint_name(call_layer(layer, x), name), None
        dtype = params.dtype_for(x)
        y = linear(jnp.asarray(x, dtype), params.kernel.astype(dtype))
        return checkpoint_name(y, name), params.bias

    layers_in = {"up_proj": up} if gate is None else {"gate_proj": gate, "up_proj": up}
    hidden, biases = zip(*(project_input(*item) for item in layers_in.items()), strict=True)
    if (bound := fused_activation(activation)) is None:
        hidden = activation(bias_act(hidden[0], biases[0], None)), *hidden[1:]
        bound, biases = BoundAct(None, None), (None, *biases[1:])
    options = {**bound._asdict(), "bias": biases if is_gated else biases[0]}
    options |= {} if callable(dropout) else dropout

    can_fuse_down = fuse_layers and not callable(dropout)
    down_params = api.get_linear_params(down, hidden[0].shape[-1]) if can_fuse_down else None
    dtype = jnp.result_type(*hidden)
    if down_params is not None and down_params.dtype_for(*hidden) == dtype:
        kernel = down_params.kernel.astype(dtype)
        y = act_linear(hidden[0], kernel, *hidden[1:], out_bias=down_params.bias, **options)
    else:
        y = gated(*hidden, **options) if is_gated else bias_act_dropout(*hidden, **options)
        y = call_layer(down, dropout(y) if callable(dropout) else y, out_sharding)
    y = y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
    named: Array = checkpoint_name(y, "down_proj")
    return named


def layer_options(
    shared: Mapping[str, Any], overrides: Mapping[str, Any], is_gated: bool, relabel: Relabel
) -> dict[str, dict[str, Any]]:
    """Return the constructor keywords of each MLP layer: `shared`, updated with its `overrides`.

    The shared initializers describe `up_proj`. The kernel of `down_proj` has the same axes in
    reverse order, and its bias lacks the hidden axis.
    """
    for name, options in overrides.items():
        if not isinstance(options, Mapping | None):
            raise TypeError(f"{name}_options must be a mapping of keywords, got {options!r}")
    if overrides["gate"] and not is_gated:
        raise ValueError("gate_options is given, but the MLP is not gated; pass gated=True")
    changes = {"kernel_init": lambda a: (*a, None, None)[1::-1], "bias_init": lambda _: (None,)}
    down_inits = {n: _reshard_initializer(shared[n], changes[n], relabel) for n in changes}
    defaults = {"gate": shared, "up": shared, "down": {**shared, **down_inits}}
    return {name: {**defaults[name], **(overrides[name] or {})} for name in overrides}


def _reshard_initializer(
    init: Initializer, change: Callable[[Sequence[Any]], tuple[Any, ...]], relabel: Relabel
) -> Initializer:
    """`init`, with `change` applied to its axes: to their names, or to an explicit sharding."""

    def apply_change(axes: Any) -> Any:
        if isinstance(axes, NamedSharding):
            return axes.update(spec=apply_change(axes.spec))
        if isinstance(axes, PartitionSpec):
            return PartitionSpec(*change(tuple(axes)))
        return axes and change(axes)

    def init_resharded(*args: Any, **kwargs: Any) -> Any:
        value = init(*args, **kwargs)
        if not isinstance(value, Array):
            return relabel(value, apply_change)
        current = jax.typeof(value).sharding
        return jax.sharding.reshard(value, apply_change(current)) if any(current.spec) else value

    return init_resharded
