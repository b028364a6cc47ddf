"""Gated activations: `activation(gate) * up`, from two arrays or one packed array."""

from collections.abc import Sequence

from torch import Tensor

from shared_kernels.arguments.activation import ActivationLike, resolve_spec
from shared_kernels.arguments.activation_spec import gelu_variant
from shared_kernels.families.act import calls
from shared_kernels.families.act.calls import Packed
from shared_kernels.families.scaled.calls import with_rows
from torchact._core.dispatch import apply
from torchact._core.interop import fx
from torchact.fused import Params
from torchact.keys import Key

type GatedBias = Tensor | Sequence[Tensor | None] | None


def gated(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation: ActivationLike,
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
    row_scale: Tensor | None = None,
    group_sizes: Tensor | None = None,
) -> Tensor:
    """Multiply the activation of one array, the *gate*, by a second array, `up`.

        y = dropout(activation(gate) * up)

    This is the middle of a gated feed-forward block, such as Llama's. With every option, it is:

        g = activation(min(gate + gate_bias, limit))
        u = clip(up + up_bias, -limit, limit) + up_offset
        y = dropout(row_scale * g * u)

    Pass two arrays, or one *packed* array that holds both together with its layout. Libraries
    disagree on where the gate lies, so no layout is assumed. A packed array is read, and its
    gradient is written, without a split or a copy. On the kernels, all five forms give the same
    bits.

    | `packed` | Input shape | The gate is | Shape of `bias` |
    | --- | --- | --- | --- |
    | None | two of `(..., N)` | the first array | a pair of `(N,)` |
    | `"gate_first"` | `(..., 2N)` | the first half | `(2N,)` |
    | `"gate_last"` | `(..., 2N)` | the second half, as in `F.glu` and `jax.nn.glu` | `(2N,)` |
    | `"interleaved"` | `(..., 2N)` | the even columns | `(2N,)` |
    | `"stacked"` | `(..., 2, N)` | index 0 of the axis of size 2 | `(2, N)` |

    Args:
        gate: The gate, of shape `(..., N)`, or the packed array.
        up: An array of the shape of `gate`, or None if the input is packed.
        activation: The gate's activation, such as `"silu"`, or anything else that `Activation`
            lists.
        packed: The layout of a packed input, from the table.
        bias: One array for a packed input. For two inputs it is a pair `(gate_bias, up_bias)`,
            either of which may be None.
        limit: The bound of both clamps, as a positive Python number. None means no clamps.
        limit_after: If True, `limit` caps the result of the activation instead of its input.
        up_offset: A Python number that is added to `up` after its clamp.
        p, training, key, broadcast_dims: Dropout, as for `bias_act_dropout`. The mask has the shape
            of the result.
        params: The activation's parameters, as for `bias_act_dropout`.
        row_scale: A factor for each row, such as its routing weight in a mixture of experts. It has
            the shape of the result without the last axis, and gets a gradient. It is applied before
            dropout and before any residual.
        group_sizes: Integers of shape `(E,)`, which divide the rows into E consecutive groups, one
            for each expert. The input must then have two axes, or three if it is stacked. `bias`
            gains a leading axis of size E, so that each group has its own. Rows past the last group
            count as dropped: whatever they hold, even NaN, their activation and their gradient are
            0.

    Returns:
        An array of shape `(..., N)`. Its dtype is that of `gate` promoted with that of `up`.

    Example:
        >>> import torch, torchact
        >>> torchact.gated(torch.tensor([-1.0, 2.0]), torch.tensor([10.0, 20.0]), activation="relu")
        tensor([ 0., 40.])
        >>> both = torch.tensor([-1.0, 2.0, 10.0, 20.0])
        >>> torchact.gated(both, activation="relu", packed="gate_first")
        tensor([ 0., 40.])
    """
    if fx.has_proxy(gate, up, key):
        return fx.record_call(gated, locals())
    spec, arrays = resolve_spec(activation), calls.gated_arrays(gate, up, bias)
    if params is not None:
        spec, arrays = calls.with_params(spec, arrays, params)
    call = calls.gated_call(
        spec, up is not None, packed, limit, limit_after, up_offset, p, training, broadcast_dims
    )
    if row_scale is not None or group_sizes is not None:
        call, arrays = with_rows(call, arrays, row_scale, group_sizes)
    return apply(call, arrays, key)[0]


