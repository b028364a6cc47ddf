"""Fast paths of the built-in activations, for the blocks on a CPU.

Some PyTorch functions meet our accuracy bounds in one operation, where the portable code takes ten.
Each function below returns `(value, derivative)` at `x`. An item whose flag, `value` or `grad`, is
false may be None or False.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shared_kernels.math.activations import HANDWRITTEN
from shared_kernels.math.primitives import fma, scaled_tail

type Pair = tuple[Any, Any]

_SATURATION = 800.0
"""A clamp at which even float64 results equal their limits. It avoids computing ∞ · 0."""


def run_activation(name: str, parameter: float | None, x: Tensor, value: bool, grad: bool) -> Pair:
    """Return `(value, derivative)` of the activation `name` with `parameter` at `x`.

    If `x` was upcast from 16 bits, most activations use a lookup table, which is several times as
    fast.
    """
    original = getattr(x, "original", None)
    if original is None or _fast_path(name, parameter) in (_relu, _silu):
        return _compute_pair(name, parameter, x, value, grad)
    index = original.view(torch.uint16).int().view(-1)
    values, derivatives = _lookup_tables(name, parameter, original.dtype)
    return (
        value and torch.index_select(values, 0, index).view(x.shape),
        grad and torch.index_select(derivatives, 0, index).view(x.shape),
    )


@functools.lru_cache(maxsize=16)
def _lookup_tables(name: str, parameter: float | None, dtype: torch.dtype) -> list[Tensor]:
    all_values = torch.arange(2**16, device="cpu").short().view(dtype).float()
    return [table.contiguous() for table in _compute_pair(name, parameter, all_values, True, True)]


def _compute_pair(name: str, parameter: float | None, x: Tensor, value: bool, grad: bool) -> Pair:
    if fast_path := _fast_path(name, parameter):
        return fast_path(x, value, grad)
    return HANDWRITTEN[name](x, *([] if parameter is None else [parameter]))


def _fast_path(name: str, parameter: float | None) -> Callable[[Tensor, bool, bool], Pair] | None:
    if parameter is None:
        return _FAST_PATHS.get(name)
    if name == "leaky_relu" and 0 < abs(parameter) < 1e38:
        return functools.partial(_leaky_relu, parameter)
    if name == "smelu" and 1e-18 < parameter < 1e18:
        return functools.partial(_smelu, parameter)
    return _silu if (name, parameter) == ("swish", 1.0) else None


def _relu(x: Tensor, value: bool, grad: bool) -> Pair:
    backward = torch.ops.aten.threshold_backward.default
    return value and torch.relu(x), grad and backward(x.new_ones(()), x, 0)


def _leaky_relu(negative_slope: float, x: Tensor, value: bool, grad: bool) -> Pair:
    backward = torch.ops.aten.leaky_relu_backward.default
    return (
        value and F.leaky_relu(x, negative_slope),
        grad and backward(x.new_ones(()), x.nan_to_num(1.0), negative_slope, False),
    )


def _smelu(beta: float, x: Tensor, value: bool, grad: bool) -> Pair:
    rise = x.clamp(-beta, beta).add_(beta)
    derivatives = rise / (2 * beta)
    return value and rise.mul_(derivatives).mul_(0.5).add_((x - beta).relu_()), derivatives


def _silu(x: Tensor, value: bool, grad: bool) -> Pair:
    backward = torch.ops.aten.silu_backward.default
    return (
        value and F.silu(torch.clamp_min(x, -_SATURATION), inplace=True),
        grad and backward(x.new_ones(()), torch.clamp(x, -_SATURATION, _SATURATION)),
    )


def _tanh(x: Tensor, value: bool, grad: bool) -> Pair:
    """1 - tanh² would cancel in the tails."""
    small: Any = grad and x.abs().mul_(-2).sigmoid_()
    return value and torch.tanh(x), grad and small.addcmul_(small, small, value=-1).mul_(4)


def _gelu_tanh(x: Tensor, value: bool, grad: bool) -> Pair:
    """(1 + tanh u) / 2 is σ(2u), which does not cancel for negative u."""
    z, rate = x.clamp(-40.0, 40.0), math.sqrt(8 / math.pi)
    twice_u = torch.addcmul(x.new_tensor(rate), z, z, value=0.044715 * rate).mul_(z)
    gate, derivatives = torch.sigmoid(twice_u), None
    if grad:
        inner = torch.addcmul(x.new_tensor(rate), z, z, value=3 * 0.044715 * rate)
        derivatives = torch.addcmul(gate, twice_u.neg_().sigmoid_().mul_(gate), inner.mul_(z))
    return value and gate.mul_(torch.clamp_min(x, -40.0)), derivatives


def _gelu(x: Tensor, value: bool, grad: bool) -> Pair:
    """`F.gelu` takes Φ from `1 + erf`, which loses the left tail's digits."""
    if x.dtype != torch.float32 or _has_fast_erfc():
        return _gelu_by_erfc(x, value, grad)
    a = torch.abs(x).clamp_max_(40.0)
    gaussian = torch.addcmul(x.new_zeros(()), a, a, value=-0.5 / math.log(2)).exp2_()
    ratio, values, derivatives = scaled_tail(a), None, None  # Φ(-a) is ratio · bell
    if value:
        values = torch.clamp_min(x, 0.0).addcmul_(gaussian * a, ratio, value=-1)
    if grad:
        sign, left = torch.sign(x), ratio.add_(a, alpha=-1 / math.sqrt(2 * math.pi)).mul_(gaussian)
        derivatives = fma(sign, 0.5, 0.5).addcmul_(sign, left, value=-1)
    return values, derivatives


def _gelu_by_erfc(x: Tensor, value: bool, grad: bool) -> Pair:
    z = (x * -math.sqrt(0.5)).clamp_(-_SATURATION, _SATURATION)
    gate, derivatives = torch.erfc(z).mul_(0.5), None
    if grad:
        gaussian = torch.addcmul(x.new_tensor(-0.5 * math.log(math.pi)), z, z, value=-1).exp_()
        derivatives = torch.addcmul(gate, gaussian, z, value=-1)
    return value and gate.mul_(torch.clamp_min(x, -_SATURATION)), derivatives


@functools.cache
def _has_fast_erfc() -> bool:
    """It beats the kernels' polynomial in MKL's widest vector code, which runs on Intel's CPUs."""
    return torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities()["cpu_name"]


_FAST_PATHS = {"gelu": _gelu, "gelu_tanh": _gelu_tanh, "relu": _relu, "silu": _silu, "tanh": _tanh}
"""The fast paths of the activations that have no parameter."""
