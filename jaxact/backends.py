"""Which path an array takes."""

from contextlib import AbstractContextManager
from typing import Literal

import jax
from jax.typing import ArrayLike

from jaxact._core import launcher, state
from jaxact._core.arrays import as_array
from jaxact._core.sharding import is_mixed
from shared_kernels.execution.launch import MIN_CAPABILITY


def portable() -> AbstractContextManager[None]:
    """Return a context manager inside which calls take the portable path, even on a GPU.

    The portable path uses plain `jax.numpy` or `torch` operations in place of the Triton kernels.
    Dropout masks stay the same, and values stay within the same accuracy bounds. Use it to debug,
    or where a tool cannot handle the kernels.

    In JAX:
        A direct `jax.jvp` or `jax.jacfwd` raises `TypeError` outside it, and `jax.export` for a GPU
        needs it too. The setting is part of `jit`'s cache key.

    Example:
        >>> import jax, jaxact
        >>> with jaxact.portable():
        ...     y, slope = jax.jvp(jaxact.squared_relu, (3.0,), (1.0,))
        >>> float(y), float(slope)
        (9.0, 6.0)
    """
    context: AbstractContextManager[None] = state.portable(True)
    return context


def backend(x: ArrayLike) -> Literal["triton", "portable"]:
    """Return the path that a call on the array `x` would take: `"triton"` or `"portable"`.

    In JAX:
        A traced array has no device yet, so the answer is then for JAX's default device.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> jaxact.backend(jax.device_put(jnp.ones(4), jax.devices("cpu")[0]))
        'portable'
    """
    x = as_array("x", x)
    if state.portable.value or x.dtype == "float64" or is_mixed(jax.typeof(x).sharding.mesh):
        return "portable"
    if isinstance(x, jax.core.Tracer):
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
        device = device if isinstance(device, jax.Device) else jax.devices(device)[0]
    else:
        device = next(iter(x.devices()))
    is_cuda = "cuda" in device.client.platform_version.lower()
    return "triton" if is_cuda and launcher.get_capability(device) >= MIN_CAPABILITY else "portable"
