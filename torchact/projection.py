"""An activation followed by a linear layer, with the activation's output recomputed."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from shared_kernels.arguments.activation import ActivationLike, resolve_spec
from shared_kernels.base.arrays import dtype_of
from shared_kernels.composites.act_linear import make_call
from shared_kernels.families.act import calls
from shared_kernels.families.act.calls import Packed
from shared_kernels.families.act.checks import check_projection, output_shape
from torchact._core import composites, dispatch
from torchact._core.interop import fx, jagged
from torchact._core.runtime.matmul import autocast_dtype
from torchact.fused import Params
from torchact.gating import GatedBias
from torchact.keys import Key


def act_linear(
    x: Tensor,
    weight: Tensor,
    up: Tensor | None = None,
    *,
    activation: ActivationLike,
    out_bias: Tensor | None = None,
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
) -> Tensor:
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

    In PyTorch:
        `weight` must have the dtype of `h`, except under autocast. There the matmul runs in
        autocast's dtype, as `F.linear` does.

    Example:
        >>> import torch, torchact
        >>> x, weight = torch.tensor([[-1.0, 2.0, 3.0]]), torch.ones((2, 3))
        >>> torchact.act_linear(x, weight, activation="relu")
        tensor([[5., 5.]])
    """
    if fx.has_proxy(x, weight):
        return fx.record_call(act_linear, locals())
    spec, arrays = resolve_spec(activation), calls.gated_arrays(x, up, bias)
    if params is not None:
        spec, arrays = calls.with_params(spec, arrays, params)
    call = calls.projection_call(
        spec, up is not None, packed, limit, limit_after, up_offset, p, training, broadcast_dims
    )
    if jagged.is_jagged(x):
        return F.linear(dispatch.apply(call, arrays, key)[0], weight, out_bias)
    call, arrays = dispatch.prepare_call(call, arrays)
    dispatch.check_tensor("weight", weight, x)
    if out_bias is not None:
        dispatch.check_tensor("out_bias", out_bias, x)
    check_projection(output_shape(call.options, x), weight, out_bias, 1)

    dtype, autocast = dict(call.results).get("y", dtype_of(x)), autocast_dtype(x)
    if autocast is not None and dtype != "float64":
        weight = weight.to(autocast)
    elif dtype_of(weight) != dtype:
        raise TypeError(f"weight has dtype {dtype_of(weight)}; the activations have {dtype}")
    out_bias = None if out_bias is None else out_bias.to(weight.dtype)

    if not call.results:
        return F.linear(x, weight, out_bias)
    call = call.replace(results=(("y", dtype_of(weight)),))
    arrays, key_words = dispatch.with_key(call, arrays, key)
    arrays = {**arrays, "weight": weight, **({} if out_bias is None else {"out_bias": out_bias})}
    return composites.apply(make_call(call, dtype_of(weight)), arrays, key_words)[0]
