"""The built-in activations that are written as a user would write one.

Kinks follow PyTorch. A branch is chosen so that NaN takes the side that returns it, and so that an
infinity never meets a zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from shared_kernels.formulas.expression import apply_op
from shared_kernels.formulas.functions import exp, expm1, log1p, minimum, sigmoid, sin, sqrt, where
from shared_kernels.formulas.tracing import TracedFormula, trace_formula
from shared_kernels.math.activations import ALIASES, HANDWRITTEN, PARAMETERS

TRACED: dict[str, TracedFormula] = {
    name: trace_formula(lambda x: apply_op(name, x))  # noqa: B023
    for name in HANDWRITTEN
    if name not in PARAMETERS
}
"""Every built-in activation as a formula. One in `HANDWRITTEN` is a single operation."""


def register_formula[F: Callable[..., Any]](*aliases: str) -> Callable[[F], F]:
    """Register a formula under its own name and `aliases`."""

    def register(body: F) -> F:
        TRACED[body.__name__] = trace_formula(body)
        ALIASES.update(dict.fromkeys((body.__name__, *aliases), body.__name__))
        return body

    return register


# These six are in math/activations.py too. They serve inside formulas and for array parameters.


@register_formula()
def identity(x: Any) -> Any:
    return x


@register_formula()
def relu(x: Any) -> Any:
    return where(x <= 0, 0.0, x)


@register_formula()
def squared_relu(x: Any) -> Any:
    return where(x <= 0, 0.0, x * x)


@register_formula()
def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return where(x <= 0, x * negative_slope, x)


@register_formula()
def smelu(x: Any, beta: Any = 2.0) -> Any:
    rise = x + beta
    return where(rise <= 0, 0.0, where(x >= beta, x, rise * (0.25 / beta) * rise))


@register_formula()
def swish(x: Any, beta: Any = 1.0) -> Any:
    z = beta * x
    return where(z < -800, 0.0, where(z > 800, x, x * sigmoid(z)))


@register_formula()
def elu(x: Any, alpha: Any = 1.0) -> Any:
    return where(x > 0, x, alpha * expm1(x))


@register_formula()
def selu(x: Any) -> Any:
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@register_formula()
def celu(x: Any, alpha: Any = 1.0) -> Any:
    return where(x > 0, x, alpha * expm1(x / alpha))


@register_formula()
def softplus(x: Any, beta: Any = 1.0) -> Any:
    z = beta * x
    return where(z < 0, 0.0, x) + log1p(exp(where(z < 0, z, -z))) / beta


@register_formula("logsigmoid")
def log_sigmoid(x: Any) -> Any:
    return -softplus(-x)


@register_formula("sqrtsoftplus")
def sqrt_softplus(x: Any) -> Any:
    return where(x < -30, exp(0.5 * x), sqrt(softplus(x)))  # softplus underflows before its root


@register_formula("hard_tanh")
def hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@register_formula()
def relu6(x: Any) -> Any:
    return hardtanh(x, 0.0, 6.0)


@register_formula("hard_sigmoid")
def hardsigmoid(x: Any) -> Any:
    return where(x <= -3, 0.0, where(x >= 3, 1.0, (x + 3) / 6))


@register_formula("hard_swish", "hard_silu")
def hardswish(x: Any) -> Any:
    return where(x <= -3, 0.0, where(x >= 3, x, x * (x + 3) / 6))


@register_formula()
def gelu_10(x: Any) -> Any:
    return minimum(apply_op("gelu", x), 10.0)


@register_formula()
def laplace(x: Any) -> Any:
    # The tails magnify an error in z, so each constant comes as a float32 plus a remainder.
    mean, rate = 0.7071070075035095, 3.544905185699463
    rest = (x - mean) * (1 / 0.282095 - rate) + (mean - 0.707107) / 0.282095
    return where(x > 20, 1.0, where(x < -20, 0.0, apply_op("normal_cdf", (x - mean) * rate + rest)))


@register_formula("starrelu")
def star_relu(x: Any, scale: Any = 0.8944, shift: Any = -0.4472) -> Any:
    return where(x <= 0, shift, scale * x * x + shift)


@register_formula()
def snake(x: Any, alpha: Any = 1.0) -> Any:
    alpha = where(alpha == 0, alpha + 1e-9, alpha)  # which gives the limit, and its gradient
    angle = alpha * x
    return where(abs(angle) == math.inf, x, x + sin(angle) ** 2 / alpha)


@register_formula()
def xielu(x: Any, alpha_p: Any = 0.8, alpha_n: Any = 0.8, beta: Any = 0.5, eps: Any = 0.0) -> Any:
    left = alpha_n * expm1(minimum(x, eps)) + (beta - alpha_n) * x
    return where(x > 0, (alpha_p * x + beta) * x, left)
