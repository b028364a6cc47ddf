"""Which path a tensor takes."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from torchact._core.runtime.device import has_kernels
from torchact._core.runtime.state import state


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Return a context manager inside which calls take the portable path, even on a GPU.

    The portable path uses plain `jax.numpy` or `torch` operations in place of the Triton kernels.
    Dropout masks stay the same, and values stay within the same accuracy bounds. Use it to debug,
    or where a tool cannot handle the kernels.

    In PyTorch:
        A call's backward pass takes the path of its forward pass, wherever it runs. Inside the
        block, backward passes run on the calling thread, so that a checkpoint is recomputed on the
        portable path too.

    Example:
        >>> import torch, torchact
        >>> with torchact.portable():
        ...     y = torchact.squared_relu(torch.tensor(3.0))
        >>> y
        tensor(9.)
    """
    previous = state.portable
    state.portable = True
    try:
        if torch.compiler.is_compiling():
            yield
        else:
            # A checkpoint would otherwise be recomputed on autograd's thread, outside this block.
            with torch.autograd.set_multithreading_enabled(False):
                yield
    finally:
        state.portable = previous


def backend(x: Tensor) -> Literal["triton", "portable"]:
    """Return the path that a call on the array `x` would take: `"triton"` or `"portable"`.

    Example:
        >>> import torch, torchact
        >>> torchact.backend(torch.ones(4, device="cpu"))
        'portable'
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    uses_kernels = has_kernels(x) and x.dtype != torch.float64 and not state.portable
    return "triton" if uses_kernels else "portable"
