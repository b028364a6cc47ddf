"""Which devices the kernels run on."""

import functools

import torch
from torch import Tensor

from shared_kernels.execution.launch import MIN_CAPABILITY, warn_if_unsupported
from torchact._core.compat import dynamo


def has_kernels(tensor: Tensor) -> bool:
    """Whether `tensor` is on an NVIDIA GPU that is new enough."""
    return is_on_gpu(tensor) and _is_supported(tensor.get_device())


def has_float32_matmul(tensor: Tensor) -> bool:
    """Whether PyTorch multiplies 16-bit matrices like `tensor` into a float32 result."""
    if not (tensor.is_cuda and has_kernels(tensor)):
        return False
    if tensor.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return is_ampere_or_later(tensor.device.index)


@dynamo.assume_constant
def is_ampere_or_later(index: int) -> bool:
    """Whether the GPU with device `index` is sm_80 or later."""
    return get_capability(index) >= 80


def is_on_gpu(tensor: Tensor) -> bool:
    """Whether `tensor` is on an NVIDIA GPU. `is_cuda` alone is also true on ROCm."""
    return tensor.is_cuda and torch.version.hip is None


@dynamo.assume_constant
def _is_supported(index: int) -> bool:
    return (sm := get_capability(index)) >= MIN_CAPABILITY or not warn_if_unsupported(sm)


@functools.cache
def get_capability(index: int) -> int:
    """The compute capability of a GPU, such as 90; 0 if only fake tensors claim that it exists."""
    major, minor = torch.cuda.get_device_capability(index) if torch.cuda.is_available() else (0, 0)
    return 10 * major + minor


@functools.cache
def get_sm_count(index: int) -> int:
    """How many multiprocessors a GPU has."""
    return int(torch.cuda.get_device_properties(index).multi_processor_count)
