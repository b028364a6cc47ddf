"""Cross-entropy, alone or fused with the projection onto the vocabulary."""

from typing import Any

import jax.numpy as jnp
from jax import Array, export
from jax.typing import ArrayLike

from jaxact._core import composites, dispatch, sharding
from jaxact._core.arrays import as_array
from jaxact._core.interception import check_no_qwix_rule
from shared_kernels.base.family import Arrays, Call
from shared_kernels.composites.head import calls as head
from shared_kernels.families.cross_entropy import calls
from shared_kernels.families.cross_entropy.calls import LogProbs as LogProbs
from shared_kernels.families.cross_entropy.calls import Reduction

export.register_namedtuple_serialization(LogProbs, serialized_name="jaxact.LogProbs")


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    token_weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Array:
    """Compute the cross-entropy loss of logits with integer labels.

    *Logits* are a model's scores for each of V classes, before the softmax. Each row of them
    belongs to one token, whose loss is:

        z = softcap * tanh(logits * scale / softcap)      # logits * scale, without a softcap
        L = logsumexp(z)
        ε = label_smoothing
        loss = token_weight * (L - (1 - ε) * z[label] - ε * mean(z) + z_loss * L²)

    Each pass reads the logits once. They are saved unchanged for the backward pass, with a few
    numbers for each token. All keywords but `token_weights` are Python values, and a new value
    compiles a new kernel.

    Args:
        logits: An array of shape `(..., V)`. A logit of -∞ masks its class, which then has no
            probability and no gradient, and is left out of `mean(z)`. A NaN, or +∞ without a
            `softcap`, makes that token's loss NaN.
        labels: The right class of each token, as integers of shape `(...)`. They are not shifted.
            To predict the next token, shift the labels and not the logits, since a slice such as
            `logits[:, :-1]` is copied. Each label must be in `[0, V)` or equal `ignore_index`, even
            if its weight is 0; see [bad values](layers.md#ignored-tokens-and-bad-values).
        reduction: `"none"` returns each token's loss, and `"sum"` adds them up. `"mean"` divides
            that sum by the total weight of the tokens that are not ignored, and gives 0 in place
            of 0 / 0. Use `"sum"` if the weights have both signs, as advantages do.
        ignore_index: The label that marks a token to ignore. That token's loss and gradient are 0,
            whatever its logits and its weight hold.
        token_weights: Floats or booleans of shape `(...)`, or None for weights of 1.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the
            classes.
        z_loss: The factor of a penalty that keeps L near 0. It must not be negative.
        scale: A positive factor for the logits.
        softcap: A positive bound that the scaled logits approach smoothly, or None.

    Returns:
        A scalar, or an array of shape `(...)` for `"none"`. It is float32, or float64 for float64
        input.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> logits, labels = jnp.zeros((3, 4)), jnp.array([2, 0, -100])
        >>> jaxact.cross_entropy(logits, labels)  # log(4)
        Array(1.3862944, dtype=float32)
        >>> jaxact.cross_entropy(logits, labels, reduction="none")
        Array([1.3862944, 1.3862944, 0.       ], dtype=float32)
    """
    options = calls.loss_options(reduction, ignore_index, label_smoothing, z_loss, scale, softcap)
    arrays = _check_arrays({"logits": logits, "labels": labels}, token_weights=token_weights)
    loss: Array = calls.cross_entropy(dispatch.apply, options, reduction, arrays)
    return loss


