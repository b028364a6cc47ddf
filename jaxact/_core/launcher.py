"""Launching the kernels from JAX."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxact._core import compat
from shared_kernels.base.arrays import dtype_of
from shared_kernels.base.family import Arrays, Call
from shared_kernels.base.views import View
from shared_kernels.execution import launch, portable
from shared_kernels.execution.composite import is_composite, run_composite
from shared_kernels.execution.launch import NULLPTR, Launch

_UNUSED = View((0,), "int32")


def launch_kernel(spec: Launch, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Array]:
    """Run the launch `spec` on `inputs`. Return arrays with the shapes and dtypes of `outputs`."""
    return compat.triton_call(
        *inputs,
        outputs=outputs,
        capability=get_capability(),
        in_place=spec.in_place,
        kernel=spec.kernel,
        name=spec.kernel.__name__,
        grid=spec.grid,
        num_warps=spec.warps,
        **spec.constants,
    )


def get_capability(device: Any = None) -> int:
    """Return the compute capability of `device`, such as 90, or 0 if it is not a GPU.

    The default is the first local device, for which jax-triton compiles.
    """
    device = device or jax.local_devices()[0]
    return int(getattr(device, "compute_capability", "0").replace(".", ""))


def _out_type(view: View) -> jax.ShapeDtypeStruct:
    # jax-triton gives every output parameter a buffer, whether the kernel writes it or not.
    return jax.ShapeDtypeStruct((1,) if 0 in view.shape else view.shape, view.dtype)


def run_on_cuda(call: Call, arrays: Arrays) -> Arrays:
    """Run the pass `call` on `arrays` on one CUDA device, and return its results by name."""
    if portable.is_required(call, arrays) or launch.warn_if_unsupported(get_capability()):
        return portable.run_portable(call, arrays)
    if is_composite(call):
        return run_composite(run_on_cuda, call, arrays)
    for name, array in arrays.items():
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            raise ValueError(
                f"{name} has the symbolic shape {array.shape}, but a kernel's launch needs fixed "
                "sizes; export with a fixed shape, or inside `with jaxact.portable():`"
            )
    launch.require_triton("jax")
    views = {name: View(array.shape, dtype_of(array)) for name, array in arrays.items()}
    sm_count = getattr(jax.local_devices()[0], "core_count", 0)
    plan = launch.build_plan(call, views, launch.GpuInfo(get_capability(), sm_count))
    buffers: dict[Any, Array] = dict(arrays)
    for spec in plan.launches:
        inputs = [a if isinstance(a, int) else buffers.get(a, NULLPTR) for a in spec.get_inputs()]
        outputs = [_out_type(plan.buffers[n] if n else _UNUSED) for n in spec.get_outputs()]
        written = zip(spec.get_outputs(), launch_kernel(spec, inputs, outputs), strict=True)
        buffers |= {name: array for name, array in written if name}
    return {name: buffers[name] for name, _ in call.results}
