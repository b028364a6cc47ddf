"""RMSNorm and LayerNorm over the last axis, alone or after the residual sum that feeds them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shared_kernels.checks import result_dtype
from shared_kernels.families.norm import calls
from shared_kernels.math.arrays import FLOATS
from shared_kernels.scalars import REQUIRED
from torchact._core.dispatch import apply
from torchact._core.interop import fx
from torchact.keys import Key

_NAMES = {getattr(torch, name): name for name in FLOATS}


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = REQUIRED,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (weight + weight_offset)`, computed in float32 and rounded once.

    Args:
        x: Shape `(..., N)`.
        weight: Shape `(N,)`, or None. Its dtype does not affect that of the result.
        eps: Required, since the frameworks' defaults differ. It may be 0.
        weight_offset: Added to `weight` in float32. Gemma's is 1.
        dtype: That of the result, by default that of `x`.
    """
    if fx.traces(x, weight):
        return fx.record(rms_norm, locals())
    call = calls.alone(False, eps, weight_offset, _name(dtype))
    return apply(call, {"x": x, "weight": weight})[0]


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = REQUIRED,
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * (weight + weight_offset) + bias`. See `rms_norm`."""
    if fx.traces(x, weight):
        return fx.record(layer_norm, locals())
    call = calls.alone(True, eps, weight_offset, _name(dtype))
    return apply(call, {"x": x, "weight": weight, "bias": bias})[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    *,
    eps: float = REQUIRED,
    x_bias: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`h = bias_dropout_add(x, x_bias, residual, p)` and `rms_norm(h, weight)`, in one pass.

    Both have the bits of those two calls, but the norm has the dtype of `x` unless `dtype` is
    given, so a float32 residual stream can feed a 16-bit layer.

    Returns:
        The norm, and `h`.
    """
    if fx.traces(x, residual, weight, key):
        return fx.record(add_rms_norm, locals())
    call = calls.after_sum(False, eps, weight_offset, _name(dtype), p, training, broadcast_dims)
    y, h = apply(call, {"x": x, "residual": residual, "weight": weight, "x_bias": x_bias}, key)
    return y, h


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = REQUIRED,
    x_bias: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    weight_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` with `layer_norm(h, weight, bias)` as its norm."""
    if fx.traces(x, residual, weight, key):
        return fx.record(add_layer_norm, locals())
    call = calls.after_sum(True, eps, weight_offset, _name(dtype), p, training, broadcast_dims)
    arrays = {"x": x, "residual": residual, "weight": weight, "bias": bias, "x_bias": x_bias}
    y, h = apply(call, arrays, key)
    return y, h


def _name(dtype: torch.dtype | None) -> str | None:
    if dtype is None:
        return None
    name = _NAMES.get(dtype) if type(dtype) is torch.dtype else None
    return name or result_dtype(repr(dtype).removeprefix("torch."))
