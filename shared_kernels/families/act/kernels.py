"""The forward and the backward kernel.

Stages are switched off at compile time. Upper-case arguments are constants:

    ACT    the device function or `Program` for `y`, and DERIV the one for its derivatives
    SPEC   the call's `Options`
    PARAMS the `ParamSpec` of the activation's array parameters `p0` to `p7`, or None
    HAS    which inputs are present; the others are placeholders
    OUT    which results to write; the others are placeholders
    MASK   the dropout `MaskSpec`, or None
    T      the `Tiling`
    EDGE   the `Tiling` of a skewed launch's two edges, which run a copy of the kernel; or None
"""

from __future__ import annotations

from shared_kernels.families.act import parameters
from shared_kernels.families.act.packing import load_biases, load_gate_up, store_gate_up
from shared_kernels.families.act.pointwise import act_and_gate
from shared_kernels.math.jit import kernel, tl
from shared_kernels.math.primitives import zero_unless
from shared_kernels.tiling.col_blocks import chunk_extent, grid_row, is_edge, locate_block, tile_at
from shared_kernels.tiling.dropout_mask import load_key, tile_mask
from shared_kernels.tiling.row_blocks import fold_rows, sum_row_block, zero_tile
from shared_kernels.tiling.tiles import Tile, as_aligned, load_tile, store_tile

_SCALARS = (
    "w0 w1 w2 w3 minus_threshold scale_bits batches rows width chunks steps short "
    "x_stride up_stride residual_stride d_y_stride"
)


@kernel(_SCALARS)
def twinact_act_forward(
    x, up, bias, up_bias, residual, key, row_ids, col_ids, p0, p1, p2, p3, p4, p5, p6, p7,
    w0, w1, w2, w3, minus_threshold, scale_bits,
    batches, rows, width, chunks, steps, short, x_stride, up_stride, residual_stride,
    y,
    ACT: tl.constexpr, SPEC: tl.constexpr, HAS: tl.constexpr, MASK: tl.constexpr,
    T: tl.constexpr, EDGE: tl.constexpr, PARAMS: tl.constexpr,
):  # fmt: skip
    """y = residual + dropout(act(x + bias) [* up])."""
    if grid_row() >= batches * chunks:
        return
    if EDGE is not None and is_edge():
        twinact_act_forward(
            x, up, bias, up_bias, residual, key, row_ids, col_ids, p0, p1, p2, p3, p4, p5, p6, p7,
            w0, w1, w2, w3, minus_threshold, scale_bits,
            batches, rows, width, chunks, steps, short, x_stride, up_stride, residual_stride,
            y, ACT, SPEC, HAS, MASK, EDGE, None, PARAMS,
        )  # fmt: skip
        return
    width = as_aligned(width, T)
    x_stride = as_aligned(x_stride, T)
    up_stride = as_aligned(up_stride, T)
    block = locate_block(batches, chunks, rows, width, HAS.batch, T)
    first, count = chunk_extent(block.chunk, steps, short, T)

    if MASK is not None:
        key_words = load_key(key, w0, w1, w2, w3, block.batch, MASK)
    biases = load_biases(bias, up_bias, width, block, SPEC, HAS, T)
    params = parameters.load_all((p0, p1, p2, p3, p4, p5, p6, p7), width, block, PARAMS, T)

    for step in tl.range(0, count, num_stages=T.stages):
        row = first + step * (T.skew * T.rows)
        tile = tile_at(block, row, rows, T)
        gate, up_tile = load_gate_up(x, up, x_stride, up_stride, width, tile, SPEC, T)
        if HAS.residual:
            skip = load_tile(residual, as_aligned(residual_stride, T), tile, T.rows, T.cols, T)

        value = act_and_gate(gate + biases[0], up_tile + biases[1], params, ACT, SPEC)[0]
        if MASK is not None:
            mask = tile_mask(key_words, -minus_threshold, row_ids, col_ids, row, tile, MASK, T)
            value = zero_unless(value * scale_bits.to(tl.float32, bitcast=True), *mask)
        if HAS.residual:
            value += skip
        store_tile(y, width, tile, value)


