"""The modules in a training stack: layers and their settings, sharding, remat and checkpoints."""

import functools
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx
from flax import linen as nn
from jax.sharding import PartitionSpec as P

import jaxact
from tests.support import reference
from tests.support.frameworks import assert_close, normal
from tests.support.meshes import make_mesh, put

X, KEY = normal((4, 16)), np.zeros(2, np.uint32)
RANDOM = nn.initializers.normal(1)
LAYERS = ("gate_proj", "up_proj", "down_proj")


def doubled(*args, **kwargs):
    return 2 * jax.lax.dot_general(*args, **kwargs)


def by_calls(module, x):
    return module.down_proj(jax.nn.silu(module.gate_proj(x)) * module.up_proj(x))


def swiglu(**options):
    return jaxact.nnx.MLP(16, 24, "swiglu", bias_init=RANDOM, rngs=nnx.Rngs(0), **options)


def equations(function, *arguments):
    return str(jax.make_jaxpr(function)(*arguments))


class LinenBlock(nn.Module):
    fused: bool
    rate: float = 0.0
    fuse_layers: bool = False

    @nn.compact
    def __call__(self, x, key=None):
        up, down = nn.Dense(24, bias_init=RANDOM), nn.Dense(16, bias_init=RANDOM)
        dropout = nn.Dropout(self.rate, deterministic=False)
        for _ in range(2):  # shared layers
            if self.fused:
                x = jaxact.linen.feed_forward(
                    x, up, down, "gelu_tanh", dropout=dropout, key=key, fuse_layers=self.fuse_layers
                )
            else:
                x = down(dropout(nn.gelu(up(x))))
        return x


@pytest.mark.parametrize("fuse_layers", [False, True])
def test_a_stock_linen_checkpoint_loads_into_the_fused_block(jx, fuse_layers):
    stock, fused = LinenBlock(False), LinenBlock(True, fuse_layers=fuse_layers)
    variables = jax.jit(stock.init)(KEY, X)
    assert_close(jax.jit(fused.init)(KEY, X), variables)
    both = lambda block: jax.jit(jax.value_and_grad(lambda v: (block.apply(v, X) * X).sum()))
    assert_close(both(fused)(variables), both(stock)(variables))
    assert "custom_vjp_call" in equations(fused.apply, variables, X)

    y, (up, down) = X, (jax.tree.map(np.asarray, p) for p in variables["params"].values())
    for _ in range(2):
        y = reference.fused(y @ up["kernel"], up["bias"], None, 1, "gelu_tanh", 0.5, 3)[0]
        y = y @ down["kernel"] + down["bias"]
    assert_close(jax.jit(LinenBlock(True, 0.5, fuse_layers).apply)(variables, X, 3), y)


def test_layers_made_in_setup_are_fused_and_checked_against_the_checkpoint():
    class Block(nn.Module):
        def setup(self):
            self.wi, self.wo = nn.Dense(24), nn.Dense(16)

        def __call__(self, x):
            return jaxact.linen.feed_forward(x, self.wi, self.wo, "relu", fuse_layers=True)

    variables = jax.eval_shape(Block().init, KEY, X)
    assert variables["params"]["wo"]["kernel"].shape == (24, 16)
    with pytest.raises(errors.ScopeParamShapeError, match="wi"):
        jax.eval_shape(Block().apply, variables, X[:, :8])


def test_an_nnx_block_is_fused_from_its_own_layers(jx):
    block, dropout = swiglu(), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
    layers = block.up_proj, block.down_proj, "silu"
    fused = functools.partial(jaxact.nnx.feed_forward, X, *layers, gate_proj=block.gate_proj)
    key = jax.random.key_data(nnx.clone(dropout).rngs())
    hidden = jax.nn.silu(block.gate_proj(X)) * block.up_proj(X)
    expected = block.down_proj(2 * hidden * reference.mask(hidden.shape, 0.5, key))
    assert_close(fused(dropout=dropout), expected)
    dropout.eval()
    assert_close(fused(dropout=dropout), by_calls(block, X))


def lora(layer):
    rngs = nnx.Rngs(1)
    return nnx.LoRA(
        layer.in_features, 2, layer.out_features, base_module=layer, b_initializer=RANDOM, rngs=rngs
    )


