"""Dropout masks on the CPU, by the shared device functions on NumPy's arrays.

NumPy has unsigned words and a widening multiply. PyTorch lacks them, and takes twice as long.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shared_kernels.base.arrays import add_namespace
from shared_kernels.base.family import Arrays, Call, Shape
from shared_kernels.execution import portable
from torchact._core.runtime.arrays import NAMESPACE

_HIGH = int(np.little_endian)
"""The index of the high word in a uint64 that is viewed as two uint32."""


class _Words(np.ndarray[Any, Any]):
    """A NumPy subclass for this namespace, since `jaxact` claims plain NumPy arrays."""


def compute_mask(call: Call, shape: Shape, positions: Arrays) -> Tensor:
    """`portable.compute_mask` of plain tensors."""
    words = {name: t.numpy().astype(np.uint32).view(_Words) for name, t in positions.items()}
    return torch.from_numpy(portable.compute_mask(call, shape, words, _compare_draws))


def _multiply_wide(word: Any, factor: int) -> tuple[Any, Any]:
    halves = np.multiply(word, np.uint32(factor), dtype=np.uint64, order="C").view(np.uint32)
    return halves[..., _HIGH::2], halves[..., 1 - _HIGH :: 2]


def _compare_draws(quad: Sequence[Any], threshold: int) -> Any:
    """`dropout.compare_draws`, with each word of `quad` viewed as two 16-bit draws."""
    return np.ascontiguousarray(np.stack(quad, -1), "<u4").view("<u2") >= threshold


def _where_words(condition: Any, a: Any, b: Any) -> Any:
    selected: Any = np.where(condition, a, b)
    return selected.view(_Words)


add_namespace(
    dataclasses.replace(
        NAMESPACE,
        types=(_Words,),
        where=_where_words,
        arange=lambda n, like: np.arange(n, dtype=np.uint32).view(_Words),
        multiply_wide=_multiply_wide,
    ),
    first=True,
)
