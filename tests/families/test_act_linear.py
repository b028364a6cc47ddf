import numpy as np
import pytest

from tests.support import reference
from tests.support.frameworks import Torch, assert_close, assert_same_bits, normal
from tests.support.reference import pack

pytestmark = pytest.mark.slow

DROP = {"p": 0.25, "key": 4}


def native(fw, weight):
    """An (in, out) matrix in the framework's layout."""
    return np.ascontiguousarray(weight.T) if isinstance(fw, Torch) else weight


@pytest.mark.parametrize("name", ["gelu", None])
def test_plain(fw, name):
    x, bias, weight, out_bias, d_out = (
        normal(shape, seed=i) for i, shape in enumerate([(2, 5, 24), 24, (24, 7), 7, (2, 5, 7)])
    )
    function = lambda m, x, b, w, c: m.act_linear(x, w, activation=name, bias=b, out_bias=c, **DROP)
    y, dx, d_bias, _ = reference.fused(x, bias, None, d_out @ weight.T, name, **DROP)
    d_weight = np.einsum("bsi,bso->io", y, d_out)
    assert_close(
        fw.vjp(function, x, bias, native(fw, weight), out_bias, dy=d_out),
        (y @ weight + out_bias, dx, d_bias, native(fw, d_weight), d_out.sum((0, 1))),
    )


@pytest.mark.parametrize("layout", [None, *reference.LAYOUTS])
@pytest.mark.sampled(jax=3, cuda=2)
def test_gated(fw, layout):
    gate, up, weight, d_out = (
        normal(s, seed=i) for i, s in enumerate([(9, 16), (9, 16), (16, 3), (9, 3)])
    )
    options = {"limit": 2.0, "up_offset": 1.0, **DROP}
    y, d_gate, d_up, _ = reference.gated(
        gate, up, (None, None), d_out @ weight.T, "silu", **options
    )
    arrays = (pack(layout, gate, up), None) if layout else (gate, up)
    gradients = (pack(layout, d_gate, d_up), None) if layout else (d_gate, d_up)
    function = lambda m, x, u, w: m.act_linear(x, w, u, activation="silu", packed=layout, **options)
    assert_close(
        fw.vjp(function, *arrays, native(fw, weight), dy=d_out),
        (y @ weight, *gradients, native(fw, y.T @ d_out)),
    )


def test_the_output_that_is_made_again_has_the_same_bits(fw):
    # With an identity matrix on both sides, the weight's gradient is the activation's output.
    x, eye = normal((32, 32), "bfloat16"), np.eye(32).astype(normal(1, "bfloat16").dtype)
    function = lambda m, x, w: m.act_linear(x, w, activation="gelu", **DROP)
    y, _, d_weight = fw.vjp(function, x, eye, dy=eye)
    assert_same_bits(native(fw, d_weight).T + y.dtype.type(0), y + y.dtype.type(0))


def test_the_output_is_not_kept(fw):
    x, weight = normal((16, 32)), native(fw, normal((32, 4)))
    plain = fw.get_saved_shapes(lambda m, x, w: m.act_linear(x, w, activation="gelu"), x, weight)
    gated = fw.get_saved_shapes(
        lambda m, x, u, w: m.act_linear(x, w, u, activation="silu"), x, x, weight
    )
    assert plain == sorted([x.shape, weight.shape])
    assert gated == sorted([x.shape, x.shape, weight.shape])


def test_second_derivative(fw):
    x, weight = normal((3, 8)), normal((8, 8), seed=1)
    w = fw.array(native(fw, weight))
    got = fw.second_derivative(lambda m, x: m.act_linear(x, w, activation="squared_relu"), x)
    assert_close(got, 2 * (x > 0) * weight.sum(1))


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 3), (3, 0)])
def test_an_empty_axis(fw, inputs, outputs):
    arrays = normal((4, inputs)), native(fw, normal((inputs, outputs))), normal(outputs)
    function = lambda m, x, w, c: m.act_linear(x, w, activation="gelu", out_bias=c)
    y, *gradients = fw.vjp(function, *arrays)
    assert_close(y, np.broadcast_to(arrays[2], (4, outputs)))
    assert_close(gradients, [0 * arrays[0], 0 * arrays[1], np.full(outputs, 4.0)])
