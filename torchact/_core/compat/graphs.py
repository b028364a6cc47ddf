"""Capturing CUDA graphs into shared memory pools."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shared_kernels.base.versions import guard_private_api
from torchact._core.compat import driver

with guard_private_api("torch"):
    _construct_storage: Any = torch._C._construct_storage_from_data_pointer
    _multiply_all: Callable[..., Any] = torch._foreach_mul


class GraphPool:
    """Memory for the tensors that are allocated during captures. It lives as long as this object.

    Once such a tensor is freed, a later capture may reuse its address, although both graphs replay.
    """

    def __init__(self) -> None:
        self._first_graph: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def capture(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Capture the block. Unlike `torch.cuda.graph`, it neither waits nor collects garbage."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        stream = _get_capture_stream(current.device)
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # destroying an old graph would invalidate the capture
                gc.disable()
                stack.callback(gc.enable)
            # cuBLAS's workspace then belongs to this pool, and no other graph's deletion frees it.
            torch._C._cuda_clearCublasWorkspaces()
            stack.callback(torch._C._cuda_clearCublasWorkspaces)
            stream.wait_stream(current)  # `capture_begin` resets the seed that replays read
            stack.callback(current.wait_stream, stream)
            stack.enter_context(torch.cuda.stream(stream))
            pool = self._first_graph.pool() if self._first_graph else None
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            yield graph
        self._first_graph = self._first_graph or graph


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The allocator reuses memory only within a stream, so all captures on `device` use one."""
    return torch.cuda.Stream(device)


def can_replay(x: Tensor) -> bool:
    """Whether `x` is on the current GPU, whose default stream is current and is not captured."""
    index = x.get_device()
    return x.is_cuda and index == driver.current_device() and driver.current_stream(index) == 0


def get_generator(device: torch.device) -> torch.Generator:
    """The generator that a replay on `device` draws from."""
    return torch.cuda.default_generators[device.index]


def make_weak_alias(x: Tensor) -> Tensor:
    """A tensor at the address of `x`, which does not keep that memory allocated."""
    storage = x.untyped_storage()
    unowned = _construct_storage(storage.data_ptr(), x.device, storage.nbytes())
    return x.new_empty(0).set_(unowned, x.storage_offset(), x.shape, x.stride())


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    """Copies of floating-point `tensors`. If they have one dtype, they share one launch."""
    return [*_multiply_all(tensors, 1)]


def detect_synchronization(function: Callable[[], object]) -> bool:
    """Call `function`, and return whether it has waited for the GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
