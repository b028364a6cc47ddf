import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxact
from tests.support import reference
from tests.support.frameworks import assert_close, normal

X = normal((4, 16))
ONES = np.ones((8, 64), "f4")


def shapes(tree):
    return jax.tree.map(lambda leaf: leaf.shape, tree)


def expected_mlp(parameters, name, gated):
    def linear(x, layer):
        return x @ np.asarray(parameters[layer]["kernel"], "f8") + np.asarray(
            parameters[layer]["bias"]
        )

    y = reference.activation(name, linear(X, "gate_proj" if gated else "up_proj"))[0]
    y = y * linear(X, "up_proj") if gated else y
    return linear(y * 2 * reference.mask(y.shape, 0.5, 3), "down_proj")


def test_linen_dropout(jx):
    module = jaxact.linen.Dropout(0.5, rng_collection="noise")
    key = jax.random.key(1)
    drawn = nn.Module.apply(module, {}, method=lambda m: m.make_rng("noise"), rngs={"noise": key})
    y = module.apply({}, ONES, False, rngs={"noise": key})
    assert_close(y, 2 * reference.mask(ONES.shape, 0.5, jax.random.key_data(drawn)))
    for given in ({"key": 3}, {"rng": jax.random.key(3)}):
        assert_close(module.apply({}, ONES, False, **given), 2 * reference.mask(ONES.shape, 0.5, 3))
    assert_close(module.apply({}, ONES, True), ONES)
    assert not jaxact.linen.Dropout(1.0, deterministic=False).apply({}, ONES).any()
    with pytest.raises(ValueError, match="deterministic"):
        module.apply({}, ONES)


def test_linen_bias_act_dropout(jx):
    module = jaxact.linen.BiasActDropout(
        "gelu", 0.5, param_dtype=jnp.bfloat16, bias_init=nn.initializers.ones
    )
    variables = module.init(jax.random.key(0), X, deterministic=True)
    assert shapes(variables) == {"params": {"bias": (16,)}}
    assert variables["params"]["bias"].dtype == jnp.bfloat16
    y = module.apply(variables, X, X, deterministic=False, key=3)
    assert_close(y, reference.fused(X, np.ones(16), X, X, "gelu", 0.5, 3)[0])


@pytest.mark.parametrize(("activation", "name"), [("mish", "mish"), ("swiglu", "silu")])
def test_mlp(jx, activation, name):
    gated, options = (
        activation == "swiglu",
        {"out_features": 5, "bias_init": nn.initializers.normal(1)},
    )
    # Checkpoints depend on these names and shapes.
    layout = {
        layer: {"kernel": (16, 24), "bias": (24,)} for layer in ["up_proj"] + ["gate_proj"] * gated
    }
    layout["down_proj"] = {"kernel": (24, 5), "bias": (5,)}

    module = jaxact.linen.MLP(24, activation, 0.5, **options)
    variables = module.init(jax.random.key(0), X, deterministic=True)
    assert shapes(variables["params"]) == layout
    y = module.apply(variables, X, deterministic=False, key=3)
    assert_close(y, expected_mlp(variables["params"], name, gated))

    module = jaxact.nnx.MLP(16, 24, activation, 0.5, rngs=nnx.Rngs(0), **options)
    parameters = nnx.to_pure_dict(nnx.state(module, nnx.Param))
    assert shapes(parameters) == layout
    assert_close(module(X, key=3), expected_mlp(parameters, name, gated))


def test_mlp_computes_in_dtype_and_keeps_param_dtype():
    module = jaxact.nnx.MLP(
        16, 24, "geglu", use_bias=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(params=0)
    )
    assert module(X).dtype == jnp.bfloat16
    gradients = nnx.grad(lambda module: module(X).astype("f4").sum())(module)
    assert [leaf.dtype for leaf in jax.tree.leaves(gradients)] == [jnp.float32] * 3


def test_nnx_dropout(jx):
    module = jaxact.nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=0))
    call = nnx.jit(lambda module: module(ONES))
    assert (call(module) != call(module)).any()
    assert_close(nnx.view(module, deterministic=True)(ONES), ONES)
    module.eval()
    assert_close(call(module), ONES)
    module.train()
    for given in ({"key": 3}, {"rngs": jax.random.key(3)}):
        assert_close(module(ONES, **given), 2 * reference.mask(ONES.shape, 0.5, 3))
    bare = jaxact.nnx.Dropout(0.5)
    assert (bare(ONES, rngs=nnx.Rngs(0)) == 0).any()
    with pytest.raises(ValueError, match="needs rngs"):
        bare(ONES)


def test_nnx_bias_act_dropout(jx):
    module = jaxact.nnx.BiasActDropout(
        16, jaxact.gelu, 0.5, bias_init=nn.initializers.ones, rngs=nnx.Rngs(0)
    )
    assert shapes(nnx.to_pure_dict(nnx.state(module, nnx.Param))) == {"bias": (16,)}
    expected = reference.fused(X, np.ones(16), X, X, "gelu", 0.5, 3)
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(twin(X, X, key=3), expected[0])
    assert_close(nnx.grad(lambda m: (m(X, key=3) * X).sum())(module)["bias"][...], expected[2])
    abstract = nnx.eval_shape(lambda: jaxact.nnx.BiasActDropout(16, rate=0.1, rngs=nnx.Rngs(0)))
    assert abstract.bias.shape == (16,)


def test_stacked_layers_have_their_own_masks(jx):
    @nnx.split_rngs(splits=3)
    @nnx.vmap
    def build(rngs):
        return jaxact.nnx.BiasActDropout(64, rate=0.5, rngs=rngs)

    from_nnx = nnx.scan(lambda layer: layer(ONES), in_axes=0, out_axes=0)(build(nnx.Rngs(0)))

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, carry, _):
            return carry, jaxact.linen.Dropout(0.5, deterministic=False)(carry)

    stack = nn.scan(Layer, split_rngs={"dropout": True}, length=3)()
    from_linen = stack.apply({}, ONES, None, rngs={"dropout": jax.random.key(0)})[1]
    for masks in (from_nnx, from_linen):
        assert len(np.unique(masks, axis=0)) == 3


def test_linen_modules_without_running_them():
    module = jaxact.linen.MLP(24, jaxact.Activation("smelu", beta=1), 0.1, deterministic=False)
    for twin in (
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(jaxact.linen.Dropout(0.1, deterministic=False))),
    ):
        y, _ = jax.eval_shape(twin.init_with_output, jax.random.key(0), X)
        assert y.shape == X.shape


@pytest.mark.parametrize(
    "call",
    [
        lambda a: jaxact.gelu(a),
        lambda a: jaxact.linear_cross_entropy(a, a, np.arange(8)),
        lambda a: jaxact.rms_norm(a, None, eps=0.1),
        lambda a: jaxact.swiglu(a, a),
        lambda a: jaxact.act_linear(a, a, activation="relu"),
        lambda a: jaxact.rope(jnp.ones((8, 16)), a, a, pairs="halves", rotary_dim=16),
        lambda a: jaxact.moe.dispatch(a, jaxact.moe.route(np.zeros((8, 1), "i4"), 2)),
    ],
)
def test_a_variable_or_a_numpy_array_stands_for_its_values(call):
    array = jax.random.normal(jax.random.key(0), (8, 8))
    for given in (nnx.Param(array), np.asarray(array)):
        np.testing.assert_array_equal(call(given), call(array))
