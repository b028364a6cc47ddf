"""Tensor subclasses, and guards on a tensor's metadata."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shared_kernels.base.versions import guard_private_api

PLAIN = (Tensor, torch.nn.Parameter)
PARAMETER_TYPES = (*PLAIN, torch.nn.Buffer)  # only Dynamo gives a buffer that type

with guard_private_api("torch"):
    from torch._C._dynamo import guards

    _TensorGuards: Any = guards.TensorGuards


def is_dtensor(value: Any) -> bool:
    """Whether `value` is a DTensor, without importing `torch.distributed` to find out."""
    return type(value) not in PLAIN and isinstance(value, Tensor) and hasattr(value, "device_mesh")


def ragged_axis(jagged: Any) -> int:
    """The axis along which the components of a jagged tensor differ."""
    return int(jagged._ragged_idx)


def jagged_like(like: Any, values: Tensor) -> Tensor:
    """Return a jagged tensor of `values` with the offsets and lengths of `like`.

    It reuses the cached min and max sequence lengths, which attention would sync to compute.
    """
    seqlen_bounds = like._maybe_min_seqlen, like._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(
        values, like.offsets(), like.lengths(), like._ragged_idx, *seqlen_bounds
    )


def is_quantized(weight: Any) -> bool:
    """Whether `weight` is a wrapper subclass, other than DTensor, with its own matmul."""
    is_wrapper = type(weight) not in PLAIN and hasattr(weight, "__tensor_flatten__")
    return is_wrapper and not is_dtensor(weight)


def make_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a function that tests whether distinct tensors have the metadata of `tensors`.

    It takes a fifth of the time of a Python test, and keeps no reference to a tensor. It compares
    type, dtype, device, shape, strides, `requires_grad` and dispatch keys. Those include the
    thread-local keys, so it fails under a transform; see `has_mode`.
    """
    sizes = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    check: Callable[..., bool] = _TensorGuards(*tensors, **sizes).check
    return check
