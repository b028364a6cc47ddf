"""The options that the kernels are compiled for."""

from typing import NamedTuple


class Options(NamedTuple):
    """The activation and the gating, which are applied between the bias and the dropout."""

    activation: str = "identity"
    """The name of a built-in, or the text of a formula."""
    parameter: float | tuple[float | None, ...] | None = None
    """A tuple for a traced activation: each parameter's number, or None where it is an array."""
    layout: str | None = None
    """None without gating, "pair" for two arrays, or how gate and up are packed into `x`."""
    limit: float | None = None
    limit_after: bool = False
    up_offset: float = 0.0


def row_axes(options: Options) -> int:
    """Return how many trailing axes of `x` make up one row in `options.layout`."""
    return 2 if options.layout == "stacked" else 1


def is_linear(options: Options) -> bool:
    """Whether `options` is the ungated identity, whose backward pass needs no `x` or `bias`."""
    return options.activation == "identity" and options.layout is None
