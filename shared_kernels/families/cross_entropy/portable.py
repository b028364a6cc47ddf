"""The passes of `softmax` and `token_loss` in array operations.

The values of an ignored token are replaced before any arithmetic, or a NaN among them would come
back in a derivative as 0 × NaN.
"""

from __future__ import annotations

import math

from shared_kernels.base.arrays import Array, dtype_of, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution.portable import Dropout, compute_dtype
from shared_kernels.families.cross_entropy.options import DIFFERENTIABLE
from shared_kernels.families.cross_entropy.pointwise import logit_gradient, scale_logits, token_loss
from shared_kernels.math.indexing import arange_int32
from shared_kernels.math.primitives import clamp_min, full_like, select


def softmax_forward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    logits, is_counted = _mask_logits(call, arrays, 0.0)
    xp, requested = get_namespace(logits), dict(call.results)
    z = scale_logits(logits, _get_beta(arrays), call.options)[0]
    largest = xp.stop_gradient(xp.amax(z))
    largest = select(largest == -math.inf, -3.4028234663852886e38, largest)
    shifted = clamp_min(z - largest[..., None], -800.0)  # avoids 0 × ∞ in the entropy
    terms = xp.exp(shifted)
    total = terms.sum(-1)
    stats = {"largest": largest, "log_sum": xp.elementary.log(total)}
    if "logit_sum" in requested:
        stats["logit_sum"] = select(logits == -math.inf, 0.0, z).sum(-1)
        stats["unmasked"] = xp.cast(logits != -math.inf, dtype_of(z)).sum(-1)
    if "entropy" in requested:
        stats["entropy"] = stats["log_sum"] - (terms * shifted).sum(-1) / total
    if "argmax" in requested:
        stats["argmax"] = z.argmax(-1)
    indices = _get_indices(call, arrays)
    if call.options.gathers:
        picked = select(indices >= 0, xp.take_columns(z, indices.clip(min=0)), 0.0)
    else:
        picked = select(_column_ids(z) == indices, z, 0.0).sum(-1)
    return {"picked": picked, **{n: select(is_counted, value, 0) for n, value in stats.items()}}


def softmax_backward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    logits, is_counted = _mask_logits(call, arrays, -math.inf)
    xp = get_namespace(logits)
    indices, zero = _get_indices(call, arrays), full_like(arrays["largest"], 0.0)

    def get_column(name: str) -> Array:
        return select(is_counted, arrays.get(name, zero), 0.0)[..., None]

    d_linear = get_column("d_logit_sum")
    if not call.options.gathers:
        is_label = _column_ids(logits) == indices
        d_linear = select(is_label, get_column("d_picked") + d_linear, d_linear)
    elif "d_picked" in arrays:
        d_picked = select(indices >= 0, arrays["d_picked"], 0.0)
        d_linear = xp.add_to_columns(
            xp.broadcast_to(d_linear, logits.shape), indices.clip(min=0), d_picked
        )

    token = tuple(map(get_column, ("largest", "log_sum", "entropy", "d_log_sum", "d_entropy")))
    spec = call.options._replace(entropy="d_entropy" in arrays)
    d_logits, d_z = logit_gradient(logits, _get_beta(arrays), d_linear, token, spec)
    if "d_beta" not in dict(call.results):
        return {"d_logits": d_logits}
    is_masked = logits == -math.inf
    dz_dbeta = scale_logits(select(is_masked, 0.0, logits), None, spec)[0]
    return {"d_logits": d_logits, "d_beta": (select(is_masked, 0.0, d_z) * dz_dbeta).sum(-1)}


def _mask_logits(call: Call, arrays: Arrays, fill_value: float) -> tuple[Array, Array]:
    """Return the masked logits, and `is_counted`, the mask of the tokens that are not ignored.

    Ignored tokens get `fill_value`, and padding columns get -∞.
    """
    logits, is_counted = arrays["logits"], arrays["labels"] != call.options.ignore_index
    logits = select(is_counted[..., None], logits, fill_value)
    if padding := call.options.padding:
        logits = select(_column_ids(logits) < logits.shape[-1] - padding, logits, -math.inf)
    return logits, is_counted


def _get_indices(call: Call, arrays: Arrays) -> Array:
    """Return the (..., K) columns that `picked` reads; -1 if ignored or out of range."""
    labels, classes = arrays["labels"][..., None], arrays["logits"].shape[-1] - call.options.padding
    indices = arrays.get("indices", labels)
    is_valid = (labels != call.options.ignore_index) & (indices >= 0) & (indices < classes)
    return select(is_valid, indices, -1)


def _get_beta(arrays: Arrays) -> Array | None:
    return arrays["beta"][..., None] if "beta" in arrays else None


def _column_ids(logits: Array) -> Array:
    return arange_int32(logits.shape[-1], logits)[(None,) * (logits.ndim - 1)]


def token_loss_forward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    is_counted, weight, (loss, *_) = _token_losses(call, arrays)
    return {"loss": select(is_counted, weight * loss, 0.0)}


def token_loss_backward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    is_counted, weight, (loss, *derivs) = _token_losses(call, arrays)
    d_loss = select(is_counted, arrays["d_loss"], 0.0)
    grads = {f"d_{n}": d_loss * weight * s for n, s in zip(DIFFERENTIABLE, derivs, strict=False)}
    return {**grads, "d_token_weights": d_loss * loss}


def _token_losses(call: Call, arrays: Arrays) -> tuple[Array, Array, tuple[Array, ...]]:
    """Return the mask of tokens that are not ignored, their weights, and `token_loss`'s results."""
    labels = arrays["labels"]
    is_counted = labels != call.options.ignore_index
    one = get_namespace(labels).cast(labels == labels, compute_dtype(call, arrays))

    def get_or_one(name: str) -> Array:
        return select(is_counted, arrays[name], 1.0) if name in arrays else one

    if "largest" not in arrays:
        return is_counted, get_or_one("token_weights"), (one,)
    token = tuple(map(get_or_one, ("largest", "log_sum", "picked", "logit_sum", "unmasked")))
    losses = token_loss(select(is_counted, labels, 0), token, call.options)
    return is_counted, get_or_one("token_weights"), losses
