"""An activation followed by a linear layer, with the activation's output recomputed."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._core import composites, dispatch, matmul
from jaxact._core.arrays import as_array, is_weak
from jaxact._core.interception import check_no_qwix_rule
from jaxact.fused import Params
from jaxact.gating import GatedBias
from jaxact.keys import Key
from shared_kernels.arguments.activation import ActivationLike, resolve_spec
from shared_kernels.base.arrays import FLOATS, dtype_of
from shared_kernels.composites.act_linear import make_call
from shared_kernels.families.act import calls
from shared_kernels.families.act.calls import Packed
from shared_kernels.families.act.checks import check_projection, output_shape


def act_linear(
    x: ArrayLike,
    weight: ArrayLike,
    up: ArrayLike | None = None,
    *,
    activation: ActivationLike,
    out_bias: ArrayLike | None = None,
    packed: Packed | None = None,
    bias: GatedBias = None,
    limit: float | None = None,
    limit_after: bool = False,
    up_offset: float = 0.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    params: Params | None = None,
) -> Array:
    """Apply an activation and then a linear layer, without saving the activation's output.

        h = dropout(activation(x + bias))      # or gated(x, up, ...), if up or packed is given
        y = h @ weight + out_bias              # with weight.T in PyTorch

    A linear layer normally saves its input `h` for the backward pass. Here the backward kernel
    writes `h` again while it computes the gradients, which frees that memory. Under `torch.func`,
    `torch.export` and `jaxact.portable()`, the values are the same but `h` is saved. The matmuls
    are the framework's own, so the results of the two packages are close but not equal in every
    bit.

    Args:
        x: The input, of shape `(..., N)`, or a packed array as for `gated`.
        weight: The matrix, laid out as in the framework's linear layers: `(N, M)` in JAX and
            `(M, N)` in PyTorch.
        up: An array of the shape of `x`, which makes `x` the gate, or None.
        out_bias: An array of shape `(M,)`, or None.
        activation, packed, bias, params: As for `gated`. Without gating, `bias` has shape `(N,)`.
        limit, limit_after, up_offset: As for `gated`. They need `up` or `packed`.
        p, training, key, broadcast_dims: Dropout of `h`, as for `bias_act_dropout`.

    Returns:
        An array of shape `(..., M)`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x, weight = jnp.array([[-1.0, 2.0, 3.0]]), jnp.ones((3, 2))
        >>> jaxact.act_linear(x, weight, activation="relu")
        Array([[5., 5.]], dtype=float32)
    """
    check_no_qwix_rule("act_linear")
    weight = as_array("weight", weight)
    if is_weak(x) and dtype_of(weight) in FLOATS:  # as in `jnp.dot`
        x = jnp.asarray(x, weight.dtype)
    spec, arrays = resolve_spec(activation), calls.gated_arrays(x, up, bias)
    if params is not None:
        spec, arrays = calls.with_params(spec, arrays, params)
    call = calls.projection_call(
        spec, up is not None, packed, limit, limit_after, up_offset, p, training, broadcast_dims
    )
    call, arrays = dispatch.prepare_call(call, arrays, key)
    out_bias = None if out_bias is None else as_array("out_bias", out_bias)
    check_projection(output_shape(call.options, arrays["x"]), weight, out_bias, 0)
    if not call.results:
        return matmul.linear(arrays["x"], weight, out_bias)
    dtype = jnp.result_type(dict(call.results)["y"], weight.dtype)
    (out,) = composites.apply(make_call(call, str(dtype)), {**arrays, "weight": weight})
    return matmul.plus_bias(out, out_bias)
