"""Inputs on which similar libraries have gone wrong, with the right results written out."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

pytestmark = pytest.mark.slow

inf, nan = np.inf, np.nan


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda m, x: m.gelu(x), [-2.7], [-0.00936083]),
        (lambda m, x: m.gelu(x, "none"), [-2.7], [-0.00936083]),
        (lambda m, x: m.gelu(x, True), [-2.7], [-0.00888759]),
        (lambda m, x: m.bias_gelu(x, None, "tanh"), [-2.7], [-0.00888759]),
        (lambda m, x: m.gelu(x), [-5.5, -6, -10], [-1.044426e-7, -5.919526e-9, -7.619853e-23]),
        (lambda m, x: m.gelu_tanh(x), [-6], [-8.439647e-11]),
        (lambda m, x: m.mish(x), [-20], [-4.122307e-8]),
        (lambda m, x: m.tanh(x), [1e-8], [1e-8]),
        (lambda m, x: m.relu(x), [nan], [nan]),
        (lambda m, x: m.squared_relu(x), [nan], [nan]),
        (lambda m, x: m.smelu(x), [nan], [nan]),
        (lambda m, x: m.glu(x, packed="gate_last"), [1, 2], [0.880797]),
        (lambda m, x: m.glu(x, packed="gate_first"), [1, 2], [1.462117]),
    ],
)
@pytest.mark.sampled(cuda=2)
def test_values(fw, function, x, expected):
    np.testing.assert_allclose(fw.run(function, f32(*x)), expected, rtol=1e-5)


def test_infinities(fw):
    y, slope = fw.vjp(lambda m, x: m.gelu(x), f32(inf, -inf, nan))
    np.testing.assert_array_equal(y, [inf, 0, nan])
    np.testing.assert_array_equal(slope, [1, 0, nan])


def test_no_overflow_inside_a_formula(fw):
    for x in (np.array([800], np.float16), f32(1e20)):
        assert fw.vjp(lambda m, x: m.gelu_tanh(x), x)[1] == 1
    for function in (lambda m, x: m.mish(x), lambda m, x: m.silu(x)):
        np.testing.assert_allclose(fw.vjp(function, f32(100, -100))[1], [1, 0], atol=1e-30)


def test_kinks(fw):
    assert fw.vjp(lambda m, x: m.relu(x), f32(0))[1] == 0
    assert fw.vjp(lambda m, x: m.leaky_relu(x, 0.25), f32(0))[1] == 0.25
    assert fw.vjp(lambda m, x, b: m.bias_act(x, b, "relu"), f32(1), f32(-1))[1:] == (0, 0)
    at_limit = fw.vjp(lambda m, g, u: m.bilinear(g, u, limit=3), f32(3), f32(-3))
    assert at_limit == (-9, -3, 3)


def test_rounded_once(fw):
    y = fw.run(lambda m, g, u: m.swiglu(g, u), np.array([1.5], bfloat16), np.array([3], bfloat16))
    assert y == 3.671875


def test_bias_gradient_is_summed_in_float32(fw):
    x, dy = np.ones((32, 8), np.float16), np.full((32, 8), 3000)
    y, _, d_bias = fw.vjp(lambda m, x, b: m.bias_act(x, b, "relu"), x, np.zeros(8, "f4"), dy=dy)
    assert (y.dtype, d_bias.dtype) == (np.float16, np.float32)
    np.testing.assert_array_equal(d_bias, np.full(8, 96000))


def test_bias_gradient_is_summed_from_unrounded_terms(fw):
    x, bias = np.full((256, 8), -1, bfloat16), np.zeros(8, "f4")
    d_bias = fw.vjp(lambda m, x, b: m.bias_act(x, b, "leaky_relu"), x, bias)[2]
    np.testing.assert_allclose(d_bias, 2.56, rtol=1e-5)  # 0.01 in bfloat16 would give 2.5625


def test_residual_is_not_cast_down(fw):
    function = lambda m, x, r: m.bias_dropout_add(x, None, r, 0.0)
    y, dx, d_residual = fw.vjp(function, np.zeros(1, bfloat16), f32(1 + 2**-10))
    assert (y.dtype, dx.dtype, d_residual.dtype) == (np.float32, bfloat16, np.float32)
    assert y == 1.0009765625


def test_clamps(fw):
    def swiglu(**options):
        return fw.vjp(lambda m, g, u: m.swiglu(g, u, **options), f32(12), f32(-12))

    np.testing.assert_allclose(swiglu(limit=10), [[-99.99546], [0], [0]], rtol=1e-6)
    np.testing.assert_allclose(swiglu(limit=10, limit_after=True), [[-100], [0], [0]], rtol=1e-6)
    np.testing.assert_allclose(swiglu(limit=7, beta=1.702, up_offset=1)[0], -41.99972, rtol=1e-6)


def test_clamps_keep_nan(fw):
    y = fw.run(lambda m, g, u: m.swiglu(g, u, limit=1), f32(nan, 1), f32(1, nan))
    assert np.isnan(y).all()


@pytest.mark.parametrize("forced", [False, True])
def test_a_dropped_element_is_zero_whatever_it_held(fw, forced):
    x = np.resize(f32(nan, inf, -inf), (4, 12))
    dropped = ~fw.mask(x.shape, 0.5, 1)
    x[~dropped] = 1

    def function(m, x, bias, residual):
        with m.portable() if forced else fw.device_context():
            return m.bias_act_dropout(x, bias, "gelu", 0.5, key=1, residual=residual)

    y, dx, d_bias, _ = fw.vjp(function, x, np.zeros(12, "f4"), np.full_like(x, 7), dy=x)
    assert (y[dropped] == 7).all()
    assert (dx[dropped] == 0).all()
    assert np.isfinite(d_bias).all()


def test_rows_past_the_end_do_not_enter_the_bias_gradient(fw):
    function = lambda m, x, b: m.bias_act(x, b, "squared_relu")
    assert fw.vjp(function, np.ones((3, 1), "f4"), f32(inf))[2] == inf


def test_the_sign_of_zero_survives(fw):
    assert np.signbit(fw.run(lambda m, x: m.dropout(x, 1e-9, key=0), f32(-0.0)))
