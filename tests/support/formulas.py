"""Formulas as a user writes them, and their oracle: the same Python under PyTorch's autograd."""

import inspect
import random
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

from tests.support import reference
from tests.support.frameworks import normal
from torchact import formula

_NAMES = "exp expm1 log log1p sqrt rsqrt sin cos tanh sigmoid erf abs minimum maximum where clip"
AUTOGRAD = SimpleNamespace(
    **{name: getattr(torch, name) for name in _NAMES.split()},
    **{name: getattr(F, name) for name in ("gelu", "silu", "mish", "softplus", "relu", "elu")},
)


def define_activations(f):
    """Three activations by name, built from the functions of the namespace `f`."""

    def star(x, scale=0.9, shift=-0.4):
        return scale * f.where(x > 0, x * x, 0.0) + shift

    def snake(x, alpha):
        return x + f.sin(alpha * x) ** 2 / (alpha + 1e-9)

    def xielu(x, alpha_p, alpha_n):
        left = (0.5 + f.softplus(alpha_n)) * (f.expm1(x) - x)
        return f.where(x > 0, f.softplus(alpha_p) * x * x, left) + 0.5 * x

    return {"star": star, "snake": snake, "xielu": xielu}


USER_FORMULAS = {
    name: formula.activation(function) for name, function in define_activations(formula).items()
}
ORACLES = define_activations(AUTOGRAD)

_OPERATIONS = [
    *(
        lambda f, a, b, c, name=name: getattr(f, name)(a)
        for name in ["sin", "cos", "tanh", "sigmoid", "erf", "abs", "gelu", "mish", "relu", "elu"]
    ),
    lambda f, a, b, c: a + b,
    lambda f, a, b, c: 0.5 - a - b,
    lambda f, a, b, c: a * f.tanh(b),
    lambda f, a, b, c: a / (1 + b**2),
    lambda f, a, b, c: f.exp(-(a * a)) + f.expm1(f.sin(b)),
    lambda f, a, b, c: f.where(a > 0.5, f.log(abs(a) + 0.1), b),
    lambda f, a, b, c: f.where((a < b) & ~(c >= 0.25) | (a > 1), b, c),
    lambda f, a, b, c: f.log1p(a * a) - f.sqrt(1 + b * b) * f.rsqrt(2 + f.cos(c)),
    lambda f, a, b, c: f.minimum(a, b + 0.25) + f.maximum(c, 0.5 * b - 0.25),
    lambda f, a, b, c: f.clip(a, -0.75, 1.25) ** 3,
    lambda f, a, b, c: (1 + a * a) ** f.sin(b) + 2 ** f.tanh(c) + (2 + f.sin(c)) ** -2,
    lambda f, a, b, c: (a > 0.125) * f.softplus(b),
]


def random_expression(seed, f):
    """A function of x and two parameters, the same for any `f`, that is finite everywhere."""

    def function(x, a, b):
        choose, values = random.Random(seed).choice, [x, a, x * b]
        for _ in range(6):
            values.append(choose(_OPERATIONS)(f, values[-1], choose(values), choose(values)))
        return values[-1] + 0.25 * choose(values) + f.sin(a * x + b)

    return function


def make_parameters(function, shapes, dtype="float32"):
    """An array between 0.5 and 1.5 for each parameter of a Python function."""
    names = list(inspect.signature(function).parameters)[1:]
    return {
        name: (1 + 0.5 * np.tanh(normal(shape, seed=9 + i))).astype(normal(1, dtype).dtype)
        for i, (name, shape) in enumerate(zip(names, shapes, strict=False))
    }


def compute_vjp(function, arrays, dy):
    """`function(*arrays)` in float64 and its gradients, where an array may be a dictionary."""
    make_leaf = lambda a: torch.tensor(np.asarray(a, np.float64), requires_grad=True)
    leaves = [
        {k: make_leaf(v) for k, v in a.items()} if type(a) is dict else make_leaf(a) for a in arrays
    ]
    y = function(*leaves)
    y.backward(make_leaf(dy).detach())
    get_gradient = lambda t: t.grad.numpy()
    gradients = [
        {k: get_gradient(v) for k, v in t.items()} if type(t) is dict else get_gradient(t)
        for t in leaves
    ]
    return y.detach().numpy(), *gradients


def apply_dropout(y, p, key):
    """Dropout of a float64 tensor."""
    return y * torch.tensor(reference.mask(y.shape, p, key) * float(np.float32(1 / (1 - p))))
