"""Each benchmarked operation as users write it today, in the frameworks' own functions."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from flax import linen


def _get_activations(nn: Any, xp: Any) -> dict[str | None, Any]:
    return {
        None: lambda x: x,
        **{name: getattr(nn, name) for name in ("relu", "leaky_relu", "silu", "mish", "sigmoid")},
        "squared_relu": lambda x: nn.relu(x) ** 2,
        "smelu": lambda x: xp.where(x >= 2, x, nn.relu(x + 2) ** 2 / 8),
        "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
        "swish": nn.silu,
        "tanh": xp.tanh,
    }


def _jax_dropout(x: jax.Array, p: float, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0)


def _flax_rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> Any:
    return linen.RMSNorm(eps).apply({"params": {"scale": scale}}, x)


def _flax_layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, eps: float) -> Any:
    return linen.LayerNorm(eps).apply({"params": {"scale": scale, "bias": bias}}, x)


TORCH = SimpleNamespace(
    activations=_get_activations(F, torch)
    | {
        "gelu": F.gelu,
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "softsign": F.softsign,
    },
    clip=torch.clamp,
    halves=lambda x: x.chunk(2, -1),
    unstack=lambda x: x.unbind(-2),
    dropout=lambda x, p, key: F.dropout(x, p),
    join=lambda parts: torch.cat(parts, -1),
    permuted=lambda x, index: x.index_select(0, index.flatten()).unflatten(0, index.shape),
    rms_norm=lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    layer_norm=lambda x, weight, bias, eps: F.layer_norm(x, weight.shape, weight, bias, eps),
)
JAX = SimpleNamespace(
    activations=_get_activations(jax.nn, jnp)
    | {
        "gelu": lambda x: jax.nn.gelu(x, approximate=False),
        "gelu_tanh": jax.nn.gelu,
        "softsign": jax.nn.soft_sign,
    },
    clip=jnp.clip,
    halves=lambda x: jnp.split(x, 2, -1),
    unstack=lambda x: jnp.unstack(x, axis=-2),
    dropout=_jax_dropout,
    join=lambda parts: jnp.concatenate(parts, -1),
    permuted=lambda x, index: x.at[index].get(unique_indices=True, mode="promise_in_bounds"),
    rms_norm=_flax_rms_norm,
    layer_norm=_flax_layer_norm,
)


def unpack_gate_up(ops: SimpleNamespace, layout: str, x: Any) -> tuple[Any, Any]:
    """Gate and up."""
    if layout == "interleaved":
        return x[..., ::2], x[..., 1::2]
    first, second = ops.unstack(x) if layout == "stacked" else ops.halves(x)
    return (second, first) if layout == "gate_last" else (first, second)
