"""The mean loss of a head with a (D, V) weight, as Flax training stacks compute it."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

CHUNK_TOKENS = 2048


def optax_loss(x: Array, weight: Array, labels: Array) -> Array:
    logits = (x @ weight).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def chunked_loss(x: Array, weight: Array, labels: Array) -> Array:
    """`optax_loss` under `scan` and `checkpoint`, which holds the logits of one chunk at a time."""
    chunks = x.reshape(-1, CHUNK_TOKENS, x.shape[-1]), labels.reshape(-1, CHUNK_TOKENS)
    run_chunk = jax.checkpoint(lambda chunk: optax_loss(chunk[0], weight, chunk[1]))
    return jax.lax.map(run_chunk, chunks).mean()