def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    token_weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Array:
    """Compute a language model's head and its cross-entropy loss, without holding all the logits.

        loss = cross_entropy(x @ weight + bias, labels)      # with weight.T in PyTorch

    The *head* is the linear layer that turns each hidden state into V logits. This function runs it
    on a chunk of tokens at a time, with at most 1.25 GiB of logits in a chunk, or 1024 tokens if
    `weight` is frozen. The matmuls are the framework's own, so the results of the two packages are
    close but not equal in every bit.

    With `"mean"` or `"sum"`, the forward pass already computes the gradients and saves them in
    float32, which takes three matmuls in all. It takes four with `"none"`, with a
    `z_loss` in float16, and under `torch.func`, `torch.export` and `jaxact.portable()`. Without
    gradients it takes one.

    Args:
        x: The final hidden states, of shape `(..., D)`.
        weight: The head's matrix, laid out as in the framework's linear layers: `(D, V)` in JAX and
            `(V, D)` in PyTorch.
        labels: Integers of shape `(...)`, as for `cross_entropy`.
        bias: An array of shape `(V,)`, or None.
        reduction, ignore_index, token_weights: As for `cross_entropy`. An ignored token has no
            effect, whatever its row of `x` holds.
        label_smoothing, z_loss, scale, softcap: As for `cross_entropy`.

    Returns:
        The loss, as for `cross_entropy`.

    In JAX:
        The matmuls run in the dtype that `jnp.dot` would use. Pass a tied embedding table as
        `table.T`, which is not copied under `jit`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x, table = jnp.ones((3, 8)), jnp.ones((4, 8))  # 3 tokens and 4 classes
        >>> jaxact.linear_cross_entropy(x, table.T, jnp.array([2, 0, -100]))
        Array(1.3862944, dtype=float32)
    """
    options = calls.loss_options(reduction, ignore_index, label_smoothing, z_loss, scale, softcap)
    check_no_qwix_rule("linear_cross_entropy")
    arrays = _head_arrays(x, weight, labels, False, bias=bias, token_weights=token_weights)
    options = options._replace(class_axis=1)
    loss: Array = head.linear_cross_entropy(dispatch.apply, _apply_loss, options, reduction, arrays)
    return loss


def linear_log_probs(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: ArrayLike = 1.0,
    entropy: bool = False,
) -> LogProbs[Array]:
    """Compute the log-probability of each label under a head, without holding all the logits.

        z = softcap * tanh((x @ weight + bias) * scale / softcap) / temperature
        log_probs = z[label] - logsumexp(z)

    Reinforcement learning and preference training build their losses from these values. The
    backward pass saves only the inputs and a few numbers for each token, and computes the logits
    again, which makes four matmuls in all.

    Args:
        x, weight, bias: As for `linear_cross_entropy`. So `weight` is `(D, V)` in JAX, and `(V, D)`
            in PyTorch, where the formula uses `weight.T`.
        labels: Integers of shape `(...)`, or `(..., K)` for K labels of each token, such as a
            teacher's top classes. A token is ignored if all of its labels are.
        ignore_index, scale, softcap: As for `cross_entropy`.
        temperature: A positive number, which divides the logits after the cap. As a scalar array it
            may change without compiling a kernel, and gives NaN unless it is positive. Its gradient
            takes the portable path, which holds several float32 copies of a chunk of logits.
        entropy: Whether to compute the entropy of each token's predicted distribution too.

    Returns:
        A `LogProbs` tuple. Its arrays are 0 for an ignored token, and `log_probs` for an ignored
        label.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x, table = jnp.ones((3, 8)), jnp.ones((4, 8))  # 3 tokens and 4 classes
        >>> jaxact.linear_log_probs(x, table.T, jnp.array([2, 0, -100])).log_probs
        Array([-1.3862944, -1.3862944,  0.       ], dtype=float32)
    """
    check_no_qwix_rule("linear_log_probs")
    options = calls.log_probs_options(ignore_index, scale, softcap, temperature, entropy)
    array_temperature = temperature if calls.is_array(temperature) else None
    arrays = _head_arrays(x, weight, labels, True, bias=bias, temperature=array_temperature)
    for name in ("labels", "temperature"):  # JAX's own operations read these too
        if name in arrays:
            arrays[name] = sharding.shard_like_rows(arrays["x"], arrays[name])
    return head.linear_log_probs(dispatch.apply, options._replace(class_axis=1), arrays)


def _check_arrays(required: Arrays, **optional: Any) -> Arrays:
    """Return `required` and each `optional` array that is not None, validated and by name."""
    inputs = {**required, **{name: a for name, a in optional.items() if a is not None}}
    return {name: as_array(name, value) for name, value in inputs.items()}


def _head_arrays(x: Any, weight: Any, labels: Any, allows_several: bool, **optional: Any) -> Arrays:
    """Return the validated arrays, with `x`, `weight` and `bias` in the dtype of `jnp.dot`."""
    arrays = _check_arrays({"x": x, "weight": weight, "labels": labels}, **optional)
    head.check_arrays(arrays, 1, allows_several)
    dtype = jnp.result_type(x, weight)
    names = [name for name in ("x", "weight", "bias") if name in arrays]
    return arrays | {name: arrays[name].astype(dtype) for name in names}


def _apply_loss(call: Call, arrays: Arrays) -> Any:
    return composites.apply(*dispatch.prepare_call(call, arrays, None))
