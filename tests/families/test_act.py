"""`residual + dropout(activation(x + bias))` and its gradients against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shared_kernels.tiling import heuristics
from tests.support import reference
from tests.support.frameworks import DTYPES, assert_close, normal, numpy_dtype

TOLERANCE = {"bfloat16": 2**-8, "float16": 2**-10, "float32": 4e-6, "float64": 1e-12}


def check(fw, shape, name, dtypes, p=0.0, key=None, broadcast_dims=()):
    """`dtypes` are those of x, bias and residual, with None for an absent one."""
    shapes = (shape, shape[-1:], shape)
    arrays = [d and normal(s, d, i) for i, (s, d) in enumerate(zip(shapes, dtypes, strict=True))]
    y_dtype = dtypes[0] if dtypes[2] in (None, dtypes[0]) else "float32"
    dy = normal(shape, y_dtype, 9)

    def function(m, x, bias, residual):
        options = {"key": key, "broadcast_dims": broadcast_dims, "residual": residual}
        return m.bias_act_dropout(x, bias, name, p, **options)

    results = fw.vjp(function, *arrays, dy=dy)
    expected = reference.fused(*arrays, dy, name, p, key, broadcast_dims)
    for got, true, dtype in zip(results, expected, (y_dtype, *dtypes), strict=True):
        if dtype:
            assert got.dtype == numpy_dtype(dtype)
            assert_close(got, true, TOLERANCE[dtype] + 4e-6 * (dtype != "float64"))


@pytest.mark.parametrize("name", [None, *reference.ACTIVATIONS])
@pytest.mark.slow
@pytest.mark.sampled(jax=7, cuda=2)
def test_every_activation_with_every_stage(fw, name):
    check(fw, (3, 7, 136), name, ("float32",) * 3, 0.25, 11)


@pytest.mark.parametrize("shape", [(5,), (1, 1), (0, 8), (3, 0), (2100, 3), (300, 136)], ids=str)
@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.sampled(jax=3, interpreter=2, cuda=2)
@pytest.mark.slow
def test_shapes(fw, shape, p):
    check(fw, shape, "gelu", ("bfloat16", "float32", "bfloat16"), p, 3)


@pytest.mark.slow
def test_any_combination(fw):
    compiles = fw.kernels or fw.api.__name__ == "jaxact"

    @settings(max_examples=10 if compiles else 50)
    @given(
        shape=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 150)),
        name=st.sampled_from([None, "relu", "gelu", "silu"]),
        dtypes=st.tuples(st.sampled_from(DTYPES), *[st.sampled_from([None, *DTYPES])] * 2),
        p=st.sampled_from([0.0, 0.1, 0.7]),
        key=st.integers(0, 2**64 - 1),
        broadcast_dims=st.sampled_from([(), (), (0,), (1, -1)]),
    )
    def agrees(**combination):
        check(fw, **combination)

    agrees()


@pytest.mark.parametrize("shape", [(9, 129), (3, 134), (2, 140), (1, 263)], ids=str)
@pytest.mark.sampled(jax=4, cuda=2)
@pytest.mark.slow
def test_rows_that_start_anywhere_in_a_vector(fw, shape):
    check(fw, shape, "gelu", ("bfloat16", "float32", "bfloat16"), 0.25, 3)


@pytest.mark.slow
def test_a_shared_mask_on_misaligned_rows(fw):
    check(fw, (2, 5, 131), None, ("float32", None, None), 0.5, 3, (0,))


@pytest.mark.parametrize(
    ("shape", "dtype", "full"),
    [((151, 136), "bfloat16", 2), ((151, 136), "float32", 2), ((203, 131), "bfloat16", 32)],
    ids=str,
)
@pytest.mark.sampled(jax=3)
@pytest.mark.slow
@pytest.mark.costly(2)
def test_programs_that_take_several_tiles(fw, shape, dtype, full, monkeypatch):
    """Only large arrays loop, and those are too slow to interpret."""
    monkeypatch.setattr(heuristics, "TARGET_PROGRAMS", full)
    check(fw, shape, "gelu", (dtype, "float32", dtype), 0.25, 3)


def test_float64(fw):
    with fw.x64():
        check(fw, (5, 12), "gelu", ("float64",) * 3, 0.25, 11)
        assert fw.api.backend(fw.array(np.ones(1))) == "portable"


def test_rank_zero(fw):
    function = lambda m, x, b, r: m.bias_act_dropout(x, b, "squared_relu", 0.5, key=0, residual=r)
    y, dx, d_bias, d_residual = fw.vjp(function, np.float32(1), np.ones(1, "f4"), np.float32(3))
    assert (y.shape, dx.shape, d_bias.shape, d_residual.shape) == ((), (), (1,), ())
    assert (y, dx, d_bias, d_residual) == (11, 8, 8, 1)


def test_short_forms(host):
    x, bias, residual = normal((4, 9)), normal(9, seed=1), normal((4, 9), seed=2)
    forms = [
        (lambda m, x, b, r: m.bias_act(x, b, m.mish), (None, "mish")),
        (lambda m, x, b, r: m.bias_gelu(x, b), (None, "gelu")),
        (lambda m, x, b, r: m.bias_dropout(x, b, key=1), (None, None, 0.5, 1)),
        (lambda m, x, b, r: m.bias_dropout_add(x, b, r, key=1), (residual, None, 0.5, 1)),
    ]
    for function, (added, *options) in forms:
        expected = reference.fused(x, bias, added, x, *options)[0]
        assert_close(host.run(function, x, bias, residual), expected)


def test_what_the_backward_pass_keeps(fw):
    arrays = normal((16, 32)), normal(32), normal((16, 32))
    key = fw.array(np.array([1, 2], np.int32))

    def kept(name):
        function = lambda m, x, b, r: m.bias_act_dropout(x, b, name, 0.1, key=key, residual=r)
        return [shape for shape in fw.get_saved_shapes(function, *arrays) if shape != (2,)]

    assert kept("gelu") == [(16, 32), (32,)]
    assert kept(None) == []


def test_portable_gives_the_same_mask(fw):
    x = normal((6, 40))
    function = lambda m, x: m.bias_act_dropout(x, None, "gelu", 0.5, key=2)
    usual = fw.vjp(function, x)
    with fw.api.portable():
        assert fw.api.backend(fw.array(x)) == "portable"
        assert_close(fw.vjp(function, x), usual)
    assert fw.api.backend(fw.array(x)) == ("triton" if fw.kernels else "portable")
