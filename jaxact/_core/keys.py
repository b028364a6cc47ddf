"""Dropout keys as JAX arrays of words."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from shared_kernels.random import keys


def is_typed(key: Any) -> bool:
    """Whether `key` is one of JAX's typed keys."""
    return isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)


def key_words(key: Any) -> Array:
    """Return `key`, in any accepted form, as two or four uint32 words, without a device sync."""
    if not isinstance(key, Array):
        return jnp.asarray(np.array(keys.host_words(key), np.uint32))
    if is_typed(key):
        if key.shape:
            raise ValueError(f"key has shape {key.shape}; it must be one key, so index or vmap it")
        key = jax.random.key_data(key)
    keys.check_key_array(key.shape, str(key.dtype))
    if key.ndim == 0:
        key = jnp.stack([key >> 32 if key.dtype.itemsize == 8 else jnp.zeros_like(key), key])
    words: Array = key.astype(np.uint32)
    return words
