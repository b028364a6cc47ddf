"""A vocabulary that a mesh splits. Shards exchange their statistics, and never their logits."""

import math

from shared_kernels.base.arrays import get_namespace
from shared_kernels.base.family import Arrays, Call, Run, ShardInfo

_IGNORED, _OTHER_SHARD = -2, -1
"""Shard-local labels of ignored tokens and of other shards' classes. No class is negative."""


def run_on_shard(run: Run, shards: ShardInfo, call: Call, arrays: Arrays) -> Arrays:
    """Run `call`, a pass of `softmax` or `head`, on one shard of the vocabulary.

    A forward pass returns the statistics of the full vocabulary, merged across `shards`.
    """
    labels, xp = arrays["labels"], get_namespace(arrays["labels"])
    is_counted = labels != call.options.ignore_index
    shifted = xp.where(labels < shards.start, _OTHER_SHARD, labels - shards.start)
    local = call.replace(options=call.options._replace(ignore_index=_IGNORED))
    inputs = {**arrays, "labels": xp.where(is_counted, shifted, _IGNORED)}
    if "indices" in arrays:
        inputs["indices"] = arrays["indices"] - shards.start
    results = run(local, inputs)
    if call.backward:
        return results
    if "argmax" in results:
        results["argmax"] = results["argmax"] + shards.start
    merged = _merge_statistics({name: shards.gather(array) for name, array in results.items()})
    # In an ignored token, `picked` is a sum of zeros already.
    return {n: merged[n] if n == "picked" else xp.where(is_counted, merged[n], 0) for n in results}


def _merge_statistics(parts: Arrays) -> Arrays:
    """Return the full vocabulary's statistics from `parts`, whose last axis indexes the shards."""
    xp = get_namespace(parts["largest"])
    maxima = xp.stop_gradient(parts["largest"])
    largest = xp.amax(maxima)
    log_sums = (parts["log_sum"] + (maxima - largest[..., None])).clip(min=-800.0)
    exp_sums = xp.exp(log_sums)
    results = {name: part.sum(-1) for name, part in parts.items()}
    results.update(largest=largest, log_sum=xp.elementary.log(exp_sums.sum(-1)))
    if "entropy" in parts:
        gaps = xp.where(parts["log_sum"] == -math.inf, 0.0, parts["entropy"] - log_sums)
        results["entropy"] = results["log_sum"] + (exp_sums * gaps).sum(-1) / exp_sums.sum(-1)
    if "argmax" in parts:
        negated = xp.where(maxima == largest[..., None], -parts["argmax"], -(2**31) + 1)
        results["argmax"] = -xp.amax(negated)
    return results
