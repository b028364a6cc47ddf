"""Float64 references, written from the definitions. They share no code with the library."""

import math

import numpy as np
from scipy.special import expit, ndtr


def _multiply(x, factor):
    """x·factor, but 0 where `factor` is 0, even if `x` is infinite."""
    return np.where(factor == 0, 0.0, x * factor)


def _swish(x, beta=1.0):
    z = beta * x if beta else np.where(np.isnan(x), x, 0.0)
    return _multiply(x, expit(z)), expit(z) + _multiply(z, expit(z) * expit(-z))


def _gelu(x):
    return _multiply(x, ndtr(x)), ndtr(x) + _multiply(
        x, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    )


def _gelu_tanh(x):
    c = 2 * math.sqrt(2 / math.pi)
    z, dz = c * (x + 0.044715 * x**3), c * (1 + 3 * 0.044715 * x**2)
    return _multiply(x, expit(z)), expit(z) + _multiply(x * dz, expit(z) * expit(-z))


def _mish(x):
    softplus = np.logaddexp(0, x)
    t = np.tanh(softplus)
    return _multiply(x, t), t + _multiply(x, expit(x) / np.cosh(softplus) ** 2)


def _smelu(x, beta=2.0):
    value = np.where(x <= -beta, 0, np.where(x >= beta, x, (x + beta) ** 2 / (4 * beta)))
    return value, np.clip((x + beta) / (2 * beta), 0, 1)


def _leaky_relu(x, negative_slope=0.01):
    return np.where(x <= 0, _multiply(x, negative_slope), x), np.where(x > 0, 1.0, negative_slope)


ACTIVATIONS = {
    "relu": lambda x: (np.maximum(x, 0), 1.0 * (x > 0)),
    "leaky_relu": _leaky_relu,
    "squared_relu": lambda x: (np.maximum(x, 0) ** 2, 2 * np.maximum(x, 0)),
    "smelu": _smelu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda x: _swish(x, 1.702),
    "silu": _swish,
    "swish": _swish,
    "mish": _mish,
    "softsign": lambda x: (np.where(np.isinf(x), np.sign(x), x / (1 + abs(x))), (1 + abs(x)) ** -2),
    "sigmoid": lambda x: (expit(x), expit(x) * expit(-x)),
    "tanh": lambda x: (np.tanh(x), np.cosh(x) ** -2),
}


def _elu(x, alpha=1.0, rate=1.0):
    z = rate * x
    return np.where(x > 0, x, alpha * np.expm1(z)), np.where(x > 0, 1, alpha * rate * np.exp(z))


def _softplus(x, beta=1.0):
    return np.logaddexp(0, beta * x) / beta, expit(beta * x)


def _sqrt_softplus(x):
    root = np.sqrt(np.logaddexp(0, x))
    return root, np.where(root == 0, 0, expit(x) / (2 * root))


def _hardtanh(x, min_val=-1.0, max_val=1.0):
    return np.clip(x, min_val, max_val), 1.0 * ((x > min_val) & (x < max_val))


def _hardswish(x):
    derivative = np.where(abs(x) < 3, x / 3 + 0.5, x > 0)
    return _multiply(x, np.clip(x + 3, 0, 6) / 6), derivative


def _gelu_10(x):
    value, derivative = _gelu(x)
    return np.minimum(value, 10), np.where(value > 10, 0, derivative)


def _laplace(x):
    z = (x - 0.707107) / 0.282095
    return ndtr(z), np.exp(-z * z / 2) / (0.282095 * math.sqrt(2 * math.pi))


def _star_relu(x, scale=0.8944, shift=-0.4472):
    return scale * np.maximum(x, 0) ** 2 + shift, 2 * scale * np.maximum(x, 0)


def _snake(x, alpha=1.0):
    value, derivative = x + np.sin(alpha * x) ** 2 / alpha, 1 + np.sin(2 * alpha * x)
    return np.where(np.isinf(x), x, value), np.where(np.isinf(x), 1, derivative)


def _xielu(x, alpha_p=0.8, alpha_n=0.8, beta=0.5):
    left = np.where(np.isinf(x), (beta - alpha_n) * x, alpha_n * (np.expm1(x) - x) + beta * x)
    value = np.where(x > 0, alpha_p * x * x + beta * x, left)
    return value, beta + np.where(x > 0, 2 * alpha_p * x, alpha_n * np.expm1(x))


_SELU_SCALE, _SELU_ALPHA = 1.0507009873554804934193349852946, 1.6732632423543772848170429916717

