"""The options of cross-entropy and of the head, and the statistics that pass between them."""

from typing import NamedTuple

from shared_kernels.base.family import Dtypes

SOFTMAX, TOKEN_LOSS = "softmax", "token_loss"

STATISTICS = ("largest", "log_sum", "picked", "logit_sum", "unmasked", "entropy", "argmax")
"""The statistics of a token's logits z, after `scale_logits`. All are 0 for an ignored token.

    largest     max(z), which counts as a constant
    log_sum     log Σ exp(z - largest). Adding `largest` to it would lose digits
    picked      z[label], or z[indices] with `Options.gathers`; 0 for an index out of range
    logit_sum   Σ z over the classes that are not masked
    unmasked    the number of classes that are not masked
    entropy     -Σ p · log p, where p = softmax(z)
    argmax      the first class that has the largest logit
"""

DIFFERENTIABLE = ("log_sum", "picked", "logit_sum", "entropy")


class Options(NamedTuple):
    """The keywords of the public functions, and what follows from them."""

    ignore_index: int = -100
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    entropy: bool = False
    argmax: bool = False
    classes: int = 0
    """The size of the unsharded vocabulary, by which `token_loss` detects an invalid label."""
    totals: bool = False
    """Whether `token_loss` adds the tokens' losses up."""
    padding: int = 0
    """How many trailing columns of the logits are padding, and not classes."""
    chunk_bytes: int = 5 * 2**28
    """The maximum size in bytes of the logits that `head` holds at a time."""
    class_axis: int = 0
    """The axis along which the weight of `head` has its classes."""
    gathers: bool = False
    """Whether `picked` is read at several `indices`. The labels then only mark ignored tokens."""


def statistic_dtypes(options: Options, precision: str) -> Dtypes:
    """Map each statistic that `options` needs to its dtype: `precision`, or int32 for "argmax"."""
    names = ["largest", "log_sum", "picked"]
    names += ["logit_sum", "unmasked"] if options.label_smoothing else []
    names += ["entropy"] if options.entropy else []
    return {**dict.fromkeys(names, precision), **({"argmax": "int32"} if options.argmax else {})}
