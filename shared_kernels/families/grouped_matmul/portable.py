"""Both passes in array operations.

Each group is padded to whole blocks of about R / E rows. That makes at most twice as many rows, and
one batched matmul multiplies each block by its group's matrix. So the work does not grow with E.
"""

from __future__ import annotations

from typing import NamedTuple

from shared_kernels.base.arrays import Array, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution.portable import Dropout
from shared_kernels.families.experts.portable import gather_tokens, gather_top_k
from shared_kernels.families.grouped_matmul.options import STACKS
from shared_kernels.math.indexing import arange_int32, group_ends, group_ids, segment_sum, take_rows


class _Blocks(NamedTuple):
    """The mapping between rows and padded blocks. A *slot* is one row of one block."""

    batch: int
    groups: Array
    """The group index of each block."""
    rows: Array
    """The row index of each slot, valid where `is_filled`."""
    is_filled: Array
    slots: Array
    """The slot index of each row, valid where `in_group`."""
    in_group: Array

    def to_blocks(self, rows: Array) -> Array:
        """Gather `rows`, (R, width), into (blocks, slots, width), with zeros in empty slots."""
        taken = take_rows(rows, self.rows, self.batch)
        return get_namespace(rows).where(self.is_filled[..., None], taken, 0.0)

    def to_rows(self, blocks: Array) -> Array:
        """Gather `blocks` back into (R, width), with zeros in the rows past the last group."""
        *leading, count, size, width = blocks.shape
        taken = take_rows(blocks.reshape((*leading, count * size, width)), self.slots, self.batch)
        return get_namespace(blocks).where(self.in_group[..., None], taken, 0.0)


def run_forward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    x = _get_rows(call, arrays)
    blocks = _split_into_blocks(arrays["group_sizes"], x.shape[-2], call.batch_dims)
    return {"y": blocks.to_rows(_run_bmm(blocks.to_blocks(x), _get_weights(call, arrays, blocks)))}


def run_backward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    requested, batch, results = dict(call.results), call.batch_dims, {}
    blocks = _split_into_blocks(arrays["group_sizes"], arrays["d_y"].shape[-2], batch)
    d_y = blocks.to_blocks(arrays["d_y"])
    if "d_x" in requested:
        d_x = blocks.to_rows(_run_bmm(d_y, _get_weights(call, arrays, blocks).mT))
        results["d_x"] = gather_top_k(d_x, arrays, batch).sum(-2) if call.options.gathers else d_x
    stacks = [name for name in STACKS if name in arrays]
    count, cols = arrays["group_sizes"].shape[-1], d_y.shape[-1] // len(stacks)
    for i, name in enumerate(stacks):
        if f"d_{name}" in requested:
            x = blocks.to_blocks(_get_rows(call, arrays))
            part = d_y[..., i * cols : (i + 1) * cols] if call.options.gated else d_y
            terms = _run_bmm(part.mT, x) if call.options.transposed else _run_bmm(x.mT, part)
            results[f"d_{name}"] = segment_sum(count, blocks.groups, terms, batch)
    return results


def _run_bmm(a: Array, b: Array) -> Array:
    return get_namespace(a).matmul(a, b, None)


def _get_rows(call: Call, arrays: Arrays) -> Array:
    x = arrays["x"]
    return gather_tokens(x, arrays, call.batch_dims) if call.options.gathers else x


def _get_weights(call: Call, arrays: Arrays, blocks: _Blocks) -> Array:
    """Return the matrix of each of `blocks`, of shape (D, N), or (D, 2N) with gates."""
    parts = [take_rows(arrays[n], blocks.groups, blocks.batch) for n in STACKS if n in arrays]
    parts = [part.mT if call.options.transposed else part for part in parts]
    return get_namespace(parts[0]).concatenate(parts, -1) if call.options.gated else parts[0]


def _split_into_blocks(sizes: Array, rows: int, batch: int) -> _Blocks:
    xp, count = get_namespace(sizes), sizes.shape[-1]
    size = (rows - 1) // count + 1 if rows != 0 else 1
    max_blocks = (rows + count * (size - 1)) // size

    ends = group_ends(sizes, rows)
    starts = xp.concatenate([ends[..., :1] * 0, ends[..., :-1]], -1)
    block_counts = (ends - starts + (size - 1)) // size
    block_ends = xp.cast(block_counts.cumsum(-1), "int32")
    shifts = (block_ends - block_counts) * size - starts  # from each group's rows to its slots

    def batched_arange(n: int) -> Array:
        return arange_int32(n, ends)[(None,) * batch]

    groups, row = group_ids(max_blocks, block_ends, batch), batched_arange(rows)
    slot = batched_arange(max_blocks * size).reshape((*[1] * batch, max_blocks, size))
    row_of_slot = slot - take_rows(shifts, groups, batch)[..., None]
    is_filled = row_of_slot < take_rows(ends, groups, batch)[..., None]
    slot_of_row = row + take_rows(shifts, group_ids(rows, ends, batch), batch)
    return _Blocks(batch, groups, row_of_slot, is_filled, slot_of_row, row < ends[..., -1:])
