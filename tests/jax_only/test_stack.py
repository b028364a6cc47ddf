"""What a training stack asks of the functions: small programs, export, caches and JAX's modes."""

import contextlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxact
from tests.support import lowering, reference
from tests.support.frameworks import assert_close, normal
from tests.support.meshes import make_mesh, put, run_and_count_collectives
from tests.support.processes import ROOT, run_python

X, BIAS = normal((8, 32)), normal(32, seed=1)
DOCS = " ".join((ROOT / "docs/jax.md").read_text(encoding="utf-8").split())


def fused(x, bias):
    return jaxact.bias_act_dropout(x, bias, "gelu", 0.25, key=5)


def both_passes(x, bias):
    y, pull = jax.vjp(fused, x, bias)
    return y, *pull(x)


def expected(x=X, bias=BIAS):
    return reference.fused(x, bias, None, x, "gelu", 0.25, 5)[:3]


@pytest.mark.parametrize("path", [contextlib.nullcontext, jaxact.portable])
def test_24_layers_lower_to_at_most_three_times_the_lines_of_stock(path):
    def dropout(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    def stock(x, weight, bias, keys):
        return x + dropout(dropout(jax.nn.gelu(x @ weight + bias), keys[0]) @ weight, keys[1])

    def ours(x, weight, bias, keys):
        y = jaxact.bias_act_dropout(x @ weight, bias, "gelu", 0.1, key=keys[0])
        return jaxact.bias_dropout_add(y @ weight, None, x, 0.1, key=keys[1])

    def lines(layer):
        def loss(parameters, x, key):
            for own, keys in zip(parameters, jax.random.split(key, (24, 2)), strict=True):
                x = layer(x, *own, keys)
            return x.sum()

        traced = jax.jit(jax.grad(loss)).trace([(X.T @ X, BIAS)] * 24, X, jax.random.key(0))
        return traced.lower(lowering_platforms=("cpu",)).as_text().count("\n")

    with path():
        assert lines(ours) <= 3 * lines(stock)


@pytest.mark.optimised
def test_portable_dropout_takes_one_philox_call_for_eight_elements():
    """Even once XLA has fused it: no loop that multiplies words writes more than one a group."""
    x = jax.device_put(normal((64, 256)), jax.devices("cpu")[0])
    text = jax.jit(both_passes).lower(x, x[0]).compile().as_text()
    loops = [body for body in text.split("\n\n") if re.search(r"= u32\S* multiply\(", body)]
    assert loops
    for loop in loops:
        shape = re.search(r"ROOT \S+ = \w+\[([\d,]*)\]", loop)[1]
        assert math.prod(map(int, filter(None, shape.split(",")))) <= x.size // 8


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("width", [32, 20])
def test_xla_partitions_the_portable_path(kind, width):
    mesh, x, bias = make_mesh(kind), X[:, :width], BIAS[:width]
    with jax.set_mesh(mesh):
        results, collectives = run_and_count_collectives(
            both_passes, put(mesh, x, "a", "b"), put(mesh, bias, "b")
        )
    assert_close(results, expected(x, bias))
    if width % 16 == 0:
        assert collectives == {"all-reduce": 1}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("rule", [contextlib.nullcontext, lowering.lower_per_shard])
def test_lowering_on_an_abstract_mesh(kind, rule):
    mesh = AbstractMesh((8, 4), ("a", "b"), (kind,) * 2)
    x = jax.ShapeDtypeStruct(X.shape, "f4", sharding=NamedSharding(mesh, P("a", "b")))
    with rule(), jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(both_passes).trace(x, BIAS).lower(lowering_platforms=("cpu",)).as_text()
    assert "num_partitions = 32" in text
    is_custom = rule is lowering.lower_per_shard and kind == AxisType.Auto
    assert ("CustomSPMDPartitioning" in text) == is_custom


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_kernels_lower_on_an_abstract_mesh(kind):
    mesh = AbstractMesh((8, 4), ("a", "b"), (kind,) * 2)
    x = jax.ShapeDtypeStruct(X.shape, "f4", sharding=NamedSharding(mesh, P("a", "b")))
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(both_passes).trace(x, BIAS).lower(lowering_platforms=("cuda",)).as_text()
    assert ("CustomSPMDPartitioning" if kind == AxisType.Auto else "triton_kernel_call") in text


@pytest.mark.cuda
def test_a_scan_that_stacks_and_uses_a_result_runs_its_kernel_once():
    def run_layer(x, weight):
        y = jaxact.gelu(x @ weight)
        return y, y

    run_layers = jax.jit(lambda x, weights: jax.lax.scan(run_layer, x, weights))
    text = run_layers.lower(normal((64, 256)), normal((3, 256, 256))).compile().as_text()
    assert text.count('custom_call_target="triton_kernel_call') == 1


def test_a_mesh_that_no_type_names_is_still_split():
    mesh = make_mesh("auto")
    function = jax.jit(lambda x: fused(x, BIAS), in_shardings=NamedSharding(mesh, P("a", "b")))
    with lowering.lower_per_shard():
        compiled = function.lower(X).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(X), expected()[0])


