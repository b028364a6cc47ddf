"""The built-in activations.

Each activation works element by element on an array `x` of any shape, and returns an array of the
same shape and dtype. NaN gives NaN. At ±∞, values and derivatives are their limits, so `gelu` of
-∞ is 0. Where a function has a corner, its derivative there follows PyTorch in both packages.

The numeric arguments after `x` are the activation's *parameters*. Each can be given in three ways:

| Value | Meaning | Gradient |
| --- | --- | --- |
| A Python number | It is compiled in, so a new number compiles a new kernel | None |
| An array of shape `()` or `(1,)` | One value, read at run time | Summed over all elements |
| An array of shape `(N,)` | One value for each of the N columns | Summed over the rows |

Up to 8 parameters of a call may be arrays. They may have any floating-point dtype, which does not
affect that of the result. Only numbers are checked: `smelu` raises `ValueError` if `beta` is the
number 0, but not if it is an array that holds 0.
"""

from jax import Array
from jax.typing import ArrayLike

from jaxact._core.dispatch import apply
from shared_kernels.arguments.activation_spec import gelu_variant
from shared_kernels.families.act.calls import run_built_in


def relu(x: ArrayLike) -> Array:
    """Compute `max(x, 0)`. The derivative at 0 is 0.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.relu(jnp.array([-1.0, 2.0]))
        Array([0., 2.], dtype=float32)
    """
    return run_built_in(apply, "relu", x)


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """Compute `x` where `x > 0`, and `negative_slope * x` elsewhere.

    The derivative at 0 is `negative_slope`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.leaky_relu(jnp.array([-1.0, 2.0]), 0.25)
        Array([-0.25,  2.  ], dtype=float32)
    """
    return run_built_in(apply, "leaky_relu", x, {"negative_slope": negative_slope})


def squared_relu(x: ArrayLike) -> Array:
    """Compute `max(x, 0) ** 2`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.squared_relu(jnp.array([-1.0, 2.0]))
        Array([0., 4.], dtype=float32)
    """
    return run_built_in(apply, "squared_relu", x)


def smelu(x: ArrayLike, beta: ArrayLike = 2.0) -> Array:
    """Compute a ReLU whose corner is smoothed between `-beta` and `beta`.

    It is 0 below `-beta`, `x` above `beta`, and `(x + beta) ** 2 / (4 * beta)` between them. `beta`
    must be positive.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.smelu(jnp.array([-1.0, 2.0]))
        Array([0.125, 2.   ], dtype=float32)
    """
    return run_built_in(apply, "smelu", x, {"beta": beta})


def gelu(x: ArrayLike, approximate: bool | str = False) -> Array:
    """Compute `x * Φ(x)`, where Φ is the cumulative distribution function of the standard normal.

    This exact form is the default in both packages, as it is in PyTorch. `jax.nn.gelu` and Flax's
    `gelu` default to the tanh approximation, so pass `approximate=True` to keep what they compute.

    Args:
        approximate: True or `"tanh"` computes `gelu_tanh` instead. `"none"` means False.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.gelu(jnp.array([-1.0, 2.0]))
        Array([-0.15865527,  1.9544997 ], dtype=float32)
    """
    return run_built_in(apply, gelu_variant(approximate), x)


def gelu_tanh(x: ArrayLike) -> Array:
    """Compute the tanh approximation of `gelu`.

        y = x * (1 + tanh(sqrt(2 / π) * (x + 0.044715 * x ** 3))) / 2

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.gelu_tanh(jnp.array([-1.0, 2.0]))
        Array([-0.158808 ,  1.9545977], dtype=float32)
    """
    return run_built_in(apply, "gelu_tanh", x)


def quick_gelu(x: ArrayLike) -> Array:
    """Compute `x * sigmoid(1.702 * x)`, an approximation of `gelu`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.quick_gelu(jnp.array([-1.0, 2.0]))
        Array([-0.15420423,  1.9356586 ], dtype=float32)
    """
    return run_built_in(apply, "quick_gelu", x)


