"""The forward and the backward kernel. A program takes one column block of one segment.

The constants are those of the act family's kernels, and G, the `GroupSpec` or None.
"""

from __future__ import annotations

from shared_kernels.families.act import parameters
from shared_kernels.families.act.packing import load_biases, load_gate_up, store_gate_up
from shared_kernels.families.act.pointwise import act_and_gate
from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.math.primitives import zero_unless
from shared_kernels.tiling import row_dots
from shared_kernels.tiling.col_blocks import ColBlock, grid_row, locate_block
from shared_kernels.tiling.dropout_mask import load_key, tile_mask
from shared_kernels.tiling.groups import locate_segment
from shared_kernels.tiling.row_blocks import fold_rows, sum_row_block, zero_tile
from shared_kernels.tiling.tiles import Tile, as_aligned, load_tile, store_tile

_SCALARS = (
    "w0 w1 w2 w3 minus_threshold scale_bits batches rows width chunks "
    "x_stride up_stride residual_stride d_y_stride"
)


@device_fn
def _group_biases(bias, up_bias, width, block, group, SPEC, HAS, G, T):
    """Return the gate and up biases of `group`, which `load_biases` indexes as a batch element.

    Padding rows use the biases of the last group.
    """
    index = block.batch
    if G is not None:
        index = index * G.size + tl.minimum(group, G.size - 1)
    tile = ColBlock(index, block.chunk, block.col, block.cols)
    return load_biases(bias, up_bias, width, tile, SPEC, HAS, T)


@device_fn
def _load_row_scale(row_scale, tile, T):
    r = tl.arange(0, T.rows)[:, None]
    return tl.load(row_scale + tile.row + r, r < tile.rows).to(tl.float32)


@device_fn
def _mask_tile(values, valid, mask, T):
    """Return `values` with zeros where the dropout `mask` drops them, or outside the tile `valid`.

    `valid` excludes padding and the rows outside the segment. `mask` may be None.
    """
    if mask is None:
        return tl.where(tl.arange(0, T.rows)[:, None] < valid.rows, values, 0.0)
    else:
        return zero_unless(values, *mask)


