"""Both passes in array operations.

Factors are zeroed before they are multiplied, or a NaN in padding would come back in a derivative.
"""

from shared_kernels.base.arrays import Array, dtype_of, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution.portable import Dropout
from shared_kernels.math.indexing import arange_int32, segment_sum, stable_argsort, take_rows
from shared_kernels.math.primitives import select


def run_forward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    step, x, batch = call.options.step, arrays["x"], call.batch_dims
    if step == "route":
        routes = _compute_routes(x, call.options.num_experts, batch)
        return _apply_capacity(routes, call.options.capacity) if call.options.capacity else routes
    if step == "sort":
        return {"y": _sort_rows(x, arrays, batch)}
    if step == "dispatch":
        return {"y": gather_tokens(x, arrays, batch)}
    terms = gather_top_k(x, arrays, batch)
    if "weights" in arrays:
        terms = terms * select(arrays["experts"] >= 0, arrays["weights"], 0.0)[..., None]
    return {"y": terms.sum(-2)}


def run_backward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    step, d_y, batch = call.options.step, arrays["d_y"], call.batch_dims
    routed = arrays["experts"] >= 0
    if step == "sort":
        return {"d_x": select(routed, take_rows(d_y, arrays["places"], batch), 0.0)}
    if step == "dispatch":
        return {"d_x": gather_top_k(d_y, arrays, batch).sum(-2)}

    results, requested = {"d_x": gather_tokens(d_y, arrays, batch)}, dict(call.results)
    if "weights" in arrays:
        results["d_x"] = results["d_x"] * _sort_rows(arrays["weights"], arrays, batch)[..., None]
    if "d_weights" in requested:
        d_y_routed = select(routed[..., None], d_y[..., None, :], 0.0)
        results["d_weights"] = (d_y_routed * gather_top_k(arrays["x"], arrays, batch)).sum(-1)
    if "d_bias" in requested:
        groups = take_rows(_flatten_k(arrays["experts"]), arrays["sources"], batch)
        count = arrays["group_sizes"].shape[-1]
        results["d_bias"] = segment_sum(count, groups, results["d_x"], batch)
    return results


def _compute_routes(top_k_index: Array, count: int, batch: int) -> Arrays:
    xp = get_namespace(top_k_index)
    if dtype_of(top_k_index) != "int64":  # a narrow type may not hold `count`
        top_k_index = xp.cast(top_k_index, "int32")
    experts = xp.cast(select((top_k_index >= 0) & (top_k_index < count), top_k_index, -1), "int32")
    bins = _flatten_k(select(experts < 0, count, experts))
    sources = xp.cast(stable_argsort(bins), "int32")
    rows = xp.broadcast_to(arange_int32(bins.shape[-1], bins), bins.shape)
    sizes = segment_sum(count + 1, bins, bins * 0 + 1, batch)[..., :count]
    return {
        "group_sizes": sizes,
        "offsets": sizes.cumsum(-1),
        "experts": experts,
        "places": segment_sum(bins.shape[-1], sources, rows, batch).reshape(top_k_index.shape),
        "sources": sources,
    }


def _apply_capacity(routes: Arrays, capacity: int) -> Arrays:
    """Return `routes` with the choices dropped whose row index is `capacity` or more."""
    ends, in_capacity = routes["offsets"], routes["places"] < capacity
    start, end = (ends - routes["group_sizes"]).clip(0, capacity), ends.clip(0, capacity)
    return {
        "group_sizes": end - start,
        "offsets": end,
        "experts": select(in_capacity, routes["experts"], -1),
        "places": select(in_capacity, routes["places"], -1),
        "sources": routes["sources"][..., :capacity],
    }


def _flatten_k(per_choice: Array) -> Array:
    *leading, tokens, choices = per_choice.shape
    return per_choice.reshape((*leading, tokens * choices))


def _sort_rows(per_choice: Array, arrays: Arrays, batch: int) -> Array:
    """Return `per_choice`, of shape (T, K), in the order of the sorted rows, with 0 for padding."""
    routed = select(arrays["experts"] >= 0, per_choice, 0.0)
    return take_rows(_flatten_k(routed), arrays["sources"], batch)


def gather_tokens(per_token: Array, arrays: Arrays, batch: int) -> Array:
    """Return each sorted row's token from `per_token`, with zeros for padding.

    `arrays` holds the routes, and `batch` is the number of leading `vmap` axes.
    """
    experts, sources = arrays["experts"], arrays["sources"]
    routed = take_rows(_flatten_k(experts), sources, batch)[..., None] >= 0
    return select(routed, take_rows(per_token, sources // max(experts.shape[-1], 1), batch), 0.0)


def gather_top_k(rows: Array, arrays: Arrays, batch: int) -> Array:
    """Return, as (T, K, D), each choice's entry of `rows` plus its expert's bias; 0 if dropped.

    `arrays` holds the routes and any bias, and `batch` is the number of leading `vmap` axes.
    """
    terms = take_rows(rows, arrays["places"], batch)
    if "bias" in arrays:
        terms = terms + take_rows(arrays["bias"], arrays["experts"], batch)
    return select(arrays["experts"][..., None] >= 0, terms, 0.0)