def silu(x: ArrayLike) -> Array:
    """Compute `x * sigmoid(x)`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.silu(jnp.array([-1.0, 2.0]))
        Array([-0.26894143,  1.7615942 ], dtype=float32)
    """
    return run_built_in(apply, "silu", x)


def swish(x: ArrayLike, beta: ArrayLike = 1.0) -> Array:
    """Compute `x * sigmoid(beta * x)`. With the default `beta`, this is `silu`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.swish(jnp.array([-1.0, 2.0]), beta=2.0)
        Array([-0.11920291,  1.9640275 ], dtype=float32)
    """
    return run_built_in(apply, "swish", x, {"beta": beta})


def mish(x: ArrayLike) -> Array:
    """Compute `x * tanh(softplus(x))`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.mish(jnp.array([-1.0, 2.0]))
        Array([-0.30340147,  1.943959  ], dtype=float32)
    """
    return run_built_in(apply, "mish", x)


def softsign(x: ArrayLike) -> Array:
    """Compute `x / (1 + abs(x))`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.softsign(jnp.array([-1.0, 2.0]))
        Array([-0.5      ,  0.6666667], dtype=float32)
    """
    return run_built_in(apply, "softsign", x)


def sigmoid(x: ArrayLike) -> Array:
    """Compute `1 / (1 + exp(-x))`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.sigmoid(jnp.array([-1.0, 2.0]))
        Array([0.26894143, 0.880797  ], dtype=float32)
    """
    return run_built_in(apply, "sigmoid", x)


def tanh(x: ArrayLike) -> Array:
    """Compute the hyperbolic tangent, `(exp(x) - exp(-x)) / (exp(x) + exp(-x))`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.tanh(jnp.array([-1.0, 2.0]))
        Array([-0.7615941,  0.9640276], dtype=float32)
    """
    return run_built_in(apply, "tanh", x)


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """Compute `x` where `x > 0`, and `alpha * (exp(x) - 1)` elsewhere.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.elu(jnp.array([-1.0, 2.0]))
        Array([-0.63212055,  2.        ], dtype=float32)
    """
    return run_built_in(apply, "elu", x, {"alpha": alpha})


def selu(x: ArrayLike) -> Array:
    """Compute `1.0507 * elu(x, 1.6733)`, with both constants at full precision.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.selu(jnp.array([-1.0, 2.0]))
        Array([-1.1113307,  2.101402 ], dtype=float32)
    """
    return run_built_in(apply, "selu", x)


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """Compute `x` where `x > 0`, and `alpha * (exp(x / alpha) - 1)` elsewhere.

    `alpha` must not be 0.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.celu(jnp.array([-1.0, 2.0]), alpha=2.0)
        Array([-0.78693867,  2.        ], dtype=float32)
    """
    return run_built_in(apply, "celu", x, {"alpha": alpha})


def softplus(x: ArrayLike, beta: ArrayLike = 1.0) -> Array:
    """Compute `log(1 + exp(beta * x)) / beta`. `beta` must not be 0.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.softplus(jnp.array([-1.0, 2.0]))
        Array([0.3132617, 2.126928 ], dtype=float32)
    """
    return run_built_in(apply, "softplus", x, {"beta": beta})


def log_sigmoid(x: ArrayLike) -> Array:
    """Compute `log(sigmoid(x))`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.log_sigmoid(jnp.array([-1.0, 2.0]))
        Array([-1.3132617, -0.126928 ], dtype=float32)
    """
    return run_built_in(apply, "log_sigmoid", x)


def sqrt_softplus(x: ArrayLike) -> Array:
    """Compute `sqrt(softplus(x))`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.sqrt_softplus(jnp.array([-1.0, 2.0]))
        Array([0.55969787, 1.4583992 ], dtype=float32)
    """
    return run_built_in(apply, "sqrt_softplus", x)