@kernel(_SCALARS)
def twinact_scaled_forward(
    x, up, bias, up_bias, row_scale, group_sizes, residual, key, row_ids, col_ids,
    p0, p1, p2, p3, p4, p5, p6, p7, w0, w1, w2, w3, minus_threshold, scale_bits,
    batches, rows, width, chunks, x_stride, up_stride, residual_stride,
    y,
    ACT: tl.constexpr, SPEC: tl.constexpr, HAS: tl.constexpr, MASK: tl.constexpr,
    PARAMS: tl.constexpr, G: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """y = residual + dropout(row_scale · act(x + bias[group]) [· up])."""
    if grid_row() >= batches * chunks:
        return
    width = as_aligned(width, T)
    x_stride = as_aligned(x_stride, T)
    up_stride = as_aligned(up_stride, T)
    block = locate_block(batches, chunks, rows, width, HAS.batch, T)
    group, first, count, in_group = locate_segment(group_sizes, block, rows, G, T)
    biases = _group_biases(bias, up_bias, width, block, group, SPEC, HAS, G, T)
    params = parameters.load_all((p0, p1, p2, p3, p4, p5, p6, p7), width, block, PARAMS, T)
    if MASK is not None:
        key_words = load_key(key, w0, w1, w2, w3, block.batch, MASK)

    for offset in tl.range(0, count, T.rows, num_stages=T.stages):
        row, n_rows = first + offset, tl.minimum(count - offset, T.rows)
        tile = Tile(block.batch * rows + row, block.col, n_rows, block.cols)
        valid = Tile(tile.row, tile.col, tl.where(in_group, n_rows, 0), tile.cols)
        gate, up_tile = load_gate_up(x, up, x_stride, up_stride, width, valid, SPEC, T)
        if HAS.residual:
            skip = load_tile(residual, as_aligned(residual_stride, T), tile, T.rows, T.cols, T)

        value = act_and_gate(gate + biases[0], up_tile + biases[1], params, ACT, SPEC)[0]
        if HAS.row_scale:
            value *= _load_row_scale(row_scale, valid, T)
        mask = None
        if MASK is not None:
            mask = tile_mask(key_words, -minus_threshold, row_ids, col_ids, row, valid, MASK, T)
            value *= scale_bits.to(tl.float32, bitcast=True)
        value = _mask_tile(value, valid, mask, T)
        if HAS.residual:
            value += skip
        store_tile(y, width, tile, value)


@kernel(_SCALARS)
def twinact_scaled_backward(
    x, up, bias, up_bias, row_scale, group_sizes, d_y, key, row_ids, col_ids,
    p0, p1, p2, p3, p4, p5, p6, p7, w0, w1, w2, w3, minus_threshold, scale_bits,
    batches, rows, width, chunks, x_stride, up_stride, d_y_stride,
    d_x, d_up, bias_sums, up_bias_sums, vector_sums, scalar_sums, dots,
    DERIV: tl.constexpr, SPEC: tl.constexpr, HAS: tl.constexpr, OUT: tl.constexpr,
    MASK: tl.constexpr, PARAMS: tl.constexpr, G: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """Compute the gradients; those of the biases, parameters and row scale as partial sums.

    g = dropout(d_y), and z = x + bias[group]
    d_x = g · row_scale · act'(z) [· up], and d_up = g · row_scale · act(z)
    d_row_scale = Σ g · act(z) [· up], over the columns
    """
    if grid_row() >= batches * chunks:
        return
    width = as_aligned(width, T)
    x_stride = as_aligned(x_stride, T)
    up_stride = as_aligned(up_stride, T)
    block = locate_block(batches, chunks, rows, width, HAS.batch, T)
    group, first, count, in_group = locate_segment(group_sizes, block, rows, G, T)
    biases = _group_biases(bias, up_bias, width, block, group, SPEC, HAS, G, T)
    params = parameters.load_all((p0, p1, p2, p3, p4, p5, p6, p7), width, block, PARAMS, T)
    if MASK is not None:
        key_words = load_key(key, w0, w1, w2, w3, block.batch, MASK)
    gate_sum, up_sum = zero_tile(T.row_block, T.cols), zero_tile(T.row_block, T.cols)
    param_sums = [zero_tile(T.row_block, T.cols) for _ in params]

    for offset in tl.range(0, count, T.rows, num_stages=T.stages):
        row, n_rows = first + offset, tl.minimum(count - offset, T.rows)
        tile = Tile(block.batch * rows + row, block.col, n_rows, block.cols)
        valid = Tile(tile.row, tile.col, tl.where(in_group, n_rows, 0), tile.cols)
        grad = load_tile(d_y, as_aligned(d_y_stride, T), valid, T.rows, T.cols, T)
        gate, up_tile = load_gate_up(x, up, x_stride, up_stride, width, valid, SPEC, T)

        gate, up_tile = gate + biases[0], up_tile + biases[1]
        value, gate_deriv, up_deriv, derivs = act_and_gate(gate, up_tile, params, DERIV, SPEC)
        mask = None
        if MASK is not None:
            mask = tile_mask(key_words, -minus_threshold, row_ids, col_ids, row, valid, MASK, T)
            grad *= scale_bits.to(tl.float32, bitcast=True)
        term = _mask_tile(grad * value, valid, mask, T)
        if HAS.row_scale:
            grad *= _load_row_scale(row_scale, valid, T)
        gate_grad = _mask_tile(grad * gate_deriv, valid, mask, T)
        up_grad = _mask_tile(grad * up_deriv, valid, mask, T)

        store_gate_up(d_x, d_up, width, tile, (gate_grad, up_grad), OUT.d_x, OUT.d_up, SPEC)
        if OUT.d_row_scale:
            r = tl.arange(0, T.rows)
            row_dots.store_sums(dots, rows, block, row + r, r < n_rows, term, T)
        gate_sum += fold_rows(gate_grad, T.row_block)
        up_sum += fold_rows(up_grad, T.row_block)
        if PARAMS is not None:
            terms = [_mask_tile(grad * deriv, valid, mask, T) for deriv in derivs]
            param_sums = parameters.add_terms(param_sums, terms, T)

    if PARAMS is not None:
        parameters.store_sums(
            vector_sums, scalar_sums, param_sums, batches, chunks, width, block, PARAMS, T
        )
    if OUT.d_bias or OUT.d_up_bias:
        dest = Tile(block.batch * chunks + block.chunk, block.col, 1, block.cols)
        sums = sum_row_block(gate_sum), sum_row_block(up_sum)
        store_gate_up(
            bias_sums, up_bias_sums, width, dest, sums, OUT.d_bias, OUT.d_up_bias, SPEC, True
        )
