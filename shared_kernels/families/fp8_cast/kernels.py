"""The kernels. `x` is a matrix of `rows` × WIDTH, and T the `Tiles`.

The matrix has `grid_m` × `grid_n` tiles. The grid's first axis runs over them, and the others over
the batch elements of `vmap`.
"""

from __future__ import annotations

from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.math.primitives import reciprocal
from shared_kernels.tiling.col_blocks import grid_row


@device_fn
def _load_tile(x, rows, tile, WIDTH, T):
    """Return tile number `tile` of `x`, zero-padded, and its row and column indices."""
    grid_n: tl.constexpr = (WIDTH + T.cols - 1) // T.cols
    row = (tile // grid_n).to(tl.int64) * T.rows + tl.arange(0, T.rows)
    col = tile % grid_n * T.cols + tl.arange(0, T.cols)
    in_bounds = (row < rows)[:, None] & (col < WIDTH)[None, :]
    return tl.load(x + row[:, None] * WIDTH + col[None, :], in_bounds, 0.0), row, col


@kernel("batches rows")
def twinact_fp8_amax(x, batches, rows, in_rows, in_cols, WIDTH: tl.constexpr, T: tl.constexpr):
    """in_rows[j, r] = max |x[r, c]| over column block j, and in_cols[i, c] over row block i.

    Programs go from the last tile to the first: what wrote `x` has left its last rows in L2.
    """
    batch = grid_row().to(tl.int64)
    if batch >= batches:
        return
    grid_n: tl.constexpr = (WIDTH + T.cols - 1) // T.cols
    tile, grid_m = tl.num_programs(0) - 1 - tl.program_id(0), tl.num_programs(0) // grid_n
    values, row, col = _load_tile(x + batch * rows * WIDTH, rows, tile, WIDTH, T)
    # As integers, the bits of |x| order as magnitudes do, with NaN above infinity.
    bits = values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    tl.store(in_rows + (batch * grid_n + tile % grid_n) * rows + row, tl.max(bits, 1), row < rows)
    tl.store(
        in_cols + (batch * grid_m + tile // grid_n) * WIDTH + col, tl.max(bits, 0), col < WIDTH
    )


@device_fn
def _amax_to_scale(amax):
    """Return the float32 scale of a vector, given `amax`, the bits of its maximum magnitude."""
    # 448 is 1.75 · 2⁸. The addition carries into the exponent where the significand is above 1.75.
    exponent = tl.maximum(((amax + 0x1FFFFF) >> 23) - 8, 1)
    return (tl.where(amax < 0x7F800000, exponent, 255) << 23).to(tl.float32, bitcast=True)


@device_fn
def _reduce_scales(partial, parts, length, batch, block, scales, T):
    """Store `block` of the `length` `scales`, each from `parts` partial maxima in `partial`."""
    index = block.to(tl.int64) * T.cols + tl.arange(0, T.cols)
    amax = tl.full((T.rows, T.cols), 0, tl.int32)
    for first in tl.range(0, parts, T.rows):
        part = first + tl.arange(0, T.rows)[:, None]
        pointers = partial + (batch * parts + part) * length + index[None, :]
        amax = tl.maximum(amax, tl.load(pointers, (part < parts) & (index < length)[None, :], 0))
    tl.store(scales + batch * length + index, _amax_to_scale(tl.max(amax, 0)), index < length)


@kernel("batches rows width grid_n grid_m")
def twinact_fp8_scales(
    in_rows, in_cols, batches, rows, width, grid_n, grid_m, row_scales, col_scales, T: tl.constexpr
):
    """row_scales[r] is the scale for maxⱼ in_rows[j, r], and col_scales likewise from in_cols."""
    batch = grid_row().to(tl.int64)
    if batch >= batches:
        return
    block, col_programs = tl.program_id(0), tl.cdiv(width, T.cols)
    if block < col_programs:
        _reduce_scales(in_cols, grid_m, width, batch, block, col_scales, T)
    else:
        _reduce_scales(in_rows, grid_n, rows, batch, block - col_programs, row_scales, T)


@device_fn
def _store_cast(cast, scales, values, vector, count, offset, length):
    """cast[vector, offset] = round(values / scales[vector]); `cast` is `count` × `length`."""
    # The reciprocal of a power of two is exact. The zeros that pad a vector stay zeros.
    factor = reciprocal(tl.load(scales + vector, vector < count, 1.0))
    rounded = (values.to(tl.float32) * factor[:, None]).to(tl.float8e4nv)
    in_bounds = (vector < count)[:, None] & (offset < length)[None, :]
    tl.store(cast + vector.to(tl.int64)[:, None] * length + offset[None, :], rounded, in_bounds)


@kernel("batches rows height")
def twinact_fp8_cast(
    x, row_scales, col_scales, batches, rows, height, by_row, by_col,
    WIDTH: tl.constexpr, C: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """by_row[r, c] = round(x[r, c] / row_scales[r]); by_col[c, r] = round(x[r, c] / col_scales[c]).

    C is the `CastSpec`, and `height` the length of a row of `by_col`. Programs go from the first
    tile to the last, and so begin with what the amax kernel has left in L2.
    """
    batch = grid_row().to(tl.int64)
    if batch >= batches:
        return
    values, row, col = _load_tile(x + batch * rows * WIDTH, rows, tl.program_id(0), WIDTH, T)
    if C.by_row:
        output = by_row + batch * rows * C.width
        _store_cast(output, row_scales + batch * rows, values, row, rows, col, C.width)
    if C.by_col:
        height = height // C.align * C.align  # which tells the compiler how wide a store may be
        output = by_col + batch * WIDTH * height
        _store_cast(output, col_scales + batch * WIDTH, tl.trans(values), col, WIDTH, row, height)
