"""The kernels that move rows. Upper-case arguments are constants:

    K       the number of choices, of which UNROLL are in flight together
    COUNT   the number of experts, if there is a bias
    HAS     which inputs are present; the others are placeholders
    OUT     which results to write; the others are placeholders
    T       the `Tiling`, whose rows are tokens

Indices are never trusted: a choice with an out-of-bounds index is dropped.
"""

from __future__ import annotations

from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.math.primitives import upcast
from shared_kernels.tiling import row_dots
from shared_kernels.tiling.col_blocks import grid_row, locate_block, tile_at
from shared_kernels.tiling.groups import locate_segment
from shared_kernels.tiling.row_blocks import fold_rows, sum_row_block, zero_tile
from shared_kernels.tiling.tiles import Tile, as_aligned, load_tile, store_tile

_SCALARS = "batches tokens row_count width chunks token_stride row_stride"


@device_fn
def _load_route(experts, places, weights, row_count, batch, tile, k, K, HAS, T):
    """Return (row, expert, weight, has_row) for choice `k` of each token in `tile`.

    `expert` is -1 for a dropped choice, and `has_row` says whether its row is in bounds.
    """
    r = tl.arange(0, T.rows)[:, None]
    index, length = (tile.row.to(tl.int64) + r) * K + k, tl.cast(row_count, tl.int64)
    row = tl.load(places + index, r < tile.rows, -1)
    expert = tl.load(experts + index, r < tile.rows, -1)
    has_row = (row >= 0) & (row < length)
    expert = tl.where(has_row, expert, -1)
    weight = expert
    if HAS.weights:
        weight = tl.where(expert >= 0, tl.load(weights + index, r < tile.rows).to(tl.float32), 0.0)
    return batch * length + row, expert, weight, has_row


@device_fn
def _row_pointers(array, stride, row, row_mask, block, T):
    """Return pointers to `block`'s columns in the rows `row` of `array`, and their access mask."""
    c = tl.arange(0, T.cols)[None, :]
    return array + (row.to(tl.int64) * stride + block.col) + c, row_mask & (c < block.cols)


@device_fn
def _gather_rows(array, stride, row, row_mask, block, T, LAST=False):
    """Load `block`'s columns of the rows `row` of `array` as float32; 0 where not `row_mask`.

    LAST is as in `load_tile`.
    """
    pointers, in_bounds = _row_pointers(array, stride, row, row_mask, block, T)
    values = tl.load(pointers, in_bounds, 0.0, eviction_policy="evict_first" if LAST else "")
    return upcast(values, T.align > 1)


@device_fn
def _load_term(rows, stride, bias, width, row, expert, block, COUNT, HAS, T):
    """Return `rows[row] + bias[expert]` in `block`'s columns, or zeros where `expert` is -1."""
    term = _gather_rows(rows, stride, row, expert >= 0, block, T, True)
    if HAS.bias:
        valid = (expert >= 0) & (expert < COUNT)
        term += _gather_rows(bias, width, block.batch * COUNT + expert, valid, block, T)
    return term


