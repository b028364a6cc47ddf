"""Which tracers, dispatch modes and `torch.func` transforms are active."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils import checkpoint

from shared_kernels.base.versions import guard_private_api
from torchact._core.compat.tensor_types import PLAIN

with guard_private_api("torch"):
    from torch._C._functorch import is_legacy_batchedtensor
    from torch._ops import _len_torch_dispatch_stack_pre_dispatch
    from torch.utils._python_dispatch import (
        TorchDispatchMode,
        _disable_current_modes,
        _get_current_dispatch_mode_stack,
    )

    disable_modes: Callable[[], Any] = _disable_current_modes
    """A context in which the active dispatch modes see no operation."""
    has_function_mode: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
    has_transforms: Callable[[], bool] = torch._C._are_functorch_transforms_active
    """Whether a `torch.func` transform is running."""
    _count_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
    _tracing_state = torch._C._get_tracing_state
    _SELECTIVE = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
    _ = forward_ad._current_level  # fail at import if it is missing


def is_eager() -> bool:
    """Whether no tracer, mode or transform has to see a call as a registered operator."""
    return not (is_intercepted() or is_forward_mode())


def is_intercepted() -> bool:
    """Whether a tracer, a mode or a transform sees PyTorch's operations."""
    return is_compiling() or _count_modes() > 0 or has_transforms() or is_tracing()


def has_readable_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the values of `tensor`: it is plain, and nothing traces it."""
    return type(tensor) in PLAIN and not is_intercepted()


def is_tracing() -> bool:
    """Whether TorchScript or a pre-dispatch `make_fx` is tracing."""
    return bool(_len_torch_dispatch_stack_pre_dispatch()) or _tracing_state() is not None


def has_mode() -> bool:
    """Whether a dispatch mode or forward mode is on, which a `make_guard` may not notice."""
    return _count_modes() > 0 or forward_ad._current_level >= 0


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that sees each pass as one operator, also under `portable()`."""


def has_operator_mode() -> bool:
    """Whether an `OperatorMode` is active."""
    return any(isinstance(mode, OperatorMode) for mode in _get_current_dispatch_mode_stack())


def is_rng_traced() -> bool:
    """Whether a tracer, a transform or a selective checkpoint must see a key drawn by an operator.

    Other modes must not count: one may be active in a checkpoint's recomputation but not in its
    forward pass.
    """
    if is_compiling() or has_transforms() or is_tracing():
        return True
    modes = _get_current_dispatch_mode_stack()
    return any(mode.is_infra_mode() or isinstance(mode, _SELECTIVE) for mode in modes)


def is_exporting() -> bool:
    """Whether `torch.export` is running. In 2.11 the public function is true under compile too."""
    return bool(getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()))


def is_exporting_to_onnx() -> bool:
    """`torch.onnx.is_in_onnx_export()`, without importing the exporter to find out."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_forward_mode() -> bool:
    """Whether forward-mode differentiation is running, by `torch.func` or by dual tensors."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return has_transforms() or is_forward_mode()


def is_batched_gradient(gradient: Tensor) -> bool:
    """Whether `is_grads_batched=True` made `gradient`. No custom operator can take it."""
    return not is_compiling() and is_legacy_batchedtensor(gradient)
