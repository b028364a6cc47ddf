"""JAX's transforms and meshes."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxact
from tests.contract.cases import MAPPED, cases_where, dot, every_case, every_smooth_case, passes
from tests.support import lowering
from tests.support.frameworks import assert_close
from tests.support.meshes import make_mesh, put, run_and_count_collectives

KEY = np.array([0, 7], np.uint32)


@every_case
@pytest.mark.quick
@pytest.mark.costly(2)
def test_all_transforms_at_once(jx, case):
    def nested(arrays, key):
        mapped = jax.vmap(lambda x: case.in_jax(arrays | {"x": x}, key))
        step = jax.checkpoint(lambda carry, x: (carry, mapped(x)))
        return tuple(y[0, 0] for y in jax.lax.scan(step, None, arrays["x"][None, None])[1])

    def both(function):
        return jax.jit(functools.partial(passes, function))(case.arrays(jx), KEY)

    assert_close(both(nested), both(case.in_jax), case.tolerance)


@every_case
@pytest.mark.parametrize("mapped", MAPPED)
@pytest.mark.sampled(jax=7, interpreter=4, cuda=3)
def test_vmap_equals_a_loop(jx_all, case, mapped):
    batched = case.arrays(jx_all, batch=(2,)) | {"key": jax.random.split(KEY)}
    names = {"all": list(batched), "last": list(case.axes)[-1:]}.get(mapped, [mapped])
    axes = {name: int(mapped != "all") if name in names else None for name in batched}

    @jax.jit
    def one(arrays):
        return passes(case.in_jax, {name: arrays[name] for name in case.axes}, arrays["key"])

    given = {
        n: a[0] if axes[n] is None else jnp.moveaxis(a, 0, axes[n]) for n, a in batched.items()
    }
    loop = [one({n: a[i if n in names else 0] for n, a in batched.items()}) for i in range(2)]
    expected = jax.tree.map(lambda *parts: np.stack(parts), *loop)
    found = jax.jit(jax.vmap(one, (axes,)))(given)
    close = functools.partial(assert_close, tolerance=case.tolerance)
    (case.assert_alike if jx_all.kernels else close)(found, expected)


@every_smooth_case
@pytest.mark.sampled(cpu=2)
def test_second_derivatives_against_finite_differences(jx, case):
    arrays = case.numpy()
    along = jax.tree.map(lambda array: array[::-1], arrays)
    gradient = jax.jit(jax.grad(lambda arrays: dot(*[case.in_jax(arrays, KEY)] * 2)))

    @jax.jit  # one program, so that XLA compiles the first derivatives only once
    def compute_second_derivatives(arrays):
        forward = jax.jvp(gradient, (arrays,), (along,))[1]
        return forward, jax.grad(lambda arrays: dot(gradient(arrays), along))(arrays)

    forward, reverse = compute_second_derivatives(arrays)
    with jax.enable_x64():
        moved = lambda step: jax.tree.map(lambda a, d: a + step * d.astype("f8"), arrays, along)
        ends = gradient(moved(1e-6)), gradient(moved(-1e-6))
        expected = jax.tree.map(lambda a, b: np.asarray(a - b) / 2e-6, *ends)
    assert_close((forward, reverse), (expected, expected), 1e-4)


@every_smooth_case
@pytest.mark.costly(2)
def test_forward_mode_under_portable(jx, case):
    arrays, jitted = case.arrays(jx), jax.jit(case.in_jax)
    found = passes(jitted, arrays, KEY)
    with jaxact.portable():
        results, tangents = jax.jvp(lambda arrays: jitted(arrays, KEY), (arrays,), (arrays,))
    expected = dot({name: found[f"d_{name}"] for name in arrays}, arrays)
    incoming = [result + 1 for result in results]
    assert_close((results[0], dot(tangents, incoming)), (found["y0"], expected))


TRANSFORMS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "vmap": lambda f: lambda arrays: [
        y[0] for y in jax.vmap(lambda x: f(arrays | {"x": x}), 1)(arrays["x"][:, None])
    ],
    "scan": lambda f: lambda arrays: [
        y[0] for y in jax.lax.scan(lambda _, __: (None, f(arrays)), None, length=1)[1]
    ],
}  # fmt: skip


@every_case
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.sampled(cpu=4)
@pytest.mark.slow
@pytest.mark.costly(3)
def test_a_gradient_does_not_depend_on_those_that_were_wanted_before(case, transform):
    """JAX keeps the residuals' structure of the rule that it traced last, whatever it runs."""
    arrays, plain = case.numpy((2, 5)), lambda arrays: case.in_jax(arrays, KEY)
    transformed = TRANSFORMS[transform](plain)

    def both(function, wanted=None):
        return passes(lambda arrays, _: tuple(function(arrays)), arrays, None, wanted)

    expected = jax.jit(lambda: both(plain))()
    for function, name in itertools.product((transformed, plain), case.axes):
        jax.eval_shape(functools.partial(both, function, [name]))
    for wanted in (None, ["x"], list(case.axes)[-1:]):
        found = jax.jit(functools.partial(both, jax.checkpoint(transformed), wanted))()
        assert_close(found, {name: expected[name] for name in found}, case.tolerance)


