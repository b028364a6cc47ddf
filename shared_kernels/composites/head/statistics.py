"""`head`: the framework's matmuls around `softmax`, a chunk at a time.

    logits = x · weightᵀ + bias, for a weight of shape (V, D)
    d_x = d_logits · weight, d_weight = Σ d_logitsᵀ · x and d_bias = Σ d_logits, in float32

The backward pass recomputes each chunk's logits. A forward pass can be asked for the gradients of
the *total* loss beside its statistics, which saves that matmul.

The gradient of a weight of shape (D, V) is made in that shape. Given a transposed one, XLA would
carry the transposition into the optimizer, and from there into the embedding's gradient.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from shared_kernels.base.arrays import Array, dtype_of, get_namespace
from shared_kernels.base.family import Arrays, Axes, Call, Collective, Run, ShardInfo, register_op
from shared_kernels.execution.composite import Composite, run_composite
from shared_kernels.execution.gradients import compute_vjp
from shared_kernels.execution.portable import compute_dtype
from shared_kernels.families.cross_entropy import vocab_parallel
from shared_kernels.families.cross_entropy.checks import get_precision
from shared_kernels.families.cross_entropy.declaration import (
    SAVED_PER_TOKEN,
    find_zero_gradients,
    get_token_axes,
)
from shared_kernels.families.cross_entropy.options import (
    DIFFERENTIABLE,
    SOFTMAX,
    TOKEN_LOSS,
    Options,
    statistic_dtypes,
)

HEAD = "head"
GRADIENTS = ("d_x", "d_weight", "d_bias")

_PER_CLASS = ("weight", "bias")
_ALIGNED_CLASSES = 64
"""Unless the vocabulary is a multiple of 8, cuBLAS takes several times as long."""
_ALIGNED_TOKENS = 512
_FROZEN_WEIGHT_TOKENS = 1024
"""Enough for compute-bound matmuls. Without the weight's gradient, larger chunks gain nothing."""


