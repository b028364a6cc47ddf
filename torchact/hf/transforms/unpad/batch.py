"""The padding of one forward pass: its packing, and each of its masks in packed form."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shared_kernels.tiling.heuristics import ceil_div, next_power_of_2
from torchact.hf.transforms.unpad import masks
from torchact.hf.transforms.unpad.attention import PaddedMask, VarlenMask
from torchact.hf.transforms.unpad.packing import make_packing, pack_argument


class Omission(enum.IntEnum):
    """The masked tokens that a model can leave out."""

    NONE = 0
    TRAILING = 1
    """A layer mixes tokens outside attention, and may read earlier tokens but not later ones."""
    ALL = 2


class StaticSizes:
    """Rounds the sizes of packed rows up to a few values, so that CUDA graphs can be reused."""

    def __init__(self) -> None:
        self._max_length = self._sequence_count = 1

    @staticmethod
    def round_token_count(count: int) -> int:
        """One of eight sizes in each doubling, and a multiple of 64."""
        step = max(64, next_power_of_2(count) // 16)
        return ceil_div(count, step) * step

    def round_sequences(self, max_length: int, count: int) -> tuple[int, int]:
        """Powers of two that never decrease. Empty sequences cost attention next to nothing."""
        self._max_length = max(self._max_length, next_power_of_2(max_length))
        self._sequence_count = max(self._sequence_count, next_power_of_2(count))
        return self._max_length, self._sequence_count


class _PackedMask(NamedTuple):
    mask: Any
    """Stock's. It is held so that no other mask gets its address."""
    attends_to_omitted: bool
    varlen: VarlenMask | None


class PaddedBatch:
    """Packs the tokens `is_needed`, a `(batch, length)` tensor, and whatever else `level` keeps.

    Creating it waits for the GPU. The same wait reads `mask`; each other mask takes another.
    """

    def __init__(
        self, is_needed: Tensor, mask: Any, level: Omission, static_sizes: StaticSizes | None
    ) -> None:
        if level == Omission.TRAILING:
            is_needed = is_needed.flip(1).cummax(1).values.flip(1)
        self.is_computed = is_needed if level else torch.ones_like(is_needed)
        self._static_sizes = static_sizes
        self._masks: dict[Hashable, _PackedMask] = {}
        self._packed: dict[Hashable, tuple[Tensor, Tensor]] = {}

        is_dense = self._is_dense(mask)
        descriptions = masks.describe_queries(mask, self.is_computed) if is_dense else []
        is_computed, *queries = torch.stack([self.is_computed, *descriptions]).cpu().numpy()
        self._is_computed_on_host = is_computed = is_computed.astype(bool)
        self.required_level = _find_required_level(is_computed)
        """The lowest level that allows the tokens that are left out."""
        indices, sizes = np.flatnonzero(is_computed), self._static_sizes
        size = sizes.round_token_count(len(indices)) if sizes else len(indices)
        self.packing = make_packing(indices, is_computed.shape, size, self.is_computed.device)
        if is_dense:
            self._masks[_get_mask_id(mask)] = self._convert_mask(mask, queries)

    def pack_table(self, x: Tensor) -> Tensor:
        """`pack_argument`, once for each tensor that all layers read, such as a rotary table."""
        if x.requires_grad:
            return pack_argument(x, self.packing)
        if (key := (id(x), x._version)) not in self._packed:
            self._packed[key] = x, pack_argument(x, self.packing)
        return self._packed[key][1]

    def pack_mask(self, mask: Any, can_run_varlen: bool) -> VarlenMask | PaddedMask | None:
        """What a packed layer gets in place of `mask`. None if that attends to an omitted token."""
        attends_to_omitted, varlen = mask is None and self.required_level > Omission.NONE, None
        if self._is_dense(mask):
            if (mask_id := _get_mask_id(mask)) not in self._masks:
                queries = torch.stack(masks.describe_queries(mask, self.is_computed)).cpu().numpy()
                self._masks[mask_id] = self._convert_mask(mask, queries)
            _, attends_to_omitted, varlen = self._masks[mask_id]
        if attends_to_omitted:
            return None
        return varlen if varlen and can_run_varlen else PaddedMask(self.packing, mask)

    def _is_dense(self, mask: Any) -> bool:
        return masks.is_dense(mask) and mask.shape[-1] == self.is_computed.shape[1]

    def _convert_mask(self, mask: Tensor, queries: Any) -> _PackedMask:
        """`queries` is the result of `masks.describe_queries`, on the host."""
        is_computed, (_, _, key_counts) = self._is_computed_on_host, queries
        attends_to_omitted, varlen = bool((key_counts[is_computed] < 0).any()), None
        if mask.dtype == torch.bool and mask.shape[1] == 1 and not attends_to_omitted:
            sequences = masks.find_sequences(is_computed, *queries)
            varlen = self._make_varlen_mask(sequences) if sequences else None
        return _PackedMask(mask, attends_to_omitted, varlen)

    def _upload(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.is_computed.device, non_blocking=True)

    def _make_varlen_mask(self, sequences: masks.Sequences) -> VarlenMask:
        size, count = self.packing.size, len(sequences.has_keys)
        offsets = np.r_[sequences.starts, count]
        if self._static_sizes:  # the filler tokens are one more sequence, and the rest are empty
            longest = max(np.diff(offsets).max(), size - count)
            max_length, capacity = self._static_sizes.round_sequences(
                int(longest), len(offsets) - 1
            )
            offsets = np.r_[offsets, np.full(capacity + 2 - len(offsets), size)]
        else:
            max_length = int(np.diff(offsets).max())
        has_keys = np.r_[sequences.has_keys, np.ones(size - count, bool)][:, None, None]
        return VarlenMask(
            self._upload(offsets.astype(np.int32)), min(max_length, size), sequences.window,
            None if has_keys.all() else self._upload(has_keys),
        )  # fmt: skip


def _get_mask_id(mask: Tensor) -> Hashable:
    """A reentrant checkpoint passes a detached copy of a mask, which has the same address."""
    return mask.data_ptr(), mask.stride()


def _find_required_level(is_computed: Any) -> Omission:
    if is_computed.all():
        return Omission.NONE
    return Omission.TRAILING if (is_computed[:, 1:] <= is_computed[:, :-1]).all() else Omission.ALL
