"""`RMSNorm` and `LayerNorm` beside the stock modules that they stand in for."""

import copy
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx

import jaxact
import torchact
from tests.support.frameworks import assert_close, assert_same_bits, normal

WIDTH = 37
SHAPE = (2, 3, WIDTH)
FUNCTIONS = {"RMSNorm": "add_rms_norm", "LayerNorm": "add_layer_norm"}

pytestmark = pytest.mark.parametrize("name", FUNCTIONS)


def assert_same_start(ours, stock):
    """The stock constructor's arguments come first, in its order and with its defaults."""
    ours, stock = (
        list(inspect.signature(kind.__init__).parameters.values()) for kind in (ours, stock)
    )
    stock = [p for p in stock if p.name not in ("parent", "name")]
    for own, theirs in zip(ours, stock, strict=False):
        assert (own.name, own.kind) == (theirs.name, theirs.kind)
        assert own.default == theirs.default or own.name in ("scale_init", "bias_init")
    assert all(
        p.kind == p.KEYWORD_ONLY for p in ours[len(stock) :] if p.name not in ("parent", "name")
    )


class TestTorch:
    def test_constructor(self, name):
        assert_same_start(getattr(torchact.nn, name), getattr(torch.nn, name))

    @pytest.mark.parametrize("options", [{}, {"eps": 0.1, "elementwise_affine": False}], ids=str)
    @pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e-3), ("float64", 1e-8)])
    def test_a_stock_checkpoint_gives_stock_results(self, pt, name, options, dtype, scale):
        """The inputs are small enough for the default epsilon to matter."""
        settings = {"device": pt.device, "dtype": getattr(torch, dtype), **options}
        stock, ours = (getattr(nn, name)(WIDTH, **settings) for nn in (torch.nn, torchact.nn))
        assert isinstance(ours, type(stock))
        assert_same_bits(dict(ours.state_dict()), dict(stock.state_dict()))
        for parameter in stock.parameters():
            parameter.data += pt.randn(WIDTH, dtype=dtype).detach()
        ours.load_state_dict(stock.state_dict())
        x = pt.array(normal(SHAPE, dtype, scale=scale)).requires_grad_()
        dy = pt.randn(*SHAPE, dtype=dtype, seed=1)

        def both_passes(module):
            y = module(x)
            return y, torch.autograd.grad(y, [x, *module.parameters()], dy)

        assert_close(both_passes(ours), both_passes(stock))

    @pytest.mark.filterwarnings("ignore:Mismatch dtype")
    @pytest.mark.parametrize("autocast", [False, True])
    @pytest.mark.parametrize("stream", [None, "bfloat16", "float32"])
    def test_the_result_has_the_stock_dtype(self, pt, name, autocast, stream):
        dtype = torch.float32 if autocast or stream == "float32" else torch.bfloat16
        stock, ours = (
            getattr(nn, name)(WIDTH, device=pt.device, dtype=dtype)
            for nn in (torch.nn, torchact.nn)
        )
        x = pt.randn(*SHAPE, dtype="bfloat16") / 1024
        with torch.autocast(pt.device, torch.bfloat16, autocast):
            if stream is None:
                actual, expected = ours(x), stock(x)
            else:
                residual = pt.randn(*SHAPE, dtype=stream, seed=1) / 1024
                actual, expected = ours(x, residual=residual)[0], stock(x + residual)
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, 0.01)

    def test_the_sum(self, pt, name):
        options = {"eps": 0.1, "weight_offset": 1.0, "p": 0.25, "broadcast_dims": (0,)}
        module = getattr(torchact.nn, name)(WIDTH, device=pt.device, **options)
        for parameter in module.parameters():
            parameter.data += pt.randn(WIDTH).detach()
        x, residual, x_bias = pt.randn(*SHAPE), pt.randn(*SHAPE, seed=1), pt.randn(WIDTH, seed=2)
        function = getattr(torchact, FUNCTIONS[name])
        for training in (True, False):
            y, h = module.train(training)(x, residual=residual, x_bias=x_bias, key=3)
            expected = function(
                x,
                residual,
                *module.parameters(),
                x_bias=x_bias,
                key=3,
                training=training,
                **options,
            )
            assert_same_bits((y, h), expected)
            assert_same_bits(module(h), y)
        first, second = (module.train()(x, residual=residual)[1] for _ in range(2))
        assert not torch.equal(first, second)

    def test_the_factor_starts_at_one_whatever_the_offset(self, name):
        x = torch.from_numpy(normal(SHAPE))
        module = getattr(torchact.nn, name)(WIDTH, weight_offset=1.0, device="meta")
        module.to_empty(device="cpu").reset_parameters()
        for built in (module, getattr(torchact.nn, name)(WIDTH, weight_offset=0.25)):
            assert_close(built(x), getattr(torch.nn, name)(WIDTH)(x))

    def test_copies_and_compiled_calls(self, name):
        module = getattr(torchact.nn, name)(WIDTH, weight_offset=1.0, p=0.25)
        assert "weight_offset=1.0, p=0.25" in repr(module)
        x = torch.from_numpy(normal(SHAPE))
        compiled = torch.compile(module, fullgraph=True, backend="eager")
        for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
            assert_same_bits(other(x, residual=x, key=3), module(x, residual=x, key=3))

    def test_refusals(self, name):
        kind, x = getattr(torchact.nn, name), torch.ones(SHAPE)
        for message, attempt in {
            "normalized_shape": lambda: kind((3, WIDTH)),
            "p must": lambda: kind(WIDTH, p=2),
            "elementwise_affine": lambda: kind(WIDTH, elementwise_affine=False, weight_offset=1),
            "x has shape": lambda: kind(8, elementwise_affine=False)(x),
            "x_bias": lambda: kind(WIDTH)(x, x_bias=x[0, 0]),
            "key": lambda: kind(WIDTH, p=0.5)(x, key=1),
        }.items():
            with pytest.raises(ValueError, match=message):
                attempt()
        with pytest.raises(TypeError, match="residual must be a tensor"):
            kind(WIDTH)(x, residual=1.0)


