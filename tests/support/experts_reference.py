"""The operations of an expert layer in float64, as loops over the experts."""

import numpy as np

from tests.support import reference
from tests.support.norm_reference import f64


def make_expert_indices(tokens, per_token, count, kind="even", seed=0):
    """Indices of `count` experts. "uneven" leaves half of them empty, and has invalid indices."""
    rng = np.random.default_rng(seed)
    experts = rng.integers(0, count, (tokens, per_token), dtype=np.int32)
    if kind == "uneven":
        invalid = rng.choice([-1, count, -(2**31), 2**31 - 1], experts.shape).astype(np.int32)
        return np.where(rng.random(experts.shape) < 0.3, invalid, experts // 2 * 2)
    return {"even": experts, "one": experts * 0 + count - 1, "nowhere": experts * 0 + count}[kind]


def iter_groups(experts, count):
    """For each expert: its index, its tokens, their top-k slots, and its row indices."""
    start = 0
    for expert in range(count):
        tokens, slots = np.nonzero(experts == expert)
        yield expert, tokens, slots, np.arange(start, start + len(tokens))
        start += len(tokens)


def route(experts, count):
    """The arrays of `Routes`."""
    routed = (experts >= 0) & (experts < count)
    index = [
        tokens * experts.shape[1] + slots for _, tokens, slots, _ in iter_groups(experts, count)
    ]
    sources, sizes = (
        np.concatenate([*index, np.flatnonzero(~routed)]),
        [len(o) for o in index],
    )
    places = np.empty_like(sources)
    places[sources] = np.arange(experts.size)
    arrays = sizes, np.cumsum(sizes), np.where(routed, experts, -1), places.reshape(experts.shape)
    return [np.asarray(array, np.int32) for array in (*arrays, sources)]


def dispatch(experts, count, x, d_rows):
    """The rows, and the gradient of x."""
    rows, d_x = np.zeros(d_rows.shape), np.zeros(x.shape)
    for _, tokens, _, index in iter_groups(experts, count):
        rows[index] = x[tokens]
        np.add.at(d_x, tokens, f64(d_rows[index]))
    return rows, d_x


def sort(experts, count, weights, d_scale):
    """The scale, and the gradient of the weights."""
    scale, d_weights = np.zeros(d_scale.shape), np.zeros(weights.shape)
    for _, tokens, slots, index in iter_groups(experts, count):
        scale[index], d_weights[tokens, slots] = weights[tokens, slots], d_scale[index]
    return scale, d_weights


def combine(experts, count, d_y, rows, weights=None, bias=None):
    """y, and the gradients by name."""
    weights = np.broadcast_to(f64(weights, 1.0), experts.shape)
    bias = np.broadcast_to(f64(bias), (count, rows.shape[1]))
    y, d_rows, d_weights, d_bias = (np.zeros(a.shape) for a in (d_y, rows, weights, bias))
    for expert, tokens, slots, index in iter_groups(experts, count):
        terms, factors = f64(rows[index]) + bias[expert], weights[tokens, slots, None]
        np.add.at(y, tokens, factors * terms)
        d_rows[index] = factors * f64(d_y[tokens])
        d_weights[tokens, slots] = (f64(d_y[tokens]) * terms).sum(-1)
        d_bias[expert] = d_rows[index].sum(0)
    return y, {"rows": d_rows, "weights": d_weights, "bias": d_bias}


def scaled_gate(sizes, d_y, gate, up, gate_bias, up_bias, scale, factor=1.0):
    """scale · silu(gate + bias) · (up + bias) · factor, and its five gradients."""
    y, *gradients = (np.zeros(a.shape) for a in (d_y, gate, up, gate_bias, up_bias, scale))
    d_gate, d_up, d_gate_bias, d_up_bias, d_scale = gradients
    factor, start = np.broadcast_to(factor, y.shape), 0
    for expert, size in enumerate(sizes):
        index, start = slice(start, start + size), start + size
        value, derivative = reference.activation("silu", f64(gate[index]) + f64(gate_bias[expert]))
        linear, weight = f64(up[index]) + f64(up_bias[expert]), f64(scale[index])[:, None]
        d_scaled = f64(d_y[index]) * factor[index]
        y[index] = weight * value * linear * factor[index]
        d_gate[index], d_up[index] = (
            d_scaled * weight * derivative * linear,
            d_scaled * weight * value,
        )
        d_gate_bias[expert], d_up_bias[expert] = d_gate[index].sum(0), d_up[index].sum(0)
        d_scale[index] = (d_scaled * value * linear).sum(-1)
    return y, *gradients


def matmul(sizes, d_y, rows, matrices):
    """The grouped matmul and its two gradients."""
    y, d_rows, d_matrices = (np.zeros(a.shape) for a in (d_y, rows, matrices))
    start = 0
    for expert, size in enumerate(sizes):
        index, start = slice(start, start + max(size, 0)), start + max(size, 0)
        y[index] = f64(rows[index]) @ f64(matrices[expert])
        d_rows[index] = f64(d_y[index]) @ f64(matrices[expert]).T
        d_matrices[expert] = f64(rows[index]).T @ f64(d_y[index])
    return y, d_rows, d_matrices


def feed_forward(experts, activation, x, weights, up, down, bias=None, out_bias=None, factor=None):
    """The layer on PyTorch tensors, for autograd. `factor` is dropout's, by token and slot."""
    y = x * 0
    for expert, tokens, slots, _ in iter_groups(experts, len(up)):
        h = activation(x[tokens] @ up[expert] + (0 if bias is None else bias[expert]))
        h = h if factor is None else h * factor[tokens, slots]
        rows = h @ down[expert] + (0 if out_bias is None else out_bias[expert])
        y = y.index_add(0, x.new_tensor(tokens).long(), weights[tokens, slots, None] * rows)
    return y
