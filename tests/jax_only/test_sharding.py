"""Meshes of 8 CPU devices, through the same batching and partitioning rules that CUDA uses."""

import collections
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxact
from tests.support import lowering, reference
from tests.support.frameworks import assert_close, normal
from tests.support.meshes import AXIS_TYPES, make_mesh, put, run_and_count_collectives
from tests.support.processes import run_python

both_kinds = pytest.mark.parametrize("kind", ["auto", "explicit"])
DROP = {"p": 0.25, "key": 5}


@pytest.fixture(autouse=True)
def _as_on_cuda():
    with lowering.lower_per_shard():
        yield


def with_gradients(function):
    def both(dy, *arrays):
        y, pull = jax.vjp(function, *arrays)
        return y, *pull(dy)

    return both


def fused(x, bias, residual, **options):
    return jaxact.bias_act_dropout(x, bias, "gelu", residual=residual, **DROP, **options)


def fused_case(shape, **options):
    dy, x, residual, bias = *(normal(shape, seed=i) for i in range(3)), normal(shape[-1], seed=3)
    return (dy, x, bias, residual), reference.fused(
        x, bias, residual, dy, "gelu", **DROP, **options
    )


# The interpreter runs as a callback, which `custom_partitioning` cannot hold.
@pytest.mark.parametrize(
    ("jx_cpu", "kind"),
    [
        ("jax-portable", "auto"),
        ("jax-portable", "explicit"),
        pytest.param("jax-interpreter", "explicit", marks=pytest.mark.slow),
    ],
    indirect=["jx_cpu"],
)
@pytest.mark.parametrize(
    ("shape", "spec", "reductions"),
    [
        ((8, 6, 16), ("a", None, None), 1),
        ((3, 8, 16), (None, "a", None), 1),
        ((3, 5, 64), (None, None, "a"), 0),
        ((8, 6, 16), ("a", "b", None), 1),
        ((8, 3, 16), ("a", None, "b"), 1),
        ((3, 16, 9), (None, ("a", "b"), None), 1),
        ((2, 3, 20), ("b", None, "a"), 1),  # feature shards that split Philox groups
        ((3, 5, 7), (None, None, None), 0),
    ],
    ids=str,
)
@pytest.mark.sampled(jax=2, interpreter=3)
@pytest.mark.costly(2)
def test_even_shards(jx_cpu, kind, shape, spec, reductions):
    mesh, (arrays, expected) = make_mesh(kind), fused_case(shape)
    arrays = [put(mesh, array, *spec[-array.ndim :]) for array in arrays]
    with jax.set_mesh(mesh):
        results, collectives = run_and_count_collectives(with_gradients(fused), *arrays)
    assert_close(results, expected)
    np.testing.assert_array_equal(np.asarray(results[1]) != 0, reference.mask(shape, **DROP))
    assert collectives == collections.Counter({"all-reduce": reductions})
    assert results[0].sharding.is_equivalent_to(arrays[1].sharding, 3)


@pytest.mark.parametrize("kind", AXIS_TYPES)
@pytest.mark.parametrize(
    "how", ["no mesh in context", "eager", "portable", "mismatched", "broadcast"]
)
@pytest.mark.slow
@pytest.mark.sampled(cpu=3)
def test_other_ways_to_call(kind, how):
    options = {"broadcast_dims": (0,)} if how == "broadcast" else {}
    mesh, (arrays, expected) = make_mesh(kind), fused_case((8, 4, 20), **options)
    specs = [
        ("a", None, "b"),
        ("a", None, "b"),
        (),
        (None, "a") if how == "mismatched" else ("a", None, "b"),
    ]
    arrays = [put(mesh, array, *spec) for array, spec in zip(arrays, specs, strict=True)]
    function = with_gradients(lambda *arrays: fused(*arrays, **options))
    if how == "no mesh in context":
        results = jax.jit(function)(*arrays)
    elif how == "portable":
        with jax.set_mesh(mesh), jaxact.portable():
            results = jax.jit(function)(*arrays)
    else:
        with jax.set_mesh(mesh):
            results = (function if how == "eager" else jax.jit(function))(*arrays)
    assert_close(results, expected)


@pytest.mark.parametrize(
    ("shape", "spec"), [((7, 16), ("a", None)), ((8, 13), ("a", "b"))], ids=str
)
def test_uneven_shards(shape, spec):
    mesh, (arrays, expected) = make_mesh("auto"), fused_case(shape)

    def constrained(x, bias, residual):
        return fused(jax.lax.with_sharding_constraint(x, P(*spec)), bias, residual)

    def function(dy, *arrays):  # padding that is not zero would show in the bias gradient
        return with_gradients(constrained)(
            jax.lax.with_sharding_constraint(dy, P(*spec)) + 1, *arrays
        )

    with jax.set_mesh(mesh):
        assert_close(jax.jit(function)(arrays[0] - 1, *arrays[1:]), expected)


