"""From a Python function to the text of its formula."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from shared_kernels.base.scalars import check_number
from shared_kernels.formulas import expression
from shared_kernels.formulas.expression import HELP, MisuseError

MAX_OPERATIONS = 256
"""The limit on a formula's size. A kernel's compile time grows faster than linearly with it."""


class TracedFormula(NamedTuple):
    """A formula, with the default of each parameter, or None where it has none."""

    text: str
    defaults: tuple[float | None, ...]


def trace_formula(function: Callable[..., Any]) -> TracedFormula:
    """Run `function(x, *parameters)` once on traced values, and return its text and defaults."""
    if not callable(function):
        raise TypeError(f"a formula must be a function of x, got {type(function).__name__}")
    label = getattr(function, "__name__", "the formula")
    arguments = list(inspect.signature(function).parameters.values())
    if not arguments or any(a.kind in (a.VAR_POSITIONAL, a.VAR_KEYWORD) for a in arguments):
        raise TypeError(f"{label} must take x and then named parameters, as in `def f(x, a=1.0)`")
    _, *parameters = arguments
    defaults = [
        None if p.default is p.empty else check_number(f"the default of {p.name}", p.default)
        for p in parameters
    ]

    with expression.new_graph(len(arguments), MAX_OPERATIONS) as inputs:
        pairs = list(zip(arguments, inputs, strict=True))
        try:
            result = function(
                *[value for a, value in pairs if a.kind != a.KEYWORD_ONLY],
                **{a.name: value for a, value in pairs if a.kind == a.KEYWORD_ONLY},
            )
            if not isinstance(result, (expression.Value, float, int)):
                raise MisuseError(f"{label} must return one value, got {type(result).__name__}")
            result = expression.as_number(result)
        except expression.GraphLimitError:
            raise ValueError(
                f"{label} has more than {MAX_OPERATIONS} operations, the most that a formula may "
                "have; shorten it, or apply it in two calls"
            ) from None
        except MisuseError:
            raise
        except (AttributeError, TypeError) as error:  # as JAX, NumPy and `x.exp()` raise
            raise MisuseError(f"{label} cannot be traced; {HELP}. It raised: {error}") from error
    text = expression.serialize_formula([p.name for p in parameters], inputs, result)
    return TracedFormula(text, tuple(defaults))
