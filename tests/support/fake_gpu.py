"""A fake GPU: torchact takes its CUDA code path for CPU tensors."""

import contextlib
from unittest import mock

from torchact._core.compat import driver
from torchact._core.cuda import launch_cache, launcher
from torchact._core.runtime import device


class Address(int):
    """A tensor's address, with a reference to the tensor."""

    def __new__(cls, tensor):
        address = super().__new__(cls, tensor.data_ptr())
        address.tensor = tensor
        return address


@contextlib.contextmanager
def use_fake_gpu(compile_kernel, allocate, capability=90):
    """`compile_kernel` returns the function that takes the grid and the kernel's arguments."""

    def load_kernel(compiled):
        def launch_kernel(x, y, z, stream, *arguments):
            compiled((x, y, z), *arguments)

        return driver.LoadedKernel(launch_kernel, [], compiled)

    with (
        mock.patch.multiple(
            device,
            is_on_gpu=lambda tensor: tensor.is_cpu,
            get_capability=lambda index: capability,
            get_sm_count=lambda index: 3,
        ),
        mock.patch.multiple(launcher, compile_kernel=compile_kernel, data_ptr=Address),
        mock.patch.multiple(
            driver,
            load_kernel=load_kernel,
            empty_cuda=allocate,
            current_device=lambda: -1,
            current_stream=lambda device: 0,
        ),
        mock.patch.dict(launch_cache.CACHE, clear=True),
        mock.patch.dict(launcher.LAUNCHERS, clear=True),
    ):
        yield
