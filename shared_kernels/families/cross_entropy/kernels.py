"""The two kernels of `softmax`. Upper-case arguments are constants:

    SPEC     the call's `Options`
    HAS      which inputs are present; the others are placeholders
    OUT      which results to write; the others are placeholders
    WIDTH    the length of a row, of which the first CLASSES columns are classes
    PICKS    how many `indices` a token has. Unless the call gathers, they are its one label
    T        the `Tiling`

A row is taken in *steps* of one tile. With a vocabulary such as 50257, most rows start in the
middle of a 16-byte vector. The steps of such a row then begin `shift` columns before it, where the
vector does. Only the first and the last step need a mask, and all others move whole vectors.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from shared_kernels.base.arrays import Array
from shared_kernels.families.cross_entropy.pointwise import logit_gradient, scale_logits
from shared_kernels.math.elementary import log
from shared_kernels.math.jit import compile_time, device_fn, kernel, tl
from shared_kernels.math.primitives import absolute, clamp_max, exp, reciprocal
from shared_kernels.tiling.heuristics import next_power_of_2
from shared_kernels.tiling.rows import to_fp32
from shared_kernels.tiling.tiles import Tile, store_tile

_next_power_of_2 = compile_time(next_power_of_2)


class LaneState(NamedTuple):
    """The running statistics of each lane (position in a tile), over the logits z it has read."""

    largest: Array
    exp_sum: Array
    """Σ exp(z - largest)."""
    gap_sum: Array
    """Σ exp(z - largest) · (largest - z), for the entropy."""
    logit_sum: Array
    unmasked: Array
    largest_step: Array


@kernel("rows stride")
def twinact_softmax_forward(
    logits, labels, indices, beta, rows, stride,
    largest, log_sum, picked, logit_sum, unmasked, entropy, argmax,
    SPEC: tl.constexpr, HAS: tl.constexpr, OUT: tl.constexpr,
    CLASSES: tl.constexpr, PICKS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """largest = max(z) and log_sum = log Σ exp(z - largest), with the other `STATISTICS`.

    A program reads its rows once. Each lane has its own running maximum and sum, so the loop needs
    no communication between threads.
    """
    first = tl.program_id(0).to(tl.int64) * T.rows
    row, is_counted = _locate_rows(labels, first, rows, SPEC, T)
    start, shift = _row_start(logits, row, stride, T)
    beta = load_if(True, beta, row, is_counted, 1.0) if HAS.beta else None

    zero, izero = tl.full((T.rows, T.cols), 0.0, tl.float32), tl.full((T.rows, T.cols), 0, tl.int32)
    lanes = LaneState(zero - 3.4028234663852886e38, zero, zero, zero, izero, izero)
    lanes = _add_logits(lanes, _load_edge(start, shift, 0, is_counted, CLASSES, T), 0, beta, SPEC)
    INNER: tl.constexpr = max(CLASSES // T.cols, 1)
    for step in tl.range(1, tl.max(tl.where(is_counted, INNER, 0)), num_stages=T.stages):
        lanes = _add_logits(lanes, _load_step(start, step, is_counted, T), step, beta, SPEC)
    for last in tl.static_range(INNER, (CLASSES + T.skew - 2) // T.cols + 1):
        lanes = _add_logits(
            lanes, _load_edge(start, shift, last, is_counted, CLASSES, T), last, beta, SPEC
        )

    row_max = tl.max(lanes.largest, 1, keep_dims=True)
    gap = clamp_max(row_max - lanes.largest, 200.0)
    rescale = exp(gap, -1.0)
    total = _fixed_point_sum(lanes.exp_sum * rescale)

    out = Tile(first, 0, tl.minimum(rows - first, T.rows), 1)
    store_tile(largest, 1, out, tl.where(is_counted, row_max, 0.0))
    store_tile(log_sum, 1, out, tl.where(is_counted, log(total), 0.0))
    index = _load_indices(indices, row, _get_pick_indices(PICKS), is_counted, CLASSES, PICKS)
    at_index = tl.load(logits + row * stride + index, index >= 0, 0.0).to(tl.float32)
    store_tile(
        picked, PICKS, Tile(first, 0, out.rows, PICKS), scale_logits(at_index, beta, SPEC)[0]
    )
    if OUT.logit_sum:
        store_tile(logit_sum, 1, out, _fixed_point_sum(lanes.logit_sum))
        store_tile(unmasked, 1, out, tl.sum(lanes.unmasked, 1, keep_dims=True))
    if OUT.entropy:
        mean_gap = _fixed_point_sum(tl.fma(lanes.exp_sum, gap, lanes.gap_sum) * rescale) / total
        store_tile(entropy, 1, out, tl.where(is_counted, log(total) + mean_gap, 0.0))
    if OUT.argmax:
        col = tl.where(lanes.largest == row_max, _column_ids(lanes.largest_step, shift, T), CLASSES)
        store_tile(argmax, 1, out, tl.maximum(tl.min(col, 1, keep_dims=True), 0))


@device_fn
def _add_logits(lanes, logits, step, beta, SPEC):
    """Return `lanes` updated with the tile `logits` of `step`, at one exponential per lane.

    The smaller of two terms is rescaled. A logit of -∞ changes nothing, so a shift only moves the
    results to other lanes.
    """
    z = scale_logits(logits, beta, SPEC)[0]
    is_max, gap = z > lanes.largest, absolute(z - lanes.largest)
    ratio, gap = exp(gap, -1.0), clamp_max(gap, 200.0)
    rescaled_gaps = tl.fma(lanes.exp_sum, gap, lanes.gap_sum) * ratio
    is_masked = logits == -math.inf
    return LaneState(
        tl.where(is_max, z, lanes.largest),
        tl.where(is_max, tl.fma(lanes.exp_sum, ratio, 1.0), lanes.exp_sum + ratio),
        tl.where(is_max, rescaled_gaps, tl.fma(ratio, gap, lanes.gap_sum)),
        tl.where(is_masked, lanes.logit_sum, lanes.logit_sum + z),
        tl.where(is_masked, lanes.unmasked, lanes.unmasked + 1),
        tl.where(is_max, step, lanes.largest_step),
    )


@device_fn
def _fixed_point_sum(values):
    """Return the row sums of `values` in fixed point, which is the same in any order or shift.

    The unit is a power of two. A float sum only tells whether the result is finite.
    """
    amax = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-20)
    unit = (amax.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-44
    int_sum = tl.sum((values * reciprocal(unit)).to(tl.int64), 1, keep_dims=True)
    float_sum = tl.sum(values, 1, keep_dims=True)
    return tl.where(tl.abs(float_sum) < math.inf, int_sum.to(tl.float32) * unit, float_sum)


@kernel("rows stride")
def twinact_softmax_backward(
    logits, labels, indices, beta, largest, log_sum, entropy,
    d_log_sum, d_picked, d_logit_sum, d_entropy, rows, stride,
    d_logits,
    SPEC: tl.constexpr, HAS: tl.constexpr, IN_PLACE: tl.constexpr,
    WIDTH: tl.constexpr, CLASSES: tl.constexpr, PICKS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """d_z = p · (d_log_sum - d_entropy · (log p + entropy)) + d_logit_sum + d_picked at `indices`.

    Here p = exp(z - largest - log_sum). A program takes one step of its rows.
    """
    STEPS: tl.constexpr = (WIDTH + T.skew - 2) // T.cols + 1
    first, step = (tl.program_id(0) // STEPS).to(tl.int64) * T.rows, tl.program_id(0) % STEPS
    row, is_counted = _locate_rows(labels, first, rows, SPEC, T)
    start, shift = _row_start(logits, row, stride, T)
    target = _row_start(logits if IN_PLACE else d_logits, row, WIDTH, T)[0]
    col, lane = _column_ids(step, shift, T), step * T.cols + tl.arange(0, T.cols)[None, :]

    in_bounds = row < rows
    beta = load_if(True, beta, row, in_bounds, 1.0) if HAS.beta else None
    token = (
        tl.load(largest + row, in_bounds, 0.0),
        tl.load(log_sum + row, in_bounds, 0.0),
        load_if(HAS.d_entropy, entropy, row, in_bounds, 0.0),
        load_if(HAS.d_log_sum, d_log_sum, row, in_bounds, 0.0),
        load_if(HAS.d_entropy, d_entropy, row, in_bounds, 0.0),
    )
    d_linear = load_if(HAS.d_logit_sum, d_logit_sum, row, in_bounds, 0.0)
    d_linear = tl.broadcast_to(d_linear, (T.rows, T.cols))
    if HAS.d_picked:
        first_pick, end_pick = _find_picks(indices, row, in_bounds, step, CLASSES, PICKS, T)
        for pick in tl.range(first_pick, end_pick):
            index = _load_indices(indices, row, pick, in_bounds, CLASSES, PICKS)
            term = tl.load(d_picked + row * PICKS + pick, in_bounds, 0.0)
            d_linear = tl.where(col == index, term + d_linear, d_linear)

    # The first step is an edge if rows are shifted, and the last one if it is not full.
    if (step >= T.skew // 8) & (step < CLASSES // T.cols):
        gradient = logit_gradient(
            _load_step(start, step, is_counted, T), beta, d_linear, token, SPEC
        )[0]
        tl.store(target + lane, gradient.to(target.dtype.element_ty), in_bounds)
    else:
        edge = _load_edge(start, shift, step, is_counted, CLASSES, T)
        rounded = logit_gradient(edge, beta, d_linear, token, SPEC)[0].to(target.dtype.element_ty)
        tl.store(target + lane, rounded, in_bounds & (col >= 0) & (col < WIDTH))


@device_fn
def _locate_rows(labels, first, rows, SPEC, T):
    """Return (row, is_counted) for the tile whose first row is `first`.

    `is_counted` is false for ignored and out-of-bounds rows, whose logits are not read.
    """
    row = first + tl.arange(0, T.rows)[:, None]
    return row, tl.load(labels + row, row < rows, SPEC.ignore_index) != SPEC.ignore_index


@device_fn
def _get_pick_indices(PICKS):
    return tl.arange(0, _next_power_of_2(PICKS))[None, :]


@device_fn
def _load_indices(indices, row, pick, row_mask, CLASSES, PICKS):
    """Load `indices[row, pick]` as int32. One out of range becomes -8, below any shifted column."""
    index = tl.load(indices + row * PICKS + pick, row_mask & (pick < PICKS), -1)
    return tl.where((index >= 0) & (index < CLASSES), index, -8).to(tl.int32)


@device_fn
def _find_picks(indices, row, row_mask, step, CLASSES, PICKS, T):
    """Return a range of picks that covers those whose index is in `step`. Most steps have none."""
    if PICKS == 1:
        return 0, 1
    else:
        pick = _get_pick_indices(PICKS)
        offset = _load_indices(indices, row, pick, row_mask, CLASSES, PICKS) - step * T.cols
        in_step = (offset > -T.skew) & (offset < T.cols)
        return tl.min(tl.where(in_step, pick, PICKS)), tl.max(tl.where(in_step, pick + 1, 0))


@device_fn
def _row_start(array, row, stride, T):
    """Return the pointer to each `row`'s first step, and its `shift` in columns before the row."""
    offset = row * stride
    shift = (offset % T.skew).to(tl.int32) if T.skew > 1 else 0
    return array + offset // T.align * T.align, shift


@device_fn
def _column_ids(step, shift, T):
    return step * T.cols + tl.arange(0, T.cols)[None, :] - shift


@device_fn
def _load_step(start, step, is_counted, T):
    """Load tile `step` of the rows at `start` as float32, with -∞ where not `is_counted`."""
    lane = step * T.cols + tl.arange(0, T.cols)[None, :]
    return to_fp32(tl.load(start + lane, is_counted, -math.inf), T)


@device_fn
def _load_edge(start, shift, step, is_counted, CLASSES, T):
    """Load tile `step` as `_load_step` does, with -∞ in the columns outside [0, CLASSES)."""
    col = _column_ids(step, shift, T)
    return _load_step(start, step, is_counted & (col >= 0) & (col < CLASSES), T)


@device_fn
def load_if(PRESENT, array, index, mask, default):
    """Load `array[index]` as float32, with `default` where `mask` is false or if not PRESENT."""
    if PRESENT:
        return tl.load(array + index, mask, default).to(tl.float32)
    else:
        return tl.full(index.shape, default, tl.float32)
