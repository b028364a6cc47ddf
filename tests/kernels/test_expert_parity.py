"""An expert layer on the GPU: equal bits at a real size, CUDA graphs, and over 2^31 elements."""

import numpy as np
import pytest
import torch

import torchact
from tests.contract.test_torch import captured
from tests.support import experts_reference as reference
from tests.support.frameworks import Jax, Torch, assert_same_bits, normal
from tests.support.norm_reference import assert_within_bound

pytestmark = pytest.mark.cuda

TOKENS, CHOICES, COUNT, WIDTH = 600, 8, 256, 264


def steps(fw, experts, x, rows, weights, bias, packed, packed_bias):
    """The routes, and each step's result and gradients."""
    routes = fw.api.moe.route(fw.array(experts), COUNT)

    def gate(m, packed, bias, scale):
        sizes = routes.group_sizes
        return m.swiglu(packed, packed="interleaved", bias=bias, row_scale=scale, group_sizes=sizes)

    return (
        list(routes),
        fw.vjp(lambda m, x: m.moe.dispatch(x, routes), x, dy=rows),
        fw.vjp(lambda m, w: m.moe.sort(w, routes), weights, dy=rows[:, 0]),
        fw.vjp(lambda m, r, w, b: m.moe.combine(r, routes, w, bias=b), rows, weights, bias, dy=x),
        fw.vjp(gate, packed, packed_bias, weights.ravel(), dy=rows),
    )


@pytest.mark.parametrize("dtype", [pytest.param("bfloat16", marks=pytest.mark.quick), "float32"])
def test_both_packages_give_the_same_bits_and_follow_float64(dtype):
    """One test for all routings, which share their kernels. NaN marks the padding."""
    for kind, tokens in (("uneven", TOKENS), ("one", TOKENS), ("nowhere", TOKENS), ("even", 0)):
        experts = reference.make_expert_indices(tokens, CHOICES, COUNT, kind)
        routes, length = reference.route(experts, COUNT), experts.size
        shapes = (tokens, WIDTH), (length, WIDTH), experts.shape, (COUNT, WIDTH)
        shapes += (length, 2 * WIDTH), (COUNT, 2 * WIDTH)
        arrays = [normal(shape, dtype, seed, 1) for seed, shape in enumerate(shapes)]
        x, rows, weights, bias, packed, packed_bias = arrays
        rows[routes[1][-1] :], packed[routes[1][-1] :] = np.nan, np.nan

        found = steps(Torch("cuda"), experts, *arrays)
        assert_same_bits(steps(Jax("cuda"), experts, *arrays), found)
        assert_same_bits(found[0], routes)

        y, gradients = reference.combine(experts, COUNT, x, rows, weights, bias)
        halves = [array[:, i::2] for array in (packed, packed_bias) for i in (0, 1)]
        gated, *parts, d_scale = reference.scaled_gate(routes[0], rows, *halves, weights.ravel())
        pairs = (np.stack(parts[i : i + 2], -1).reshape(-1, 2 * WIDTH) for i in (0, 2))
        exact = (
            *reference.dispatch(experts, COUNT, x, rows),
            *reference.sort(experts, COUNT, weights, rows[:, 0]),
            *(y, *gradients.values()),
            *(gated, *pairs, d_scale),
        )
        for i, pair in enumerate(zip(sum(found[1:], ()), exact, strict=True)):
            assert_within_bound(*pair, dtype, f"array {i} of {kind}")


def test_a_cuda_graph_follows_other_routes():
    pt, moe = Torch("cuda"), torchact.moe
    experts = pt.array(reference.make_expert_indices(64, 2, 4))
    shapes = (64, 32), (64, 2), (4, 32, 64), (4, 32, 32), (4, 64), (4, 32)
    x, weights, gate_up, down, bias, out_bias = inputs = [
        pt.randn(*shape, dtype="bfloat16", seed=seed) for seed, shape in enumerate(shapes)
    ]

    def layer():
        routes = moe.route(experts, 4)
        product = lambda rows, w: torch.nn.functional.grouped_mm(rows, w, offs=routes.offsets)
        rows = product(moe.dispatch(x, routes), gate_up)
        rows = torchact.swiglu(rows, packed="gate_first", bias=bias, group_sizes=routes.group_sizes)
        y = moe.combine(product(rows, down), routes, weights, bias=out_bias)
        return y.detach(), *torch.autograd.grad(y, inputs, y.detach())

    graph, found = captured(layer)
    for kind in ("uneven", "one", "even"):
        experts.copy_(pt.array(reference.make_expert_indices(64, 2, 4, kind, seed=1)))
        graph.replay()
        assert_same_bits(found, layer())
        assert all(array.isfinite().all() for array in found)


@pytest.mark.large
@pytest.mark.parametrize("fw", [Torch("cuda"), Jax("cuda")], ids=["torch", "jax"])
def test_more_than_2_to_the_31_elements(fw):
    """Only the last token goes to the last expert, so its rows lie past element 2^31."""
    tokens, width = 2**16 + 1, 4096
    experts = np.zeros((tokens, 8), np.int32)
    experts[-1] = 1
    x = normal((tokens, 1), "bfloat16") * np.ones(width, normal((), "bfloat16").dtype)
    x[-1] = 3

    def layer(m, x, weights, bias):
        routes = m.moe.route(fw.array(experts), 2)
        options = {"row_scale": m.moe.sort(weights, routes), "group_sizes": routes.group_sizes}
        rows = m.bias_act_dropout(m.moe.dispatch(x, routes), bias, "relu", **options)
        return m.moe.combine(rows, routes, weights, bias=bias)

    weights, bias = np.full((tokens, 8), 0.5, "f4"), np.float32([[0], [1]]).repeat(width, 1)
    y, d_x, d_weights, d_bias = fw.vjp(layer, x, weights, bias)
    torch.cuda.empty_cache()
    # y = 8 · w · (w · relu(x + b) + b)
    assert (y[-1] == 12).all()
    np.testing.assert_array_equal(y[:-1, ::64], 2 * np.maximum(x[:-1, ::64], 0))
    np.testing.assert_array_equal(d_x[:, ::64], 2.0 * (x[:, ::64] > 0))
    assert (d_weights[-1] == 5 * width).all()
    assert (d_bias[1] == 6).all()
