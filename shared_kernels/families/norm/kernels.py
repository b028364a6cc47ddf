"""The forward and the backward kernel.

Stages are switched off at compile time. Upper-case arguments are constants:

    SPEC          the call's `Options`
    HAS           which inputs are present; the others are placeholders
    OUT           which results to write; the others are placeholders
    MASK          the dropout `MaskSpec`, or None
    WIDTH         the length of a row, which takes SUBTILES tiles of the `Tiling` T
    RECAST_LEVEL  how much of a row is cast to float32 twice; see `tuning.recast_level`

LayerNorm subtracts a first mean, then computes that mean's rounding error in the same round of
sums as the variance. So rows far from zero lose nothing to cancellation.
"""

from __future__ import annotations

from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.math.primitives import opaque_copy, zero_unless
from shared_kernels.tiling.dropout_mask import load_key, tile_mask
from shared_kernels.tiling.row_blocks import sum_row_block, zero_tile
from shared_kernels.tiling.rows import (
    count_tiles,
    four_row_sums,
    get_chunk,
    get_subtile,
    load_subtile,
    load_vector,
    mask_columns,
    row_sum,
    to_fp32,
    two_row_sums,
)
from shared_kernels.tiling.tiles import as_aligned, store_tile

SCALARS = (
    "w0 w1 w2 w3 minus_threshold scale_bits rows chunks "
    "x_stride residual_stride h_stride d_y_stride d_h_stride"
)


@device_fn
def offset_weight(weight, SPEC, T):
    gain = to_fp32(weight, T)
    if SPEC.weight_offset != 0:
        gain += SPEC.weight_offset
    return gain


@device_fn
def _inverse_std(squares, mean_error, SPEC, WIDTH):
    """1 / √(variance + eps), from the sum of squares about a mean that is off by `mean_error`."""
    variance = squares * (1 / WIDTH)
    if SPEC.centred:
        variance = tl.maximum(tl.fma(mean_error, -mean_error, variance), 0.0, tl.PropagateNan.ALL)
    return tl.rsqrt(variance + SPEC.eps)


@device_fn
def reduce_forward(total, squares, SPEC, WIDTH, T):
    """Return (mean_error, scale), from each lane's sums of h - mean and of its square."""
    mean_error = 0.0
    if SPEC.centred:
        total, squares = two_row_sums(total, squares, T)
        mean_error = total * (1 / WIDTH)
    else:
        squares = row_sum(squares, T)
    return mean_error, _inverse_std(squares, mean_error, SPEC, WIDTH)


@device_fn
def reduce_backward(total, squares, sum_dy, sum_dy_x, n_rows, SPEC, WIDTH, T):
    """Return (mean_error, scale, mean(g), -mean(g · x_hat)), from each lane's four sums."""
    mean_error, mean_dy = 0.0, 0.0
    if SPEC.centred:
        total, squares, sum_dy, sum_dy_x = four_row_sums(total, squares, sum_dy, sum_dy_x, T)
        mean_error, mean_dy = total * (1 / WIDTH), sum_dy * (1 / WIDTH)
        sum_dy_x = tl.fma(sum_dy, -mean_error, sum_dy_x)
    else:
        squares, sum_dy_x = two_row_sums(squares, sum_dy_x, T)
    # A row past the end is all zeros, and with an eps of 0 would put NaN into the sums.
    is_row = tl.arange(0, T.rows)[:, None] < n_rows
    scale = tl.where(is_row, _inverse_std(squares, mean_error, SPEC, WIDTH), 0.0)
    return mean_error, scale, mean_dy, sum_dy_x * (-1 / WIDTH) * scale


@device_fn
def normalize_subtile(value, mean_error, scale, weight, bias, batch, i, SPEC, HAS, WIDTH, T):
    """Return subtile `i` of y, from its `value` of h - mean."""
    value = tl.fma(value, scale, -mean_error * scale) if SPEC.centred else value * scale
    if HAS.weight:
        value *= offset_weight(load_vector(weight, batch, i, WIDTH, T), SPEC, T)
    if HAS.bias:
        value += to_fp32(load_vector(bias, batch, i, WIDTH, T), T)
    return value