def hardtanh(x: ArrayLike, min_val: ArrayLike = -1.0, max_val: ArrayLike = 1.0) -> Array:
    """Compute `min(max(x, min_val), max_val)`.

    `min_val` must not be above `max_val`. The derivative at either bound is 0.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.hardtanh(jnp.array([-3.0, 0.5, 2.0]))
        Array([-1. ,  0.5,  1. ], dtype=float32)
    """
    return run_built_in(apply, "hardtanh", x, {"min_val": min_val, "max_val": max_val})


def relu6(x: ArrayLike) -> Array:
    """Compute `min(max(x, 0), 6)`. The derivative at 0 and at 6 is 0.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.relu6(jnp.array([-1.0, 2.0, 7.0]))
        Array([0., 2., 6.], dtype=float32)
    """
    return run_built_in(apply, "relu6", x)


def hardsigmoid(x: ArrayLike) -> Array:
    """Compute `relu6(x + 3) / 6`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.hardsigmoid(jnp.array([-4.0, 0.0, 1.5]))
        Array([0.  , 0.5 , 0.75], dtype=float32)
    """
    return run_built_in(apply, "hardsigmoid", x)


def hardswish(x: ArrayLike) -> Array:
    """Compute `x * relu6(x + 3) / 6`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.hardswish(jnp.array([-4.0, 1.5, 4.0]))
        Array([0.   , 1.125, 4.   ], dtype=float32)
    """
    return run_built_in(apply, "hardswish", x)


def gelu_10(x: ArrayLike) -> Array:
    """Compute `min(gelu(x), 10)`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.gelu_10(jnp.array([-1.0, 2.0, 20.0]))
        Array([-0.15865527,  1.9544997 , 10.        ], dtype=float32)
    """
    return run_built_in(apply, "gelu_10", x)


def laplace(x: ArrayLike) -> Array:
    """Compute `Φ((x - 0.707107) / 0.282095)`, with Φ as in `gelu`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.laplace(jnp.array([0.5, 1.0]))
        Array([0.23142119, 0.85042965], dtype=float32)
    """
    return run_built_in(apply, "laplace", x)


def star_relu(x: ArrayLike, scale: ArrayLike = 0.8944, shift: ArrayLike = -0.4472) -> Array:
    """Compute `scale * max(x, 0) ** 2 + shift`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.star_relu(jnp.array([-1.0, 2.0]))
        Array([-0.4472,  3.1304], dtype=float32)
    """
    return run_built_in(apply, "star_relu", x, {"scale": scale, "shift": shift})


def snake(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """Compute `x + sin(alpha * x) ** 2 / alpha`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.snake(jnp.array([-1.0, 2.0]))
        Array([-0.29192662,  2.8268218 ], dtype=float32)
    """
    return run_built_in(apply, "snake", x, {"alpha": alpha})


def xielu(
    x: ArrayLike,
    alpha_p: ArrayLike = 0.8,
    alpha_n: ArrayLike = 0.8,
    beta: ArrayLike = 0.5,
    eps: ArrayLike = 0.0,
) -> Array:
    """Compute xIELU, which is quadratic above 0 and exponential below.

        y = beta * x + alpha_p * x ** 2                          # where x > 0
        y = beta * x + alpha_n * (exp(min(x, eps)) - 1 - x)      # elsewhere

    To learn `alpha_p` and `alpha_n` as transformers does, use the module `XIELU`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.xielu(jnp.array([-1.0, 2.0]))
        Array([-0.20569646,  4.2       ], dtype=float32)
    """
    return run_built_in(
        apply, "xielu", x, {"alpha_p": alpha_p, "alpha_n": alpha_n, "beta": beta, "eps": eps}
    )


def identity(x: ArrayLike) -> Array:
    """`x` itself: what `get_activation("linear")` returns."""
    return run_built_in(apply, "identity", x)
