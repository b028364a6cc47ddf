"""`moe.route`, `dispatch`, `sort` and `combine`, against loops over the experts."""

import numpy as np
import pytest
import torch

import jaxact
import torchact
from shared_kernels.families.experts import tuning
from tests.support import experts_reference as reference
from tests.support.frameworks import assert_close, assert_same_bits, normal
from tests.support.norm_reference import assert_within_bound

ROUTINGS = [
    (11, 3, 6, "uneven"),
    (11, 3, 6, "one"),
    (11, 3, 6, "nowhere"),
    (0, 3, 6, "even"),
    pytest.param(20, 10, 256, "even", marks=pytest.mark.slow),
]
"""Tokens, choices, experts, and how they are chosen."""


def routes_of(fw, experts, count):
    return fw.api.moe.route(fw.array(experts), count)


def with_nan(array, where):
    return np.where(where, np.nan, array).astype(array.dtype)


@pytest.mark.parametrize(("tokens", "choices", "count", "kind"), ROUTINGS)
@pytest.mark.sampled(jax=2, cuda=2)
def test_every_step(fw, tokens, choices, count, kind):
    """Padding holds NaN, as do the weights of choices that route nowhere."""
    width, dtype = (264, "bfloat16") if count == 6 else (5, "float32")
    experts = reference.make_expert_indices(tokens, choices, count, kind)
    routes, expected = routes_of(fw, experts, count), reference.route(experts, count)
    assert_same_bits(list(routes), expected)
    unrouted, padding = expected[2] < 0, np.arange(experts.size) >= expected[1][-1]
    x = normal((tokens, width), dtype)
    rows = with_nan(normal((experts.size, width), dtype, 1), padding[:, None])
    weights = with_nan(normal(experts.shape, "float32", 2), unrouted)

    found = fw.vjp(lambda m, x: m.moe.dispatch(x, routes), x, dy=rows)
    for actual, exact in zip(found, reference.dispatch(experts, count, x, rows), strict=True):
        assert_within_bound(actual, exact, dtype)

    found = fw.vjp(lambda m, weights: m.moe.sort(weights, routes), weights, dy=rows[:, 0])
    for actual, exact in zip(
        found, reference.sort(experts, count, weights, rows[:, 0]), strict=True
    ):
        np.testing.assert_array_equal(actual, exact)

    arrays = {"rows": rows, "weights": weights, "bias": normal((count, width), dtype, 3)}
    for given in (arrays, {"rows": rows}):
        y, gradients = fw.vjp(lambda m, a: m.moe.combine(routes=routes, **a), given, dy=x)
        exact_y, exact = reference.combine(experts, count, x, **given)
        assert_within_bound(y, exact_y, dtype)
        for name, array in given.items():
            assert_within_bound(gradients[name], exact[name], array.dtype.name, name)


@pytest.mark.parametrize(("dtype", "count"), [("int64", 3), ("uint8", 256), ("int16", 1)])
def test_route_over_several_blocks_and_programs(pt_all, monkeypatch, dtype, count):
    monkeypatch.setattr(tuning, "ROUTE_CHUNKS", 3)
    experts = reference.make_expert_indices(331, 2, count + 1).astype(dtype)
    if dtype == "int64":
        experts[0, 0] = 2**32 + 1
    found = routes_of(pt_all, experts, count)
    assert_same_bits(list(found), reference.route(experts.astype(np.int64), count))


@pytest.mark.parametrize("capacity", [1, 13, 30, 99])
@pytest.mark.sampled(jax=2, cuda=2)
def test_a_capacity_bounds_the_rows(fw, capacity):
    experts, rows = reference.make_expert_indices(11, 3, 6, "uneven"), min(capacity, 33)
    *_, chosen, places, sources = reference.route(experts, 6)
    fitting = np.where(places < rows, chosen, -1)
    routes = fw.api.moe.route(fw.array(experts), 6, capacity=capacity)
    expected = *reference.route(fitting, 6)[:3], np.where(places < rows, places, -1), sources[:rows]
    assert_same_bits(list(routes), expected)

    x, weights, bias, d_rows = (normal(s) for s in ((11, 7), (11, 3), (6, 7), (rows, 7)))
    found = fw.vjp(lambda m, x: m.moe.dispatch(x, routes), x, dy=d_rows)
    assert_close(found, reference.dispatch(fitting, 6, x, d_rows))
    found = fw.vjp(lambda m, weights: m.moe.sort(weights, routes), weights, dy=d_rows[:, 0])
    assert_close(found, reference.sort(fitting, 6, weights, d_rows[:, 0]))
    arrays = {"rows": d_rows, "weights": weights, "bias": bias}
    found = fw.vjp(lambda m, arrays: m.moe.combine(routes=routes, **arrays), arrays, dy=x)
    assert_close(found, reference.combine(fitting, 6, x, **arrays))