@kernel(_SCALARS)
def twinact_gather(
    rows, experts, places, weights, bias, batches, tokens, row_count, width, chunks, row_stride,
    sums,
    K: tl.constexpr, UNROLL: tl.constexpr, COUNT: tl.constexpr, HAS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """sums[t] = Σₖ weights[t, k] · (rows[places[t, k]] + bias[experts[t, k]])."""
    if grid_row() >= batches * chunks:
        return
    width, row_stride = as_aligned(width, T), as_aligned(row_stride, T)
    block = locate_block(batches, chunks, tokens, width, HAS.batch, T)
    tile = tile_at(block, block.chunk * T.rows, tokens, T)
    total = tl.full((T.rows, T.cols), 0.0, tl.float32)
    for first in tl.range(0, K, UNROLL):
        for k in tl.static_range(UNROLL):
            row, expert, weight, _ = _load_route(
                experts, places, weights, row_count, block.batch, tile, first + k, K, HAS, T
            )
            term = _load_term(rows, row_stride, bias, width, row, expert, block, COUNT, HAS, T)
            total = tl.fma(term, weight, total) if HAS.weights else total + term
    store_tile(sums, width, tile, total)


@kernel(_SCALARS)
def twinact_scatter(
    per_token, experts, places, weights, rows, bias,
    batches, tokens, row_count, width, chunks, token_stride, row_stride,
    copies, dots,
    K: tl.constexpr, UNROLL: tl.constexpr, COUNT: tl.constexpr, HAS: tl.constexpr,
    OUT: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """copies[places[t, k]] = weights[t, k] · per_token[t].

    The weights' gradient is dots[t, k] = per_token[t] · (rows[places[t, k]] + bias[experts[t, k]]).
    """
    if grid_row() >= batches * chunks:
        return
    width, row_stride = as_aligned(width, T), as_aligned(row_stride, T)
    block = locate_block(batches, chunks, tokens, width, HAS.batch, T)
    tile = tile_at(block, block.chunk * T.rows, tokens, T)
    value = load_tile(per_token, as_aligned(token_stride, T), tile, T.rows, T.cols, T)

    for first in tl.range(0, K, UNROLL):
        # All loads come first, since the compiler may not move one ahead of a store.
        choices, terms = (), ()
        for k in tl.static_range(UNROLL):
            row, expert, weight, has_row = _load_route(
                experts, places, weights, row_count, block.batch, tile, first + k, K, HAS, T
            )
            choices += ((row, expert, weight, has_row),)
            if OUT.dots:
                terms += (
                    _load_term(rows, row_stride, bias, width, row, expert, block, COUNT, HAS, T),
                )

        for k in tl.static_range(UNROLL):
            row, expert, weight, has_row = choices[k]
            routed = tl.where(expert >= 0, value, 0.0)
            if OUT.copies:
                pointers, in_bounds = _row_pointers(copies, width, row, has_row, block, T)
                copy = routed * weight if HAS.weights else routed
                tl.store(pointers, copy.to(copies.dtype.element_ty), in_bounds)
            if OUT.dots:
                r = tl.arange(0, T.rows)
                index = (block.chunk * T.rows + r) * K + (first + k)
                row_dots.store_sums(
                    dots, tokens * K, block, index, r < tile.rows, routed * terms[k], T
                )


@kernel(_SCALARS)
def twinact_bias_terms(
    d_y, sources, weights, group_sizes, batches, tokens, row_count, width, chunks, token_stride,
    partial_sums,
    K: tl.constexpr, HAS: tl.constexpr, G: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """d_bias[e] = Σ weights[t, k] · d_y[t] over the choices of expert e, a segment at a time."""
    if grid_row() >= batches * chunks:
        return
    width, length = as_aligned(width, T), tokens * K
    block = locate_block(batches, chunks, row_count, width, HAS.batch, T)
    _, first, count, in_group = locate_segment(group_sizes, block, row_count, G, T)
    batch, r = block.batch.to(tl.int64), tl.arange(0, T.rows)[:, None]
    total = zero_tile(T.row_block, T.cols)
    for offset in tl.range(0, tl.where(in_group, count, 0), T.rows):
        choice = tl.load(sources + batch * row_count + first + offset + r, offset + r < count, -1)
        valid = (choice >= 0) & (choice < length)
        term = _gather_rows(
            d_y, as_aligned(token_stride, T), batch * tokens + choice // K, valid, block, T
        )
        if HAS.weights:
            term *= tl.load(weights + batch * length + choice, valid, 0.0).to(tl.float32)
        total += fold_rows(term, T.row_block)
    dest = Tile(batch * chunks + block.chunk, block.col, 1, block.cols)
    store_tile(partial_sums, width, dest, sum_row_block(total), True)
