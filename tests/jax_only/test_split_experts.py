"""`moe.feed_forward` on a mesh, whose axis "a" has 4 devices and "b" has 2."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxact
from tests.support import experts_reference, lowering
from tests.support.frameworks import assert_close, normal
from tests.support.meshes import make_mesh, put, run_and_count_collectives

SHAPES = {
    "x": (8, 3, 16),
    "weights": (8, 3, 2),
    "up": (4, 16, 24),
    "down": (4, 12, 16),
    "bias": (4, 24),
    "out_bias": (4, 16),
}
ARRAYS = {
    name: normal(shape, seed=seed, scale=0.5) for seed, (name, shape) in enumerate(SHAPES.items())
}
EXPERTS = experts_reference.make_expert_indices(24, 2, 5).reshape(8, 3, 2)


def both(arrays, experts, **options):
    options = {"activation": "silu", "packed": "gate_first"} | options
    layer = lambda arrays: jaxact.moe.feed_forward(experts=experts, **arrays, **options)
    y, pull = jax.vjp(layer, arrays)
    return y, *pull(y + 1)


def spread(mesh, tokens, experts):
    return {
        name: put(mesh, array, tokens if name in ("x", "weights") else experts)
        for name, array in ARRAYS.items()
    }


def on_mesh(function, kind, tokens, experts, experts_chosen=EXPERTS):
    mesh = make_mesh(kind)
    arrays = spread(mesh, tokens, experts), put(mesh, experts_chosen, tokens)
    with jax.set_mesh(mesh), lowering.lower_per_shard():
        return mesh, *run_and_count_collectives(function, *arrays)


def on_one_device(function, experts=EXPERTS):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(ARRAYS, experts)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(("tokens", "experts"), [("a", None), (None, "a"), ("a", "b")])
@pytest.mark.costly(2)
def test_neither_tokens_nor_experts_are_gathered(kind, tokens, experts):
    dropping = functools.partial(both, p=0.25, key=3)
    mesh, found, collectives = on_mesh(dropping, kind, tokens, experts)
    assert_close(found, on_one_device(dropping))
    assert set(collectives) == {"all-reduce"}
    for array, axis in ((found[0], tokens), (found[1]["up"], experts)):
        assert array.sharding.is_equivalent_to(jax.NamedSharding(mesh, P(axis)), 3)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_an_axis_that_splits_both_moves_the_tokens(kind):
    mesh, found, _ = on_mesh(both, kind, "a", "a")
    assert_close(found, on_one_device(both))
    assert found[1]["up"].sharding.is_equivalent_to(jax.NamedSharding(mesh, P("a")), 3)


@pytest.mark.parametrize(
    ("kind", "tokens", "experts", "packed", "p"),
    [("explicit", "a", None, None, 0.25), ("auto", None, "a", "interleaved", 0.0)],
)
@pytest.mark.costly(2)
def test_a_split_hidden_axis_is_not_gathered(kind, tokens, experts, packed, p):
    """The second shard starts inside a group of the dropout mask."""
    arrays, mesh = dict(ARRAYS), make_mesh(kind)
    if packed is None:
        arrays["gate"], arrays["up"] = np.split(ARRAYS["up"], 2, -1)
        del arrays["bias"]
    specs = {"x": [tokens], "weights": [tokens], "out_bias": [experts]}
    specs |= dict.fromkeys(("gate", "up"), (experts, None, "b"))
    specs |= dict.fromkeys(("down", "bias"), (experts, "b"))
    function = functools.partial(both, packed=packed, p=p, key=3)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(arrays, EXPERTS)
    sharded = {name: put(mesh, array, *specs[name]) for name, array in arrays.items()}
    with jax.set_mesh(mesh), lowering.lower_per_shard():
        actual, collectives = run_and_count_collectives(
            function, sharded, put(mesh, EXPERTS, tokens)
        )
    assert_close(actual, expected)
    assert set(collectives) == {"all-reduce"}


def test_matrices_split_by_width_leave_the_result_split_by_token():
    mesh = make_mesh("auto")
    arrays = spread(mesh, "a", None) | {"down": put(mesh, ARRAYS["down"], None, None, "a")}
    with jax.set_mesh(mesh), lowering.lower_per_shard():
        (y, gradients), _ = run_and_count_collectives(both, arrays, put(mesh, EXPERTS, "a"))
    assert y.sharding.is_equivalent_to(arrays["x"].sharding, 3)
    assert gradients["down"].sharding.is_equivalent_to(arrays["down"].sharding, 3)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_capacity_is_that_of_one_device(kind):
    """Each device gets 12 of the 48 choices."""
    even = np.arange(48, dtype=np.int32).reshape(8, 3, 2) % 4
    _, found, _ = on_mesh(functools.partial(both, capacity=12), kind, None, "a", even)
    assert_close(found, on_one_device(both, even))


@pytest.mark.filterwarnings("ignore:.*portable path")
@pytest.mark.parametrize("case", ["portable", "mixed", "second derivative"])
def test_a_capacity_is_refused_where_it_would_cut_the_whole_batch(case):
    bounded = functools.partial(both, capacity=12)
    twice = jax.grad(lambda *arrays: bounded(*arrays)[1]["x"].sum())
    function = twice if case == "second derivative" else bounded
    path = jaxact.portable() if case == "portable" else contextlib.nullcontext()
    with path, pytest.raises(ValueError, match="capacity holds for each device"):
        on_mesh(function, "mixed" if case == "mixed" else "auto", None, "b")


@pytest.mark.parametrize(("tokens", "experts", "sums"), [("a", None, 4), (None, "a", 3)])
def test_explicit_axes_add_up_only_what_is_partial(tokens, experts, sums):
    """Split tokens share the four parameters. Split experts share y, x and the routing weights."""
    mesh = make_mesh("explicit")
    with jax.set_mesh(mesh):
        arrays = spread(mesh, tokens, experts), put(mesh, EXPERTS, tokens)
        assert jax.jit(both).lower(*arrays).as_text().count("stablehlo.all_reduce") == sums


def test_a_shard_map_over_the_tokens_alone_can_be_differentiated():
    specs = {name: P("a") if name in ("x", "weights") else P() for name in ARRAYS}
    options = {"activation": "silu", "packed": "gate_first"}
    layer = lambda arrays, experts: jaxact.moe.feed_forward(experts=experts, **arrays, **options)

    def both_passes(arrays, experts):
        mapped = jax.shard_map(layer, in_specs=(specs, P("a")), out_specs=P("a"), axis_names={"a"})
        y, pull = jax.vjp(lambda arrays: mapped(arrays, experts), arrays)
        return y, *pull(y + 1)

    assert_close(on_mesh(both_passes, "explicit", "a", "b")[1], on_one_device(both))


def test_explicit_axes_repeat_no_product():
    mesh = make_mesh("explicit")
    with jax.set_mesh(mesh):
        program = str(jax.make_jaxpr(both)(spread(mesh, "b", "b"), put(mesh, EXPERTS, "b")))
    assert program.count("family='grouped_matmul'") == 2 + 4  # d_h, d_down, out_bias, and the first
    assert "family='feed_forward'" not in program


def test_mixed_axes_warn_and_are_right():
    with pytest.warns(UserWarning, match="portable path"):
        _, found, _ = on_mesh(both, "mixed", "a", "b")
    assert_close(found, on_one_device(both))