def glu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    packed: Packed | None = None,
    bias: GatedBias = None,
    limit: float | None = None,
    limit_after: bool = False,
    up_offset: float = 0.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    row_scale: Tensor | None = None,
    group_sizes: Tensor | None = None,
) -> Tensor:
    """Compute `sigmoid(gate) * up`. The arguments and the result are as for `gated`.

    Example:
        >>> import torch, torchact
        >>> torchact.glu(torch.tensor([10.0, 20.0, 0.0, 0.0]), packed="gate_last")
        tensor([ 5., 10.])
    """
    return gated(
        gate, up, activation="sigmoid", packed=packed, bias=bias,
        limit=limit, limit_after=limit_after, up_offset=up_offset,
        p=p, training=training, key=key, broadcast_dims=broadcast_dims,
        row_scale=row_scale, group_sizes=group_sizes,
    )  # fmt: skip


def reglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    packed: Packed | None = None,
    bias: GatedBias = None,
    limit: float | None = None,
    limit_after: bool = False,
    up_offset: float = 0.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    row_scale: Tensor | None = None,
    group_sizes: Tensor | None = None,
) -> Tensor:
    """Compute `relu(gate) * up`. The arguments and the result are as for `gated`.

    Example:
        >>> import torch, torchact
        >>> torchact.reglu(torch.tensor([-1.0, 2.0]), torch.tensor([10.0, 20.0]))
        tensor([ 0., 40.])
    """
    return gated(
        gate, up, activation="relu", packed=packed, bias=bias,
        limit=limit, limit_after=limit_after, up_offset=up_offset,
        p=p, training=training, key=key, broadcast_dims=broadcast_dims,
        row_scale=row_scale, group_sizes=group_sizes,
    )  # fmt: skip


def geglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    approximate: bool | str = False,
    packed: Packed | None = None,
    bias: GatedBias = None,
    limit: float | None = None,
    limit_after: bool = False,
    up_offset: float = 0.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    row_scale: Tensor | None = None,
    group_sizes: Tensor | None = None,
) -> Tensor:
    """Compute `gelu(gate, approximate) * up`.

    `approximate` is as for `gelu`. The other arguments and the result are as for `gated`.

    Example:
        >>> import torch, torchact
        >>> torchact.geglu(torch.tensor([-1.0, 2.0]), torch.tensor([10.0, 20.0]), approximate=True)
        tensor([-1.5881, 39.0920])
    """
    return gated(
        gate, up, activation=gelu_variant(approximate), packed=packed, bias=bias,
        limit=limit, limit_after=limit_after, up_offset=up_offset,
        p=p, training=training, key=key, broadcast_dims=broadcast_dims,
        row_scale=row_scale, group_sizes=group_sizes,
    )  # fmt: skip


def swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    beta: float | Tensor = 1.0,
    packed: Packed | None = None,
    bias: GatedBias = None,
    limit: float | None = None,
    limit_after: bool = False,
    up_offset: float = 0.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    row_scale: Tensor | None = None,
    group_sizes: Tensor | None = None,
) -> Tensor:
    """Compute `swish(gate, beta) * up`, which is `silu(gate) * up` by default.

    `beta` is as for `swish`. The other arguments and the result are as for `gated`.

    Example:
        >>> import torch, torchact
        >>> torchact.swiglu(torch.tensor([-1.0, 2.0]), torch.tensor([10.0, 20.0]))
        tensor([-2.6894, 35.2319])
    """
    return gated(
        gate, up, activation="swish", params={"beta": beta}, packed=packed, bias=bias,
        limit=limit, limit_after=limit_after, up_offset=up_offset,
        p=p, training=training, key=key, broadcast_dims=broadcast_dims,
        row_scale=row_scale, group_sizes=group_sizes,
    )  # fmt: skip


def bilinear(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    packed: Packed | None = None,
    bias: GatedBias = None,
    limit: float | None = None,
    limit_after: bool = False,
    up_offset: float = 0.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    row_scale: Tensor | None = None,
    group_sizes: Tensor | None = None,
) -> Tensor:
    """Compute `gate * up`, with no activation. The arguments and the result are as for `gated`.

    Example:
        >>> import torch, torchact
        >>> torchact.bilinear(torch.tensor([-1.0, 2.0]), torch.tensor([10.0, 20.0]))
        tensor([-10.,  40.])
    """
    return gated(
        gate, up, activation=None, packed=packed, bias=bias,
        limit=limit, limit_after=limit_after, up_offset=up_offset,
        p=p, training=training, key=key, broadcast_dims=broadcast_dims,
        row_scale=row_scale, group_sizes=group_sizes,
    )  # fmt: skip