@both_kinds
@pytest.mark.parametrize("layout", [None, *reference.LAYOUTS])
@pytest.mark.parametrize("width", [16, 3])
@pytest.mark.slow
@pytest.mark.sampled(cpu=3)
@pytest.mark.costly(2)
def test_gated(kind, layout, width):
    mesh = make_mesh(kind)
    dy, gate, up = (normal((8, width), seed=i) for i in range(3))
    biases = normal(width, seed=3), normal(width, seed=4)
    y, d_gate, d_up, sums = reference.gated(gate, up, biases, dy, "silu", **DROP)
    if layout:
        arrays = reference.pack(layout, gate, up), None, reference.pack(layout, *biases)
        expected = y, reference.pack(layout, d_gate, d_up), reference.pack(layout, *sums)
    else:
        arrays, expected = (gate, up, biases), (y, d_gate, d_up, sums)

    def spread(array, rows=("a",)):
        features = [None if size % 2 else "b" for size in array.shape[len(rows) :]]
        if len(features) == 2 and features[1]:
            features[0] = None
        return put(mesh, array, *rows, *features)

    x, other, bias = (
        *jax.tree.map(spread, arrays[:2]),
        jax.tree.map(lambda b: spread(b, ()), arrays[2]),
    )

    def function(dy, *arrays):
        y, pull = jax.vjp(
            lambda x, u, b: jaxact.swiglu(x, u, packed=layout, bias=b, **DROP), *arrays
        )
        return y, *pull(dy + 0 * y)

    with jax.set_mesh(mesh):
        results, collectives = run_and_count_collectives(function, dy, x, other, bias)
    assert_close(results, expected)
    if width == 16 and layout not in ("gate_first", "gate_last"):
        assert collectives == {"all-reduce": 1}


@pytest.mark.parametrize("manual", [{"a", "b"}, {"a"}], ids=["whole mesh", "one axis"])
@both_kinds
@pytest.mark.sampled(cpu=2)
def test_shard_map(kind, manual):
    mesh = make_mesh(kind)
    dy, x, bias = normal((8, 16)), normal((8, 16), seed=1), normal(16, seed=2)

    def per_shard(x, bias):  # positions are local here, so each shard needs a key of its own
        key = jaxact.fold_in(5, jax.lax.axis_index("a"))
        return jaxact.bias_act_dropout(x, bias, "gelu", 0.25, key=key)

    function = jax.shard_map(
        per_shard, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"), axis_names=manual
    )
    with jax.set_mesh(mesh):
        results, collectives = run_and_count_collectives(
            with_gradients(function), put(mesh, dy, "a"), put(mesh, x, "a"), put(mesh, bias)
        )
    keys = [np.asarray(jax.random.fold_in(jax.random.PRNGKey(5), i)) for i in range(4)]
    shards = zip(np.split(x, 4), np.split(dy, 4), keys, strict=True)
    y, dx, sums, _ = zip(
        *(reference.fused(x, bias, None, dy, "gelu", 0.25, k) for x, dy, k in shards), strict=True
    )
    assert_close(results, (np.concatenate(y), np.concatenate(dx), sum(sums)))
    assert collectives == {"all-reduce": 1}


@pytest.mark.parametrize("kind", AXIS_TYPES)
@pytest.mark.parametrize("spec", [("a", "b", None), (None, "a", "b")], ids=str)
@pytest.mark.sampled(cpu=2)
def test_vmap_scan_and_checkpoint_on_a_mesh(kind, spec):
    mesh = make_mesh(kind)
    dy, x, bias = normal((4, 8, 16)), normal((4, 8, 16), seed=1), normal(16, seed=2)

    def function(x, bias):
        layer = jax.checkpoint(jax.vmap(lambda x: fused(x, bias, None)))
        return jax.lax.scan(lambda x, _: (layer(x), None), x, length=1)[0]

    with jax.set_mesh(mesh):
        arrays = put(mesh, dy, *spec), put(mesh, x, *spec), put(mesh, bias, spec[-1])
        results, collectives = run_and_count_collectives(with_gradients(function), *arrays)
    y, dx, sums, _ = zip(
        *(reference.fused(x[i], bias, None, dy[i], "gelu", **DROP) for i in range(4)), strict=True
    )
    assert_close(results, (np.stack(y), np.stack(dx), sum(sums)))
    assert set(collectives) == {"all-reduce"}


@both_kinds
def test_second_derivative_on_a_mesh(kind):
    mesh, x = make_mesh(kind), normal((8, 20))
    slope = jax.grad(lambda x: jaxact.bias_act_dropout(x, None, "squared_relu", 0.5, key=5).sum())
    with jax.set_mesh(mesh):
        got = jax.jit(jax.grad(lambda x: slope(x).sum()))(put(mesh, x, "a", "b"))
    assert_close(got, 4.0 * (x > 0) * reference.mask(x.shape, 0.5, 5))


