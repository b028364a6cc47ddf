"""Compiling for a GPU without having one, through each framework's real front end."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import jax
import torch
import triton
from triton.backends.compiler import GPUTarget

from jaxact._core import compat
from tests.support.fake_gpu import use_fake_gpu
from torchact._core.cuda import launcher


@contextlib.contextmanager
def record_compiled_kernels(capability=90):
    """Make torchact compile the kernels for CPU tensors, and yield those that it launches."""
    kernels = []
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    compile_kernel = launcher.compile_kernel

    def compile_only(launch, examples):
        compiled = compile_kernel(launch, examples)
        return lambda *arguments: kernels.append(compiled)

    def allocate(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        use_fake_gpu(compile_only, allocate, capability),
    ):
        yield kernels


def lower_for_cuda(function, *arguments):
    """The StableHLO of `function` for an H100."""
    call = functools.partial(compat.triton_call, compute_capability=90)
    with mock.patch.object(compat, "triton_call", call):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
