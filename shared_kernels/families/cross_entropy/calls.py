"""From the arguments of a public function to its passes."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple

from shared_kernels.arguments import formula
from shared_kernels.arguments.activation import resolve_spec
from shared_kernels.base.arrays import Array, dtype_of, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.base.scalars import check_flag, check_number, check_probability, is_real
from shared_kernels.families.act import calls as act
from shared_kernels.families.cross_entropy import checks
from shared_kernels.families.cross_entropy import declaration as declaration  # registers it
from shared_kernels.families.cross_entropy.labels import LABEL_CHECK
from shared_kernels.families.cross_entropy.options import (
    DIFFERENTIABLE,
    SOFTMAX,
    TOKEN_LOSS,
    Options,
    statistic_dtypes,
)

type Reduction = Literal["mean", "sum", "none"]
type Apply = Callable[[Call, Arrays], Sequence[Array]]
"""A package's `dispatch.apply`."""


class LogProbs[T](NamedTuple):
    """The named tuple that `linear_log_probs` returns.

    `log_probs` has the shape of the labels, and the other fields have one entry for each token. The
    first three are differentiable, and are float32, or float64 for float64 input.

    Example:
        >>> import torch, torchact
        >>> x, table = torch.tensor([[0.0, 1.0]]), torch.eye(2)
        >>> result = torchact.linear_log_probs(x, table, torch.tensor([0]), entropy=True)
        >>> result.log_probs, result.logsumexp, result.entropy
        (tensor([-1.3133]), tensor([1.3133]), tensor([0.5822]))
        >>> result.argmax
        tensor([1], dtype=torch.int32)
    """

    log_probs: T
    """The log-probability of each label."""
    logsumexp: T
    """`log(sum(exp(z)))` over the classes, for the logits z after scale, cap and temperature."""
    entropy: T | None
    """The entropy of `softmax(z)` in nats, or None unless the call had `entropy=True`."""
    argmax: T
    """The most likely class, as int32. In a tie it is the first."""


def loss_options(
    reduction: Any, ignore_index: Any, label_smoothing: Any, z_loss: Any, scale: Any, softcap: Any
) -> Options:
    """Check the keywords of `cross_entropy` and `linear_cross_entropy`, and return `Options`."""
    if not (isinstance(reduction, str) and reduction in ("mean", "sum", "none")):
        raise ValueError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
    if check_number("z_loss", z_loss) < 0:
        raise ValueError(f"z_loss must not be negative, got {z_loss}")
    return Options(
        *_logit_options(ignore_index, scale, softcap),
        label_smoothing=check_probability(label_smoothing, "label_smoothing"),
        z_loss=float(z_loss),
        totals=reduction != "none",
    )


def log_probs_options(
    ignore_index: Any, scale: Any, softcap: Any, temperature: Any, entropy: Any
) -> Options:
    """Check the keywords of `linear_log_probs`, and return its `Options`.

    A `temperature` that is an array is checked with the arrays.
    """
    return Options(
        *_logit_options(ignore_index, scale, softcap),
        temperature=1.0 if is_array(temperature) else _check_positive("temperature", temperature),
        entropy=check_flag("entropy", entropy),
        argmax=True,
    )


def is_array(temperature: Any) -> bool:
    """Whether `temperature` is an array, as opposed to a Python or NumPy number."""
    return not is_real(temperature) and hasattr(temperature, "shape")


def _logit_options(ignore_index: Any, scale: Any, softcap: Any) -> tuple[int, float, float | None]:
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, (int, Integral)):
        raise TypeError(f"ignore_index must be a Python integer, got {type(ignore_index).__name__}")
    if not -(2**31) <= int(ignore_index) < 2**31:
        raise ValueError(f"ignore_index must fit int32, got {ignore_index}")
    cap = None if softcap is None else _check_positive("softcap", softcap)
    return int(ignore_index), _check_positive("scale", scale), cap


