import itertools

import numpy as np
import pytest

from tests.support import reference
from tests.support.frameworks import DTYPES, assert_close, assert_same_bits, normal
from tests.support.reference import LAYOUTS, pack

pytestmark = pytest.mark.slow

EVERYTHING = {"limit": 2.5, "up_offset": 1.0, "p": 0.2, "key": 9}


def inputs(shape, dtype="float32"):
    gate, up, dy = (normal(shape, dtype, seed) for seed in range(3))
    return gate, up, (normal(shape[-1:], dtype, 3), normal(shape[-1:], dtype, 4)), dy


def separately(fw, gate, up, biases, dy, name, **options):
    function = lambda m, g, u, b: m.gated(g, u, activation=name, bias=b, **options)
    return fw.vjp(function, gate, up, biases, dy=dy)


@pytest.mark.parametrize("name", [None, *reference.ACTIVATIONS])
@pytest.mark.sampled(jax=7, cuda=2)
def test_every_activation(fw, name):
    arguments = (*inputs((2, 5, 24)), name)
    assert_close(
        separately(fw, *arguments, **EVERYTHING), reference.gated(*arguments, **EVERYTHING)
    )


@pytest.mark.parametrize(
    "options", [{}, {"limit": 1.5, "limit_after": True}, {"up_offset": -2}], ids=str
)
@pytest.mark.sampled(jax=3)
def test_options(fw, options):
    arguments = (*inputs((9, 13)), "silu")
    assert_close(separately(fw, *arguments, **options), reference.gated(*arguments, **options))


@pytest.mark.parametrize("which", [0, 1])
def test_one_bias_of_a_pair(fw, which):
    gate, up, biases, dy = inputs((9, 16))
    biases = tuple(bias if i == which else None for i, bias in enumerate(biases))
    *results, d_biases = separately(fw, gate, up, biases, dy, "gelu")
    *expected, sums = reference.gated(gate, up, biases, dy, "gelu")
    assert_close((results, d_biases[which]), (expected, sums[which]))


ON_THE_CPU = itertools.product(
    ["jax-portable", "torch-portable", "torch-interpreter"],
    [((3, 5), "bfloat16", False), ((2, 9, 72), "float32", False), ((2, 9, 72), "float16", True)],
)
ON_THE_GPU = itertools.product(
    ["jax-cuda", "torch-cuda"], itertools.product([(3, 5), (2, 35, 136)], DTYPES, [True, False])
)


@pytest.mark.parametrize(
    ("fw", "case"),
    [*ON_THE_CPU, *(pytest.param(*pair, marks=pytest.mark.cuda) for pair in ON_THE_GPU)],
    indirect=["fw"],
    ids=str,
)
@pytest.mark.sampled(jax=3, cuda=3)
def test_five_ways_to_pass_the_same_values(fw, case):
    shape, dtype, bare = case
    gate, up, biases, dy = inputs(shape, dtype)
    options = {} if bare else EVERYTHING
    y, d_gate, d_up, d_biases = separately(
        fw, gate, up, None if bare else biases, dy, "gelu", **options
    )
    for layout in LAYOUTS:
        function = lambda m, x, b, layout=layout: m.geglu(x, packed=layout, bias=b, **options)
        got = fw.vjp(
            function, pack(layout, gate, up), None if bare else pack(layout, *biases), dy=dy
        )
        expected = y, pack(layout, d_gate, d_up), None if bare else pack(layout, *d_biases)
        if fw.kernels:
            assert_same_bits(got, expected)
        else:
            assert_close(got, expected, 1e-5 if dtype == "float32" else 2**-7)


@pytest.mark.parametrize(
    ("name", "options", "activation"),
    [
        ("glu", {}, "sigmoid"),
        ("reglu", {}, "relu"),
        ("geglu", {}, "gelu"),
        ("geglu", {"approximate": "tanh"}, "gelu_tanh"),
        ("swiglu", {}, "silu"),
        ("swiglu", {"beta": 1.702}, "quick_gelu"),
        ("bilinear", {}, None),
    ],
)
@pytest.mark.sampled(jax=3)
def test_named_forms(host, name, options, activation):
    gate, up, biases, dy = inputs((4, 6))
    function = lambda m, g, u, b: getattr(m, name)(g, u, bias=b, **options, **EVERYTHING)
    expected = reference.gated(gate, up, biases, dy, activation, **EVERYTHING)
    assert_close(host.vjp(function, gate, up, biases, dy=dy), expected)


def test_mixed_dtypes_promote(fw):
    results = fw.vjp(lambda m, g, u: m.swiglu(g, u), normal(8, "bfloat16"), normal(8, "float16"))
    assert [str(array.dtype) for array in results] == ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
@pytest.mark.sampled(jax=2, cuda=2)
def test_empty(fw, layout, shape):
    gate, up, biases, _ = inputs(shape)
    x, bias = pack(layout, gate, up), pack(layout, *biases)
    y, dx, d_bias = fw.vjp(
        lambda m, x, b: m.swiglu(x, packed=layout, bias=b, p=0.5, key=0), x, bias
    )
    assert (y.shape, dx.shape) == (shape, x.shape)
    np.testing.assert_array_equal(d_bias, np.zeros_like(bias))
