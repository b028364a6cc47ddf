"""The kernels for rows that do not fit the registers. The constants are those of `kernels`.

A program takes one row and loops over its subtiles. Few rows are in flight at a time, so a later
loop finds most of its row in L2.

LayerNorm's first mean is that of the first subtile, which saves a loop. Its squared error is at
most SUBTILES times the variance, which bounds the cancellation.
"""

from __future__ import annotations

from shared_kernels.families.norm.kernels import (
    SCALARS,
    normalize_subtile,
    offset_weight,
    reduce_backward,
    reduce_forward,
)
from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.math.primitives import zero_unless
from shared_kernels.tiling.dropout_mask import load_key, tile_mask
from shared_kernels.tiling.row_blocks import zero_tile
from shared_kernels.tiling.rows import (
    get_chunk,
    get_subtile,
    load_subtile,
    load_vector,
    mask_columns,
    row_sum,
    to_fp32,
)
from shared_kernels.tiling.tiles import Tile, as_aligned, store_tile


@device_fn
def _estimate_mean(h, stride, row, SPEC, WIDTH, T):
    """Return the mean of the first subtile of `row`, or 0 for RMSNorm."""
    if SPEC.centred:
        values = to_fp32(load_subtile(h, stride, get_subtile(row, 1, 0, WIDTH, T), T), T)
        return row_sum(values, T) * (1 / T.cols)
    else:
        return 0.0


@device_fn
def _load_centred(h, stride, tile, mean, SPEC, T):
    """Return `tile` of `h` - `mean`, with zeros out of bounds."""
    values = to_fp32(load_subtile(h, stride, tile, T), T)
    return mask_columns(values - mean, tile, T) if SPEC.centred else values


@kernel(SCALARS)
def twinact_norm_streaming_forward(
    x, residual, weight, bias, x_bias, key, row_ids, col_ids,
    w0, w1, w2, w3, minus_threshold, scale_bits,
    rows, chunks, x_stride, residual_stride,
    y, h,
    SPEC: tl.constexpr, HAS: tl.constexpr, MASK: tl.constexpr,
    WIDTH: tl.constexpr, SUBTILES: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """h = residual + dropout(x + x_bias), and y = norm(h) · weight + bias."""
    _, batch, chunk = get_chunk(chunks, HAS.batch)
    row, stride = batch.to(tl.int64) * rows + chunk, as_aligned(x_stride, T)

    if SPEC.adds:
        if MASK is not None:
            key_words = load_key(key, w0, w1, w2, w3, batch, MASK)
        for i in tl.range(0, SUBTILES, num_stages=T.stages):
            tile = get_subtile(row, 1, i, WIDTH, T)
            value = to_fp32(load_subtile(x, stride, tile, T), T)
            if HAS.x_bias:
                value += to_fp32(load_vector(x_bias, batch, i, WIDTH, T), T)
            if MASK is not None:
                mask = tile_mask(
                    key_words, -minus_threshold, row_ids, col_ids, chunk, tile, MASK, T
                )
                value = zero_unless(value * scale_bits.to(tl.float32, bitcast=True), *mask)
            if HAS.residual:
                value += to_fp32(load_subtile(residual, as_aligned(residual_stride, T), tile, T), T)
            store_tile(h, WIDTH, tile, value)
        tl.debug_barrier()  # a thread may load elements of `h` that another has stored
        x, stride = h, WIDTH

    mean = _estimate_mean(x, stride, row, SPEC, WIDTH, T)
    total, squares = zero_tile(1, T.cols), zero_tile(1, T.cols)
    for i in tl.range(0, SUBTILES, num_stages=T.stages):
        value = _load_centred(x, stride, get_subtile(row, 1, i, WIDTH, T), mean, SPEC, T)
        total, squares = total + value, tl.fma(value, value, squares)
    mean_error, scale = reduce_forward(total, squares, SPEC, WIDTH, T)

    for step in tl.range(0, SUBTILES, num_stages=T.stages):
        last = SUBTILES - 1 - step  # the most recently read comes first
        tile = get_subtile(row, 1, last, WIDTH, T)
        value = _load_centred(x, stride, tile, mean, SPEC, T)
        value = normalize_subtile(
            value, mean_error, scale, weight, bias, batch, last, SPEC, HAS, WIDTH, T
        )
        store_tile(y, WIDTH, tile, value)


@kernel(SCALARS)
def twinact_norm_statistics(
    h, weight, d_y, rows, h_stride, d_y_stride,
    statistics,
    SPEC: tl.constexpr, HAS: tl.constexpr,
    WIDTH: tl.constexpr, SUBTILES: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """Write each row's first mean and the results of `reduce_backward`, for the backward kernel.

    That kernel starts with the last rows, which this one leaves in L2.
    """
    row = tl.program_id(0).to(tl.int64)
    batch = row // rows if HAS.batch else row * 0
    h_stride, d_y_stride = as_aligned(h_stride, T), as_aligned(d_y_stride, T)

    mean, total = _estimate_mean(h, h_stride, row, SPEC, WIDTH, T), zero_tile(1, T.cols)
    squares, sum_dy, sum_dy_x = total, total, total
    for i in tl.range(0, SUBTILES, num_stages=T.stages):
        tile = get_subtile(row, 1, i, WIDTH, T)
        value = _load_centred(h, h_stride, tile, mean, SPEC, T)
        grad = to_fp32(load_subtile(d_y, d_y_stride, tile, T), T)
        if HAS.weight:
            grad *= offset_weight(load_vector(weight, batch, i, WIDTH, T), SPEC, T)
        total, squares = total + value, tl.fma(value, value, squares)
        sum_dy, sum_dy_x = sum_dy + grad, tl.fma(grad, value, sum_dy_x)

    results = (mean,) + reduce_backward(total, squares, sum_dy, sum_dy_x, 1, SPEC, WIDTH, T)  # noqa: RUF005
    for k in tl.static_range(len(results)):
        store_tile(statistics, len(results), Tile(row, k, 1, 1), zero_tile(1, T.cols) + results[k])
