"""Wrappers around the private and version-dependent APIs of JAX, Flax and jax-triton."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import os
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
from jax.extend.core import Primitive

from shared_kernels.base.versions import guard_private_api

with guard_private_api("jax"):
    from jax._src.dispatch import prim_requires_devices_during_lowering
    from jax._src.interpreters.batching import bdim_at_front
    from jax._src.lax.lax import _convert_element_type


def require_devices(primitive: Primitive) -> None:
    """Have JAX give the lowering of `primitive` the devices and mesh, for `custom_partitioning`.

    As a result, no program that contains `primitive` lowers on an `AbstractMesh`, on any platform.
    """
    prim_requires_devices_during_lowering.add(primitive)


def with_devices(context: Any, mesh: Any) -> Any:
    """Return the lowering `context` with a device assignment of the size of `mesh`, if it has none.

    `custom_partitioning` requires an assignment, but reads only its length.
    """
    axes = context.module_context.axis_context
    if getattr(axes, "device_assignment", ()) is not None:
        return context
    devices = tuple(itertools.islice(itertools.cycle(jax.devices()), mesh.size))
    axes = dataclasses.replace(axes, device_assignment=devices, abstract_mesh=mesh)
    return context.replace(module_context=context.module_context.replace(axis_context=axes))


def batch_first(array: jax.Array, axis: int | None, axis_data: Any) -> jax.Array:
    """Return `array` with its `vmap` `axis` first. If that is None, broadcast along a new axis.

    The new axis has the size and the sharding of the mapped axis that `axis_data` describes.
    """
    mesh_axis = axis_data.explicit_mesh_axis
    moved: jax.Array = bdim_at_front(array, axis, axis_data.size, mesh_axis=mesh_axis)
    return moved


def weakly_typed(array: jax.Array) -> jax.Array:
    """Return `array` with a weak type, which promotes like a Python scalar."""
    weak: jax.Array = _convert_element_type(array, array.dtype, weak_type=True)
    return weak


def is_single_device(context: Any) -> bool:
    """Whether the program that the lowering `context` belongs to is for one device."""
    return getattr(context.module_context.axis_context, "num_devices", None) == 1


def is_linen_intercepted() -> bool:
    """Whether `intercept_methods` or `capture_intermediates` would see a Linen module's call."""
    module = importlib.import_module("flax.linen.module")
    with guard_private_api("flax"):
        return bool(module._global_interceptor_stack) or any(module._context.capture_stack[-1:])


@functools.cache
def _import_jax_triton() -> ModuleType:
    # Importing 0.3 empties TRITON_CACHE_DIR, even if it then fails, which breaks every later Triton
    # launch from PyTorch. Importing 0.4 deletes the variable.
    cache_dir = os.environ.get("TRITON_CACHE_DIR")
    try:
        return importlib.import_module("jax_triton")
    except ImportError as error:
        raise ImportError(
            f"CUDA arrays need jax-triton, which failed to import ({error}). Install twinact with "
            "its [jax] extra and a CUDA build of JAX, or run inside `with jaxact.portable():`."
        ) from error
    finally:
        if cache_dir is None:
            os.environ.pop("TRITON_CACHE_DIR", None)
        else:
            os.environ["TRITON_CACHE_DIR"] = cache_dir


def _min_ptx_version(capability: int) -> int | None:
    """Return the first PTX version that both `capability` and our oldest Triton support, or None.

    Triton emits the version of its own assembler. JAX assembles with another, which may be older.
    """
    return 87 if capability <= 100 or capability == 120 else {103: 88, 121: 88}.get(capability)


def triton_call(
    *args: Any, outputs: Sequence[Any], capability: int, in_place: bool, **options: Any
) -> Sequence[jax.Array]:
    """`jax_triton.triton_call` with floating-point fusion off, on jax-triton 0.3 or 0.4.

    With `in_place`, the single output aliases the first argument.
    """
    jax_triton = _import_jax_triton()
    options["input_output_aliases"] = {0: 0} if in_place else {}
    if jax_triton.__version_info__ < (0, 4):
        options.update(out_shape=outputs, enable_fp_fusion=False)
    else:
        backend_options = {"enable_fp_fusion": False, "ptx_version": _min_ptx_version(capability)}
        options.update(out_type=outputs, backend_options=backend_options)
        args += (0,) * in_place  # 0.4 passes no parameter for such an output
    # 0.4 asks JAX for the type of each scalar, and without x64 an integer >= 2^31 has none.
    is_large = any(isinstance(arg, int) and arg >= 2**31 for arg in args)
    with jax.enable_x64() if is_large else contextlib.nullcontext(), warnings.catch_warnings():
        # 0.4 deprecates aliases in favour of `Ref`, which 0.3 does not support.
        warnings.filterwarnings("ignore", "input_output_aliases", DeprecationWarning)
        results: Sequence[jax.Array] = jax_triton.triton_call(*args, **options)
    if jax_triton.__version_info__ >= (0, 4) and jax.__version_info__ < (0, 12):
        # If a `scan` both stacks a result and uses it, XLA would run the kernel once for each, and
        # copy an input that a later kernel overwrites.
        results = jax.lax.optimization_barrier(results)
    return results