def test_export_with_a_symbolic_batch():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 32"), "f4")

    def export(*platforms):
        return jax.export.export(jax.jit(both_passes), platforms=platforms)(x, BIAS)

    with pytest.raises(ValueError, match=r"symbolic shape \(batch, 32\).*jaxact.portable"):
        export("cuda")
    with jaxact.portable():
        anywhere = export("cpu", "cuda")
    with jax.default_device(jax.devices("cpu")[0]):
        for exported in (anywhere, export("cpu")):
            assert_close(exported.call(X, BIAS), expected())


@pytest.mark.slow
def test_a_second_process_hits_the_compilation_cache(tmp_path):
    script = f"""
        import jax, numpy, jaxact
        from tests.support import lowering, meshes
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        x = meshes.put(meshes.make_mesh("auto"), numpy.ones((8, 16), "f4"), "a", "b")
        def plain(x): return jaxact.gelu(x)
        def per_shard(x): return jaxact.gelu(x)
        jax.jit(plain)(x)
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
        with lowering.lower_per_shard():
            print(numpy.asarray(jax.jit(per_shard)(x)).mean().round(4))
    """
    for _ in range(2):
        assert float(run_python("-c", script, JAX_PLATFORMS="cpu")) == pytest.approx(0.8413)
    entries = sorted(path.name.split("-")[0] for path in tmp_path.glob("jit_p*-cache"))
    assert entries == ["jit_per_shard", "jit_plain"]
    assert "jax_remove_custom_partitioning_ptr_from_cache_key" in DOCS


def test_weak_types_give_way():
    half, weak = jnp.ones((2, 4), jnp.bfloat16), jnp.full((2, 4), 1.0)

    def results():
        return [
            jaxact.silu(1.0) * half,
            jaxact.dropout(weak, 0.0) * half,
            jaxact.rms_norm(weak, eps=0) * half,
            jaxact.swiglu(weak, half),
            jaxact.act_linear(weak, half.T, activation="relu"),
            jaxact.bias_dropout_add(half, None, weak, key=0),
            *jaxact.add_rms_norm(half, weak, eps=0),
        ]

    assert [result.dtype for result in jax.eval_shape(results)] == [jnp.bfloat16] * 8
    assert (jaxact.silu(np.float32(1)) * half).dtype == jnp.float32
    assert_close(jax.grad(lambda x: jaxact.silu(x) * 2)(0.0), 1.0)


def test_strict_promotion():
    def loss(x, weight, bias):
        y = jaxact.act_linear(x, weight, activation="gelu", bias=bias, out_bias=bias, p=0.5, key=0)
        return jaxact.dropout(y, key=jaxact.fold_in(0, 1), broadcast_dims=(0,)).sum()

    half = jnp.asarray(X, jnp.bfloat16)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(jax.grad(loss)).lower(half, half.T @ half, BIAS)
    assert lowered.out_info.shape == X.shape


def test_act_linear_computes_only_the_wanted_gradient():
    loss = lambda x: jaxact.act_linear(x, X.T, activation="gelu", bias=BIAS).sum()
    program = str(jax.make_jaxpr(jax.grad(loss))(X))
    assert program.count("backward=True") == 1
    assert "results=(('d_x', 'float32'),), backward=True" in program


def test_the_docs_quote_the_refusal_of_forward_mode():
    with pytest.raises(TypeError) as refusal:
        jax.jvp(jaxact.gelu, (X,), (X,))
    assert str(refusal.value) in DOCS


def test_the_docs_warn_that_jit_truncates_a_wide_integer_key():
    key, mask = 2**40 + 7, jax.jit(lambda key: jaxact.dropout_mask((4, 8), 0.5, key))
    np.testing.assert_array_equal(mask(np.int64(key)), reference.mask((4, 8), 0.5, 7))
    words = np.array(divmod(key, 2**32), np.uint32)
    np.testing.assert_array_equal(mask(words), reference.mask((4, 8), 0.5, key))
    assert "np.array(divmod(seed, 2**32), np.uint32)" in DOCS