@every_case
def test_strict_rank_promotion(case):
    with jax.numpy_rank_promotion("raise"), jaxact.portable():
        assert jax.eval_shape(functools.partial(passes, case.in_jax), case.numpy(), KEY)


@cases_where(lambda case: case.is_smooth and not case.is_loss)
def test_only_the_wanted_gradient_is_computed(case):
    program = jax.make_jaxpr(functools.partial(passes, case.in_jax, wanted=["x"]))
    results = re.findall(r"results=(\(.*?\)), backward=True", str(program(case.numpy(), KEY)))
    assert results == ["(('d_x', 'float32'),)"] * case.passes_back_to_x


@every_case
@pytest.mark.costly(8)
def test_a_reduced_parameter_gets_an_unreduced_gradient(case):
    mesh, arrays = make_mesh("explicit"), case.numpy((4, 2), 16)
    parameters = [name for name, axes in case.axes.items() if not axes.startswith("...")]
    both = jax.jit(functools.partial(passes, case.in_jax, key=KEY))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = both(arrays)
    with jax.set_mesh(mesh), lowering.lower_per_shard():
        sharded = {n: put(mesh, a, None if n in parameters else "a") for n, a in arrays.items()}
        sharded |= {name: jax.reshard(sharded[name], P(reduced={"a"})) for name in parameters}
        compiled = both.lower(sharded).compile()
        actual = compiled(sharded)
        for name in parameters:
            assert jax.typeof(actual[f"d_{name}"]).sharding.spec.unreduced == {"a"}
            actual[f"d_{name}"] = jax.reshard(actual[f"d_{name}"], P())
    assert_close(actual, expected, case.tolerance)
    # A loss is a scalar. Only act_linear, for its bias, sums a parameter's gradient at once.
    summed = "".join(re.findall(r"= (.*) all-reduce\(", compiled.as_text()))
    if not case.mixes_rows:
        assert re.findall(r"\[([\d,]+)]", summed) == ["16"] * (case.family == "act_linear")


@every_smooth_case
@pytest.mark.parametrize(
    ("kind", "spec"),
    [("auto", ("a", "b", None)), ("auto", ("a", None, "b")), ("explicit", ("a", None, "b"))],
    ids=str,
)
@pytest.mark.sampled(cpu=3)
def test_a_mesh_changes_nothing(case, kind, spec):
    mesh, arrays = make_mesh(kind), case.numpy((4, 2), 16)
    both = functools.partial(passes, case.in_jax, key=KEY)
    specs = {"...": spec, "last": (spec[1], None)}
    spread = {
        name: put(mesh, array, *specs.get(case.axes[name].split()[0], ())[: array.ndim])
        for name, array in arrays.items()
    }
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(both)(arrays)
    with jax.set_mesh(mesh), lowering.lower_per_shard():
        found, collectives = run_and_count_collectives(both, spread)
    assert_close(found, expected)
    own = (*spec[:-1], None) if case.sums_columns else spec[: found["y0"].ndim]
    if kind == "explicit" and "all" not in case.inexact:
        assert jax.typeof(found["y0"]).sharding.spec == P(*own)
    if spec[-1] is None and not case.mixes_rows:
        assert set(collectives) == {"all-reduce"}
        assert found["y0"].sharding.is_equivalent_to(jax.NamedSharding(mesh, P(*own)), len(own))