def _run_head(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Run the forward or backward pass `call` on one device, and return `call.results`."""
    x, labels, results = arrays["x"], arrays["labels"], call.results
    if call.options.class_axis:
        arrays = {**arrays, "weight": arrays["weight"].T}
    xp, token_count, classes = get_namespace(x), math.prod(labels.shape), arrays["weight"].shape[0]

    tokens = {
        name: array.reshape((token_count, *array.shape[labels.ndim :]))
        for name, array in arrays.items()
        if name not in _PER_CLASS
    }
    indices = xp.nonzero(tokens["labels"] != call.options.ignore_index)
    if indices is not None:
        tokens = {name: array[indices] for name, array in tokens.items()}

    padding = -classes % _ALIGNED_CLASSES if classes % 8 else 0
    per_class = {name: _pad_rows(arrays[name], padding) for name in _PER_CLASS if name in arrays}
    padded = call.replace(options=call.options._replace(padding=padding))
    outputs = _run_chunks(run, padded, tokens, per_class)

    def restore_shape(name: str, array: Array) -> Array:
        if name == "d_weight" and call.options.class_axis:
            return array[:, :classes]
        if name.removeprefix("d_") in _PER_CLASS:
            return array[:classes]
        array = array if indices is None else xp.segment_sum(token_count, indices, array)
        return array.reshape((*labels.shape, *array.shape[1:]))

    return {name: restore_shape(name, xp.cast(outputs[name], dtype)) for name, dtype in results}


def _run_chunks(run: Run, call: Call, tokens: Arrays, per_class: Arrays) -> Arrays:
    """Run `_run_chunk` on each chunk of `tokens`, and return the concatenated or summed results."""
    x, xp = tokens["x"], get_namespace(tokens["x"])
    has_gradients = any(name in GRADIENTS for name, _ in call.results)
    d_loss = _choose_d_loss(call, tokens) if has_gradients and not call.backward else None
    run_chunk = functools.partial(_run_chunk, run, call, per_class, d_loss)
    run_chunk = run_chunk if has_gradients else xp.checkpoint(run_chunk)

    # Without the barriers, XLA would save the forward pass's logits instead of computing them
    # again, and overlap two chunks.
    tokens = xp.optimization_barrier(tokens)
    token_bytes = per_class["weight"].shape[0] * x.dtype.itemsize
    if (size := _choose_chunk_size(call, x.shape[0], token_bytes)) is None:
        sums, *parts = run_chunk({}, tokens)
    else:
        # The first chunk is the short one. It creates the sums, which then need no zero fill.
        first = (x.shape[0] - 1) % size + 1
        sums, part = run_chunk({}, {name: array[:first] for name, array in tokens.items()})
        sums, part, tokens = xp.optimization_barrier((sums, part, tokens))
        sums, rest = xp.scan_rows(run_chunk, sums, {n: a[first:] for n, a in tokens.items()}, size)
        parts = [part, *rest]

    outputs = {name: xp.concatenate([part[name] for part in parts], 0) for name in parts[0]}
    outputs.update(sums)
    if d_loss is not None and dtype_of(x) == "float16":
        outputs.update({name: outputs[name] / d_loss for name in GRADIENTS if name in outputs})
    return outputs


def _choose_chunk_size(call: Call, token_count: Any, token_bytes: int) -> int | None:
    """Return the tokens in a chunk whose logits fit `options.chunk_bytes`, or None for all.

    The chunks are as few as possible, since each reads and writes the weight's gradient.
    """
    max_tokens, results = max(call.options.chunk_bytes // token_bytes, 1), dict(call.results)
    if "d_x" in results and "d_weight" not in results:
        max_tokens = min(max_tokens, _FROZEN_WEIGHT_TOKENS)
    if type(token_count) is not int or token_count <= max_tokens:  # a symbolic size is not split
        return None
    alignment = _ALIGNED_TOKENS if max_tokens >= _ALIGNED_TOKENS else 1
    chunks = math.ceil(token_count / (max_tokens - max_tokens % alignment))
    return math.ceil(token_count / chunks / alignment) * alignment


def _run_chunk(
    run: Run, call: Call, per_class: Arrays, d_loss: Array | None, sums: Arrays, chunk: Arrays
) -> tuple[Arrays, Arrays]:
    """Return `sums` plus the weight and bias gradients of `chunk`, and its per-token results."""
    xp, weight, dtypes = get_namespace(chunk["x"]), per_class["weight"], dict(call.results)
    softmax = call.replace(family=SOFTMAX, backward=False)
    # A NaN in an ignored token would enter the weight's gradient as 0 × NaN.
    x = xp.where((chunk["labels"] != call.options.ignore_index)[:, None], chunk["x"], 0)
    logits = xp.matmul_transposed(x, weight, per_class.get("bias"))

    inputs = {
        n: a for n, a in {"logits": logits, **chunk}.items() if n not in ("x", "token_weights")
    }
    outputs: Arrays = {}
    if not call.backward:
        results = tuple(statistic_dtypes(call.options, compute_dtype(call, {"x": x})).items())
        outputs = run(softmax.replace(results=results), inputs)
        if d_loss is not None:
            inputs = {**inputs, **outputs, **_backward_loss(run, call, chunk, outputs, d_loss)}
    elif "d_beta" in dtypes:
        outputs = compute_vjp(run, softmax, inputs, {"d_beta": dtypes["d_beta"]})
    if not any(name in dtypes for name in GRADIENTS):
        return sums, outputs

    backward = softmax.replace(results=(("d_logits", dtype_of(x)),), backward=True, donates=True)
    d_logits, sums = run(backward, inputs)["d_logits"], dict(sums)
    if "d_x" in dtypes:
        outputs = {**outputs, "d_x": xp.matmul(d_logits, weight, None)}
    if "d_weight" in dtypes:
        left, right = (x, d_logits) if call.options.class_axis else (d_logits, x)
        sums["d_weight"] = xp.matmul(left.T, right, sums.get("d_weight"))
    if "d_bias" in dtypes:
        column_sums = xp.column_sums(d_logits)
        sums["d_bias"] = sums["d_bias"] + column_sums if "d_bias" in sums else column_sums
    return sums, outputs


def _backward_loss(run: Run, call: Call, chunk: Arrays, outputs: Arrays, d_loss: Array) -> Arrays:
    """Return the gradients of `d_loss` · total loss with respect to the statistics `outputs`."""
    results = tuple([(f"d_{n}", dtype_of(outputs[n])) for n in DIFFERENTIABLE if n in outputs])
    backward = call.replace(family=TOKEN_LOSS, results=results, backward=True)
    inputs = {name: array for name, array in chunk.items() if name != "x"}
    return run(backward, {**inputs, **outputs, "d_loss": d_loss})


def _choose_d_loss(call: Call, tokens: Arrays) -> Array:
    """Return a substitute for the gradient of the total loss, which is not known yet.

    It is 1, except in float16. The user's loss scale arrives only with the real gradient, so there
    it scales the largest logit gradient to about 2¹², which leaves the most range for small ones.
    """
    x, xp = tokens["x"], get_namespace(tokens["x"])
    one = xp.zeros((), compute_dtype(call, {"x": x}), x) + 1
    if dtype_of(x) != "float16" or x.shape[0] == 0:
        return one
    max_weight = one
    if "token_weights" in tokens:
        is_counted = tokens["labels"] != call.options.ignore_index
        weights = xp.where(is_counted, xp.cast(tokens["token_weights"], "float32"), 0.0)
        max_weight = xp.stop_gradient(xp.amax(abs(weights))) + 1e-20
    return 2**12 / call.options.scale / max_weight


def _pad_rows(array: Array, rows: int) -> Array:
    xp, shape = get_namespace(array), (rows, *array.shape[1:])
    return xp.concatenate([array, xp.zeros(shape, dtype_of(array), array)], 0) if rows else array


def get_axes(options: Options) -> Axes:
    """Return the axes of the arrays of `head`, and of the total loss."""
    weight = "width classes" if options.class_axis else "classes width"
    arrays = {
        "x": "rows width",
        "weight": weight,
        "bias": "classes",
        "loss": "",
        **get_token_axes(options),
    }
    return Axes(arrays, unsharded=("width", "picks"), sharding_sources=("weight",))


def _run_on_shard(run: Run, vocabulary: ShardInfo, call: Call, arrays: Arrays) -> Arrays:
    """A forward pass that computes gradients merges the statistics in each chunk, not once."""
    if call.backward or not any(name in GRADIENTS for name, _ in call.results):
        return vocab_parallel.run_on_shard(run, vocabulary, call, arrays)

    def run_inner(inner: Call, inputs: Arrays) -> Arrays:
        if inner.family != SOFTMAX:
            return run(inner, inputs)
        return vocab_parallel.run_on_shard(run, vocabulary, inner, inputs)

    return run_composite(run_inner, call, arrays)


register_op(
    Composite(
        name=HEAD,
        options=Options,
        axes=get_axes,
        check=lambda call, arrays: statistic_dtypes(call.options, get_precision(arrays["x"])),
        forward=_run_head,
        backward=_run_head,
        save_for_backward=lambda call, needs_grad: ("x", *_PER_CLASS, *SAVED_PER_TOKEN),
        aliased_gradients=find_zero_gradients,
        collectives=(Collective("classes", _run_on_shard),),
    )
)