def _check_positive(name: str, value: Any) -> float:
    if not check_number(name, value) > 1e-30:
        raise ValueError(f"{name} must be positive, got {value}")
    return float(value)


def cross_entropy(apply: Apply, options: Options, reduction: Reduction, arrays: Arrays) -> Array:
    """Return the reduced loss of `arrays`: "logits", "labels" and optionally "token_weights"."""
    checks.check_softmax(Call(SOFTMAX, options), arrays)
    if arrays["labels"].ndim == 0:
        return cross_entropy(apply, options, reduction, add_token_axis(arrays)).sum()
    options, tokens = prepare_tokens(apply, options, arrays, arrays["logits"].shape[-1])
    stats = compute_statistics(apply, Call(SOFTMAX, options), {"logits": arrays["logits"]}, tokens)
    loss = compute_loss(apply, options, tokens, stats)
    return reduce_loss(apply, options, reduction, tokens, loss)


def add_token_axis(arrays: Arrays) -> Arrays:
    """Return the `arrays` of a single token with a leading axis of size 1, except the head's."""
    return {name: a if name in ("weight", "bias") else a[None] for name, a in arrays.items()}


def prepare_tokens(
    apply: Apply, options: Options, arrays: Arrays, classes: int
) -> tuple[Options, Arrays]:
    """Return `options` with `classes` set, and the labels and token weights from `arrays`.

    The labels become int32 or int64, and are range-checked if the framework can assert. Boolean
    weights become float32.
    """
    tokens: Arrays = {name: arrays[name] for name in ("labels", "token_weights") if name in arrays}
    labels, xp = tokens["labels"], get_namespace(tokens["labels"])
    if dtype_of(labels) not in ("int32", "int64"):
        labels = xp.cast(labels, "int32")
    if "token_weights" in tokens and dtype_of(tokens["token_weights"]) == "bool":
        tokens["token_weights"] = xp.cast(tokens["token_weights"], "float32")
    if xp.check_indices is not None:
        check = Call(LABEL_CHECK, Options(options.ignore_index, classes=int(classes)))
        (labels,) = apply(check, {"labels": labels})
    return options._replace(classes=int(classes)), {**tokens, "labels": labels}


def compute_statistics(apply: Apply, call: Call, inputs: Arrays, tokens: Arrays) -> Arrays:
    """Run `call`, a `softmax` or `head`, on `inputs` and the labels in `tokens`.

    Returns the statistics by name. Only those in `DIFFERENTIABLE` propagate a gradient.
    """
    results = apply(call, {**inputs, "labels": tokens["labels"]})
    xp = get_namespace(tokens["labels"])
    named = zip(statistic_dtypes(call.options, ""), results, strict=True)
    return {name: a if name in DIFFERENTIABLE else xp.stop_gradient(a) for name, a in named}


def compute_loss(apply: Apply, options: Options, tokens: Arrays, stats: Arrays) -> Array:
    """Return the loss of each of `tokens` from `stats`, or with `options.totals` their sum."""
    return apply(Call(TOKEN_LOSS, options), {**tokens, **stats})[0]


@formula.activation
def _safe_divide(total: Any, weight: Any) -> Any:
    """Return `total / weight`, with 0 / 0 = 0.

    It is a formula, and so runs in a kernel, because XLA and PyTorch round a quotient differently
    on a GPU.
    """
    mean = total / weight
    return formula.where(weight == 0, formula.where(total == 0, 0.0, mean), mean)


_SAFE_DIVIDE = resolve_spec(_safe_divide)


def reduce_loss(
    apply: Apply, options: Options, reduction: Reduction, tokens: Arrays, loss: Array
) -> Array:
    """Return `loss`, divided by the total weight of `tokens` if `reduction` is "mean"."""
    if reduction != "mean":
        return loss
    weight = compute_loss(apply, options, tokens, {})  # without statistics, it sums the weights
    spec, arrays = act.with_params(_SAFE_DIVIDE, {"x": loss}, {"weight": weight})
    return apply(act.plain_call(*spec), arrays)[0]