def test_a_bias_is_weighted_and_sums_run_in_the_order_of_the_choices(fw):
    routes = routes_of(fw, np.array([[1, 0]], np.int32), 2)
    rows, weights, bias = (
        np.zeros((2, 1), "f4"),
        np.array([[0.75, 0.25]], "f4"),
        np.ones((2, 1), "f4"),
    )
    assert fw.run(lambda m, r, w, b: m.moe.combine(r, routes, w, bias=b), rows, weights, bias) == 1
    if fw.kernels:  # by row, or from the last choice to the first, the sum would be 0
        routes = routes_of(fw, np.array([[2, 1, 0]], np.int32), 3)
        rows = np.array([[1], [-(2**30)], [2**30]], "f4")
        assert fw.run(lambda m, rows: m.moe.combine(rows, routes), rows) == 1


def test_forged_routes_reach_no_other_memory(pt_kernels):
    """The interpreter checks every access."""
    rng, moe = np.random.default_rng(0), pt_kernels.api.moe
    wild = [-(2**31), -7, -1, 0, 1, 5, 32, 33, 10**6, 2**31 - 1]
    shapes = (6,), (6,), (11, 3), (11, 3), (33,)
    routes = moe.Routes(*(pt_kernels.array(rng.choice(wild, s).astype("i4")) for s in shapes))
    layer = lambda m, x, w, bias: moe.combine(moe.dispatch(x, routes), routes, w, bias=bias)
    arrays = normal((11, 264), "bfloat16"), normal((11, 3)), normal((6, 264), "bfloat16")
    y, *_ = pt_kernels.vjp(layer, *arrays)
    places = routes.places.cpu().numpy()
    nowhere = ((places < 0) | (places >= 33)).all(-1)
    assert nowhere.any()
    assert not y[nowhere].any()


def test_rows_are_kept_only_for_the_weights_gradient(host):
    routes, rows = routes_of(host, reference.make_expert_indices(5, 2, 3), 3), normal((10, 7))
    weights = normal((5, 2))
    assert (10, 7) not in host.get_saved_shapes(
        lambda m, r: m.moe.combine(r, routes, host.array(weights)), rows
    )
    assert (10, 7) in host.get_saved_shapes(
        lambda m, r, w: m.moe.combine(r, routes, w), rows, weights
    )
    assert (5, 7) not in host.get_saved_shapes(lambda m, x: m.moe.dispatch(x, routes), rows[:5])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda moe, r, a: moe.route(a(5, 2), 3), TypeError, "experts has dtype float32"),
        (lambda moe, r, a: moe.route(r.sources, 3), ValueError, r"experts has shape \(10,\)"),
        (lambda moe, r, a: moe.route(r.experts, 0), ValueError, "num_experts must be at least 1"),
        (lambda moe, r, a: moe.route(r.experts, 3.0), TypeError, "num_experts must be a Python"),
        (lambda moe, r, a: moe.route([[0]], 3), TypeError, "experts must be a .*, got list"),
        (lambda moe, r, a: moe.dispatch(a(5, 7), r.experts), TypeError, "result of moe.route"),
        (lambda moe, r, a: moe.dispatch(a(1, 5, 7), r), ValueError, r"x has .* need \(5, D\)"),
        (lambda moe, r, a: moe.dispatch(r.experts, r), TypeError, "x has dtype int32"),
        (lambda moe, r, a: moe.sort(a(10), r), ValueError, r"weights has .* need \(5, 2\)"),
        (lambda moe, r, a: moe.combine(a(5, 7), r), ValueError, r"rows has .* need \(10, D\)"),
        (lambda moe, r, a: moe.combine(a(10, 7), r, a(2, 5)), ValueError, "weights has shape"),
        (lambda moe, r, a: moe.combine(a(10, 7), r, bias=a(7)), ValueError, r"need \(3, 7\)"),
        (
            lambda moe, r, a: moe.dispatch(a(2, 7), r._replace(places=r.places[:2])),
            ValueError,
            "routes must be as moe.route returned it",
        ),
    ],
)
def test_errors(host, call, error, message):
    routes = routes_of(host, reference.make_expert_indices(5, 2, 3), 3)
    with pytest.raises(error, match=message):
        call(host.api.moe, routes, lambda *shape: host.array(normal(shape)))


def test_a_numpy_index_beyond_32_bits_routes_nowhere():
    assert jaxact.moe.route(np.array([[2**32 + 1, 1]]), 2).experts.tolist() == [[-1, 1]]


def test_fx_traces_a_layer():
    def layer(x, experts, weights):
        routes = torchact.moe.route(experts, 3)
        rows = torchact.moe.dispatch(x, routes)
        rows = torchact.swiglu(rows, rows, row_scale=torchact.moe.sort(weights, routes))
        return torchact.moe.combine(rows, routes)

    tensors = [
        *map(torch.tensor, (normal((5, 7)), reference.make_expert_indices(5, 2, 3), normal((5, 2))))
    ]
    assert_same_bits(torch.fx.symbolic_trace(layer)(*tensors), layer(*tensors))


def test_too_many_experts_for_the_kernels(pt_kernels):
    with pytest.raises(ValueError, match="4096 experts, and the kernels take at most 4095"):
        routes_of(pt_kernels, reference.make_expert_indices(5, 2, 3), 4096)
