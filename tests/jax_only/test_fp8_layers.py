"""fp8 in Flax layers and on meshes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jaxact
from tests.support import fp8_reference as reference
from tests.support import lowering
from tests.support.frameworks import assert_close, assert_same_bits, normal
from tests.support.meshes import make_mesh, put, run_and_count_collectives

BF16 = {"dtype": jnp.bfloat16, "dot_general": jaxact.fp8_dot_general}


def expected(x, kernel):
    """For matrices."""
    return reference.matmul(np.asarray(x), np.asarray(kernel.astype(x.dtype)).T)[0]


def test_linen_layers_keep_their_parameters(jx):
    x = jx.array(normal((2, 8, 4, 16), "bfloat16"))
    for kind, options, inner in [
        (linen.Dense, {"features": 32}, 16),
        (linen.DenseGeneral, {"features": (2, 16), "axis": (-2, -1)}, 64),
    ]:
        parameters = kind(**options).init(jax.random.key(0), x)
        assert_same_bits(kind(**options, **BF16).init(jax.random.key(0), x), parameters)
        y = jax.jit(kind(**options, **BF16).apply)(parameters, x)
        assert y.shape == kind(**options).apply(parameters, x).shape
        kernel = parameters["params"]["kernel"].reshape(inner, 32)
        assert_close(y.reshape(-1, 32), expected(x.reshape(-1, inner), kernel), 2**-7)


def test_nnx_linear_trains_float32_parameters(jx):
    x, layer = jx.array(normal((16, 32), "bfloat16")), nnx.Linear(32, 48, **BF16, rngs=nnx.Rngs(0))
    d_y = jx.array(normal((16, 48), "bfloat16", 1))
    gradient = nnx.jit(nnx.grad(lambda layer: (layer(x) * d_y).sum()))(layer).kernel[...]
    assert gradient.dtype == jnp.float32
    assert_close(gradient, expected(x.T, d_y), 2**-7)


def test_batch_axes_and_summed_axes_may_lie_anywhere(jx_all):
    lhs, rhs = normal((5, 3, 2, 4), "bfloat16"), normal((4, 2, 6, 5), "bfloat16", 1)
    numbers = ((3, 0), (0, 3)), ((2,), (1,))
    y = jax.jit(jaxact.fp8_dot_general, static_argnums=2)(lhs, rhs, numbers)
    rows, kernels = np.einsum("aibc->bica", lhs), np.einsum("cbja->bcaj", rhs)
    pairs = zip(rows.reshape(2, 3, 20), kernels.reshape(2, 20, 6), strict=True)
    assert_close(y, np.stack([expected(*pair) for pair in pairs]), 2**-7)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "highest"}, ValueError, "precision is highest"),
        ({"preferred_element_type": "float32"}, ValueError, "must be None or .* bfloat16"),
        ({"dimension_numbers": (((0,), (0,)), ((), ()))}, TypeError, "contracting dimensions"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, error, message):
    options = {"dimension_numbers": (((1,), (0,)), ((), ())), **options}
    with pytest.raises(error, match=message):
        jaxact.fp8_dot_general(normal((4, 8), "bfloat16"), normal((8, 2), "bfloat16"), **options)


@pytest.mark.cuda
def test_layers_that_read_one_input_share_its_cast():
    def loss(kernels, x):
        numbers = ((2,), (0,)), ((), ())
        q, k, v = (jaxact.fp8_dot_general(x, kernel, numbers) for kernel in kernels)
        return (q * k * v).sum()

    kernels, x = [jnp.ones((256, 512), jnp.bfloat16)] * 3, jnp.ones((4, 32, 256), jnp.bfloat16)
    program = jax.jit(jax.grad(loss)).lower(kernels, x).compile().as_text()
    casts_of_x = r"= \(f8e4m3fn\[4,32,256]\S* f8e4m3fn\[256,4,32]\S* custom-call\("
    assert len(re.findall(casts_of_x, program)) == 1


def both_passes(x, weight, bias, d_y):
    y, pull = jax.vjp(jaxact.fp8_linear, x, weight, bias)
    return y, *pull(d_y)


LAYOUTS = {
    "data and sequence": (("a", "b", None), (None, None), ("a", "b", None)),
    "fsdp and columns": (("a", None, None), ("a", "b"), ("a", None, "b")),
    "fsdp and the sum": (("a", None, "b"), ("b", "a"), ("a", None, None)),
}
"""The splits of `x`, the weight and the result."""


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("by_shard", [False, True])
def test_a_mesh_changes_no_scale(layout, kind, by_shard):
    """In float32, where a scale of a single shard's own would show among the small values."""
    shapes = (4, 2, 16), (16, 32), (32,), (4, 2, 32)
    arrays = [normal(shape, seed=i) ** 7 for i, shape in enumerate(shapes)]
    mesh, (*specs, result) = make_mesh(kind), LAYOUTS[layout]
    spread = [put(mesh, a, *spec) for a, spec in zip(arrays, [*specs, (), result], strict=True)]
    with jax.default_device(jax.devices("cpu")[0]):
        whole = jax.jit(both_passes)(*arrays)
    with jax.set_mesh(mesh), lowering.lower_per_shard() if by_shard else jaxact.portable():
        found, collectives = run_and_count_collectives(both_passes, *spread)
    for own, other in zip(found, whole, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-3)
    if kind == "explicit":
        assert [a.sharding.spec for a in found[:3]] == [P(*spec) for spec in (result, *specs)]
    if layout == "data and sequence":
        assert set(collectives) == {"all-reduce"}
        assert found[0].sharding.is_equivalent_to(spread[-1].sharding, 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_products_take_explicit_axes_too(layout):
    shapes, (*specs, result) = [(4, 64, 256), (256, 256), (256,), (4, 64, 256)], LAYOUTS[layout]
    mesh, pairs = make_mesh("explicit"), zip(shapes, [*specs, (), result], strict=True)
    spread = [put(mesh, np.ones(shape, jnp.bfloat16), *spec) for shape, spec in pairs]
    with jax.set_mesh(mesh):
        y, d_x, d_weight, _ = jax.jit(both_passes)(*spread)
    assert [np.unique(np.asarray(a)).tolist() for a in (y, d_x, d_weight)] == [[256]] * 3


def test_inside_shard_map_each_device_casts_its_own_tokens():
    mesh, x, weight = make_mesh("explicit"), normal((8, 16)), normal((16, 32), seed=1)
    layer = jax.shard_map(jaxact.fp8_linear, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    with jax.set_mesh(mesh), lowering.lower_per_shard():
        gradient = jax.jit(jax.grad(lambda w, x: layer(x, w).sum()))(weight, put(mesh, x, "a"))
    parts = [expected(own.T, np.ones((2, 32))) for own in np.split(x, 4)]
    assert_close(gradient, functools.reduce(np.add, parts))
