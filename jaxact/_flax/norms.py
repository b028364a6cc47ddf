"""What the Linen and NNX norm modules share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer, constant

from jaxact import norms
from jaxact.fused import bias_act
from shared_kernels.base.scalars import check_number


def initial_scale(scale_init: Initializer | None, weight_offset: float) -> Initializer:
    """Return `scale_init`, or if it is None an initializer that makes `scale + weight_offset` 1."""
    offset = check_number("weight_offset", weight_offset)
    return constant(1 - offset) if scale_init is None else scale_init


def check_defaults(module: object, defaults: Mapping[str, Any]) -> None:
    """Raise unless each attribute of `module` in `defaults` has its value there.

    These are the options of Flax's norms that the kernels do not support.
    """
    for name, default in defaults.items():
        if (value := getattr(module, name)) is not default and value != default:
            raise ValueError(
                f"{name} is {value!r}, but jaxact's {type(module).__name__} supports only its "
                "default; use Flax's own module"
            )


def _check_axes(name: str, axes: int | Iterable[int], rank: int) -> None:
    if (tuple(axes) if isinstance(axes, Iterable) else (axes,)) not in ((-1,), (rank - 1,)):
        raise ValueError(f"{name} is {axes!r}, but jaxact normalises only the last axis, -1")


def run_norm(
    module: Any,
    x: Array,
    parameters: tuple[Array | None] | tuple[Array | None, Array | None],
    mask: Array | None,
    residual: Array | None,
    x_bias: Array | None,
    key: object,
    dropout: Callable[[], dict[str, Any] | Callable[[Array], Array]],
) -> Any:
    """Run the norm `module`: RMSNorm if `parameters` is `(scale,)`, LayerNorm if `(scale, bias)`.

    `dropout()` returns the dropout arguments or a layer to call. It may draw a key, so it is called
    only if there is a `residual`.
    """
    if mask is not None:
        raise ValueError("mask is not supported by jaxact's norms; use Flax's own module")
    for name in ("reduction_axes", "feature_axes"):
        _check_axes(name, getattr(module, name), jnp.ndim(x))
    if parameters[0] is None and module.weight_offset:
        raise ValueError(f"weight_offset is {module.weight_offset}; that needs use_scale=True")

    dtype = module.dtype
    if dtype is None:  # Flax promotes with the parameters, and the functions do not
        dtype = jnp.result_type(*(a for a in (x, residual, *parameters) if a is not None))
    options = {"eps": module.epsilon, "weight_offset": module.weight_offset, "dtype": dtype}
    is_rms = len(parameters) == 1
    if residual is None:
        if x_bias is not None or key is not None:
            raise ValueError("x_bias and key apply to the sum before the norm; pass residual too")
        norm: Callable[..., Any] = norms.rms_norm if is_rms else norms.layer_norm
        return norm(x, *parameters, **options)
    add_norm: Callable[..., Any] = norms.add_rms_norm if is_rms else norms.add_layer_norm
    if callable(drop := dropout()):
        return add_norm(drop(bias_act(x, x_bias, None)), residual, *parameters, **options)
    return add_norm(x, residual, *parameters, x_bias=x_bias, **drop, **options)
