"""Which part of the array each program of a kernel processes.

Columns are split into column blocks, and the rows of each batch element into chunks. A program has
one chunk of one column block, and processes it a tile at a time.

Programs go from the end of the array to its start. The matmul that wrote the input has left its
last rows in L2, and the one that reads the output will begin with its first rows.

If the width is no multiple of 8, rows start at different offsets within a 16-byte vector. Rows that
are 8 apart share their offset, so a *skewed* chunk takes every eighth row, and its blocks start at
the first aligned column. Two narrow *edge* blocks take the remaining columns on either side.
"""

from typing import NamedTuple

from shared_kernels.base.arrays import Array
from shared_kernels.math.jit import device_fn, tl
from shared_kernels.tiling.heuristics import Tiling
from shared_kernels.tiling.tiles import Tile


class ColBlock(NamedTuple):
    """A program's batch element, its chunk index, its first column and its number of columns."""

    batch: Array
    chunk: Array
    col: Array
    cols: Array


@device_fn
def grid_row() -> Array:
    """Return this program's flat index along grid axes 1 and 2. The last few may have no work.

    Axis 0 runs over column blocks. CUDA caps the other two at 65535, so they count as one.
    """
    return tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)


@device_fn
def is_edge() -> Array:
    """Whether this program of a skewed launch has one of the two edge blocks."""
    return tl.program_id(0) < 2


@device_fn
def locate_block(
    batches: Array, chunks: Array, rows: Array, width: Array, BATCHED: bool, T: Tiling
) -> ColBlock:
    """Return this program's `ColBlock` in `batches` matrices of `rows` × `width`.

    Each matrix has `chunks` chunks.
    """
    grid_y = tl.cast(batches * chunks, tl.int32) - 1 - grid_row()
    grid_x = tl.num_programs(0) - 1 - tl.program_id(0)
    batch = grid_y // chunks if BATCHED else grid_y * 0
    chunk = grid_y - batch * chunks
    if T.int64_offsets:
        batch, chunk, grid_x = batch.to(tl.int64), chunk.to(tl.int64), grid_x.to(tl.int64)

    col = grid_x * T.cols
    remaining = width - col
    if T.skew > 1:
        head = -((batch * rows + chunk) * width) & (T.skew - 1)
        tail = (width - head) & (T.skew - 1)
        if T.is_edge:
            col = tl.where(tl.program_id(0) == 0, width - tail, 0)
            remaining = tl.where(tl.program_id(0) == 0, tail, head)
        else:
            col, remaining = col + head, (remaining - head) // T.skew * T.skew
    return ColBlock(batch, chunk, col, tl.minimum(remaining, T.cols).to(tl.int32))


@device_fn
def chunk_extent(chunk: Array, steps: Array, short: Array, T: Tiling) -> tuple[Array, Array]:
    """Return the first row and tile count of `chunk`. `steps` and `short` are a `Schedule`'s."""
    span = chunk // T.skew
    if T.steps == 1:
        first, count = span, 1
    else:
        full_steps = tl.cast(steps, tl.int32)
        short_steps = tl.cdiv(full_steps, T.taper)
        first = span * full_steps - tl.minimum(span, short) * (full_steps - short_steps)
        count = tl.where(span < short, short_steps, full_steps)
    return first * (T.skew * T.rows) + chunk % T.skew, count


@device_fn
def tile_at(block: ColBlock, row: Array, rows: Array, T: Tiling) -> Tile:
    """Return the `Tile` of `block` that starts at `row` of a batch element with `rows` rows."""
    valid_rows = tl.minimum(tl.cdiv(rows - row, T.skew), T.rows).to(tl.int32)
    align: tl.constexpr = T.align if T.skew > 1 else 1
    return Tile(block.batch * rows + row, block.col, valid_rows, block.cols, T.skew, align)