def rebuilt(kind=nnx.Linear, **options):
    return lambda layer: kind(layer.in_features, layer.out_features, rngs=nnx.Rngs(1), **options)


@pytest.mark.parametrize(
    ("name", "replace"),
    [
        *((name, lora) for name in LAYERS),
        ("up_proj", rebuilt(dot_general=doubled)),
        ("down_proj", rebuilt(nnx.LoRALinear, lora_rank=2, b_initializer=RANDOM)),
        ("down_proj", rebuilt(dtype=jnp.bfloat16)),
        ("down_proj", rebuilt(promote_dtype=lambda a, dtype: (2 * a[0], *a[1:]))),
    ],
)
def test_nnx_calls_a_replaced_layer(name, replace):
    module = swiglu(fuse_layers=True)
    setattr(module, name, replace(getattr(module, name)))
    found, expected = nnx.jit(lambda m: (m(X), by_calls(m, X)))(module)
    assert found.dtype == expected.dtype
    assert_close(found, expected)


def test_nnx_calls_layers_whose_class_was_patched(monkeypatch):
    module, stock = swiglu(fuse_layers=True), nnx.Linear.__call__
    monkeypatch.setattr(nnx.Linear, "__call__", lambda self, x: stock(self, x) + 1)
    assert_close(module(X), by_calls(module, X))


def test_layers_are_called_unless_the_user_asks():
    """Qwix replaces the product while it runs a model, and finds the layer from the stack."""
    products = []

    def spy(*args, **kwargs):
        products.append(args[1].shape)
        return stock(*args, **kwargs)

    module, stock = jaxact.linen.MLP(24), jax.lax.dot_general
    variables = module.init(KEY, X)
    with mock.patch.object(jax.lax, "dot_general", spy):
        module.apply(variables, X)
    assert products == [(16, 24), (24, 16)]


@pytest.mark.parametrize("flavour", ["linen", "nnx"])
@pytest.mark.slow
def test_qwix_trains_an_adapter_on_each_layer(flavour):
    import qwix

    provider = qwix.LoraProvider(module_path=".*", rank=2, alpha=1.0)
    if flavour == "nnx":
        model = qwix.apply_lora_to_model(swiglu(), provider, X, rngs=nnx.Rngs(1))
        adapters = nnx.DiffState(0, nnx.LoRAParam)
        gradients = nnx.to_pure_dict(nnx.grad(lambda m: m(X).sum(), argnums=adapters)(model))
    else:
        model = qwix.apply_lora_to_model(jaxact.linen.MLP(24, "swiglu"), provider)
        gradients = jax.grad(lambda v: model.apply(v, X).sum())(model.init(KEY, X))["params"]
    for name in LAYERS:
        assert np.abs(gradients[name]["kernel_lora_b"]).max() > 0


@pytest.mark.parametrize("fuse_layers", [False, True])
@pytest.mark.parametrize("flavour", ["linen", "nnx"])
def test_split_sums_on_explicit_axes(flavour, fuse_layers):
    """Both products contract an axis that the mesh splits."""
    if flavour == "nnx":
        graph, state = nnx.split(jaxact.nnx.MLP(16, 24, fuse_layers=fuse_layers, rngs=nnx.Rngs(0)))
        apply = lambda state, x, **options: nnx.merge(graph, state)(x, **options)
    else:
        module = jaxact.linen.MLP(24, fuse_layers=fuse_layers)
        state, apply = module.init(KEY, X), module.apply
    loss = lambda state, x: (y := apply(state, x)).sum() * y.mean()
    expected, mesh = (apply(state, X), jax.grad(loss)(state, X)), make_mesh("explicit")

    for up in (("b", None), (None, "b")):
        specs = {(16, 24): up, (24, 16): ("b", None)}
        spread = jax.tree.map(lambda a, specs=specs: put(mesh, a, *specs.get(a.shape, ())), state)
        x = put(mesh, X, "a", up[0])
        with jax.set_mesh(mesh):
            y = jax.jit(functools.partial(apply, out_sharding=P("a", "b")))(spread, x)
            assert jax.typeof(y).sharding.spec == P("a", "b")
            assert_close((y, jax.jit(jax.grad(loss))(spread, x)), expected)