@kernel(SCALARS)
def twinact_norm_forward(
    x, residual, weight, bias, x_bias, key, row_ids, col_ids,
    w0, w1, w2, w3, minus_threshold, scale_bits,
    rows, chunks, x_stride, residual_stride,
    y, h,
    SPEC: tl.constexpr, HAS: tl.constexpr, MASK: tl.constexpr,
    WIDTH: tl.constexpr, SUBTILES: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """h = residual + dropout(x + x_bias), and y = norm(h) · weight + bias. One tile per program."""
    _, batch, chunk = get_chunk(chunks, HAS.batch)
    row = chunk.to(tl.int64) * T.rows
    first, n_rows = batch.to(tl.int64) * rows + row, tl.minimum(rows - row, T.rows).to(tl.int32)

    # All loads come first, since the compiler may not move one ahead of a store.
    values, skips = (), ()
    for i in tl.static_range(SUBTILES):
        tile = get_subtile(first, n_rows, i, WIDTH, T)
        values += (to_fp32(load_subtile(x, as_aligned(x_stride, T), tile, T), T),)
        if HAS.residual:
            skips += (load_subtile(residual, as_aligned(residual_stride, T), tile, T),)

    if SPEC.adds:
        if MASK is not None:
            key_words = load_key(key, w0, w1, w2, w3, batch, MASK)
        sums = ()
        for i in tl.static_range(SUBTILES):
            tile, value = get_subtile(first, n_rows, i, WIDTH, T), values[i]
            if HAS.x_bias:
                value += to_fp32(load_vector(x_bias, batch, i, WIDTH, T), T)
            if MASK is not None:
                mask = tile_mask(key_words, -minus_threshold, row_ids, col_ids, row, tile, MASK, T)
                value = zero_unless(value * scale_bits.to(tl.float32, bitcast=True), *mask)
            if HAS.residual:
                value += to_fp32(skips[i], T)
            store_tile(h, WIDTH, tile, value)
            sums += (to_fp32(value.to(h.dtype.element_ty), T),)
        values = sums

    total, squares = zero_tile(T.rows, T.cols), zero_tile(T.rows, T.cols)
    if SPEC.centred:
        for i in tl.static_range(SUBTILES):
            total += values[i]
        mean, total = row_sum(total, T) * (1 / WIDTH), zero_tile(T.rows, T.cols)
        centred = ()
        for i in tl.static_range(SUBTILES):
            centred += (mask_columns(values[i] - mean, get_subtile(first, n_rows, i, WIDTH, T), T),)
        values = centred
    for i in tl.static_range(SUBTILES):
        total, squares = total + values[i], tl.fma(values[i], values[i], squares)
    mean_error, scale = reduce_forward(total, squares, SPEC, WIDTH, T)

    for i in tl.static_range(SUBTILES):
        value = normalize_subtile(
            values[i], mean_error, scale, weight, bias, batch, i, SPEC, HAS, WIDTH, T
        )
        store_tile(y, WIDTH, get_subtile(first, n_rows, i, WIDTH, T), value)


@kernel(SCALARS)
def twinact_norm_backward(
    h, weight, d_y, d_h, statistics, key, row_ids, col_ids,
    w0, w1, w2, w3, minus_threshold, scale_bits,
    rows, chunks, h_stride, d_y_stride, d_h_stride,
    d_x, d_residual, partial_sums,
    SPEC: tl.constexpr, HAS: tl.constexpr, OUT: tl.constexpr, MASK: tl.constexpr,
    WIDTH: tl.constexpr, SUBTILES: tl.constexpr, OWNED: tl.constexpr, RECAST_LEVEL: tl.constexpr,
    T: tl.constexpr,
):  # fmt: skip
    """Compute the gradients, recomputing the dropout mask and each row's mean and variance.

        x_hat = (h - mean(h)) · scale, and g = d_y · weight
        d_residual = d_h + scale · (g - mean(g) - x_hat · mean(g · x_hat))
        d_x = dropout(d_residual)
        d_weight = Σ d_y · x_hat, d_bias = Σ d_y and d_x_bias = Σ d_x, each over the rows

    RMSNorm leaves out mean(h) and mean(g). Below, `sum_dy` is Σ g and `sum_dy_x` is Σ g · h.

    A program takes every `chunks`th tile, and writes one row of partial sums for each parameter.
    For wide rows these exceed its registers, so several programs share a tile, and each computes
    the results for OWNED subtiles. It loads all SUBTILES, from L2 if it comes second, unless
    `streaming` has written each row's `statistics`.
    """
    LOADED: tl.constexpr = OWNED if HAS.statistics else SUBTILES
    sum_index, batch, chunk = get_chunk(chunks, HAS.batch, SUBTILES // OWNED)
    h_stride, d_y_stride = as_aligned(h_stride, T), as_aligned(d_y_stride, T)
    d_h_stride = as_aligned(d_h_stride, T)
    if MASK is not None:
        key_words = load_key(key, w0, w1, w2, w3, batch, MASK)
    weights, weight_sums = (), ()
    for i in tl.static_range(LOADED):
        if HAS.weight:
            weights += (load_vector(weight, batch, _subtile_id(i, SUBTILES, OWNED), WIDTH, T),)
        if i < OWNED:
            weight_sums += (zero_tile(T.rows, T.cols),)
    bias_sums, x_bias_sums = weight_sums, weight_sums

    count = count_tiles(chunk, chunks, rows, T)
    for step in tl.range(0, tl.cast(count, tl.int32), num_stages=T.stages):
        row = ((count - 1 - step).to(tl.int64) * chunks + chunk) * T.rows
        first, n_rows = batch.to(tl.int64) * rows + row, tl.minimum(rows - row, T.rows).to(tl.int32)
        hs, d_ys, d_hs = (), (), ()
        for i in tl.static_range(LOADED):
            tile = get_subtile(first, n_rows, _subtile_id(i, SUBTILES, OWNED), WIDTH, T)
            if HAS.d_y:
                hs += (load_subtile(h, h_stride, tile, T),)
                d_ys += (load_subtile(d_y, d_y_stride, tile, T),)
            if HAS.d_h and i < OWNED and T.stages == 1:
                d_hs += (load_subtile(d_h, d_h_stride, tile, T),)

        if HAS.d_y and HAS.statistics:
            mean, mean_error, scale, mean_dy, projection = [
                tl.load(statistics + first * 5 + i) for i in (0, 1, 2, 3, 4)
            ]
        elif HAS.d_y:
            total = zero_tile(T.rows, T.cols)
            squares, sum_dy, sum_dy_x = total, total, total
            mean = 0.0
            if SPEC.centred:
                for i in tl.static_range(SUBTILES):
                    total += to_fp32(hs[i], T)
                mean, total = row_sum(total, T) * (1 / WIDTH), zero_tile(T.rows, T.cols)
            zero = n_rows >> 31  # a 0 that the compiler cannot see, for `_recast`
            for i in tl.static_range(SUBTILES):
                value = to_fp32(_recast(hs[i], zero, SPEC.centred and RECAST_LEVEL > 1), T)
                grad = to_fp32(d_ys[i], T)
                if SPEC.centred:
                    value -= mean
                    if SUBTILES * T.cols > WIDTH:
                        tile = get_subtile(first, n_rows, _subtile_id(i, SUBTILES, OWNED), WIDTH, T)
                        value = mask_columns(value, tile, T)
                if HAS.weight:
                    grad *= offset_weight(_recast(weights[i], zero, RECAST_LEVEL > 0), SPEC, T)
                total, squares = total + value, tl.fma(value, value, squares)
                sum_dy, sum_dy_x = sum_dy + grad, tl.fma(grad, value, sum_dy_x)
            mean_error, scale, mean_dy, projection = reduce_backward(
                total, squares, sum_dy, sum_dy_x, n_rows, SPEC, WIDTH, T
            )

        new_weight, new_bias, new_x_bias = (), (), ()
        zero = (n_rows + 1) >> 31
        for i in tl.static_range(OWNED):
            tile = get_subtile(first, n_rows, _subtile_id(i, SUBTILES, OWNED), WIDTH, T)
            if HAS.d_h:
                skip = to_fp32(
                    d_hs[i] if T.stages == 1 else load_subtile(d_h, d_h_stride, tile, T), T
                )
            if HAS.d_y:
                value = to_fp32(_recast(hs[i], zero, RECAST_LEVEL > 1), T)
                grad = to_fp32(_recast(d_ys[i], zero, RECAST_LEVEL > 0), T)
                x_hat = (
                    tl.fma(value - mean, scale, -mean_error * scale)
                    if SPEC.centred
                    else value * scale
                )
                new_weight += (tl.fma(grad, x_hat, weight_sums[i]),)
                new_bias += (bias_sums[i] + grad,)
                if SPEC.centred and WIDTH == 1:
                    grad *= 0.0  # where `fma` would leave the rounding error of `mean_dy`
                elif HAS.weight:
                    gain = offset_weight(_recast(weights[i], zero, RECAST_LEVEL > 0), SPEC, T)
                    grad = tl.fma(grad, gain, -mean_dy) if SPEC.centred else grad * gain
                elif SPEC.centred:
                    grad -= mean_dy
                grad = tl.fma(x_hat, projection, grad)
                grad = tl.fma(grad, scale, skip) if HAS.d_h else grad * scale
            else:
                grad = skip
            if OUT.d_residual:
                store_tile(d_residual, WIDTH, tile, grad)
            if MASK is not None:
                mask = tile_mask(key_words, -minus_threshold, row_ids, col_ids, row, tile, MASK, T)
                grad = zero_unless(grad * scale_bits.to(tl.float32, bitcast=True), *mask)
            if OUT.d_x:
                store_tile(d_x, WIDTH, tile, grad)
            new_x_bias += (x_bias_sums[i] + grad,)
        x_bias_sums = new_x_bias
        if HAS.d_y:
            weight_sums, bias_sums = new_weight, new_bias

    row_id, row_count = sum_index.to(tl.int64), tl.num_programs(0) // (SUBTILES // OWNED)
    if OUT.d_weight:
        _store_sums(partial_sums, row_id, weight_sums, WIDTH, SUBTILES, OWNED, T)
        row_id += row_count
    if OUT.d_bias:
        _store_sums(partial_sums, row_id, bias_sums, WIDTH, SUBTILES, OWNED, T)
        row_id += row_count
    if OUT.d_x_bias:
        _store_sums(partial_sums, row_id, x_bias_sums, WIDTH, SUBTILES, OWNED, T)


@device_fn
def _subtile_id(i, SUBTILES, OWNED):
    """Return the index of this program's `i`th subtile. The OWNED that it writes come first."""
    if OWNED == SUBTILES:
        return i
    else:
        return (tl.program_id(0) * OWNED + i) % SUBTILES


@device_fn
def _recast(values, zero, RECASTS):
    """Return `values`; with RECASTS, as an opaque copy that the compiler must upcast again."""
    return opaque_copy(values, zero) if RECASTS else values


@device_fn
def _store_sums(partial_sums, row_id, sums, WIDTH, SUBTILES, OWNED, T):
    """Store `sums` as row `row_id` of `partial_sums`, pinned in L2 for the column sum."""
    for i in tl.static_range(OWNED):
        total = sum_row_block(sums[i]) if T.rows > 1 else sums[i]
        tile = get_subtile(row_id, 1, _subtile_id(i, SUBTILES, OWNED), WIDTH, T)
        store_tile(partial_sums, WIDTH, tile, total, True)
