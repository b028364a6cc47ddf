"""The standard operators that ONNX export gets, since runtimes fuse and quantize by pattern."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shared_kernels.base.arrays import NATIVE_OP_FINDERS
from shared_kernels.math.activations import HANDWRITTEN
from torchact._core.compat import tracing

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "leaky_relu": F.leaky_relu,
    "mish": F.mish,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "swish": lambda x, beta: x * torch.sigmoid(x if beta == 1 else beta * x),
    "tanh": torch.tanh,
}


def _layer_norm(h: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    weight, bias = (None if vector is None else vector.flatten() for vector in (weight, bias))
    return F.layer_norm(h, [int(h.shape[-1])], weight, bias, eps)


def _clip_index(index: Tensor, last: int) -> Tensor:
    """ONNX takes only int64 indices, and the exporter garbles two clamps of one tensor."""
    return torch.where(index < 0, 0, torch.where(index > last, last, index)).long()


def _run_activation(name: str, parameter: float | None, x: Tensor, value: bool, grad: bool) -> Any:
    arguments = (x,) if parameter is None else (x, parameter)
    if grad or name not in _ACTIVATIONS:
        return HANDWRITTEN[name](*arguments)
    return _ACTIVATIONS[name](*arguments), None


_NATIVE: dict[str, Callable[..., Tensor]] = {
    "activation": _run_activation,
    "clip_index": _clip_index,
    "layer_norm": _layer_norm,
    "stable_argsort": torch.argsort,  # ONNX's is stable, but the exporter refuses the keyword
}


def _find_op(name: str, like: Any) -> Callable[..., Any] | None:
    is_exported = isinstance(like, Tensor) and tracing.is_exporting_to_onnx()
    return _NATIVE.get(name) if is_exported else None


NATIVE_OP_FINDERS.append(_find_op)
