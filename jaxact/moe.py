"""A mixture-of-experts layer, whole or step by step.

In a *mixture of experts*, a *router* sends each token to K of E small feed-forward networks, the
*experts*, and their outputs are added with a *routing weight* for each. The functions of `moe` do
everything after the router. None of them waits for the host, so a CUDA graph can capture them.

`moe.feed_forward` is the whole layer. The other functions are its steps, for a layer that it cannot
express. They use these terms:

- There are T tokens of width D, and each makes K *choices* of an expert.
- Each choice gets a *row* of a matrix. There are R = T·K rows, unless a `capacity` allows fewer.
- The rows are ordered by expert, and the rows of one expert are its *group*.
- A choice outside `[0, E)` goes to no expert. Its row is *padding*, which follows the last group.

The kernels take at most 4,095 experts and fewer than 2³¹ - 2¹⁶ rows. No index or group size can
make them touch memory outside their arrays.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, export
from jax.typing import ArrayLike

from jaxact._core import composites
from jaxact._core.arrays import as_array
from jaxact._core.dispatch import apply, prepare_call
from jaxact._core.interception import check_no_qwix_rule
from jaxact._core.matmul import allows_tf32
from jaxact.fused import Params
from jaxact.keys import Key
from shared_kernels.arguments.activation import ActivationLike, resolve_spec
from shared_kernels.arguments.checks import check_float
from shared_kernels.base.family import Arrays
from shared_kernels.composites.feed_forward.declaration import make_call, split_bias
from shared_kernels.families.act import calls as act
from shared_kernels.families.act.calls import Packed
from shared_kernels.families.experts import calls
from shared_kernels.families.experts.calls import Routes
from shared_kernels.families.grouped_matmul import calls as grouped

__all__ = ["Routes", "combine", "dispatch", "feed_forward", "matmul", "route", "sort"]

export.register_namedtuple_serialization(Routes, serialized_name="jaxact.Routes")


def feed_forward(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    *,
    activation: ActivationLike,
    gate: ArrayLike | None = None,
    packed: Packed | None = None,
    bias: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    out_bias: ArrayLike | None = None,
    capacity: int | None = None,
    limit: float | None = None,
    limit_after: bool = False,
    up_offset: float = 0.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
    broadcast_dims: Sequence[int] = (),
    params: Params | None = None,
) -> Array:
    """Run each token through the experts that a router chose for it, and add up their outputs.

        e = experts[t, k]                                  # choice k of token t
        h = dropout(activation(x[t] @ up[e] + bias[e]))    # or gated
        y[t] = Σₖ weights[t, k] * (h @ down[e] + out_bias[e])

    There are E experts of hidden width N, and their matrices have the same layout in both packages.
    A token's result does not depend on the other tokens, unless `capacity` cuts one of its choices.

    For each choice, the backward pass saves only the result of the first matmul. Under
    `torch.func` and `torch.export`, on JAX's automatic mesh axes, and in a `shard_map` over only
    some axes, it repeats that matmul instead.

    Args:
        x: The tokens, of shape `(..., D)`.
        experts: The K choices of each token, as integers of shape `(..., K)`. A choice outside
            `[0, E)` adds nothing.
        weights: The routing weights, of shape `(..., K)`.
        up: The experts' first matrices, of shape `(E, D, N)`, or `(E, D, 2N)` with `packed`.
        down: The experts' second matrices, of shape `(E, N, D)`.
        activation: Anything that `Activation` lists. In a gated layer it is the gate's activation,
            such as `"silu"` for SwiGLU.
        gate: Matrices like `up`, which make the layer `activation(x @ gate) * (x @ up)`. Neither is
            copied, unless only one of the two is a transposed view.
        packed: In place of `gate`, says which columns of `up` are the gates: `"gate_first"`,
            `"gate_last"` or `"interleaved"`, as for `gated`.
        bias: An array of shape `(E, N)`, or `(E, 2N)` with `packed`, or None. With `gate` it is a
            pair `(gate_bias, up_bias)`.
        out_bias: An array of shape `(E, D)`, or None. It is rounded to the dtype of the matmuls.
        capacity: The most choices that one device computes, over all its experts, or None for no
            limit. `moe.route` says which choices are cut.
        limit, limit_after, up_offset: As for `gated`. They need `gate` or `packed`.
        p, training, key: Dropout of `h`, as for `bias_act_dropout`. The mask is that of an array of
            shape `(..., K, N)`, so it does not depend on the routing.
        broadcast_dims: The axes of `x` along which the mask repeats. The last axis stands for N.
        params: The activation's parameters, as for `bias_act_dropout`.

    Returns:
        An array of shape `(..., D)`.

    In JAX:
        The dtypes of `x` and the matrices are promoted as `jnp.dot` promotes them. `capacity` is
        refused where it is not known how automatic mesh axes split the arrays: inside `portable()`,
        on a mesh that also has explicit axes, and in second derivatives.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x = jnp.ones((2, 4))  # 2 tokens of width 4
        >>> experts, weights = jnp.array([[0, 2], [1, -1]]), jnp.full((2, 2), 0.5)
        >>> up, down = jnp.ones((3, 4, 8)), jnp.ones((3, 8, 4))  # 3 experts of width 8
        >>> jaxact.moe.feed_forward(x, experts, weights, up, down, activation="relu")
        Array([[32., 32., 32., 32.],
               [16., 16., 16., 16.]], dtype=float32)
    """
    check_no_qwix_rule("moe.feed_forward", is_grouped=True)
    arrays = _promote_operands(x=x, up=up, down=down, **({} if gate is None else {"gate": gate}))
    dtype = arrays["x"].dtype
    arrays |= {"experts": as_array("experts", experts), "weights": as_array("weights", weights)}
    arrays |= split_bias(bias, gate is not None, packed)
    if out_bias is not None:
        arrays["out_bias"] = _promote_operands(out_bias=out_bias)["out_bias"].astype(dtype)
    spec = resolve_spec(activation)
    if params is not None:
        spec, arrays = act.with_params(spec, arrays, params)
    act_call = act.projection_call(
        spec, gate is not None, packed, limit, limit_after, up_offset, p, training, broadcast_dims
    )
    call = make_call(act_call, capacity, (), allows_tf32(dtype))
    y: Array = composites.apply(*prepare_call(call, arrays, key))[0]
    return y


def route(experts: Array, num_experts: int, *, capacity: int | None = None) -> Routes:
    """Give each of the router's choices a row, ordered by expert, then by token, then by choice.

    Args:
        experts: The K choices of each of T tokens, as integers of shape `(T, K)`. A choice outside
            `[0, num_experts)` goes to no expert: its row is padding, comes last and belongs to no
            group.
        num_experts: The number of experts, E, as a Python integer.
        capacity: The most rows, or None for all T·K. Padding is cut first. If the groups still do
            not fit, the last rows are cut, which are those of the highest experts. A choice that
            was cut has -1 in the result's `experts`.

    Returns:
        A `moe.Routes` tuple, which the other steps take.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> routes = jaxact.moe.route(jnp.array([[2, 0], [0, 1]]), num_experts=3)
        >>> routes.group_sizes
        Array([2, 1, 1], dtype=int32)
        >>> routes.places
        Array([[3, 0],
               [1, 2]], dtype=int32)
    """
    call = calls.route_call(getattr(experts, "shape", ()), num_experts, capacity)
    return Routes(*apply(call, {"x": experts}))


def dispatch(x: Array, routes: Routes) -> Array:
    """Copy each token to the rows of its choices.

    `x` has shape `(T, D)`, and `routes` comes from `moe.route`. The result has shape `(R, D)` and
    the dtype of `x`. Its padding rows are 0.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> routes = jaxact.moe.route(jnp.array([[2, 0], [0, 1]]), num_experts=3)
        >>> jaxact.moe.dispatch(jnp.array([[10.0], [20.0]]), routes).tolist()
        [[10.0], [20.0], [20.0], [10.0]]
    """
    return apply(calls.DISPATCH, calls.routed_arrays(x, routes))[0]


def sort(weights: Array, routes: Routes) -> Array:
    """Put the routing weights in the order of the rows.

    `weights` has shape `(T, K)`, and `routes` comes from `moe.route`. The result has shape `(R,)`,
    with 0 for padding rows. Pass it as `row_scale` to `gated` or `bias_act_dropout`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> routes = jaxact.moe.route(jnp.array([[2, 0], [0, 1]]), num_experts=3)
        >>> jaxact.moe.sort(jnp.array([[0.75, 0.25], [0.5, 0.5]]), routes)
        Array([0.25, 0.5 , 0.5 , 0.75], dtype=float32)
    """
    return apply(calls.SORT, calls.routed_arrays(weights, routes))[0]


def matmul(rows: ArrayLike, weights: ArrayLike, group_sizes: ArrayLike) -> Array:
    """Multiply each group of rows by its own matrix.

        y[r] = rows[r] @ weights[the group of row r]

    A row's result does not depend on the other rows. Matmuls accumulate in float32 and round once.
    For float32 operands they follow `jax.default_matmul_precision` or
    `torch.set_float32_matmul_precision`: by default, JAX rounds the operands to TF32 on a GPU
    that has it, and PyTorch does not. Dtypes and transposed views are treated as in
    `moe.feed_forward`.

    Args:
        rows: An array of shape `(R, D)`, with the groups one after the other.
        weights: One matrix for each group, of shape `(E, D, N)`. The matrix of an empty group gets
            a gradient of 0.
        group_sizes: The number of rows in each group, as integers of shape `(E,)`, such as
            `routes.group_sizes`. A negative size counts as 0, and no group extends past the last
            row.

    Returns:
        An array of shape `(R, N)`. Rows past the last group are not read, and give 0.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> rows, weights = jnp.ones((4, 1)), jnp.array([[[10.0]], [[20.0]]])
        >>> jaxact.moe.matmul(rows, weights, jnp.array([2, 1])).tolist()
        [[10.0], [10.0], [20.0], [0.0]]
    """
    check_no_qwix_rule("moe.matmul", is_grouped=True)
    x, matrices = _promote_operands(rows=rows, weights=weights).values()
    arrays = {"x": x, "matrices": matrices, "group_sizes": as_array("group_sizes", group_sizes)}
    return apply(grouped.matmul_call(False, allows_tf32(x.dtype)), arrays)[0]


def combine(
    rows: Array, routes: Routes, weights: Array | None = None, *, bias: Array | None = None
) -> Array:
    """Add up the rows of each token's choices, each times its routing weight.

        y[t] = Σₖ weights[t, k] * (rows[routes.places[t, k]] + bias[routes.experts[t, k]])

    The sum is taken in float32, in the order of `k`. A choice that goes to no expert adds nothing.

    Args:
        rows: The experts' outputs, of shape `(R, D)`. Padding rows are not read.
        routes: The result of `moe.route`.
        weights: The routing weights, of shape `(T, K)`, or None for weights of 1. For their
            gradient, the backward pass saves `rows`. To free that memory, give them to the
            activation as `row_scale` instead. In float16, keep them here if they can exceed 1,
            since a large activation times such a weight could overflow.
        bias: A bias for each expert, of shape `(E, D)`, or None.

    Returns:
        An array of shape `(T, D)`, in the dtype of `rows`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> routes = jaxact.moe.route(jnp.array([[2, 0], [0, 1]]), num_experts=3)
        >>> rows = jnp.array([[1.0], [2.0], [30.0], [400.0]])
        >>> jaxact.moe.combine(rows, routes).tolist()
        [[401.0], [32.0]]
    """
    return apply(calls.COMBINE, calls.routed_arrays(rows, routes, weights, bias))[0]


def _promote_operands(**operands: ArrayLike) -> Arrays:
    """Return the matmul `operands` by name, in the dtype that `jnp.dot` would use."""
    arrays = {name: as_array(name, value) for name, value in operands.items()}
    dtype = jnp.result_type(*[check_float(name, array) for name, array in arrays.items()])
    return {name: array.astype(dtype) for name, array in arrays.items()}
