"""The losses on a mesh. A vocabulary that is split stays split."""

import contextlib
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxact
from tests.support import lowering
from tests.support.chunks import limit_chunk_bytes
from tests.support.frameworks import assert_close, normal
from tests.support.meshes import make_mesh, put

CLASSES = 88
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "ignore_index": 2}
LOSSES = {
    "logits": lambda a, labels: [jaxact.cross_entropy(a["logits"], labels, **OPTIONS)],
    "mean": lambda a, labels: [
        jaxact.linear_cross_entropy(a["x"], a["weight"], labels, a["bias"], **OPTIONS)
    ],
    "log_probs": lambda a, labels: jaxact.linear_log_probs(
        a["x"], a["weight"], labels, a["bias"], entropy=True, ignore_index=2
    ),
    "several": lambda a, labels: jaxact.linear_log_probs(
        a["x"], a["weight"], labels[..., None] + np.int32([0, 9, 0]), a["bias"],
        temperature=a["temperature"], entropy=True, ignore_index=2,
    ),
}  # fmt: skip
PATHS = {
    "kernels": lowering.lower_per_shard,
    "default": contextlib.nullcontext,
    "portable": jaxact.portable,
}


def inputs(name):
    """The last quarter of the classes is masked, which is a whole shard or two."""
    shapes = {"x": (4, 6, 16), "weight": (16, CLASSES), "bias": CLASSES, "logits": (4, 6, CLASSES)}
    arrays = {
        name: normal(shape, seed=i, scale=0.5) for i, (name, shape) in enumerate(shapes.items())
    }
    arrays["bias"][66:] = arrays["logits"][..., 66:] = -np.inf
    arrays = {n: array for n, array in arrays.items() if (n == "logits") == (name == "logits")}
    arrays |= {"temperature": np.float32(2)} if name == "several" else {}
    return arrays, np.arange(24, dtype=np.int32).reshape(4, 6) * 2


def both_passes(name):
    def total(arrays, labels):
        results = LOSSES[name](arrays, labels)
        return sum((result * result).sum() for result in results[:3]), results

    return jax.jit(jax.grad(total, has_aux=True))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("rows", "classes"), [("a", "b"), (None, ("a", "b")), ("a", "a")], ids=str)
@pytest.mark.sampled(cpu=5)
@pytest.mark.costly(2)
def test_no_device_gathers_the_vocabulary(name, kind, path, rows, classes):
    mesh, (arrays, labels) = make_mesh(kind), inputs(name)
    specs = {"x": (rows,), "weight": (None, classes), "bias": (classes,), "temperature": ()}
    specs["logits"] = (None if rows == classes else rows, None, classes)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = both_passes(name)(arrays, labels)
    spread = {own: put(mesh, array, *specs[own]) for own, array in arrays.items()}
    with jax.set_mesh(mesh), PATHS[path](), limit_chunk_bytes(1024):
        given = spread, put(mesh, labels, rows)
        compiled = both_passes(name).lower(*given).compile()
        found = compiled(*given)
    assert_close(found, expected)
    assert not re.findall(
        rf"f32\[(?:\d+,)*{CLASSES}[],].{{60}}", compiled.as_text().partition("\n")[2]
    )
    if kind == "explicit" and name == "log_probs":
        assert jax.typeof(found[1].log_probs).sharding.spec == P(rows, None)


@pytest.mark.parametrize("name", ["logits", "mean"])
def test_inside_shard_map(name):
    mesh, (arrays, labels) = make_mesh("explicit"), inputs(name)
    specs = {"x": P("a"), "weight": P(), "bias": P(), "logits": P("a")}
    specs = {own: specs[own] for own in arrays}

    def mean_of_shards(arrays, labels):
        return jax.lax.pmean(LOSSES[name](arrays, labels)[0], "a")

    def mean_of_rows(arrays):
        rows = [{n: a[i] if specs[n] else a for n, a in arrays.items()} for i in range(4)]
        return sum(LOSSES[name](*pair)[0] for pair in zip(rows, labels, strict=True)) / 4

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(jax.value_and_grad(mean_of_rows))(arrays)
    with jax.set_mesh(mesh), lowering.lower_per_shard():
        mapped = jax.shard_map(mean_of_shards, in_specs=(specs, P("a")), out_specs=P())
        spread = {own: put(mesh, array, *specs[own]) for own, array in arrays.items()}
        found = jax.jit(jax.value_and_grad(mapped))(spread, put(mesh, labels, "a"))
    assert_close(found, expected)
