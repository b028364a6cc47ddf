"""The launch cache: bound plans, by call and by the tensors' shapes, strides and dtypes.

A model repeats the same few calls at every step, and a small one spends longer on the host than on
the GPU. So checks and plans are made once for each shape.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from torchact._core.compat import tensor_types

CACHE: dict[Hashable, list[tuple[Callable[..., bool], Any]]] = {}
"""Maps `(signature, shape of the first tensor)` to `(tensor guard, value)` pairs, newest first."""

_MAX_KEYS = 4096
_MAX_CANDIDATES = 8


def get(signature: Hashable, tensors: Sequence[Any]) -> Any:
    """Return the value stored for `signature` and the metadata of `tensors`, or None."""
    try:
        candidates = CACHE.get((signature, tensors[0].shape), ())
    except (AttributeError, IndexError, RuntimeError, TypeError):  # no hashable shape
        return None
    for matches, value in candidates:
        if matches(*tensors) and _are_aligned(tensors):
            return value
    return None


def put(signature: Hashable, tensors: Sequence[Tensor], value: Any) -> None:
    """Store `value` for `signature` and the metadata of `tensors`. A full cache is cleared first.

    No reference to a tensor is kept. Nothing is stored for unaligned tensors.
    """
    matches = tensor_types.make_guard(tensors)
    if matches(*tensors) and _are_aligned(tensors):
        if len(CACHE) >= _MAX_KEYS:
            CACHE.clear()
        key = signature, tensors[0].shape
        CACHE[key] = [(matches, value), *CACHE.get(key, ())[: _MAX_CANDIDATES - 1]]


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    """Whether all `tensors` are 16-byte aligned, as a kernel compiled for aligned ones assumes."""
    for tensor in tensors:  # noqa: SIM110, since `all` takes three times as long
        if tensor.data_ptr() & 15:
            return False
    return True
