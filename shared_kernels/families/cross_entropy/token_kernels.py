"""The two kernels of `token_loss`. The constants are those of the kernels of `softmax`.

Without statistics every loss is 1, so that the total is the divisor of a mean. Kernels do this
little work because the frameworks would each round and add it in their own way.
"""

from __future__ import annotations

from shared_kernels.families.cross_entropy.kernels import load_if
from shared_kernels.families.cross_entropy.pointwise import token_loss
from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.tiling.rows import get_chunk, row_sum
from shared_kernels.tiling.tiles import Tile, store_tile


@kernel("rows chunks")
def twinact_token_loss_forward(
    labels, token_weights, largest, log_sum, picked, logit_sum, unmasked, rows, chunks,
    loss, partial_sums,
    SPEC: tl.constexpr, HAS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """loss = weight · (L - (1 - ε) · picked - ε · mean(z) + z_loss · L²), or a partial sum."""
    dest, batch, chunk = get_chunk(chunks, True)
    index, valid, is_counted, weight, terms = _token_losses(
        labels, token_weights, largest, log_sum, picked, logit_sum, unmasked,
        batch, chunk, rows, SPEC, HAS, T,
    )  # fmt: skip
    weighted = tl.where(is_counted, weight * terms[0], 0.0)
    if SPEC.totals:
        store_tile(partial_sums, 1, Tile(dest, 0, 1, 1), row_sum(weighted, T))
    else:
        tl.store(loss + index, weighted, valid)


@kernel("rows chunks")
def twinact_token_loss_backward(
    labels, token_weights, largest, log_sum, picked, logit_sum, unmasked, d_loss, rows, chunks,
    d_token_weights, d_log_sum, d_picked, d_logit_sum,
    SPEC: tl.constexpr, HAS: tl.constexpr, OUT: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """d_statistic = d_loss · weight · derivative, and d_weight = d_loss · loss / weight."""
    _, batch, chunk = get_chunk(chunks, True)
    index, valid, is_counted, weight, terms = _token_losses(
        labels, token_weights, largest, log_sum, picked, logit_sum, unmasked,
        batch, chunk, rows, SPEC, HAS, T,
    )  # fmt: skip
    grad = tl.load(d_loss + batch) if SPEC.totals else tl.load(d_loss + index, is_counted, 0.0)
    if OUT.d_token_weights:
        _store_masked(d_token_weights + index, grad * terms[0], valid, is_counted)
    if OUT.d_log_sum:
        _store_masked(d_log_sum + index, grad * weight * terms[1], valid, is_counted)
    if OUT.d_picked:
        _store_masked(d_picked + index, grad * weight * terms[2], valid, is_counted)
    if OUT.d_logit_sum:
        _store_masked(d_logit_sum + index, grad * weight * terms[3], valid, is_counted)


@device_fn
def _token_losses(
    labels, token_weights, largest, log_sum, picked, logit_sum, unmasked,
    batch, chunk, rows, SPEC, HAS, T,
):  # fmt: skip
    """Return (index, valid, is_counted, weight, terms) for the tokens of `chunk` in `batch`.

    `valid` masks the tokens that are in bounds, and `is_counted` those that are not ignored either.
    `terms` holds the results of `token_loss`, or only a loss of 1 without statistics.
    """
    token = chunk.to(tl.int64) * T.cols + tl.arange(0, T.cols)[None, :]
    index, valid = batch.to(tl.int64) * rows + token, token < rows
    label = tl.load(labels + index, valid, SPEC.ignore_index)
    is_counted = label != SPEC.ignore_index
    weight = load_if(HAS.token_weights, token_weights, index, is_counted, 1.0)
    statistics = (
        load_if(HAS.largest, largest, index, is_counted, 1.0),
        load_if(HAS.largest, log_sum, index, is_counted, 1.0),
        load_if(HAS.largest, picked, index, is_counted, 1.0),
        load_if(HAS.logit_sum, logit_sum, index, is_counted, 1.0),
        load_if(HAS.logit_sum, unmasked, index, is_counted, 1.0),
    )
    terms = token_loss(label, statistics, SPEC) if HAS.largest else statistics[:1]
    return index, valid, is_counted, weight, terms


@device_fn
def _store_masked(pointers, values, valid, is_counted):
    tl.store(pointers, tl.where(is_counted, values, 0.0).to(pointers.dtype.element_ty), valid)
