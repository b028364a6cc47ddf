"""The kernels. Upper-case arguments are constants:

    SPEC  the `AdapterSpec`. Its sizes are constants, which tells the compiler how rows are aligned
    MASK  the `MaskSpec`
    T     the `Tiling`. A program sums over T.steps tiles

The grid's first axis runs over tiles, and the others over the batch elements of `vmap`. The rank is
too small to fill a GPU with output tiles, so a long sum is split into chunks. Their partial sums
are float32, and `twinact_column_sum` adds them in a fixed order.
"""

from __future__ import annotations

from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.tiling.col_blocks import grid_row
from shared_kernels.tiling.dropout_mask import load_key, tile_mask
from shared_kernels.tiling.tiles import Tile, store_tile, tile_pointers

_SCALARS = "w0 w1 w2 w3 minus_threshold scale_bits batches rows"


@device_fn
def _load_tile(matrices, index, height, row, col, R, C, WIDTH):
    """R × C elements of the matrix `index`, which is `height` × WIDTH, with zeros outside it."""
    tile = Tile(index * height + row, col, height - row, WIDTH - col)
    pointers, in_bounds = tile_pointers(matrices, WIDTH, tile, R, C)
    return tl.load(pointers, in_bounds, 0.0)


@device_fn
def _store_tile(matrices, index, height, row, col, values, WIDTH):
    store_tile(matrices, WIDTH, Tile(index * height + row, col, height - row, WIDTH - col), values)


@device_fn
def _apply_mask(values, dropout, batch, adapter, rows, row, col, SPEC, MASK, T):
    """`values`, the tile at (`row`, `col`), with zeros where the mask of `adapter` drops it."""
    key, threshold, row_ids, col_ids = dropout
    tile = Tile((batch * SPEC.adapters + adapter) * rows + row, col, rows - row, SPEC.width - col)
    draws, threshold, is_enabled = tile_mask(
        key, threshold, row_ids, col_ids, adapter * rows + row, tile, MASK, T
    )
    is_kept = (draws >= threshold.to(tl.uint32)) & (is_enabled != 0)
    return tl.where(is_kept, values, tl.full(values.shape, 0.0, values.dtype))


@kernel(_SCALARS)
def twinact_dropout_matmul(
    x, a, key, row_ids, col_ids, w0, w1, w2, w3, minus_threshold, scale_bits, batches, rows, sums,
    SPEC: tl.constexpr, MASK: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """sums[chunk, i] = scale · dropoutᵢ(x)[:, chunk] · a[i][:, chunk]ᵀ, for chunks of columns."""
    batch, program = grid_row().to(tl.int64), tl.program_id(0)
    if batch >= batches:
        return
    chunks: tl.constexpr = (SPEC.width - 1) // (T.steps * T.cols) + 1
    # Neighboring programs differ in their adapter, and so find one tile of `x` in L2.
    adapter, chunk = (program % SPEC.adapters).to(tl.int64), program // SPEC.adapters % chunks
    row = (program // (SPEC.adapters * chunks)).to(tl.int64) * T.rows
    dropout = load_key(key, w0, w1, w2, w3, batch, MASK), -minus_threshold, row_ids, col_ids

    total = tl.full((T.rows, SPEC.padded_rank), 0.0, tl.float32)
    for step in tl.range(T.steps, num_stages=T.stages):
        col = (chunk * T.steps + step) * T.cols
        inputs = _load_tile(x, batch, rows, row, col, T.rows, T.cols, SPEC.width)
        index = batch * SPEC.adapters + adapter
        weights = _load_tile(a, index, SPEC.rank, 0, col, SPEC.padded_rank, T.cols, SPEC.width)
        inputs = _apply_mask(inputs, dropout, batch, adapter, rows, row, col, SPEC, MASK, T)
        total = tl.dot(inputs, tl.trans(weights), total, "ieee")
    total *= scale_bits.to(tl.float32, bitcast=True)
    _store_tile(
        sums, (batch * chunks + chunk) * SPEC.adapters + adapter, rows, row, 0, total, SPEC.rank
    )


@kernel(_SCALARS)
def twinact_dropout_matmul_wgrad(
    x, d_h, key, row_ids, col_ids, w0, w1, w2, w3, minus_threshold, scale_bits, batches, rows, sums,
    SPEC: tl.constexpr, MASK: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """sums[chunk, i] = scale · d_h[i][chunk]ᵀ · dropoutᵢ(x)[chunk], for chunks of rows."""
    batch, program = grid_row().to(tl.int64), tl.program_id(0)
    if batch >= batches:
        return
    col_tiles: tl.constexpr = (SPEC.width - 1) // T.cols + 1
    adapter, col = (
        (program % SPEC.adapters).to(tl.int64),
        program // SPEC.adapters % col_tiles * T.cols,
    )
    chunk = (program // (SPEC.adapters * col_tiles)).to(tl.int64)
    chunks = tl.num_programs(0) // (SPEC.adapters * col_tiles)
    dropout = load_key(key, w0, w1, w2, w3, batch, MASK), -minus_threshold, row_ids, col_ids

    total = tl.full((SPEC.padded_rank, T.cols), 0.0, tl.float32)
    steps = tl.minimum(tl.cdiv(rows, T.rows) - chunk * T.steps, T.steps).to(tl.int32)
    for step in tl.range(steps, num_stages=T.stages):
        row = (chunk * T.steps + step) * T.rows
        inputs = _load_tile(x, batch, rows, row, col, T.rows, T.cols, SPEC.width)
        index = batch * SPEC.adapters + adapter
        gradients = _load_tile(d_h, index, rows, row, 0, T.rows, SPEC.padded_rank, SPEC.rank)
        inputs = _apply_mask(inputs, dropout, batch, adapter, rows, row, col, SPEC, MASK, T)
        total = tl.dot(tl.trans(gradients), inputs, total, "ieee")
    total *= scale_bits.to(tl.float32, bitcast=True)
    index = (batch * chunks + chunk) * SPEC.adapters + adapter
    _store_tile(sums, index, SPEC.rank, 0, col, total, SPEC.width)


@kernel(_SCALARS)
def twinact_dropout_matmul_dgrad(
    a, d_h, key, row_ids, col_ids, w0, w1, w2, w3, minus_threshold, scale_bits, batches, rows, d_x,
    SPEC: tl.constexpr, MASK: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """d_x = scale · Σᵢ dropoutᵢ(d_h[i] · a[i])."""
    batch, program = grid_row().to(tl.int64), tl.program_id(0)
    if batch >= batches:
        return
    col_tiles: tl.constexpr = (SPEC.width - 1) // T.cols + 1
    row, col = (program // col_tiles).to(tl.int64) * T.rows, program % col_tiles * T.cols
    dropout = load_key(key, w0, w1, w2, w3, batch, MASK), -minus_threshold, row_ids, col_ids

    total = tl.full((T.rows, T.cols), 0.0, tl.float32)
    for step in tl.range(SPEC.adapters, num_stages=1):
        adapter = tl.cast(step, tl.int64)
        index = batch * SPEC.adapters + adapter
        gradients = _load_tile(d_h, index, rows, row, 0, T.rows, SPEC.padded_rank, SPEC.rank)
        weights = _load_tile(a, index, SPEC.rank, 0, col, SPEC.padded_rank, T.cols, SPEC.width)
        term = tl.dot(gradients, weights, input_precision="ieee")
        total += _apply_mask(term, dropout, batch, adapter, rows, row, col, SPEC, MASK, T)
    total *= scale_bits.to(tl.float32, bitcast=True)
    _store_tile(d_x, batch, rows, row, col, total, SPEC.width)
