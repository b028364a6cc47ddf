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

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Proxy

from shared_kernels.arguments.activation_spec import gelu_variant
from shared_kernels.families.act.calls import run_built_in
from torchact._core.dispatch import apply
from torchact._core.interop import fx


def _run_act(name: str, x: Tensor, params: dict[str, Any] | None = None) -> Tensor:
    if isinstance(x, Proxy) or (params and fx.has_proxy(*params.values())):
        function: Callable[..., Tensor] = globals()[name]
        return fx.record_call(function, {"x": x, **(params or {})})
    return run_built_in(apply, name, x, params)


def relu(x: Tensor) -> Tensor:
    """Compute `max(x, 0)`. The derivative at 0 is 0.

    Example:
        >>> import torch, torchact
        >>> torchact.relu(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    return _run_act("relu", x)


def leaky_relu(x: Tensor, negative_slope: float | Tensor = 0.01) -> Tensor:
    """Compute `x` where `x > 0`, and `negative_slope * x` elsewhere.

    The derivative at 0 is `negative_slope`.

    Example:
        >>> import torch, torchact
        >>> torchact.leaky_relu(torch.tensor([-1.0, 2.0]), 0.25)
        tensor([-0.2500,  2.0000])
    """
    return _run_act("leaky_relu", x, {"negative_slope": negative_slope})


def squared_relu(x: Tensor) -> Tensor:
    """Compute `max(x, 0) ** 2`.

    Example:
        >>> import torch, torchact
        >>> torchact.squared_relu(torch.tensor([-1.0, 2.0]))
        tensor([0., 4.])
    """
    return _run_act("squared_relu", x)


def smelu(x: Tensor, beta: float | Tensor = 2.0) -> Tensor:
    """Compute a ReLU whose corner is smoothed between `-beta` and `beta`.

    It is 0 below `-beta`, `x` above `beta`, and `(x + beta) ** 2 / (4 * beta)` between them. `beta`
    must be positive.

    Example:
        >>> import torch, torchact
        >>> torchact.smelu(torch.tensor([-1.0, 2.0]))
        tensor([0.1250, 2.0000])
    """
    return _run_act("smelu", x, {"beta": beta})


def gelu(x: Tensor, approximate: bool | str = False) -> Tensor:
    """Compute `x * Φ(x)`, where Φ is the cumulative distribution function of the standard normal.

    This exact form is the default in both packages, as it is in PyTorch. `jax.nn.gelu` and Flax's
    `gelu` default to the tanh approximation, so pass `approximate=True` to keep what they compute.

    Args:
        approximate: True or `"tanh"` computes `gelu_tanh` instead. `"none"` means False.

    Example:
        >>> import torch, torchact
        >>> torchact.gelu(torch.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545])
    """
    return _run_act("gelu" if approximate is False else gelu_variant(approximate), x)


def gelu_tanh(x: Tensor) -> Tensor:
    """Compute the tanh approximation of `gelu`.

        y = x * (1 + tanh(sqrt(2 / π) * (x + 0.044715 * x ** 3))) / 2

    Example:
        >>> import torch, torchact
        >>> torchact.gelu_tanh(torch.tensor([-1.0, 2.0]))
        tensor([-0.1588,  1.9546])
    """
    return _run_act("gelu_tanh", x)


def quick_gelu(x: Tensor) -> Tensor:
    """Compute `x * sigmoid(1.702 * x)`, an approximation of `gelu`.

    Example:
        >>> import torch, torchact
        >>> torchact.quick_gelu(torch.tensor([-1.0, 2.0]))
        tensor([-0.1542,  1.9357])
    """
    return _run_act("quick_gelu", x)


def silu(x: Tensor) -> Tensor:
    """Compute `x * sigmoid(x)`.

    Example:
        >>> import torch, torchact
        >>> torchact.silu(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """
    return _run_act("silu", x)


def swish(x: Tensor, beta: float | Tensor = 1.0) -> Tensor:
    """Compute `x * sigmoid(beta * x)`. With the default `beta`, this is `silu`.

    Example:
        >>> import torch, torchact
        >>> torchact.swish(torch.tensor([-1.0, 2.0]), beta=2.0)
        tensor([-0.1192,  1.9640])
    """
    return _run_act("swish", x, {"beta": beta})


def mish(x: Tensor) -> Tensor:
    """Compute `x * tanh(softplus(x))`.

    Example:
        >>> import torch, torchact
        >>> torchact.mish(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """
    return _run_act("mish", x)


def softsign(x: Tensor) -> Tensor:
    """Compute `x / (1 + abs(x))`.

    Example:
        >>> import torch, torchact
        >>> torchact.softsign(torch.tensor([-1.0, 2.0]))
        tensor([-0.5000,  0.6667])
    """
    return _run_act("softsign", x)


def sigmoid(x: Tensor) -> Tensor:
    """Compute `1 / (1 + exp(-x))`.

    Example:
        >>> import torch, torchact
        >>> torchact.sigmoid(torch.tensor([-1.0, 2.0]))
        tensor([0.2689, 0.8808])
    """
    return _run_act("sigmoid", x)


def tanh(x: Tensor) -> Tensor:
    """Compute the hyperbolic tangent, `(exp(x) - exp(-x)) / (exp(x) + exp(-x))`.

    Example:
        >>> import torch, torchact
        >>> torchact.tanh(torch.tensor([-1.0, 2.0]))
        tensor([-0.7616,  0.9640])
    """
    return _run_act("tanh", x)


def elu(x: Tensor, alpha: float | Tensor = 1.0) -> Tensor:
    """Compute `x` where `x > 0`, and `alpha * (exp(x) - 1)` elsewhere.

    Example:
        >>> import torch, torchact
        >>> torchact.elu(torch.tensor([-1.0, 2.0]))
        tensor([-0.6321,  2.0000])
    """
    return _run_act("elu", x, {"alpha": alpha})


def selu(x: Tensor) -> Tensor:
    """Compute `1.0507 * elu(x, 1.6733)`, with both constants at full precision.

    Example:
        >>> import torch, torchact
        >>> torchact.selu(torch.tensor([-1.0, 2.0]))
        tensor([-1.1113,  2.1014])
    """
    return _run_act("selu", x)


def celu(x: Tensor, alpha: float | Tensor = 1.0) -> Tensor:
    """Compute `x` where `x > 0`, and `alpha * (exp(x / alpha) - 1)` elsewhere.

    `alpha` must not be 0.

    Example:
        >>> import torch, torchact
        >>> torchact.celu(torch.tensor([-1.0, 2.0]), alpha=2.0)
        tensor([-0.7869,  2.0000])
    """
    return _run_act("celu", x, {"alpha": alpha})


def softplus(x: Tensor, beta: float | Tensor = 1.0) -> Tensor:
    """Compute `log(1 + exp(beta * x)) / beta`. `beta` must not be 0.

    Example:
        >>> import torch, torchact
        >>> torchact.softplus(torch.tensor([-1.0, 2.0]))
        tensor([0.3133, 2.1269])
    """
    return _run_act("softplus", x, {"beta": beta})


def log_sigmoid(x: Tensor) -> Tensor:
    """Compute `log(sigmoid(x))`.

    Example:
        >>> import torch, torchact
        >>> torchact.log_sigmoid(torch.tensor([-1.0, 2.0]))
        tensor([-1.3133, -0.1269])
    """
    return _run_act("log_sigmoid", x)


def sqrt_softplus(x: Tensor) -> Tensor:
    """Compute `sqrt(softplus(x))`.

    Example:
        >>> import torch, torchact
        >>> torchact.sqrt_softplus(torch.tensor([-1.0, 2.0]))
        tensor([0.5597, 1.4584])
    """
    return _run_act("sqrt_softplus", x)


def hardtanh(x: Tensor, min_val: float | Tensor = -1.0, max_val: float | Tensor = 1.0) -> Tensor:
    """Compute `min(max(x, min_val), max_val)`.

    `min_val` must not be above `max_val`. The derivative at either bound is 0.

    Example:
        >>> import torch, torchact
        >>> torchact.hardtanh(torch.tensor([-3.0, 0.5, 2.0]))
        tensor([-1.0000,  0.5000,  1.0000])
    """
    return _run_act("hardtanh", x, {"min_val": min_val, "max_val": max_val})


def relu6(x: Tensor) -> Tensor:
    """Compute `min(max(x, 0), 6)`. The derivative at 0 and at 6 is 0.

    Example:
        >>> import torch, torchact
        >>> torchact.relu6(torch.tensor([-1.0, 2.0, 7.0]))
        tensor([0., 2., 6.])
    """
    return _run_act("relu6", x)


def hardsigmoid(x: Tensor) -> Tensor:
    """Compute `relu6(x + 3) / 6`.

    Example:
        >>> import torch, torchact
        >>> torchact.hardsigmoid(torch.tensor([-4.0, 0.0, 1.5]))
        tensor([0.0000, 0.5000, 0.7500])
    """
    return _run_act("hardsigmoid", x)


def hardswish(x: Tensor) -> Tensor:
    """Compute `x * relu6(x + 3) / 6`.

    Example:
        >>> import torch, torchact
        >>> torchact.hardswish(torch.tensor([-4.0, 1.5, 4.0]))
        tensor([0.0000, 1.1250, 4.0000])
    """
    return _run_act("hardswish", x)


def gelu_10(x: Tensor) -> Tensor:
    """Compute `min(gelu(x), 10)`.

    Example:
        >>> import torch, torchact
        >>> torchact.gelu_10(torch.tensor([-1.0, 2.0, 20.0]))
        tensor([-0.1587,  1.9545, 10.0000])
    """
    return _run_act("gelu_10", x)


def laplace(x: Tensor) -> Tensor:
    """Compute `Φ((x - 0.707107) / 0.282095)`, with Φ as in `gelu`.

    Example:
        >>> import torch, torchact
        >>> torchact.laplace(torch.tensor([0.5, 1.0]))
        tensor([0.2314, 0.8504])
    """
    return _run_act("laplace", x)


def star_relu(x: Tensor, scale: float | Tensor = 0.8944, shift: float | Tensor = -0.4472) -> Tensor:
    """Compute `scale * max(x, 0) ** 2 + shift`.

    Example:
        >>> import torch, torchact
        >>> torchact.star_relu(torch.tensor([-1.0, 2.0]))
        tensor([-0.4472,  3.1304])
    """
    return _run_act("star_relu", x, {"scale": scale, "shift": shift})


def snake(x: Tensor, alpha: float | Tensor = 1.0) -> Tensor:
    """Compute `x + sin(alpha * x) ** 2 / alpha`.

    Example:
        >>> import torch, torchact
        >>> torchact.snake(torch.tensor([-1.0, 2.0]))
        tensor([-0.2919,  2.8268])
    """
    return _run_act("snake", x, {"alpha": alpha})


def xielu(
    x: Tensor,
    alpha_p: float | Tensor = 0.8,
    alpha_n: float | Tensor = 0.8,
    beta: float | Tensor = 0.5,
    eps: float | Tensor = 0.0,
) -> Tensor:
    """Compute xIELU, which is quadratic above 0 and exponential below.

        y = beta * x + alpha_p * x ** 2                          # where x > 0
        y = beta * x + alpha_n * (exp(min(x, eps)) - 1 - x)      # elsewhere

    To learn `alpha_p` and `alpha_n` as transformers does, use the module `XIELU`.

    Example:
        >>> import torch, torchact
        >>> torchact.xielu(torch.tensor([-1.0, 2.0]))
        tensor([-0.2057,  4.2000])
    """
    return _run_act("xielu", x, {"alpha_p": alpha_p, "alpha_n": alpha_n, "beta": beta, "eps": eps})


def identity(x: Tensor) -> Tensor:
    """`x` itself: what `get_activation("linear")` returns."""
    return _run_act("identity", x)
