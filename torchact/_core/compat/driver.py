"""Low-overhead CUDA calls, and the loading of a compiled Triton kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shared_kernels.base.versions import guard_private_api

with guard_private_api("torch"):
    from torch._C._dynamo import guards

# Builds without CUDA lack these four, and each has a slower public form.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)
empty_cuda: Callable[..., Tensor] = getattr(
    guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
is_capturing: Callable[[], bool] = getattr(
    torch._C, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)


class LoadedKernel(NamedTuple):
    """`launch(*grid, stream, *leading, *arguments)` runs a kernel. Pointers may be integers."""

    launch: Callable[..., None]
    leading: Sequence[Any]
    compiled: Any
    """Triton unloads the kernel when this object is freed; `leading` has only its handle."""


def load_kernel(compiled: Any) -> LoadedKernel:
    """Load the Triton kernel `compiled`, bypassing Triton's dispatch (15 µs) and launch hooks.

    If Triton's internals have an unknown layout, the result launches through its public API.
    """
    try:
        run = compiled.run  # which loads the kernel
        function, metadata = compiled.function, [compiled.packed_metadata, None, None, None]
        if hasattr(run, "kernel_signature") or run.global_scratch_size or run.profile_scratch_size:
            return LoadedKernel(run.__call__, [function, *metadata], compiled)
        # Before Triton 3.7, a function in C takes the same arguments and four more.
        extra = [int(run.launch_cooperative_grid), int(run.launch_pdl), None, None]
        return LoadedKernel(run.launch, [function, *extra, *metadata], compiled)
    except AttributeError:

        def launch_kernel(x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
            compiled[x, y, z](*arguments, stream=stream)

        return LoadedKernel(launch_kernel, [], compiled)
