"""The promise: both packages, in one process on one GPU, give the same bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxact
import torchact
from tests.support import reference
from tests.support.frameworks import DTYPES, Jax, Torch, assert_close, assert_same_bits, normal

pytestmark = pytest.mark.cuda

# (bias, dropout, residual)
STAGES = [(False, False, False), (True, False, False), (True, True, True)]
ALL_STAGES = [(b, p, r) for b in (False, True) for p in (False, True) for r in (False, True)]


def both(function, *arrays, dy):
    ours = Jax("cuda").vjp(function, *arrays, dy=dy)
    assert_same_bits(ours, Torch("cuda").vjp(function, *arrays, dy=dy))
    return ours


def check_fused(shape, name, dtype, stages, bias_dtype=None):
    has_bias, drops, has_residual = stages
    x, dy, p = normal(shape, dtype), normal(shape, dtype, 1), 0.1 * drops
    bias = normal(shape[-1], bias_dtype or dtype, 2) if has_bias else None
    residual = normal(shape, dtype, 3) if has_residual else None
    function = lambda m, x, b, r: m.bias_act_dropout(x, b, name, p, key=7, residual=r)
    results = both(function, x, bias, residual, dy=dy)
    expected = reference.fused(x, bias, residual, dy, name, p, 7)
    assert_close(results, expected, 1e-5 if dtype == "float32" else 2**-7)


@pytest.mark.parametrize("stages", STAGES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", reference.ACTIVATIONS)
@pytest.mark.sampled(cuda=5)
def test_every_activation(name, dtype, stages):
    check_fused((3, 173, 1000), name, dtype, stages)


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_every_activation_at_an_odd_width(name):
    check_fused((37, 259), name, "bfloat16", (True, True, True))


@pytest.mark.parametrize("stages", ALL_STAGES, ids=str)
@pytest.mark.parametrize("name", [None, "gelu"])
@pytest.mark.sampled(cuda=2)
def test_every_combination_of_stages(name, stages):
    check_fused((131, 72), name, "bfloat16", stages, bias_dtype="float32")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 4099), (1789, 4099), (50021, 3), (4100, 2048)], ids=str
)
@pytest.mark.sampled(cuda=3)
def test_odd_and_large_shapes(shape, dtype):
    check_fused(shape, "gelu", dtype, (True, True, True), bias_dtype="float32")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_every_16_bit_input(name, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(normal(1, dtype).dtype)
    both(lambda m, x: getattr(m, name)(x), x, dy=normal(2**16, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(37, 259), (2051, 1408)], ids=str)
@pytest.mark.sampled(cuda=2)
def test_gated_in_every_layout(shape, dtype):
    gate, up, dy = (normal(shape, dtype, seed) for seed in range(3))
    biases = normal(shape[-1], "float32", 3), normal(shape[-1], "float32", 4)
    options = {"beta": 1.702, "limit": 3.0, "up_offset": 1.0, "p": 0.1, "key": 7}
    y, d_gate, d_up, d_biases = both(
        lambda m, g, u, b: m.swiglu(g, u, bias=b, **options), gate, up, biases, dy=dy
    )
    for layout in reference.LAYOUTS:
        function = lambda m, x, b, layout=layout: m.swiglu(x, packed=layout, bias=b, **options)
        results = both(
            function, reference.pack(layout, gate, up), reference.pack(layout, *biases), dy=dy
        )
        expected = y, reference.pack(layout, d_gate, d_up), reference.pack(layout, *d_biases)
        assert_same_bits(results, expected)


@pytest.mark.parametrize("name", [None, *reference.ACTIVATIONS])
def test_every_gated_activation(name):
    gate, up, dy = (normal((65, 136), "bfloat16", seed) for seed in range(3))
    both(lambda m, g, u: m.gated(g, u, activation=name, limit=2, limit_after=True), gate, up, dy=dy)


def test_scalars_do_not_become_float64():
    x = normal((33, 64))
    function = lambda m, x: m.dropout(m.swish(x, 1.702), 0.1, key=3)
    expected = both(function, x, dy=x)
    with jax.enable_x64():
        assert_same_bits(Jax("cuda").vjp(jax.jit(function, static_argnums=0), x, dy=x), expected)
    assert_same_bits(Torch("cuda").vjp(torch.compile(function, fullgraph=True), x, dy=x), expected)


@pytest.mark.large
@pytest.mark.parametrize(
    "shape", [(65537, 32768), (65537, 32771), (2**31 + 24,), (2**31 + 27,)], ids=str
)
def test_more_than_2_to_the_31_elements(shape):
    def last(array):
        return array[..., -24:].reshape(-1, 24)[-1]

    def passes(m, x, vjp):
        y, dx = vjp(lambda x: m.bias_act_dropout(x, None, "squared_relu", 0.5, key=7), x)
        return last(y), last(dx)

    def torch_vjp(function, x):
        y = function(x.requires_grad_())
        return y, torch.autograd.grad(y, x, x)[0]

    def jax_vjp(function, x):
        y, pull = jax.vjp(function, x)
        return y, pull(x)[0]

    first_col = shape[-1] - 24
    kept = reference.draws_at(np.prod(shape[:-1]) - 1, first_col + np.arange(24), 7) >= 32768
    expected = 18.0 * kept, 36.0 * kept
    assert_close(
        passes(torchact, torch.full(shape, 3.0, dtype=torch.bfloat16, device="cuda"), torch_vjp),
        expected,
        0,
    )
    torch.cuda.empty_cache()
    assert_close(
        jax.jit(lambda x: passes(jaxact, x, jax_vjp))(jnp.full(shape, 3.0, jnp.bfloat16)),
        expected,
        0,
    )


@pytest.mark.large
def test_bias_and_flat_arrays_beyond_2_to_the_31_elements():
    x = torch.zeros(65537, 32768, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    assert (torchact.squared_relu(x)[-1] == 9).all()
    bias = torch.zeros(32768, device="cuda", requires_grad=True)
    torchact.bias_act(x, bias, "squared_relu").backward(x)
    assert (bias.grad == 18).all()