@kernel(_SCALARS)
def twinact_act_backward(
    x, up, bias, up_bias, d_y, key, row_ids, col_ids, p0, p1, p2, p3, p4, p5, p6, p7,
    w0, w1, w2, w3, minus_threshold, scale_bits,
    batches, rows, width, chunks, steps, short, x_stride, up_stride, d_y_stride,
    y, d_x, d_up, d_bias, d_up_bias, bias_sums, up_bias_sums, vector_sums, scalar_sums,
    ACT: tl.constexpr, DERIV: tl.constexpr, SPEC: tl.constexpr, HAS: tl.constexpr,
    OUT: tl.constexpr, MASK: tl.constexpr, T: tl.constexpr, EDGE: tl.constexpr,
    PARAMS: tl.constexpr,
):  # fmt: skip
    """Compute the gradients, recomputing the dropout mask and the activation.

        g = dropout(d_y), and z = x + bias
        d_x = g · act'(z) [· up], and d_up = g · act(z)
        d_bias = Σ d_x and d_up_bias = Σ d_up, over the rows

    Each chunk writes one row of float32 partial sums for the bias gradient. If there is only one
    chunk, it writes the gradient itself, which saves a launch.
    """
    if grid_row() >= batches * chunks:
        return
    if EDGE is not None and is_edge():
        twinact_act_backward(
            x, up, bias, up_bias, d_y, key, row_ids, col_ids, p0, p1, p2, p3, p4, p5, p6, p7,
            w0, w1, w2, w3, minus_threshold, scale_bits,
            batches, rows, width, chunks, steps, short, x_stride, up_stride, d_y_stride,
            y, d_x, d_up, d_bias, d_up_bias, bias_sums, up_bias_sums, vector_sums, scalar_sums,
            ACT, DERIV, SPEC, HAS, OUT, MASK, EDGE, None, PARAMS,
        )  # fmt: skip
        return
    width = as_aligned(width, T)
    x_stride = as_aligned(x_stride, T)
    up_stride = as_aligned(up_stride, T)
    block = locate_block(batches, chunks, rows, width, HAS.batch, T)
    first, count = chunk_extent(block.chunk, steps, short, T)

    biases = load_biases(bias, up_bias, width, block, SPEC, HAS, T)
    params = parameters.load_all((p0, p1, p2, p3, p4, p5, p6, p7), width, block, PARAMS, T)
    if MASK is not None:
        key_words = load_key(key, w0, w1, w2, w3, block.batch, MASK)
        scale = scale_bits.to(tl.float32, bitcast=True)
    gate_sum, up_sum = zero_tile(T.row_block, T.cols), zero_tile(T.row_block, T.cols)
    param_sums = [zero_tile(T.row_block, T.cols) for _ in params]

    for step in tl.range(0, count, num_stages=T.stages):
        row = first + step * (T.skew * T.rows)
        tile = tile_at(block, row, rows, T)
        gate_grad = load_tile(d_y, as_aligned(d_y_stride, T), tile, T.rows, T.cols, T)
        if HAS.x:
            gate, up_tile = load_gate_up(x, up, x_stride, up_stride, width, tile, SPEC, T)

        if MASK is not None:
            mask = tile_mask(key_words, -minus_threshold, row_ids, col_ids, row, tile, MASK, T)
            gate_grad *= scale
        up_grad = gate_grad
        if HAS.x:
            gate, up_tile = gate + biases[0], up_tile + biases[1]
            _, gate_deriv, up_deriv, derivs = act_and_gate(gate, up_tile, params, DERIV, SPEC)
            if PARAMS is not None:
                terms = [gate_grad * deriv for deriv in derivs]
                if MASK is None:
                    row_mask = tl.arange(0, T.rows)[:, None] < tile.rows
                    terms = [tl.where(row_mask, term, 0.0) for term in terms]
                else:
                    terms = [zero_unless(term, *mask) for term in terms]
                param_sums = parameters.add_terms(param_sums, terms, T)
            gate_grad, up_grad = gate_grad * gate_deriv, up_grad * up_deriv
            if OUT.y:
                value = act_and_gate(gate, up_tile, params, ACT, SPEC)[0]
                value = value if MASK is None else zero_unless(value * scale, *mask)
                store_tile(y, width, tile, value)
        if MASK is not None:
            gate_grad, up_grad = zero_unless(gate_grad, *mask), zero_unless(up_grad, *mask)

        store_gate_up(d_x, d_up, width, tile, (gate_grad, up_grad), OUT.d_x, OUT.d_up, SPEC)
        if MASK is None:
            valid = tl.arange(0, T.rows)[:, None] < tile.rows
            gate_grad, up_grad = tl.where(valid, gate_grad, 0.0), tl.where(valid, up_grad, 0.0)
        gate_sum += fold_rows(gate_grad, T.row_block)
        up_sum += fold_rows(up_grad, T.row_block)

    if PARAMS is not None:
        parameters.store_sums(
            vector_sums, scalar_sums, param_sums, batches, chunks, width, block, PARAMS, T
        )
    if OUT.d_bias or OUT.d_up_bias:
        dest = Tile(block.batch * chunks + block.chunk, block.col, 1, block.cols)
        sums = sum_row_block(gate_sum), sum_row_block(up_sum)
        if chunks == 1:
            store_gate_up(d_bias, d_up_bias, width, dest, sums, OUT.d_bias, OUT.d_up_bias, SPEC)
        else:
            # Pinned in L2, or the stream of tiles would evict them before the column sum runs.
            store_gate_up(
                bias_sums, up_bias_sums, width, dest, sums, OUT.d_bias, OUT.d_up_bias, SPEC,
                True,
            )  # fmt: skip
