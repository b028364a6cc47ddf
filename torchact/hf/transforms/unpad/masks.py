"""Reading stock's attention masks: which tokens they attend to, and in which sequences."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Sequences(NamedTuple):
    """A mask over a packed row, in which attention stays within consecutive sequences."""

    starts: NDArray[np.int64]
    window: tuple[int, int]
    """The number of earlier and of later keys that a query sees, or -1 for all."""
    has_keys: NDArray[np.bool_]
    """False for a query that sees no key, such as left padding that has a target."""


def is_dense(mask: Any) -> bool:
    """Whether `mask` has the axes `(batch, heads, queries, keys)`."""
    return isinstance(mask, Tensor) and mask.ndim == 4


def to_boolean(mask: Tensor) -> Tensor:
    """Where a boolean or an additive `mask` lets a query see a key."""
    return mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask.bool()


def find_attended_tokens(attention_mask: Any) -> Tensor | None:
    """The `(batch, length)` tokens that are keys under a model's `attention_mask`; None for all."""
    if isinstance(attention_mask, dict):
        parts = [*map(find_attended_tokens, attention_mask.values())]
        if not parts or any(part is None or part.shape != parts[0].shape for part in parts):  # type: ignore[union-attr]
            return None
        return torch.stack(parts).any(0)  # type: ignore[arg-type]
    if is_dense(attention_mask):
        return to_boolean(attention_mask).any(2).any(1)
    is_padding_mask = isinstance(attention_mask, Tensor) and attention_mask.ndim == 2
    return attention_mask != 0 if is_padding_mask else None


def describe_queries(mask: Tensor, is_computed: Tensor) -> list[Tensor]:
    """For each query of a dense `mask`: its first key, its last key, and its number of keys.

    The number is -1 if one of the keys is not among the `(batch, length)` tokens `is_computed`.
    """
    batch_size, length = is_computed.shape
    is_key = to_boolean(mask)
    is_key = is_key[:, 0] if mask.shape[1] == 1 else is_key.any(1)
    is_key = is_key.expand(batch_size, length, length)
    has_omitted_key = (is_key & ~is_computed[:, None]).any(2)
    first, last_from_end = (keys.view(torch.uint8).argmax(2) for keys in (is_key, is_key.flip(2)))
    count = is_key.sum(2, dtype=torch.int32).masked_fill(has_omitted_key, -1)
    return [first, length - 1 - last_from_end, count]


def find_sequences(
    is_computed: NDArray[np.bool_], first: NDArray[Any], last: NDArray[Any], count: NDArray[Any]
) -> Sequences | None:
    """The mask that `describe_queries` has described, as `Sequences`, if it has that form."""
    packed_index = np.cumsum(is_computed).reshape(is_computed.shape) - 1
    first, last = (np.take_along_axis(packed_index, keys, 1)[is_computed] for keys in (first, last))
    count = count[is_computed]
    query, has_keys = np.arange(len(count)), count > 0

    # A run of queries without keys is a sequence of its own, whose output is discarded.
    is_start = np.where(has_keys, first == query, np.r_[True, has_keys[:-1]])
    is_start[0] = True
    starts = np.flatnonzero(is_start)
    sequence = np.cumsum(is_start) - 1
    start, end = starts[sequence], np.r_[starts[1:], len(query)][sequence] - 1
    is_in_own_sequence = np.array_equal(has_keys, has_keys[start])

    query, first, last, count, start, end = (
        array[has_keys] for array in (query, first, last, count, start, end)
    )
    left, right = int((query - first).max(initial=0)), int((last - query).max(initial=0))
    if not (
        is_in_own_sequence
        and np.array_equal(first, np.maximum(start, query - left))
        and np.array_equal(last, np.minimum(end, query + right))
        and np.array_equal(count, last - first + 1)
    ):
        return None
    left = -1 if np.array_equal(first, start) else left
    right = -1 if right and np.array_equal(last, end) else right
    return Sequences(starts, (left, right), has_keys)