class Linen:
    stock, ours = linen, jaxact.linen

    def build(self, library, name, parameters=None, **options):
        """The module's call, and its parameters by name."""
        module = getattr(library, name)(**options)
        if parameters is None:
            parameters = module.init(jax.random.key(0), jnp.ones(SHAPE)).get("params", {})
        rngs = {"dropout": jax.random.key(1)}
        return lambda *a, **k: module.apply({"params": parameters}, *a, rngs=rngs, **k), parameters


class Nnx:
    stock, ours = nnx, jaxact.nnx

    def build(self, library, name, parameters=None, **options):
        module = getattr(library, name)(WIDTH, **options, rngs=nnx.Rngs(0))
        if parameters is not None:
            nnx.update(module, parameters)
        return module, nnx.to_pure_dict(nnx.state(module, nnx.Param))


def perturbed(parameters):
    return jax.tree.map(lambda p: p + normal(WIDTH, p.dtype.name), parameters)


@pytest.mark.parametrize("flax", [Linen(), Nnx()], ids=["linen", "nnx"])
class TestFlax:
    def test_constructor(self, flax, name):
        ours, stock = getattr(flax.ours, name), getattr(flax.stock, name)
        assert issubclass(ours, stock)
        assert_same_start(ours, stock)

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"epsilon": 1e-5, "use_scale": False, "use_fast_variance": False},
            {"scale_init": jax.nn.initializers.normal(), "reduction_axes": (2,), "feature_axes": 2},
        ],
        ids=["defaults", "no-scale", "initializer"],
    )
    def test_a_stock_checkpoint_gives_stock_results(self, jx, flax, name, options):
        """The inputs are small enough for the default epsilon to matter."""
        initial = flax.build(flax.stock, name, **options)[1]
        assert_same_bits(flax.build(flax.ours, name, **options)[1], initial)

        @jax.jit
        def both_passes(parameters, x):
            def of(library):
                apply = lambda parameters, x: flax.build(library, name, parameters, **options)[0](x)
                y, pull = jax.vjp(apply, parameters, x)
                return y, pull(normal(SHAPE, seed=1))

            return of(flax.ours), of(flax.stock)

        assert_close(*both_passes(perturbed(initial), normal(SHAPE, scale=1e-3)))

    @pytest.mark.parametrize("stream", [None, "bfloat16", "float32"])
    @pytest.mark.parametrize(
        "options", [{}, {"dtype": jnp.float16}, {"param_dtype": jnp.bfloat16}], ids=str
    )
    def test_the_result_has_the_stock_dtype(self, flax, name, options, stream):
        def results():
            ours, stock = (flax.build(lib, name, **options)[0] for lib in (flax.ours, flax.stock))
            x = jnp.ones(SHAPE, jnp.bfloat16)
            if stream is None:
                return ours(x), stock(x)
            residual = x.astype(stream)
            return ours(x, residual=residual), (stock(x + residual), x + residual)

        actual, expected = jax.tree.map(lambda result: result.dtype, jax.eval_shape(results))
        assert actual == expected

    def test_the_sum(self, jx, flax, name):
        shared = {"weight_offset": 1.0, "broadcast_dims": (0,)}
        options = {"epsilon": 0.1, "rate": 0.25, **shared}
        parameters = perturbed(flax.build(flax.ours, name, **options)[1])
        module = flax.build(flax.ours, name, parameters, **options)[0]
        x, residual, x_bias = map(jx.array, (normal(SHAPE), normal(SHAPE, seed=1), normal(WIDTH)))
        weights = [parameters[name] for name in ("scale", "bias") if name in parameters]
        for training in (True, False):
            given = {"residual": residual, "x_bias": x_bias, "deterministic": not training}
            y, h = module(x, key=3, **given)
            expected = getattr(jaxact, FUNCTIONS[name])(
                x, residual, *weights, eps=0.1, x_bias=x_bias, p=0.25, training=training, key=3,
                **shared,
            )  # fmt: skip
            assert_same_bits((y, h), expected)
            assert_same_bits(module(h), y)
            dropped = np.mean(module(x, **given)[1] == residual)
            assert 0.1 < dropped < 0.4 if training else dropped == 0

    def test_the_factor_starts_at_one_whatever_the_offset(self, flax, name):
        assert (flax.build(flax.ours, name, weight_offset=0.25)[1]["scale"] == 0.75).all()

    def test_refusals(self, flax, name):
        x = jnp.ones(SHAPE)
        own = {"force_float32_reductions": False}
        if isinstance(flax, Nnx):
            own = {"promote_dtype": lambda arrays, dtype: arrays}
        for option, value in {
            "reduction_axes": (-2, -1),
            "feature_axes": 0,
            "axis_name": "model",
            "axis_index_groups": [[0, 1]],
            **own,
        }.items():
            with pytest.raises(ValueError, match=option):
                flax.build(flax.ours, name, **{option: value})[0](x)
        with pytest.raises(ValueError, match="use_scale"):
            flax.build(flax.ours, name, use_scale=False, weight_offset=1)[0](x)
        module = flax.build(flax.ours, name)[0]
        for option, value in {"mask": x > 0, "x_bias": x[0, 0], "key": 1}.items():
            with pytest.raises(ValueError, match=option):
                module(x, **{option: value})


def test_linen_names_the_module_as_it_names_the_stock_one(name):
    def paths(library):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                return getattr(library, name)()(x)

        return jax.tree.structure(jax.eval_shape(Model().init, jax.random.key(0), jnp.ones(SHAPE)))

    assert paths(jaxact.linen) == paths(linen)


def test_nnx_state(name):
    kind, x = getattr(jaxact.nnx, name), jnp.asarray(normal(SHAPE))
    whole = lambda kind: jax.tree.structure(nnx.state(kind(WIDTH, rngs=nnx.Rngs(0))))
    assert whole(kind) == whole(getattr(nnx, name))

    module = kind(WIDTH, rate=0.25, scale_metadata={"tag": "norm"}, rngs=nnx.Rngs(0))
    assert module.scale.get_metadata("tag") == "norm"
    assert not jnp.array_equal(module(x, residual=x)[1], module(x, residual=x)[1])
    assert_same_bits(nnx.view(module, deterministic=True)(x, residual=x)[1], x + x)
    module.eval()
    assert_same_bits(module(x, residual=x)[1], x + x)
    with pytest.raises(ValueError, match="x has shape"):
        kind(8, use_scale=False, rngs=nnx.Rngs(0))(x)
