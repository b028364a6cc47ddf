"""Bias, activation, dropout and residual in one pass over memory."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shared_kernels.arguments.activation import ActivationLike, resolve_spec
from shared_kernels.arguments.activation_spec import gelu_variant
from shared_kernels.arguments.checks import check_mask_shape
from shared_kernels.families.act.calls import dropout_call, plain_call, with_params
from shared_kernels.families.scaled.calls import with_rows
from torchact._core.dispatch import apply
from torchact._core.interop import fx
from torchact.keys import Key

type Params = Mapping[str, float | Tensor]


def bias_act_dropout(
    x: Tensor,
    bias: Tensor | None = None,
    activation: ActivationLike = None,
    p: float = 0.0,
    training: bool = True,
    *,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    residual: Tensor | None = None,
    params: Params | None = None,
    row_scale: Tensor | None = None,
    group_sizes: Tensor | None = None,
) -> Tensor:
    """Add a bias, apply an activation, apply dropout and add a residual, in one kernel.

        y = residual + dropout(activation(x + bias))

    Every step is optional. Dropout sets each element to 0 with probability `p`, and multiplies the
    others by `1 / (1 - p)`. The pattern of kept elements is the *mask*. A dropped element is 0
    before the residual is added, even if it held NaN, and so is its gradient.

    The mask is never stored, because the backward pass computes it again from the key. Only `x`,
    `bias`, any arrays in `params` and the key are saved for that pass, or only the key if there is
    no activation.

    Args:
        x: The input, of shape `(..., N)`.
        bias: An array of shape `(N,)`, or None.
        activation: None, a name such as `"gelu"`, or anything else that `Activation` lists.
        p: The probability of dropping an element, as a Python number from 0 to 1.
        training: A Python bool. False turns off the dropout and nothing else.
        key: The seed that decides the mask, such as an integer. Equal keys give equal masks, so use
            `fold_in` to make one for each step and layer. With `p=0` or `training=False`, no key is
            needed and none is drawn.
        broadcast_dims: The axes along which the mask repeats. For `x` of shape
            `(batch, sequence, N)`, `(1,)` drops the same columns at every position of a sequence.
        residual: An array of the shape of `x`, or None.
        params: The activation's parameters by name, such as `{"negative_slope": slope}`. A Python
            number is compiled into the kernel. An array of shape `()`, `(1,)` or `(N,)` is read at
            run time and gets a gradient.
        row_scale, group_sizes: A factor for each row, and a separate bias for each group of rows.
            They serve mixtures of experts, and `gated` describes them.

    Returns:
        An array of the shape of `x`. Its dtype is that of `x` promoted with that of `residual`.

    In PyTorch:
        Without a `key`, the call draws one from PyTorch's generator for the device of `x`, so it
        follows `torch.manual_seed`. Such masks may differ between eager and compiled code, and
        between releases. A CUDA graph freezes an integer key or a key on the CPU; to vary the mask
        between replays, keep the key on the GPU or pass none.

    Example:
        >>> import torch, torchact
        >>> x, bias = torch.tensor([[-2.0, 0.0, 1.0, 2.0]]), torch.ones(4)
        >>> torchact.bias_act_dropout(x, bias, "relu")
        tensor([[0., 1., 2., 3.]])
        >>> torchact.bias_act_dropout(x, bias, "relu", p=0.5, key=7)
        tensor([[0., 2., 4., 0.]])
    """
    if fx.has_proxy(x, bias, residual, key):
        return fx.record_call(bias_act_dropout, locals())
    spec, arrays = resolve_spec(activation), {"x": x, "bias": bias, "residual": residual}
    if params is not None:
        spec, arrays = with_params(spec, arrays, params)
    call = dropout_call(spec, p, training, broadcast_dims)
    if row_scale is not None or group_sizes is not None:
        call, arrays = with_rows(call, arrays, row_scale, group_sizes)
    return apply(call, arrays, key)[0]


def bias_act(
    x: Tensor, bias: Tensor | None, activation: ActivationLike, *, params: Params | None = None
) -> Tensor:
    """Compute `activation(x + bias)` in one kernel.

    `x` has shape `(..., N)`, and `bias` has shape `(N,)` or is None. The result has the shape and
    dtype of `x`. `activation` and `params` are as for `bias_act_dropout`.

    Example:
        >>> import torch, torchact
        >>> x, bias = torch.tensor([[-3.0, 1.0]]), torch.ones(2)
        >>> torchact.bias_act(x, bias, "leaky_relu", params={"negative_slope": 0.25})
        tensor([[-0.5000,  2.0000]])
    """
    if fx.has_proxy(x, bias):
        return fx.record_call(bias_act, locals())
    spec, arrays = resolve_spec(activation), {"x": x, "bias": bias}
    if params is not None:
        spec, arrays = with_params(spec, arrays, params)
    return apply(plain_call(*spec), arrays)[0]


def bias_gelu(x: Tensor, bias: Tensor | None, approximate: bool | str = False) -> Tensor:
    """Compute `gelu(x + bias, approximate)` in one kernel.

    `x` has shape `(..., N)`, and `bias` has shape `(N,)` or is None. The result has the shape and
    dtype of `x`. Megatron's `bias_gelu` takes the bias first and computes the tanh form, which is
    `approximate=True` here.

    Example:
        >>> import torch, torchact
        >>> torchact.bias_gelu(torch.tensor([[-2.0, 1.0]]), torch.ones(2))
        tensor([[-0.1587,  1.9545]])
    """
    if fx.has_proxy(x, bias):
        return fx.record_call(bias_gelu, locals())
    return apply(plain_call(gelu_variant(approximate)), {"x": x, "bias": bias})[0]


def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
) -> Tensor:
    """Set each element to 0 with probability `p`, and multiply the others by `1 / (1 - p)`.

    `x` may have any shape, and the result has its shape and dtype. `p=1` drops everything. The
    other arguments are as for `bias_act_dropout`.

    Example:
        >>> import torch, torchact
        >>> torchact.dropout(torch.ones(6), 0.5, key=7)
        tensor([0., 2., 2., 0., 2., 0.])
    """
    return bias_act_dropout(x, None, None, p, training, key=key, broadcast_dims=broadcast_dims)


def bias_dropout(
    x: Tensor,
    bias: Tensor | None,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
) -> Tensor:
    """Compute `dropout(x + bias)` in one kernel.

    `x` has shape `(..., N)`, and `bias` has shape `(N,)` or is None. The result has the shape and
    dtype of `x`. The other arguments are as for `bias_act_dropout`.

    Example:
        >>> import torch, torchact
        >>> torchact.bias_dropout(torch.ones((1, 6)), torch.ones(6), 0.5, key=7)
        tensor([[0., 4., 4., 0., 4., 0.]])
    """
    return bias_act_dropout(x, bias, None, p, training, key=key, broadcast_dims=broadcast_dims)


def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
) -> Tensor:
    """Compute `residual + dropout(x + bias)` in one kernel.

    `x` and `residual` have shape `(..., N)`, and `bias` has shape `(N,)`. Both `bias` and
    `residual` may be None. The other arguments and the result are as for `bias_act_dropout`.

    Example:
        >>> import torch, torchact
        >>> x, bias, residual = torch.ones((1, 6)), torch.ones(6), torch.full((1, 6), 10.0)
        >>> torchact.bias_dropout_add(x, bias, residual, 0.5, key=7)
        tensor([[10., 14., 14., 10., 14., 10.]])
    """
    return bias_act_dropout(
        x, bias, None, p, training, key=key, broadcast_dims=broadcast_dims, residual=residual
    )


def dropout_mask(
    shape: Sequence[int], p: float, key: Key | None, device: torch.device | str | int | None = None
) -> Tensor:
    """Return the mask that dropout with this `p` and `key` applies to an array of `shape`.

    The result is a boolean array of that shape, which is True where an element is kept. For a given
    key it is the same in both packages, on every device and in every release.

    In PyTorch:
        `device` is where the mask is made. It defaults to the device of `key` if that is a tensor,
        and otherwise to PyTorch's default device.

    Example:
        >>> import torchact
        >>> torchact.dropout_mask((6,), 0.5, key=7)
        tensor([False,  True,  True, False,  True, False])
    """
    if device is None and isinstance(key, Tensor):
        device = key.device
    ones = torch.ones(check_mask_shape(shape), dtype=torch.bfloat16, device=device)
    return dropout(ones, p, key=key) != 0
