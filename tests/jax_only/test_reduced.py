"""Reduced and unreduced shardings beside other mesh axes. `contract` covers every operation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxact
from tests.support.frameworks import assert_close, normal
from tests.support.meshes import make_mesh, put

X, WEIGHT, LABELS = normal((8, 4)), normal((4, 16), seed=1), np.arange(8)


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := make_mesh("explicit")):
        yield mesh


def stock_loss(weight, x, labels):
    return -(jax.nn.log_softmax(x @ weight) * jax.nn.one_hot(labels, 16)).sum(-1).mean()


def test_a_reduced_head_keeps_its_vocabulary_split(mesh):
    weight = jax.reshard(put(mesh, WEIGHT), P(None, "b", reduced={"a"}))
    loss = lambda weight, x, labels: jaxact.linear_cross_entropy(x, weight, labels)
    actual = jax.jit(jax.grad(loss))(weight, put(mesh, X, "a"), put(mesh, LABELS, "a"))
    assert jax.typeof(actual).sharding.spec == P(None, "b", unreduced={"a"})
    assert_close(jax.reshard(actual, P()), jax.jit(jax.grad(stock_loss))(WEIGHT, X, LABELS))


@pytest.mark.parametrize("is_manual", [False, True])
def test_an_unreduced_input_is_summed_first(mesh, is_manual):
    def fused(x, weight):
        partial = jnp.dot(x, weight, out_sharding=P("a", unreduced={"b"}))
        relu = jax.shard_map(jaxact.relu, out_specs=P("a")) if is_manual else jaxact.relu
        return relu(partial).sum()

    stock = lambda x, weight: jax.nn.relu(x @ weight).sum()
    actual = jax.jit(jax.value_and_grad(fused))(put(mesh, X, "a", "b"), put(mesh, WEIGHT, "b"))
    assert_close(actual, jax.jit(jax.value_and_grad(stock))(X, WEIGHT))