TRACED = {
    "elu": _elu,
    "selu": lambda x: tuple(_SELU_SCALE * part for part in _elu(x, _SELU_ALPHA)),
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1 / alpha),
    "softplus": _softplus,
    "log_sigmoid": lambda x: (-np.logaddexp(0, -x), expit(-x)),
    "sqrt_softplus": _sqrt_softplus,
    "hardtanh": _hardtanh,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardsigmoid": lambda x: (np.clip(x + 3, 0, 6) / 6, (abs(x) < 3) / 6),
    "hardswish": _hardswish,
    "gelu_10": _gelu_10,
    "laplace": _laplace,
    "star_relu": _star_relu,
    "snake": _snake,
    "xielu": _xielu,
}
"""The built-in activations whose derivatives the library derives symbolically."""


def activation(name, x, **parameters):
    """The value and the derivative of the activation `name` at `x`. None is the identity."""
    with np.errstate(all="ignore"):
        x = np.asarray(x, np.float64)
        return (
            (x, np.ones_like(x)) if name is None else (ACTIVATIONS | TRACED)[name](x, **parameters)
        )


def draws_at(row, col, key):
    """The 16-bit draws of mask format 1, for an integer key or a sequence of words."""
    words = [key >> 32, key & 0xFFFFFFFF] if isinstance(key, int) else [int(w) for w in key]
    k0, k1, w2, w3 = [*words, 0, 0][:4]
    row, col = np.broadcast_arrays(np.asarray(row, np.uint64), np.asarray(col, np.uint64))
    c = [col // 8, row, np.full_like(row, w2), np.full_like(row, w3)]
    for _ in range(10):
        a, b = c[0] * np.uint64(0xD2511F53), c[2] * np.uint64(0xCD9E8D57)
        c = [(b >> 32) ^ c[1] ^ k0, b & 0xFFFFFFFF, (a >> 32) ^ c[3] ^ k1, a & 0xFFFFFFFF]
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    word = np.choose((col % 8 // 2).astype(int), c)
    return np.where(col % 2, word >> 16, word & 0xFFFF).astype(np.int64)


def draws(shape, key):
    sizes = tuple(shape) or (1,)
    return draws_at(*np.indices((math.prod(sizes[:-1]), sizes[-1])), key).reshape(shape)


def mask(shape, p, key, broadcast_dims=()):
    mask_shape = list(shape)
    for axis in broadcast_dims:
        mask_shape[axis] = 1
    return np.broadcast_to(draws(mask_shape, key) >= math.floor(p * 65536 + 0.5), shape)


def _get_dropout_factor(shape, p, key, broadcast_dims):
    if p == 0:
        return np.ones(shape)
    return mask(shape, p, key, broadcast_dims) * (float(np.float32(1 / (1 - p))) if p < 1 else 0.0)


def _f64(array, default=0.0):
    return np.asarray(default if array is None else array, np.float64)


def _column_sums(gradient):
    return gradient.sum(tuple(range(gradient.ndim - 1)))


def fused(x, bias, residual, dy, name, p=0.0, key=None, broadcast_dims=()):
    """y = residual + dropout(activation(x + bias)), and the gradients of x, bias and residual."""
    value, derivative = activation(name, _f64(x) + _f64(bias))
    factor = _get_dropout_factor(value.shape, p, key, broadcast_dims)
    dx = _f64(dy) * factor * derivative
    d_bias = None if bias is None else _column_sums(dx)
    return _f64(residual) + value * factor, dx, d_bias, None if residual is None else _f64(dy)


def gated(
    gate, up, biases, dy, name, limit=None, limit_after=False, up_offset=0.0, p=0.0, key=None
):
    """y and the gradients of gate, up and their biases."""
    limit = np.inf if limit is None else limit
    gate, up = _f64(gate) + _f64(biases[0]), _f64(up) + _f64(biases[1])
    value, derivative = activation(name, gate if limit_after else np.minimum(gate, limit))
    derivative = derivative * ((value if limit_after else gate) <= limit)
    value = np.minimum(value, limit) if limit_after else value
    linear = np.clip(up, -limit, limit) + up_offset
    factor = _get_dropout_factor(value.shape, p, key, ())
    d_gate = _f64(dy) * factor * derivative * linear
    d_up = _f64(dy) * factor * value * (abs(up) <= limit)
    return value * linear * factor, d_gate, d_up, (_column_sums(d_gate), _column_sums(d_up))


LAYOUTS = ("gate_first", "gate_last", "interleaved", "stacked")


def pack(layout, gate, up):
    if layout == "stacked":
        return np.stack([gate, up], -2)
    if layout == "interleaved":
        return np.stack([gate, up], -1).reshape(*gate.shape[:-1], 2 * gate.shape[-1])
    return np.concatenate([gate, up] if layout == "gate_first" else [up, gate], -1)
