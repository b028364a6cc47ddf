"""From the arguments of a public function to a `Call` and its arrays."""

import math
from typing import Any, NamedTuple

from shared_kernels.base.arrays import Array
from shared_kernels.base.family import Arrays, Call, Shape
from shared_kernels.base.scalars import check_size
from shared_kernels.families.experts.declaration import EXPERTS
from shared_kernels.families.experts.options import Options

DISPATCH, SORT, COMBINE = (Call(EXPERTS, Options(step)) for step in ("dispatch", "sort", "combine"))


class Routes(NamedTuple):
    """The named tuple of int32 arrays that `moe.route` returns.

    It says where each of the K choices of T tokens goes, among E experts and R rows.

    Example:
        >>> import torch, torchact
        >>> routes = torchact.moe.route(torch.tensor([[2, 0], [0, 1]]), num_experts=3, capacity=3)
        >>> routes.experts.tolist()  # the choice of expert 2 did not fit
        [[-1, 0], [0, 1]]
        >>> routes.offsets.tolist(), routes.sources.tolist()
        ([2, 3, 3], [1, 2, 3])
    """

    group_sizes: Array
    """Shape `(E,)`. How many rows each expert has, for `moe.matmul` or `jax.lax.ragged_dot`."""
    offsets: Array
    """Shape `(E,)`. Where each expert's rows end, for `torch.nn.functional.grouped_mm`."""
    experts: Array
    """Shape `(T, K)`. The expert of each choice, or -1 if it goes to none."""
    places: Array
    """Shape `(T, K)`. The row of each choice, or -1 if the capacity leaves it none."""
    sources: Array
    """Shape `(R,)`. The choice in each row, as `t * K + k` for choice k of token t."""


def route_call(shape: Shape, num_experts: Any, capacity: Any) -> Call:
    """Check `num_experts` and `capacity`; return the `route` call for top-k indices of `shape`."""
    count, rows = check_size("num_experts", num_experts, 1), 0
    if capacity is not None and check_size("capacity", capacity, 1) < math.prod([*shape]):
        rows = int(capacity)
    return Call(EXPERTS, Options("route", count, rows))


def routed_arrays(x: Any, routes: Any, weights: Any = None, bias: Any = None) -> Arrays:
    """Return the arrays of `dispatch`, `sort` or `combine` by name, with `routes` unpacked."""
    if not isinstance(routes, Routes):
        raise TypeError(f"routes must be the result of moe.route, got {type(routes).__name__}")
    return {
        "x": x,
        "experts": routes.experts,
        "places": routes.places,
        "sources": routes.sources,
        "weights": weights,
        "bias": bias,
        "group_sizes": None if bias is None else routes.group_sizes,
    }
