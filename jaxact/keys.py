"""Deriving one dropout key from another."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxact._core.keys import is_typed, key_words
from shared_kernels.random import keys

type Key = ArrayLike | Sequence[int]


def fold_in(key: Key, n: ArrayLike) -> Array:
    """Derive a new dropout key from `key` and the number `n`, such as a step or a layer.

    Equal keys give equal masks, so give every call its own: `fold_in(fold_in(seed, step), layer)`.
    Under DDP, FSDP and `shard_map`, each process or shard numbers its rows from 0. There, fold in
    its rank too, or all of them drop the same elements.

    Args:
        key: A key is two or four 32-bit words. It can be given as an integer in `[0, 2**64)`, as an
            integer array of shape `()`, as a JAX key (typed or raw, threefry or rbg), or as an
            array or list of the words. Below `2**32`, the integer `s` is the same key as
            `jax.random.key(s)`. The range of a key in device memory is not checked. Every `key=`
            argument takes these forms.
        n: An integer in `[0, 2**32)`. It may be an array of shape `()`, also on a device.

    Returns:
        The new key, which has the same words in both packages. The first two are those that
        `jax.random.fold_in` gives for a threefry key, and any others are unchanged.

    In JAX:
        A typed key gives a key of the same type. Anything else gives an array of uint32 words.

    Example:
        >>> import jaxact
        >>> seed, step, layer = 0, 100, 3
        >>> jaxact.fold_in(jaxact.fold_in(seed, step), layer)
        Array([2514295053,  394389405], dtype=uint32)
    """
    words = key_words(key)
    if isinstance(n, Array):
        keys.check_counter_array(n.shape, str(n.dtype))
    else:
        n = np.uint32(keys.host_counter(n))
    folded = jax.random.fold_in(jax.random.wrap_key_data(words[:2], impl="threefry2x32"), n)
    words = jnp.concatenate([jax.random.key_data(folded), words[2:]])
    if isinstance(key, Array) and is_typed(key):
        words = jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
    return words
