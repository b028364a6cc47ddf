"""The body of the `MoE` modules, for Linen and NNX alike."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import lecun_normal
from jax.typing import DTypeLike

from jaxact import moe

LECUN_NORMAL = lecun_normal(batch_axis=0)
"""Initializes each expert's matrix as Flax initializes a kernel."""


def run_moe(
    inputs: Array,
    logits: Array,
    parameters: Mapping[str, Array],
    top_k: int,
    normalize: bool,
    dtype: DTypeLike | None,
    **activation: Any,
) -> Array:
    """Send each token to the experts with the highest `logits`, and compute in `dtype` if given."""
    scores = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    top_scores, experts = jax.lax.top_k(scores, top_k)
    if normalize:
        weights = jax.nn.softmax(top_scores)
    else:
        weights = jnp.exp(top_scores - jax.nn.logsumexp(scores, -1, keepdims=True))
    arrays: dict[str, Any] = {"x": inputs, **parameters}
    if dtype is not None:
        arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    return moe.feed_forward(experts=experts, weights=weights, **arrays, **activation)
