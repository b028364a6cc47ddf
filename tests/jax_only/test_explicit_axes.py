"""On explicit mesh axes, each argument may have its own sharding, also without the kernels."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxact
from tests.support.frameworks import assert_close, normal
from tests.support.meshes import make_mesh, put

INDICES = np.arange(16, dtype=np.int32).reshape(8, 2) % 4
ROWS, COLUMNS, REDUCED = P("a"), P(None, "b"), P(reduced={"a"})


def get_log_probs(x, weight, labels, temperature):
    return jaxact.linear_log_probs(x, weight, labels, temperature=temperature).log_probs


def run_experts(x, experts, weights, up, down, out_bias):
    return jaxact.moe.feed_forward(
        x, experts, weights, up, down, activation="silu", out_bias=out_bias
    )


def dispatch_and_combine(x, experts, weights, bias):
    routes = jaxact.moe.route(experts, 4)
    return jaxact.moe.combine(jaxact.moe.dispatch(x, routes), routes, weights, bias=bias)


CASES = {
    "labels split otherwise": (
        get_log_probs,
        [((8, 8), P(("a", "b"))), ((8, 4), P()), (INDICES, P("b")), (np.float32(2), P())],
    ),
    "reduced head and temperature": (
        get_log_probs,
        [
            ((8, 8), ROWS), ((8, 4), P(None, "b", reduced={"a"})), (INDICES[:, 0], ROWS),
            (np.float32(2), REDUCED),
        ],
    ),
    "reduced experts with a split hidden axis": (
        run_experts,
        [
            ((8, 8), ROWS), (INDICES, ROWS), ((8, 2), ROWS),
            ((4, 8, 6), P(None, None, "b", reduced={"a"})),
            ((4, 6, 8), P(None, "b", reduced={"a"})), ((4, 8), REDUCED),
        ],
    ),
    "weight reduced along an unused axis": (
        functools.partial(jaxact.act_linear, activation="gelu"),
        [((8, 8), ROWS), ((8, 4), P(reduced={"a", "b"}))],
    ),
    "weight reduced along one of the rows' axes": (
        functools.partial(jaxact.act_linear, activation="gelu"),
        [((8, 8), P(("a", "b"))), ((8, 4), REDUCED)],
    ),
    "adapter with dropout": (
        functools.partial(jaxact.lora_linear, p=0.25, key=3),
        [((8, 8), P("a", "b")), ((8, 4), P("b")), ((8, 2), P("b")), ((2, 4), P())],
    ),
    "grouped matmul over a split axis": (
        jaxact.moe.matmul,
        [((8, 8), COLUMNS), ((2, 8, 4), COLUMNS), (np.int32([3, 4]), P())],
    ),
    "split bias of combine": (
        dispatch_and_combine,
        [((8, 8), P()), (INDICES, P()), ((8, 2), P()), ((4, 8), COLUMNS)],
    ),
}  # fmt: skip
"""A function, and for each argument its value or shape, and its sharding."""


def run_both_passes(function, arrays):
    y, pull = jax.vjp(function, *arrays)
    gradients = zip(pull(y + 1), arrays, strict=True)
    return [y, *(gradient for gradient, array in gradients if array.dtype == np.float32)]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("path", [contextlib.nullcontext, jaxact.portable])
def test_results_equal_those_on_one_device(name, path):
    (function, arguments), mesh = CASES[name], make_mesh("explicit")
    arrays = [normal(a, seed=i) if type(a) is tuple else a for i, (a, _) in enumerate(arguments)]
    specs = [spec for _, spec in arguments]

    def run_sharded(arrays):
        return jax.reshard(run_both_passes(function, jax.reshard(arrays, specs)), P())

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(run_both_passes, static_argnums=0)(function, arrays)
    with jax.set_mesh(mesh), path():
        assert_close(jax.jit(run_sharded)([put(mesh, array) for array in arrays]), expected)
