"""The arithmetic on one logit and on one token, for the kernels and the portable forms alike."""

import math
from typing import Any

from shared_kernels.base.arrays import Array
from shared_kernels.families.cross_entropy.options import Options
from shared_kernels.math.activations import tanh
from shared_kernels.math.jit import device_fn
from shared_kernels.math.primitives import clamp_min, exp, full_like, select


@device_fn
def scale_logits(logits: Array, beta: Array | None, spec: Options) -> tuple[Array, Any]:
    """Return z = softcap · tanh(logits · scale / softcap) / temperature, and dz / dlogits.

    `beta` is the inverse of a temperature that is an array, or None. A logit of -∞ stays -∞.
    """
    if spec.softcap is None:
        z, deriv = logits * (spec.scale / spec.temperature), 1.0
    else:
        z, deriv = tanh(logits * (spec.scale / spec.softcap))
        z = select(logits == -math.inf, logits, z * (spec.softcap / spec.temperature))
    if beta is not None:
        is_masked = logits == -math.inf  # autodiff would add 0 × ∞ to the gradient of `beta`
        z, deriv = select(is_masked, logits, select(is_masked, 0.0, z) * beta), deriv * beta
    return z, deriv * (spec.scale / spec.temperature)


@device_fn
def logit_gradient(
    logits: Array, beta: Array | None, d_linear: Array, token: tuple[Array, ...], spec: Options
) -> tuple[Array, Array]:
    """Return the gradients of `logits` and of z, from the statistics and gradients in `token`.

        d_z = p · (d_log_sum - d_entropy · (log p + entropy)) + d_linear

    `d_linear` comes from the statistics that are linear in z: `picked` and `logit_sum`.
    """
    largest, log_sum, entropy, d_log_sum, d_entropy = token
    z, deriv = scale_logits(logits, beta, spec)
    log_p = clamp_min((z - largest) - log_sum, -800.0)  # so that a p of 0 is not multiplied by ∞
    factor = d_log_sum - d_entropy * (log_p + entropy) if spec.entropy else d_log_sum
    d_z = exp(log_p, 1.0) * factor + d_linear
    return select(logits == -math.inf, 0.0, d_z * deriv), d_z


@device_fn
def token_loss(labels: Array, token: tuple[Array, ...], spec: Options) -> tuple[Array, ...]:
    """Return a token's loss and its derivatives, from the statistics in `token`.

    The loss is L - (1 - ε) · picked - ε · mean(z) + z_loss · L², where L = largest + log_sum. The
    derivatives are with respect to `log_sum`, `picked` and `logit_sum`. All four results are NaN
    where `labels` is out of range.
    """
    largest, log_sum, picked, logit_sum, unmasked = token
    is_class = (labels >= 0) & (labels < spec.classes)
    loss, one = largest - picked, select(is_class, full_like(largest, 1.0), math.nan)
    if spec.label_smoothing != 0:
        mean_gap = largest - logit_sum / unmasked
        loss = loss * (1 - spec.label_smoothing) + mean_gap * spec.label_smoothing
    loss, log_sum_deriv = loss + log_sum, one
    if spec.z_loss != 0:
        loss = loss + (largest + log_sum) * (largest + log_sum) * spec.z_loss
        log_sum_deriv = one + (largest + log_sum) * (2 * spec.z_loss)
    picked_deriv = one * (spec.label_smoothing - 1)
    return loss * one, log_sum_deriv, picked_deriv, one * -spec.label_smoothing / unmasked
