"""The second stage of a sum over rows, such as a bias gradient: adding the chunks' partial sums."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan, grid_3d
from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.tiling.col_blocks import grid_row, locate_block
from shared_kernels.tiling.heuristics import Tiling, ceil_div, with_addressing
from shared_kernels.tiling.row_blocks import fold_rows, sum_row_block, zero_tile
from shared_kernels.tiling.tiles import Tile, as_aligned, load_tile, store_tile


@device_fn
def sum_partials(partial_sums, width, region, T):
    """Return the column sums of `partial_sums` within `region`, a `Tile` of any height."""
    sums = zero_tile(T.rows, T.cols)
    for row in tl.range(0, tl.cast(region.rows, tl.int32), T.rows, num_stages=T.stages):
        tile = Tile(region.row + row, region.col, tl.cast(region.rows - row, tl.int32), region.cols)
        terms = load_tile(partial_sums, width, tile, T.rows, T.cols, T, True)
        sums += tl.where(tl.arange(0, T.rows)[:, None] < tile.rows, terms, 0.0)
    return sum_row_block(fold_rows(sums, T.row_block))


@kernel("batches rows width")
def twinact_column_sum(
    partial_sums, batches, rows, width, first, second, third, COUNT: tl.constexpr, T: tl.constexpr
):
    """total[b, c] = Σᵣ partial_sums[b, r, c], in an order that `rows` and T fix.

    The sums for COUNT results lie one after the other.
    """
    if grid_row() >= COUNT * batches:
        return
    width = as_aligned(width, T)
    block = locate_block(COUNT * batches, 1, rows, width, True, T)
    region = Tile(block.batch * rows, block.col, rows, block.cols)
    total, results = sum_partials(partial_sums, width, region, T), (first, second, third)
    for i in tl.static_range(COUNT):
        batch = block.batch - i * batches
        if COUNT == 1 or (batch >= 0) & (batch < batches):
            store_tile(results[i], width, Tile(batch, block.col, 1, block.cols), total)


@functools.cache
def get_tiling(width: int, cols: int | None = None) -> Tiling:
    """Return the tiling for `width` columns. Without `cols`, a narrower array gets taller tiles.

    That leaves enough programs to keep the GPU busy.
    """
    cols = cols or (32 if width >= 4096 else 16 if width >= 2048 else 8)
    return Tiling(2048 // cols, cols, 4, stages=1 if width % 4 else 3, row_block=512 // cols)


def make_launch(
    partial: str, totals: Sequence[str], batch: int, chunks: int, width: int, tiling: Tiling
) -> Launch:
    """Return the launch that reduces `partial` over its chunks into the arrays `totals`.

    `partial` names a float32 array of shape (len(totals) · batch · chunks, width).
    """
    tiling = with_addressing(tiling, len(totals) * batch * chunks, (width,))
    return Launch(
        twinact_column_sum,
        grid_3d(ceil_div(width, tiling.cols), len(totals) * batch),
        tiling.warps,
        {"batches": batch, "rows": chunks, "width": width},
        dict(itertools.zip_longest(("first", "second", "third"), totals)),
        {"COUNT": len(totals), "T": tiling},
        {"partial_sums": partial},
    )


def plan_after(main: Launch, totals: Sequence[str], batch: int, chunks: int, width: int) -> Plan:
    """Return a plan of `main`, which writes partial sums to "sums", and their sum into `totals`."""
    if not totals:
        return Plan([main], {})
    tiling = get_tiling(width, 32 if width > 256 else 8)
    second = make_launch("sums", totals, batch, chunks, width, tiling)
    return Plan([main, second], {"sums": View((len(totals) * batch * chunks, width), "float32")})
