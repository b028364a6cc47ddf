"""The activations with handwritten derivatives, as `x -> (value, derivative)`.

Each compiles into the kernels, which drop the output they do not use, and runs unchanged on JAX and
PyTorch arrays. Each avoids cancellation in the tails, and clamps its input where the result has
already reached its limit, so that ∞·0 never occurs.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from shared_kernels.base.arrays import Array
from shared_kernels.math.jit import device_fn
from shared_kernels.math.primitives import (
    absolute,
    clamp,
    clamp_max,
    clamp_min,
    exp,
    expm1,
    fast_normal_tail,
    fma,
    full_like,
    normal_density,
    normal_tail,
    reciprocal,
    select,
)

ValueAndDerivative = Callable[..., tuple[Array, Array]]

HANDWRITTEN: dict[str, ValueAndDerivative] = {}
PARAMETERS: dict[str, tuple[str, float]] = {}
"""The name and default of the parameter, for activations that have one."""
ALIASES: dict[str, str] = {}


def register_act[F: ValueAndDerivative](*aliases: str, **parameter: float) -> Callable[[F], F]:
    """Register an activation under its own name and `aliases`, with at most one parameter."""

    def register(body: F) -> F:
        name = body.__name__
        HANDWRITTEN[name] = compiled = device_fn(body)
        ALIASES.update(dict.fromkeys((name, *aliases), name))
        if parameter:
            (PARAMETERS[name],) = parameter.items()
        return compiled

    return register


@device_fn
def logistic(a: Array, rate: float) -> tuple[Array, Array]:
    """σ(-rate·a) and σ(rate·a) for rate·a ≥ 0. Neither is taken from 1 minus the other."""
    e = exp(a, -rate)
    large = reciprocal(1 + e)
    return e * large, large


@device_fn
def self_gated(x: Array, a: Array, tail: Array, density: Array) -> tuple[Array, Array]:
    """x·F(x) for a symmetric distribution F, from a = |x|, tail = F(-a) and density = F'(a)."""
    minus_a = a * -1.0  # Triton 3.6 spends an instruction on -a, taking it for 0 - a
    left_grad = fma(minus_a, density, tail)
    return fma(minus_a, tail, clamp_min(x, 0.0)), select(x < 0, left_grad, 1 - left_grad)


@register_act("linear")
def identity(x: Array) -> tuple[Array, Array]:
    return x, full_like(x, 1.0)


@register_act()
def relu(x: Array) -> tuple[Array, Array]:
    return select(x <= 0, 0.0, x), select(x <= 0, 0.0, full_like(x, 1.0))


@register_act(negative_slope=0.01)
def leaky_relu(x: Array, negative_slope: float) -> tuple[Array, Array]:
    left = 0.0 if negative_slope == 0 else x * negative_slope
    return select(x <= 0, left, x), select(x <= 0, negative_slope, full_like(x, 1.0))


@register_act("relu2")
def squared_relu(x: Array) -> tuple[Array, Array]:
    r = select(x <= 0, 0.0, x)
    return r * r, r + r


@register_act(beta=2.0)
def smelu(x: Array, beta: float) -> tuple[Array, Array]:
    rise = clamp(x, -beta, beta) + beta
    derivative = rise * (0.5 / beta)
    return select(x >= beta, x, 0.5 * rise * derivative), select(x >= beta, 1.0, derivative)


@register_act("gelu_python")
def gelu(x: Array) -> tuple[Array, Array]:
    a = clamp_max(absolute(x), 40.0)
    return self_gated(x, a, normal_tail(a), normal_density(a))


@device_fn
def fast_gelu(x: Array) -> tuple[Array, Array]:
    a = clamp_max(absolute(x), 14.0)
    return self_gated(x, a, fast_normal_tail(a), normal_density(a))[0], gelu(x)[1]


LOW_PRECISION: dict[str, ValueAndDerivative] = {"gelu": fast_gelu}
"""Cheaper versions, which the kernels use for a 16-bit `y`. Gradients never use them."""


@register_act(
    *("gelu_new", "gelu_fast", "gelu_approx", "gelu_accurate"),
    *("gelu_pytorch_tanh", "gelu_python_tanh"),
)
def gelu_tanh(x: Array) -> tuple[Array, Array]:
    # (1 + tanh u) / 2 is σ(2u), which does not cancel for negative u.
    a = clamp_max(absolute(x), 40.0)
    small, large = logistic(a * fma(a * a, 0.044715, 1.0), math.sqrt(8 / math.pi))
    rate = fma(a * a, 3 * 0.044715 * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi))
    return self_gated(x, a, small, small * large * rate)


@register_act(beta=1.0)
def swish(x: Array, beta: float) -> tuple[Array, Array]:
    if beta > 0:
        a = clamp_max(absolute(x), min(800 / beta, 3e38))
        small, large = logistic(a, beta)
        value, derivative = self_gated(x, a, small, small * large * beta)
    elif beta < 0:
        value, derivative = swish(-x, -beta)
        value = -value
    else:
        value, derivative = 0.5 * x, full_like(x, 0.5)
    return value, derivative


@register_act()
def silu(x: Array) -> tuple[Array, Array]:
    return swish(x, 1.0)


@register_act()
def quick_gelu(x: Array) -> tuple[Array, Array]:
    return swish(x, 1.702)


@register_act()
def mish(x: Array) -> tuple[Array, Array]:
    # tanh(softplus x) is n / (n + 2), where n = e·(e + 2) and e = exp x.
    c = clamp(x, -800.0, 40.0)
    e = exp(c, 1.0)
    n = e * (e + 2)
    r = reciprocal(n + 2)
    gate = select(x < 0, n * r, fma(r, -2.0, 1.0))
    return clamp_min(x, -800.0) * gate, fma(4 * c * (e * r), fma(e, r, r), gate)


@register_act()
def softsign(x: Array) -> tuple[Array, Array]:
    a = absolute(x)
    r = reciprocal(1 + a)
    return select(a > 1e18, clamp(x, -1.0, 1.0), clamp(x, -1e18, 1e18) * r), r * r


@register_act()
def sigmoid(x: Array) -> tuple[Array, Array]:
    small, large = logistic(absolute(x), 1.0)
    return select(x < 0, small, large), small * large


@register_act()
def tanh(x: Array) -> tuple[Array, Array]:
    a = absolute(x)
    small, large = logistic(a, 2.0)
    below = expm1(a, -2.0) * large
    return select(x < 0, below, -below), 4 * small * large
