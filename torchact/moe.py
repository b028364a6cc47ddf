"""A mixture-of-experts layer, whole or step by step.

There are T tokens of width D, and each has K choices among E experts. Nothing waits for the host.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shared_kernels.families.act import calls as act
from shared_kernels.families.act.calls import Packed
from shared_kernels.families.experts import calls
from shared_kernels.families.experts.calls import Routes
from shared_kernels.families.grouped_matmul import calls as grouped
from shared_kernels.family import Arrays
from shared_kernels.layers.feed_forward.calls import describe
from shared_kernels.layers.feed_forward.rule import LAYER
from shared_kernels.names import ActivationLike, choose
from torchact._core import internals, layers
from torchact._core.dispatch import apply, check_tensor, prepare, with_key
from torchact._core.interop import fx
from torchact._core.matrices import allows_tf32, autocast_dtype
from torchact.fused import Params
from torchact.keys import Key

__all__ = ["Routes", "combine", "dispatch", "feed_forward", "matmul", "route", "sort"]

internals.register_namedtuple(Routes, serialized_type_name="torchact.Routes")


def feed_forward(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    activation: ActivationLike,
    packed: Packed | None = None,
    bias: Tensor | None = None,
    out_bias: Tensor | None = None,
    capacity: int | None = None,
    limit: float | None = None,
    limit_after: bool = False,
    up_offset: float = 0.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    params: Params | None = None,
) -> Tensor:
    """A mixture-of-experts layer after its router.

    With `e = experts[t, k]` and `h = dropout(activation(x[t] @ up[e] + bias[e]))`, it gives
    `y[t] = Σₖ weights[t, k] * (h @ down[e] + out_bias[e])`. For each choice, the backward pass
    keeps only the result of the first product.

    Args:
        x: Shape `(..., D)`.
        experts: Integers of shape `(..., K)`. One outside `[0, E)` adds nothing.
        weights: The routing weights, of shape `(..., K)`.
        up: Shape `(E, D, N)`, or `(E, D, 2 * N)` with `packed`. Like `down`, it may be a
            transposed view, which is not copied.
        down: Shape `(E, N, D)`.
        packed: How `up` holds the gates too: "gate_first", "gate_last" or "interleaved".
        bias: Shape `(E, N)`, or `(E, 2 * N)` with `packed`.
        out_bias: Shape `(E, D)`. It is rounded to the dtype of the products.
        capacity: The most choices that one device computes, as in `route`.
        activation, limit, limit_after, up_offset, params: As in `gated`.
        p, training, key: Dropout of `h`, with the mask of an array of shape `(..., K, N)`.
        broadcast_dims: Axes of `x` along which that mask repeats. The last stands for N.

    Returns:
        Shape `(..., D)`.
    """
    if fx.traces(x, experts, weights, up, down, bias, out_bias):
        return fx.record(feed_forward, locals())
    arrays = _operands(x=x, up=up, down=down)
    dtype = arrays["x"].dtype
    transposed: tuple[str, ...] = ()
    for name in ("up", "down"):
        is_transposed, arrays[name] = _as_in_memory(arrays[name])
        transposed += (name,) if is_transposed else ()
    check_tensor("experts", experts, x)
    check_tensor("weights", weights, x)
    arrays.update(experts=experts, weights=weights, bias=bias, out_bias=out_bias)
    choice = choose(activation)
    if params is not None:
        choice, arrays = act.with_params(choice, arrays, params)
    between = act.projected(
        choice, False, packed, limit, limit_after, up_offset, p, training, broadcast_dims
    )
    call, arrays = prepare(describe(between, capacity, transposed, allows_tf32(dtype)), arrays)
    if out_bias is not None:
        arrays["out_bias"] = out_bias.to(dtype)
    y: Tensor = layers.apply_by_shard(LAYER, call, *with_key(call, arrays, key))
    return y


def route(experts: Tensor, num_experts: int, *, capacity: int | None = None) -> Routes:
    """Give each choice a row, ordered by expert and then by token and choice.

    Args:
        experts: Integers of shape `(T, K)`. One outside `[0, num_experts)` routes nowhere: its
            row is padding, comes last and counts in no group.
        num_experts: E.
        capacity: The most rows. There are then R = `min(capacity, T·K)` of them, and otherwise
            R = T·K. The choices that do not fit, which are the last in row order, route nowhere.
    """
    if fx.traces(experts):
        return fx.record(route, locals())
    call = calls.route(getattr(experts, "shape", ()), num_experts, capacity)
    return Routes(*apply(call, {"x": experts}))


def dispatch(x: Tensor, routes: Routes) -> Tensor:
    """Copy each token of `x`, of shape `(T, D)`, to its rows: `(R, D)`. Padding is 0."""
    if fx.traces(x, routes):
        return fx.record(dispatch, locals())
    return apply(calls.DISPATCH, calls.moved(x, routes))[0]


def sort(weights: Tensor, routes: Routes) -> Tensor:
    """Put `weights`, of shape `(T, K)`, in the order of the rows: `(R,)`. Padding is 0."""
    if fx.traces(weights, routes):
        return fx.record(sort, locals())
    return apply(calls.SORT, calls.moved(weights, routes))[0]


def matmul(rows: Tensor, weights: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiply each group of rows by its own matrix: `y[r] = rows[r] @ weights[group of r]`.

    A row's result does not depend on the other rows. Rows past the last group give 0, and the
    gradient of an empty group's matrix is 0.

    Args:
        rows: Shape `(R, D)`, with the rows of each group together.
        weights: Shape `(E, D, N)`. A transposed view is not copied.
        group_sizes: Integers of shape `(E,)`, such as `routes.group_sizes`.

    Returns:
        Shape `(R, N)`.
    """
    if fx.traces(rows, weights, group_sizes):
        return fx.record(matmul, locals())
    x, matrices = _operands(rows=rows, weights=weights).values()
    check_tensor("group_sizes", group_sizes, x)
    is_transposed, matrices = _as_in_memory(matrices)
    call = grouped.matmul(is_transposed, allows_tf32(x.dtype))
    return apply(call, {"x": x, "matrices": matrices, "group_sizes": group_sizes})[0]


