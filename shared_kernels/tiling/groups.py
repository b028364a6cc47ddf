"""Rows that come in groups, whose sizes only the device knows.

The rows are split at the end of every chunk and of every group, and a program takes one of the
resulting *segments*. The rows of chunk c in group g are segment c + g: each boundary adds one, so
no two get the same index, and the host knows how many there are. A few are empty. Rows past the
last group are padding, and count as one group more.

    chunk    0       1       2       3
    group    0     1             2     padding
    segment  0     1 2       3   4   5 6
"""

from __future__ import annotations

from typing import NamedTuple

from shared_kernels.base.arrays import Array
from shared_kernels.execution.launch import Launch, grid_3d
from shared_kernels.math.indexing import check_row_count
from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.tiling.col_blocks import ColBlock, grid_row, locate_block
from shared_kernels.tiling.column_sum import sum_partials
from shared_kernels.tiling.heuristics import Tiling, ceil_div, next_power_of_2, with_addressing
from shared_kernels.tiling.tiles import Tile, as_aligned, store_tile

MAX_GROUPS = 4095


class GroupSpec(NamedTuple):
    """What a kernel knows of the groups at compile time."""

    size: int
    """The number of groups."""
    bins: int
    """`size` rounded up to a power of two."""
    distinct: bool
    """Whether groups are processed separately. If not, they count as one, followed by the
    padding."""


def check_count(count: int) -> None:
    """Check that one program can hold a size for each of `count` experts."""
    if count > MAX_GROUPS:
        raise ValueError(
            f"there are {count} experts, and the kernels take at most {MAX_GROUPS}; "
            "make the call inside `with portable():`"
        )


def make_spec(count: int, apart: bool) -> GroupSpec:
    """Return the `GroupSpec` of `count` groups, with `apart` as its `distinct`."""
    check_count(count)
    return GroupSpec(count, next_power_of_2(count), apart)


def count_segments(rows: int, groups: GroupSpec | None, tiling: Tiling) -> int:
    """Return the number of segments in a batch element of `rows` rows."""
    chunk = tiling.rows * tiling.steps
    if groups is None:
        return ceil_div(rows, chunk)
    check_row_count(rows)
    return rows // chunk + (groups.size if groups.distinct else 1) + 1


@device_fn
def _load_sizes(group_sizes: Array, batch: Array, rows: Array, G: GroupSpec) -> Array:
    """Load the `group_sizes` of the batch element `batch`, clamped to [0, rows]."""
    g = tl.arange(0, G.bins)
    sizes = tl.load(group_sizes + batch.to(tl.int64) * G.size + g, g < G.size, 0).to(tl.int64)
    return tl.minimum(tl.maximum(sizes, 0), rows)


@device_fn
def group_ends(group_sizes: Array, batch: Array, rows: Array, G: GroupSpec) -> Array:
    """Return each group's end row, at most `rows`. The bins after the last group repeat its end."""
    return tl.minimum(tl.cumsum(_load_sizes(group_sizes, batch, rows, G), 0), rows).to(tl.int32)


@device_fn
def locate_segment(
    group_sizes: Array, block: ColBlock, rows: Array, G: GroupSpec | None, T: Tiling
) -> tuple[Array, Array, Array, Array]:
    """Return the group, first row and row count of segment `block.chunk`, and False if padding."""
    CHUNK: tl.constexpr = T.rows * T.steps
    segment = block.chunk
    if G is None:
        group, start, stop, is_real = segment * 0, 0, rows, segment >= 0
    elif G.distinct:
        g, ends = tl.arange(0, G.bins), group_ends(group_sizes, block.batch, rows, G)
        is_before = (ends // CHUNK + g < segment) & (g < G.size)
        group, start = tl.sum(is_before.to(tl.int32)), tl.max(tl.where(is_before, ends, 0))
        is_real = group < G.size
        stop = tl.where(is_real, tl.min(tl.where(is_before, rows, ends)), rows)
    else:
        end = tl.minimum(tl.sum(_load_sizes(group_sizes, block.batch, rows, G)), rows).to(tl.int32)
        is_real = segment <= end // CHUNK
        group = tl.where(is_real, 0, 1)
        start, stop = tl.where(is_real, 0, end), tl.where(is_real, end, rows)
    base = (segment - group) * CHUNK
    first = tl.maximum(base, start)
    return group, first, (tl.minimum(stop - base, CHUNK) + base - first).to(tl.int32), is_real


@kernel("batches rows segments width")
def twinact_group_sum(
    partial_sums, group_sizes, batches, rows, segments, width, sums,
    CHUNK: tl.constexpr, G: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """sums[g] = Σ partial_sums[s] over the segments s of group g, in an order that T fixes."""
    if grid_row() >= batches * G.size:
        return
    width = as_aligned(width, T)
    block = locate_block(batches, G.size, rows, width, True, T)
    g, ends = tl.arange(0, G.bins), group_ends(group_sizes, block.batch, rows, G)
    lo = tl.max(tl.where(g < block.chunk, ends, 0)) // CHUNK
    hi = tl.max(tl.where(g <= block.chunk, ends, 0)) // CHUNK
    src = Tile(block.batch * segments + block.chunk + lo, block.col, hi - lo + 1, block.cols)
    dst = Tile(block.batch * G.size + block.chunk, block.col, 1, block.cols)
    store_tile(sums, width, dst, sum_partials(partial_sums, width, src, T))


def make_sum_launch(
    partial: str, total: str, shape: tuple[int, int, int], groups: GroupSpec, main_tiling: Tiling
) -> Launch:
    """Return the launch that sums `partial`, a float32 row per segment, by group into `total`.

    `shape` is `Problem.matrix_shape()`, and `main_tiling` the tiling that defined the segments.
    """
    (batch, rows, width), segments = shape, count_segments(shape[1], groups, main_tiling)
    tiling = with_addressing(Tiling(8, 128, 4, row_block=4), batch * segments, (width,))
    return Launch(
        twinact_group_sum,
        grid_3d(ceil_div(width, tiling.cols), batch * groups.size),
        tiling.warps,
        {"batches": batch, "rows": rows, "segments": segments, "width": width},
        {"sums": total},
        {"CHUNK": main_tiling.rows * main_tiling.steps, "G": groups, "T": tiling},
        {"partial_sums": partial},
    )
