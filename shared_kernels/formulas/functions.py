"""The elementary functions. Each takes traced values and Python numbers."""

from typing import Any

from shared_kernels.formulas.expression import Operand, apply_op


def where(condition: Operand, a: Operand, b: Operand) -> Any:
    """Choose `a` where `condition` holds, and `b` elsewhere.

    `condition` is a comparison, such as `x > 0`. The branch that is not taken never puts a NaN into
    a gradient or a second derivative. A comparison with NaN is false, except for `!=`: so
    `where(x > 0, x, 0.0)` turns NaN into 0, and `where(x <= 0, 0.0, x)` keeps it.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.where(x > 0, x, 0.5 * x))
        >>> f(torch.tensor([-1.0, 2.0]))
        tensor([-0.5000,  2.0000])
    """
    return apply_op("where", condition, a, b)


def exp(x: Operand) -> Any:
    """Compute `e ** x`.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.exp(-x * x))
        >>> f(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.3679])
    """
    return apply_op("exp", x)


def expm1(x: Operand) -> Any:
    """Compute `exp(x) - 1`, without losing accuracy near 0.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.expm1(x))
        >>> f(torch.tensor([1e-10]))
        tensor([1.0000e-10])
    """
    return apply_op("expm1", x)


def log(x: Operand) -> Any:
    """Compute the natural logarithm. It is NaN below 0.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.log(x))
        >>> f(torch.tensor([1.0, 2.0]))
        tensor([0.0000, 0.6931])
    """
    return apply_op("log", x)


def log1p(x: Operand) -> Any:
    """Compute `log(1 + x)`, without losing accuracy near 0. It is NaN below -1.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.log1p(x))
        >>> f(torch.tensor([1e-10]))
        tensor([1.0000e-10])
    """
    return apply_op("log1p", x)


def sqrt(x: Operand) -> Any:
    """Compute the square root. It is NaN below 0.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.sqrt(x * x + 9))
        >>> f(torch.tensor([0.0, 4.0]))
        tensor([3., 5.])
    """
    return apply_op("sqrt", x)


def rsqrt(x: Operand) -> Any:
    """Compute `1 / sqrt(x)`. It is NaN below 0.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.rsqrt(x * x + 9))
        >>> f(torch.tensor([0.0, 4.0]))
        tensor([0.3333, 0.2000])
    """
    return apply_op("rsqrt", x)


def sin(x: Operand) -> Any:
    """Compute the sine of `x`, which is in radians.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.sin(30 * x))
        >>> f(torch.tensor([0.0, 0.1]))
        tensor([0.0000, 0.1411])
    """
    return apply_op("sin", x)


def cos(x: Operand) -> Any:
    """Compute the cosine of `x`, which is in radians.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.cos(x))
        >>> f(torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.5403])
    """
    return apply_op("cos", x)


def tanh(x: Operand) -> Any:
    """Compute the hyperbolic tangent.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.tanh(x / 2))
        >>> f(torch.tensor([0.0, 2.0]))
        tensor([0.0000, 0.7616])
    """
    return apply_op("tanh", x)


def sigmoid(x: Operand) -> Any:
    """Compute `1 / (1 + exp(-x))`.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.sigmoid(2 * x))
        >>> f(torch.tensor([0.0, 1.0]))
        tensor([0.5000, 0.8808])
    """
    return apply_op("sigmoid", x)


def erf(x: Operand) -> Any:
    """Compute the error function, `2 / sqrt(π)` times the integral of `exp(-t²)` from 0 to `x`.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.erf(x))
        >>> f(torch.tensor([0.0, 1.0]))
        tensor([0.0000, 0.8427])
    """
    return apply_op("erf", x)


def abs(x: Operand) -> Any:
    """Compute the absolute value, as Python's `abs` does in a formula. Its derivative at 0 is 0.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.abs(x))
        >>> f(torch.tensor([-1.0, 2.0]))
        tensor([1., 2.])
    """
    return apply_op("abs", x)


def minimum(a: Operand, b: Operand) -> Any:
    """Choose the smaller of `a` and `b`, or NaN if either is NaN.

    In a tie, the gradient goes to `a`.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.minimum(x, 1))
        >>> f(torch.tensor([-1.0, 2.0]))
        tensor([-1.,  1.])
    """
    return apply_op("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Any:
    """Choose the larger of `a` and `b`, or NaN if either is NaN.

    In a tie, the gradient goes to `a`.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.maximum(x, 1))
        >>> f(torch.tensor([-1.0, 2.0]))
        tensor([1., 2.])
    """
    return apply_op("maximum", a, b)


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Any:
    """Compute `minimum(maximum(x, low), high)`, leaving out a bound that is None.

    At a bound, the gradient goes to `x`.

    Example:
        >>> import torch
        >>> from torchact import formula
        >>> f = formula.activation(lambda x: formula.clip(x, 0, 1))
        >>> f(torch.tensor([-1.0, 0.5, 2.0]))
        tensor([0.0000, 0.5000, 1.0000])
    """
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)