@pytest.mark.parametrize("kind", [*AXIS_TYPES, "shard_map"])
def test_act_linear_with_tensor_parallelism(kind):
    mesh = make_mesh("explicit" if kind == "shard_map" else kind)
    d_out, x, weight, bias = (
        normal(s, seed=i) for i, s in enumerate([(8, 6), (8, 32), (32, 6), 32])
    )
    drop = {} if kind == "shard_map" else DROP
    function = lambda x, w, b: jaxact.act_linear(x, w, activation="gelu", bias=b, **drop)
    specs = P("a", "b"), P("b"), P("b")
    if kind == "shard_map":
        function = jax.shard_map(
            lambda *a, f=function: jax.lax.psum(f(*a), "b"),
            mesh=mesh,
            in_specs=specs,
            out_specs=P("a"),
        )
    arrays = [
        put(mesh, a, *s) for a, s in zip((d_out, x, weight, bias), (P("a"), *specs), strict=True)
    ]
    with jax.set_mesh(mesh):
        results, collectives = run_and_count_collectives(with_gradients(function), *arrays)
    y, dx, d_bias, _ = reference.fused(x, bias, None, d_out @ weight.T, "gelu", **drop)
    assert_close(results, (y @ weight, dx, y.T @ d_out, d_bias))
    assert set(collectives) == {"all-reduce"}


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.long
def test_a_mocked_gpu_mesh_gets_per_shard_kernels(kind):
    script = f"""
        import jax, jaxact, numpy
        from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P
        jax.config.update("jax_mock_gpu_topology", "4x1x1")
        mesh = Mesh(numpy.reshape(jax.devices(), (2, 2)), ("a", "b"), (AxisType.{kind},) * 2)
        def array(shape, *spec):
            return jax.ShapeDtypeStruct(shape, "bfloat16", sharding=NamedSharding(mesh, P(*spec)))
        x, bias = array((8, 60, 512), "a", None, "b"), array((512,), "b")
        def both(x, bias, dy):
            function = lambda x, bias: jaxact.bias_act_dropout(x, bias, "gelu", 0.1, key=1)
            y, pull = jax.vjp(function, x, bias)
            return y, pull(dy)
        with jax.set_mesh(mesh):
            print(jax.jit(both).lower(x, bias, x).compile().as_text())
    """
    text = run_python(
        "-c",
        script,
        timeout=120,
        XLA_FLAGS="--xla_gpu_shard_autotuning=false",
        JAX_PLATFORMS="cuda",
    )
    calls = [line for line in text.splitlines() if 'custom_call_target="triton_kernel_call' in line]
    assert len(calls) == 3
    assert sum("bf16[4,60,256]" in line for line in calls) == 2, [line[:300] for line in calls]
    assert "all-gather" not in text
    assert len(re.findall(r" all-reduce(?:-start)?\(", text)) == 1


def test_a_split_stream_can_be_the_carry_of_a_scan():
    def layer(h, weight):
        y, h = jaxact.add_rms_norm(h, h, weight, eps=1e-6)
        return h + jaxact.rope(y, weight, weight, pairs="halves"), None

    mesh, x, weights = make_mesh("explicit"), normal((8, 64)), normal((2, 64), seed=1)
    scanned = jax.jit(lambda x, weights: jax.lax.scan(layer, x, weights)[0])
    expected = scanned(x, weights)
    with jax.set_mesh(mesh):
        found = scanned(put(mesh, x, "a", "b"), put(mesh, weights))
    assert jax.typeof(found).sharding.spec == P("a", "b")
    assert_close(found, expected)


def test_a_mesh_on_which_no_kernel_can_run_gets_a_warning():
    mesh, options = make_mesh("auto"), {"in_specs": P("a"), "out_specs": P("a")}
    partly_manual = jax.jit(jax.shard_map(jaxact.gelu, mesh=mesh, axis_names={"a"}, **options))
    with lowering.lower_per_shard(), pytest.warns(UserWarning, match=r"portable path.*\['b'\]"):
        partly_manual.lower(put(mesh, normal((8, 8)), "a"))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_result_is_split_like_an_input_that_was_gathered(kind):
    mesh, table = make_mesh(kind), np.ones((8, 32), np.float32)
    x = put(mesh, table, "a", "b")
    for function in (
        lambda x: jaxact.rms_norm(x, table[0], eps=1e-6),
        lambda x: jaxact.rope(x, table, table, pairs="halves"),
    ):
        with jax.set_mesh(mesh), lowering.lower_per_shard():
            assert jax.jit(function)(x).sharding.is_equivalent_to(x.sharding, 2)