def test_a_dtype_set_later_reaches_the_layers():
    module = swiglu(down_options={"dtype": jnp.float16})
    module.dtype = jnp.bfloat16
    module = nnx.clone(module)
    assert (module.up_proj.dtype, module.down_proj.dtype) == (jnp.bfloat16, jnp.float16)


@pytest.mark.parametrize(
    ("options", "count"), [({"precision": "high"}, 3), ({"down_options": {"precision": "high"}}, 1)]
)
def test_precision(options, count):
    linen = jaxact.linen.MLP(24, "swiglu", **options)
    assert hash(linen) == hash(linen.clone())
    for function in (swiglu(**options), lambda x: linen.init_with_output(KEY, x)[0]):
        assert equations(function, X).count("(Precision.HIGH, Precision.HIGH)") == count


def test_linen_layers_can_be_changed_intercepted_and_captured():
    module = jaxact.linen.MLP(24, "relu", use_bias=False, fuse_layers=True)
    variables = module.init(KEY, X)
    y = module.apply(variables, X)
    assert_close(module.clone(dot_general=doubled).apply(variables, X), 4 * y)

    def double(call, args, kwargs, context):
        return call(*args, **kwargs) * (2 if isinstance(context.module, nn.Dense) else 1)

    with nn.intercept_methods(double):
        assert_close(module.apply(variables, X), 4 * y)
    seen = module.apply(variables, X, capture_intermediates=True)[1]["intermediates"]
    assert_close(seen["up_proj"]["__call__"][0], X @ variables["params"]["up_proj"]["kernel"])


def test_axis_names_are_turned_round_for_the_down_projection():
    def initializers(named):
        return {"kernel_init": named(RANDOM, ("a", "b")), "bias_init": named(RANDOM, ("b",))}

    wide = {"kernel": P("a", "b"), "bias": P("b")}
    expected = {"up_proj": wide, "down_proj": {"kernel": P("b", "a"), "bias": P(None)}}
    module = jaxact.linen.MLP(24, **initializers(nn.with_logical_partitioning))
    assert nn.get_partition_spec(jax.eval_shape(module.init, KEY, X))["params"] == expected

    def shardings(named, **options):
        module = jaxact.nnx.MLP(16, 24, **initializers(named), **options, rngs=nnx.Rngs(0))
        return nnx.to_pure_dict(nnx.state(module, nnx.Param))

    def specs(*args, **options):
        found = jax.eval_shape(lambda: shardings(*args, **options))
        return jax.tree.map(lambda array: array.sharding.spec, found)

    with jax.set_mesh(make_mesh("explicit")):
        assert specs(nnx.with_partitioning) == expected
        direct = lambda init, names: functools.partial(init, out_sharding=P(*names))
        assert specs(direct) == expected
        own = {"kernel_init": RANDOM, "kernel_metadata": {"out_sharding": (None, "b")}}
        assert specs(nnx.with_partitioning, down_options=own)["down_proj"]["kernel"] == P(None, "b")


@pytest.mark.parametrize(("saved", "products"), [((), 8), (("up_proj",), 7), (LAYERS, 6)])
@pytest.mark.parametrize("fuse_layers", [False, True])
def test_remat_policies_find_the_wide_values(saved, products, fuse_layers):
    module = swiglu(fuse_layers=fuse_layers)
    policy = jax.checkpoint_policies.save_only_these_names(*saved)
    loss = lambda x: jax.checkpoint(lambda x: module(x), policy=policy)(x).sum()
    # Three forward, three backward by x, and the wide ones that were not saved.
    text = jax.jit(jax.value_and_grad(loss)).lower(X).as_text()
    assert text.count("stablehlo.dot_general") == products


DROPPING = {
    "Dropout": lambda rate, rngs: jaxact.nnx.Dropout(rate, rngs=rngs),
    "BiasActDropout": lambda rate, rngs: jaxact.nnx.BiasActDropout(16, rate=rate, rngs=rngs),
    "MLP": lambda rate, rngs: jaxact.nnx.MLP(16, 24, rate=rate, rngs=rngs),
    "LayerNorm": lambda rate, rngs: jaxact.nnx.LayerNorm(16, rate=rate, rngs=rngs),
}


