"""Learnable activations as Flax modules, and any callable as a module's activation."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import jaxact.linen
import jaxact.nnx
from tests.support.formulas import USER_FORMULAS
from tests.support.frameworks import assert_close, normal

X = normal((3, 4))


def xielu(x, alpha_p, alpha_n):
    left = (0.5 + jax.nn.softplus(alpha_n)) * (jnp.expm1(jnp.minimum(x, -1e-6)) - x)
    return jnp.where(x > 0, jax.nn.softplus(alpha_p) * x * x, left) + 0.5 * x


def prelu(x, negative_slope):
    return jnp.where(x > 0, x, negative_slope * x)


# How to build it from our package and Flax's, and what it computes from its parameters.
ACTIVATIONS = {
    "function": (lambda ours, stock: jnp.arctan, jnp.arctan),
    "stock module": (lambda ours, stock: stock.PReLU(negative_slope_init=0.3), prelu),
    "prelu": (lambda ours, stock: ours.PReLU(negative_slope_init=0.3), prelu),
    "xielu": (lambda ours, stock: ours.XIELU(), xielu),
    "learnable": (
        lambda ours, stock: ours.Learnable(USER_FORMULAS["star"], {"scale": 0.5}, 6),
        lambda x, scale: scale * jnp.maximum(x, 0) ** 2 - 0.4,
    ),
}


def check(function, oracle, params):
    passes = lambda f: jax.value_and_grad(lambda params: (f(params) ** 2).sum())(params)
    assert_close(*jax.jit(lambda: (passes(function), passes(oracle)))())


def gated_mlp(activation, params):
    dense = lambda name, x: x @ params[name]["kernel"] + params[name]["bias"]
    gate = activation(dense("gate_proj", X), **params.get("activation", {}))
    return dense("down_proj", gate * dense("up_proj", X))


@pytest.mark.parametrize("kind", ["function", "prelu", "learnable"])
def test_linen_mlp(kind):
    build, oracle = ACTIVATIONS[kind]
    mlp = jaxact.linen.MLP(6, build(jaxact.linen, linen), gated=True)
    params = jax.jit(mlp.init)(jax.random.key(0), X)["params"]
    check(lambda p: mlp.apply({"params": p}, X), lambda p: gated_mlp(oracle, p), params)


@pytest.mark.parametrize("kind", ["stock module", "xielu"])
def test_nnx_mlp(kind):
    build, oracle = ACTIVATIONS[kind]
    mlp = jaxact.nnx.MLP(4, 6, build(jaxact.nnx, nnx), gated=True, rngs=nnx.Rngs(0))
    graph, state = nnx.split(mlp)
    check(lambda s: nnx.merge(graph, s)(X), lambda s: gated_mlp(oracle, nnx.to_pure_dict(s)), state)


@pytest.mark.parametrize("kind", ["stock module", "xielu"])
def test_bias_act_dropout(kind):
    (build, oracle), ones = ACTIVATIONS[kind], jax.nn.initializers.ones
    module = jaxact.linen.BiasActDropout(build(jaxact.linen, linen), bias_init=ones)
    y, variables = jax.jit(module.init_with_output)(jax.random.key(0), X, X)
    assert_close(y, X + oracle(X + 1, **variables["params"]["activation"]))
    twin = jaxact.nnx.BiasActDropout(4, build(jaxact.nnx, nnx), bias_init=ones, rngs=nnx.Rngs(0))
    assert_close(twin(X, X), y)


def test_first_values_and_checkpoints():
    assert_close(jaxact.nnx.XIELU(0.6, 0.9)(jnp.float32([2, -40])), jnp.float32([3.4, 15.1]))
    key = jax.random.key(0)
    assert_close(jaxact.linen.PReLU().init(key, X), linen.PReLU().init(key, X))
    assert_close(nnx.state(jaxact.nnx.PReLU()), nnx.state(nnx.PReLU()))


def test_a_subclass_is_called():
    class Doubled(jaxact.nnx.PReLU):
        def __call__(self, x):
            return 2 * super().__call__(x)

    module = jaxact.nnx.BiasActDropout(4, Doubled(0.5), rngs=nnx.Rngs(0))
    assert_close(module(X), 2 * prelu(X, 0.5))
