"""PyTorch's matmuls, as `ArrayNamespace` documents them. Autocast changes none of them."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shared_kernels.base.arrays import as_matrix, dtype_of
from shared_kernels.math.scales import apply_scales
from torchact._core.compat import dispatcher, dynamo, tracing
from torchact._core.runtime import device


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives matrix products on the device of `like`, if it is on."""
    kind = like.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def undo_transpose(weight: Tensor) -> tuple[bool, Tensor]:
    """Whether a weight is a transposed view, and what it is a view of. Its gradient lies alike."""
    if weight.ndim > 1 and weight.stride(-2) == 1 and weight.stride(-1) != 1:
        return True, weight.mT
    return False, weight


def allows_tf32(dtype: torch.dtype) -> bool:
    """Whether PyTorch's own products of this dtype would round their operands to TensorFloat-32."""
    return dtype == torch.float32 and _is_tf32_on()


@dynamo.assume_constant
def _is_tf32_on() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _without_autocast(like: Tensor) -> Any:
    if autocast_dtype(like) is None:
        return contextlib.nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def can_write_in_place() -> bool:
    """Whether neither autograd nor a tracer would see a write to a temporary tensor."""
    return not torch.is_grad_enabled() and tracing.is_eager()


def add_matmul(addend: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
    shape, a = (*a.shape[:-1], b.shape[1]), as_matrix(a)
    if addend is not None and addend.ndim == 1:
        with _without_autocast(a):
            return torch.addmm(addend.to(a.dtype), a, b, alpha=scale).view(shape)
    if can_write_in_place():  # autocast leaves in-place operations alone
        total: Tensor = a.new_empty(shape) if addend is None else addend
        as_matrix(total).addmm_(a, b, beta=int(addend is not None), alpha=scale)
        return total
    with _without_autocast(a):
        y = a @ b * scale if addend is None else as_matrix(addend).addmm(a, b, alpha=scale)
    return y.view(shape)  # type: ignore[no-any-return]


def sum_outer_products(a: Tensor, b: Tensor, dtype: str) -> Tensor:
    a, b = as_matrix(a).t(), as_matrix(b)
    return add_matmul(None, a, b, 1.0) if dtype_of(a) == dtype else matmul(a, b, None)


def matmul_transposed(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    with _without_autocast(a):
        return F.linear(a, b, bias)


def matmul(a: Tensor, b: Tensor, accumulator: Tensor | None) -> Tensor:
    with _without_autocast(a):
        if accumulator is not None and accumulator.itemsize == 2:
            return add_matmul(accumulator, a, b, 1.0)
        if not _has_float32_output(a, b):
            dtype = torch.promote_types(a.dtype, torch.float32)
            y = a.to(dtype) @ b.to(dtype)
        elif accumulator is None or not tracing.is_eager():
            y = torch.mm(a, b, out_dtype=torch.float32)
        else:
            return torch.addmm(accumulator, a, b, out_dtype=torch.float32, out=accumulator)
    return y if accumulator is None else accumulator + y


def _has_float32_output(a: Tensor, b: Tensor) -> bool:
    """Whether cuBLAS can give a float32 product of these 16-bit operands. It has no derivative."""
    if a.itemsize != 2 or not (a.numel() and device.has_float32_matmul(a)):
        return False
    is_recorded = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return not (is_recorded or tracing.is_transformed() or tracing.is_batched_gradient(a))


FP8_MULTIPLE = 16
"""PyTorch's fp8 product takes only a multiple of this many terms in a sum, and of columns."""


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    dtype: str,
    portable: bool,
) -> Tensor:
    if portable or not (a.is_cuda and a.numel() and b.numel() and device.has_kernels(a)):
        with _without_autocast(a):
            unscaled = a.float() @ b.float().mT
        y: Tensor = apply_scales(unscaled, a_scales[..., None], b_scales[..., None, :])
        return (y if bias is None else y + bias[..., None, :]).to(getattr(torch, dtype))
    # cuBLAS needs its vectors aligned, which a bias or a part of a batch may not be.
    bias = None if bias is None else bias.clone(memory_format=torch.contiguous_format)
    if a.ndim > 2:  # under `vmap`
        biases = [None] * len(a) if bias is None else bias
        each = zip(
            a, b, map(torch.clone, a_scales), map(torch.clone, b_scales), biases, strict=True
        )
        return torch.stack([scaled_matmul(*own, dtype, portable) for own in each])
    if extra := -len(b) % FP8_MULTIPLE:
        wider = F.pad(b.view(torch.uint8), (0, 0, 0, extra)).view(b.dtype)
        bias = None if bias is None else F.pad(bias, (0, extra))
        y = scaled_matmul(a, wider, a_scales, F.pad(b_scales, (0, extra)), bias, dtype, portable)
        return y[:, : len(b)].contiguous()
    # `use_fast_accum` stays off: it keeps about 14 bits of a sum, and so loses part of a long one.
    return dispatcher.scaled_mm(
        a, b.t(), a_scales[:, None], b_scales[None], bias, out_dtype=getattr(torch, dtype)
    )