def combine(
    rows: Tensor, routes: Routes, weights: Tensor | None = None, *, bias: Tensor | None = None
) -> Tensor:
    """`y[t] = Σₖ weights[t, k] · (the row of (t, k) + bias[its expert])`, in float32, in order.

    Args:
        rows: Shape `(R, D)`. Padding is not read.
        routes: The result of `route`.
        weights: Shape `(T, K)`, or None for 1. Their gradient needs `rows` to be kept, which
            `row_scale=` on the activation avoids.
        bias: Shape `(E, D)`, or None.

    Returns:
        Shape `(T, D)`, in the dtype of `rows`.
    """
    if fx.traces(rows, routes):
        return fx.record(combine, locals())
    return apply(calls.COMBINE, calls.moved(rows, routes, weights, bias))[0]


def _operands(**operands: Tensor) -> Arrays:
    """The operands of products, in the dtype of autocast if that is on."""
    main = next(iter(operands.values()))
    for name, tensor in operands.items():
        check_tensor(name, tensor, main)
    dtype = autocast_dtype(main)
    narrow = () if dtype is None else (torch.float16, torch.bfloat16, torch.float32)
    return {name: t.to(dtype) if t.dtype in narrow else t for name, t in operands.items()}


def _as_in_memory(matrices: Tensor) -> tuple[bool, Tensor]:
    """Whether they are a transposed view, and what it is a view of. The gradient lies alike."""
    if matrices.ndim == 3 and matrices.stride(1) == 1 and matrices.stride(2) != 1:
        return True, matrices.mT
    return False, matrices
