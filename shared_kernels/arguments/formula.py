"""Write your own activation once, and run it in the kernels of both packages.

A *formula* is an activation of your own, written as a Python function under `formula.activation`.
`jaxact.formula` and `torchact.formula` are the same module, so the examples work with JAX arrays
too.

The other functions here are the parts to build a formula from, and are for use inside one. Each
takes an `Operand`: the formula's `x`, one of its parameters, a value computed from those, or a
Python number. Every built-in activation is here too under its own name, as in `formula.gelu(x)`.
"""

from collections.abc import Callable
from typing import Any

from shared_kernels.arguments.activation import Formula
from shared_kernels.arguments.activation_spec import DEFAULTS, gelu_variant
from shared_kernels.formulas.built_in import TRACED
from shared_kernels.formulas.functions import (
    abs,
    clip,
    cos,
    erf,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from shared_kernels.formulas.tracing import trace_formula

__all__ = [
    "abs",
    "activation",
    "clip",
    "cos",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "where",
]


def activation(function: Callable[..., Any]) -> Formula:
    """Turn a Python function `f(x, *parameters)` into an activation that runs in the kernels.

    The function gives the value for one element `x`, and its derivatives are computed for you. It
    is *traced*: the decorator calls it once, immediately, with placeholders that record what is
    done to them. So no source file is needed, and numbers that it reads from outside are fixed at
    that moment. Define a formula outside `torch.compile`; you can then use it inside.

    A formula may use:

    - `+`, `-`, `*`, `/`, `**`, `abs` and Python numbers.
    - Comparisons, combined with `&`, `|` and `~`. In arithmetic, a condition counts as 0 or 1.
    - The functions of this module, the built-in activations, and other formulas.
    - Python's loops and helper functions, and `if` on anything but `x` and the parameters.

    Args:
        function: It takes `x`, and then the parameters by name. A call gives each parameter as a
            Python number or as an array to learn, as for the built-in activations. A parameter
            without a default must be given.

    Returns:
        A formula. Pass it as `activation=`, with its parameters in `params=`, or call it on an
        array of either framework. Two formulas are equal, and share their kernels, if their
        expressions and defaults are equal, whatever their names. Pickles and exported programs hold
        the expression, so they load without the code that defined it.

    Raises:
        TypeError: The function does something that cannot be traced, such as `if x > 0`,
            `max(x, 0)`, `torch.exp(x)` or reading an array from outside. The message says what to
            write instead.
        ValueError: The formula has more than 256 operations. A repeated subexpression counts once,
            and a built-in activation counts as up to 12. The first backward pass raises it too, if
            the formula and its derivatives together have more than 2,048.

    Example:
        >>> import torch, torchact
        >>> from torchact import formula
        >>> @formula.activation
        ... def star(x, scale=0.5, shift=-1.0):
        ...     return scale * formula.relu(x) ** 2 + shift
        >>> x = torch.tensor([-1.0, 2.0])
        >>> star(x)
        tensor([-1.,  1.])
        >>> scale = torch.tensor(2.0, requires_grad=True)
        >>> torchact.bias_act(x, None, star, params={"scale": scale}).sum().backward()
        >>> scale.grad
        tensor(4.)
    """
    if isinstance(function, Formula):
        return function
    traced = Formula(trace_formula(function))
    object.__setattr__(traced, "__name__", getattr(function, "__name__", ""))
    object.__setattr__(traced, "__doc__", function.__doc__)
    return traced


def __getattr__(name: str) -> Callable[..., Any]:
    if name == "gelu":
        return lambda x, approximate=False: Formula(DEFAULTS[gelu_variant(approximate)])(x)
    if name in TRACED:
        return Formula(DEFAULTS[name])
    raise AttributeError(
        f"formula has no function {name!r}; it has {', '.join(__all__)} and the built-ins"
    )