def call(module):
    return module(X, residual=X)[1] if isinstance(module, nnx.LayerNorm) else module(X)


@pytest.mark.parametrize("name", DROPPING)
def test_dropout_is_found_by_type_and_its_rate_can_be_raised(name):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(DROPPING[name](0.0, rngs) for _ in range(2)))
    model = pickle.loads(pickle.dumps(nnx.clone(model)))
    (first, second), undropped = model.layers, call(model.layers[0])
    model.set_attributes(nnx.Dropout, rate=0.5)
    assert first.rngs.key[...] != second.rngs.key[...]
    outputs = [undropped, call(first), call(first)]
    assert len(np.unique(outputs, axis=0)) == 3
    model.set_attributes(nnx.Dropout, deterministic=True)
    assert_close(call(first), undropped)


class Identity(nnx.Module):
    def __call__(self, x):
        return x


@pytest.mark.parametrize("name", list(DROPPING)[1:])
def test_replacing_each_dropout_leaves_the_rest(name):
    module = DROPPING[name](0.5, nnx.Rngs(0))
    expected = call(nnx.view(module, deterministic=True))
    model = nnx.recursive_map(
        lambda _, node: Identity() if isinstance(node, nnx.Dropout) else node, nnx.List([module])
    )
    assert_close(call(model[0]), expected)


def test_a_module_at_rate_0_has_only_parameters_and_one_structure():
    build = lambda seed: DROPPING["MLP"](0.0, nnx.Rngs(seed))
    with jax.checking_leaks():
        traced = nnx.jit(lambda: build(2))()
    assert jax.tree.structure(build(0)) == jax.tree.structure(build(1))
    assert nnx.graphdef(traced) == nnx.graphdef(build(0))
    assert not jax.tree.leaves(nnx.state(build(0), nnx.Not(nnx.Param)))
    traced.rate = 0.5
    with pytest.raises(ValueError, match="under a transform, a rate above 0"):
        traced(X)


R = functools.partial(nnx.Rngs, 0)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("rngs must be", lambda: jaxact.nnx.MLP(4, 4, rngs=0)),
        ("rngs must be", lambda: jaxact.nnx.RMSNorm(4, rngs=0)),
        ("rngs must be", lambda: jaxact.nnx.Dropout(0.1, rngs=0)),
        ("rngs must be", lambda: jaxact.nnx.Dropout(0.1)(X, rngs=0)),
        ("rngs.dropout", lambda: jaxact.dropout(X, key=R())),
        ("broadcast_dims", lambda: jaxact.nnx.Dropout(0.1, broadcast_dims=0)),
        ("broadcast_dims", lambda: jaxact.linen.Dropout(0.1, 0).apply({}, X, False, key=0)),
        ("features must be", lambda: jaxact.nnx.BiasActDropout("gelu", rngs=R())),
        ("out_features", lambda: jaxact.nnx.MLP(4, 4, out_features=0, rngs=R())),
        ("out_features", lambda: jaxact.linen.MLP(4, out_features=0).init(KEY, X)),
        ("gated must be", lambda: jaxact.nnx.MLP(4, 4, gated="no", rngs=R())),
        ("gated must be", lambda: jaxact.linen.MLP(4, gated="no").init(KEY, X)),
        ("not gated", lambda: jaxact.linen.MLP(4, gate_options={"use_bias": False}).init(KEY, X)),
        ("up_options must be", lambda: jaxact.nnx.MLP(4, 4, up_options=RANDOM, rngs=R())),
        ("gate_proj must be", lambda: jaxact.nnx.feed_forward(X, abs, abs, "swiglu")),
        ("dropout must be", lambda: jaxact.linen.feed_forward(X, abs, abs, "relu", dropout=0.1)),
        ("fuse_layers must be", lambda: jaxact.linen.MLP(4, fuse_layers="no").init(KEY, X)),
        ("only one", lambda: jaxact.linen.Dropout(0.1).apply({}, X, False, rng=KEY, key=1)),
        ("no dropout", lambda: jaxact.nnx.feed_forward(X, abs, abs, "relu", key=0)),
    ],
)
def test_errors_name_the_argument(message, mistake):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
