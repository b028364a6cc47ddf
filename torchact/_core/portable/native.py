"""Faster operations for the blocks on a CPU, where nothing is differentiated or traced.

The portable code is written for compilers, where a `where` is free. Eager PyTorch branches on
each element, in the time of 25 multiplications.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shared_kernels.base.arrays import NATIVE_OP_FINDERS, add_namespace
from torchact._core.portable import activations
from torchact._core.runtime.arrays import NAMESPACE
from torchact._core.runtime.state import state

_FLOAT32_MAX = 3.4e38
"""PyTorch refuses a number that float32 cannot hold, where a tensor would become infinite."""


@contextlib.contextmanager
def enable_ops() -> Iterator[None]:
    """A context in which the portable code uses the operations of this module."""
    state.in_blocks = True
    try:
        yield
    finally:
        state.in_blocks = False


def upcast_block(block: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `block` contiguous and, if it is floating-point, in `dtype`.

    A float32 result keeps its 16-bit source as the attribute `original`, for a lookup table.
    """
    # Strides steer PyTorch between vector and scalar code, which round differently.
    block = block.contiguous()
    if not block.is_floating_point() or block.dtype == dtype:
        return block
    upcast = block.to(dtype)
    if block.itemsize == 2 and dtype == torch.float32:
        upcast.original = block  # type: ignore[attr-defined]
    return upcast


# Elementwise operations


def _bitwise_where(condition: Tensor, a: Any, b: Any) -> Tensor:
    """`torch.where` by bitwise operations, which do not branch."""
    if torch.result_type(a, b) != torch.float32:
        return torch.where(condition, a, b)
    mask = condition.view(torch.int8).int()
    if _is_zero(b):
        return (_to_bits(a) & mask.neg_()).view(torch.float32)
    if _is_zero(a):
        return (_to_bits(b) & mask.sub_(1)).view(torch.float32)
    other = _to_bits(b)
    return ((_to_bits(a) ^ other) & mask.neg_()).bitwise_xor_(other).view(torch.float32)


def _is_zero(value: Any) -> bool:
    return type(value) is float and value == 0 and math.copysign(1, value) > 0


def _to_bits(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float32, device="cpu").view(torch.int32)


def _fma(a: Tensor, b: Any, c: Any) -> Any:
    """Return `a * b + c` in one operation. PyTorch vectorizes it only with at most one scalar."""
    if isinstance(b, Tensor):
        return torch.addcmul(c if isinstance(c, Tensor) else a.new_tensor(c), a, b)
    if not abs(b) < _FLOAT32_MAX:
        return a * b + c
    return torch.add(c if isinstance(c, Tensor) else a.new_tensor(c), a, alpha=b)


add_namespace(
    dataclasses.replace(
        NAMESPACE,
        is_active=lambda: state.in_blocks,
        where=_bitwise_where,
        fma=_fma,
        absolute=torch.abs,
        clamp_max=lambda x, bound: torch.clamp_max(x, x.new_tensor(bound)),
        clamp_min=lambda x, bound: torch.clamp_min(x, x.new_tensor(bound)),
        full_like=lambda x, value: x.new_tensor(value).expand_as(x),
    ),
    first=True,
)


# LayerNorm


def _layer_norm(h: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return torch.native_layer_norm(*_layer_norm_arguments(h, weight, bias), eps)[0]


def _layer_norm_backward(h: Tensor, weight: Tensor | None, d_y: Tensor, eps: float) -> Any:
    """The gradients of `h`, the weight and the bias."""
    h, width, *affine = _layer_norm_arguments(h, weight, None)
    _, mean, scale = torch.native_layer_norm(h, width, affine[0], affine[1], eps)
    backward = torch.ops.aten.native_layer_norm_backward.default
    d_h, d_weight, d_bias = backward(d_y, h, width, mean, scale, *affine, [True] * 3)
    row_shape = (*[1] * (h.ndim - 1), *width)
    return d_h, d_weight.view(row_shape), d_bias.view(row_shape)


def _layer_norm_arguments(h: Tensor, weight: Any, bias: Any) -> tuple[Tensor, Any, Tensor, Tensor]:
    """Return `(h, shape, weight, bias)` for `native_layer_norm`, with `h` centred.

    That operator loses precision if the mean is large, and is vectorized only with both parameters.
    """
    width = (h.shape[-1],)
    weight = h.new_ones(width) if weight is None else weight.view(width)
    bias = h.new_zeros(width) if bias is None else bias.view(width)
    return h - h.mean(-1, True), width, weight, bias


_NATIVE: dict[str, Callable[..., Any]] = {
    "activation": activations.run_activation,
    "layer_norm": _layer_norm,
    "layer_norm_backward": _layer_norm_backward,
}

NATIVE_OP_FINDERS.append(lambda name, like: _NATIVE.get(name) if state.in_blocks else None)
