"""From the arguments of `linear_cross_entropy` and `linear_log_probs` to their passes."""

import math
from typing import Any

from shared_kernels.arguments.checks import check_float
from shared_kernels.base.arrays import Array, dtype_of, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.composites.head.loss import HEAD_LOSS
from shared_kernels.composites.head.statistics import HEAD
from shared_kernels.families.cross_entropy import calls
from shared_kernels.families.cross_entropy.calls import Apply, LogProbs, Reduction
from shared_kernels.families.cross_entropy.checks import check_tokens, get_precision
from shared_kernels.families.cross_entropy.options import Options


def check_arrays(arrays: Arrays, class_axis: int, allows_several: bool) -> None:
    """Check the `arrays` of a head, whose weight has its classes along `class_axis`.

    `allows_several` says whether a token may have several labels.
    """
    x, weight = arrays["x"], arrays["weight"]
    check_float("x", x)
    check_float("weight", weight)
    shape, layout = tuple(weight.shape), ("(V, {})", "({}, V)")[class_axis]
    if x.ndim == 0:
        raise ValueError("x has shape (); it must be (..., D)")
    if len(shape) != 2 or shape[1 - class_axis] != x.shape[-1] or shape[class_axis] == 0:
        is_transposed = len(shape) == 2 and shape[class_axis] == x.shape[-1]
        raise ValueError(
            f"weight has shape {shape}; x of shape {tuple(x.shape)} needs "
            f"{layout.format(x.shape[-1])}, with at least one class"
            + (". It looks transposed: pass weight.T" if is_transposed else "")
        )
    if "bias" in arrays:
        check_float("bias", arrays["bias"])
        actual, expected = tuple(arrays["bias"].shape), (shape[class_axis],)
        if actual != expected:
            raise ValueError(f"bias has shape {actual}; weight of shape {shape} needs {expected}")
    if "temperature" in arrays:
        check_float("temperature", arrays["temperature"])
        if actual := tuple(arrays["temperature"].shape):
            raise ValueError(f"temperature has shape {actual}; it must be a scalar")
    check_tokens(arrays, "x", allows_several)


def linear_cross_entropy(
    apply: Apply, apply_composite: Apply, options: Options, reduction: Reduction, arrays: Arrays
) -> Array:
    """Return the loss of checked `arrays`. `apply` runs a pass, `apply_composite` `head_loss`."""
    if arrays["labels"].ndim == 0:
        one_token = calls.add_token_axis(arrays)
        return linear_cross_entropy(apply, apply_composite, options, reduction, one_token).sum()
    options, projection, tokens = _split_arrays(apply, options, arrays)
    # In float16, `head_loss` scales the logits' gradient by a bound that it needs before the first
    # chunk. The gradient of a z-loss grows with the logits, so it has no such bound.
    if reduction == "none" or (options.z_loss and dtype_of(arrays["x"]) == "float16"):
        statistics = calls.compute_statistics(apply, Call(HEAD, options), projection, tokens)
        loss = calls.compute_loss(apply, options, tokens, statistics)
    else:
        (loss,) = apply_composite(Call(HEAD_LOSS, options), {**projection, **tokens})
    return calls.reduce_loss(apply, options, reduction, tokens, loss)


def linear_log_probs(apply: Apply, options: Options, arrays: Arrays) -> LogProbs[Any]:
    """Return the `LogProbs` of checked `arrays`, by framework operations on `head`'s statistics."""
    options, inputs, tokens = _split_arrays(apply, options, arrays)
    labels, xp, dtype = tokens["labels"], get_namespace(arrays["x"]), get_precision(arrays["x"])
    is_counted = labels != options.ignore_index
    # JAX and ONNX have no label check, and give NaN instead.
    is_valid = (labels >= 0) & (labels < options.classes) | ~is_counted
    if labels.ndim == arrays["x"].ndim:
        options, inputs = (
            options._replace(gathers=True, ignore_index=0),
            {**inputs, "indices": labels},
        )
        tokens = {"labels": xp.cast(is_counted.any(-1), "int32")}
    if "temperature" in arrays:
        temperature = xp.cast(arrays["temperature"], dtype)
        beta = 1 / xp.where(temperature > 0, temperature, math.nan)
        inputs = {**inputs, "beta": xp.where(tokens["labels"] != options.ignore_index, beta, 1.0)}

    results = calls.compute_statistics(apply, Call(HEAD, options), inputs, tokens)
    row_max, log_sum = results["largest"], results["log_sum"]
    if options.gathers:
        log_probs = (results["picked"] - row_max[..., None]) - log_sum[..., None]
        log_probs = xp.where(is_counted, log_probs, 0.0)
    else:
        log_probs = (results["picked"] - row_max) - log_sum
    log_probs = log_probs * xp.cast(xp.where(is_valid, 1.0, math.nan), dtype)
    return LogProbs(log_probs, row_max + log_sum, results.get("entropy"), results["argmax"])


def _split_arrays(apply: Apply, options: Options, arrays: Arrays) -> tuple[Options, Arrays, Arrays]:
    """Return `options` with the vocabulary's size, the projection's arrays, and the tokens'."""
    classes = arrays["weight"].shape[options.class_axis]
    options, tokens = calls.prepare_tokens(apply, options, arrays, classes)
    return options, {n: arrays[n] for n in ("x", "weight", "bias") if n in arrays}, tokens
