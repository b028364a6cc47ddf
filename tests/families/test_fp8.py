"""The fp8 layer: its casts bit for bit, and its products against float64."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import jaxact
import torchact
from shared_kernels.base.family import Call
from shared_kernels.composites import fp8_linear
from shared_kernels.composites.fp8_linear import FP8_LINEAR, Options
from tests.support import fp8_reference as reference
from tests.support.frameworks import (
    Jax,
    Torch,
    assert_same_bits,
    create_framework,
    normal,
    numpy_dtype,
    to_numpy,
)
from tests.support.markers import linux_only
from torchact.fp8 import fp8_linear_siblings

BF16 = numpy_dtype("bfloat16")
ONE_ROUNDING = 2**-8


def layer(m, x, weight, bias=None):
    """With the weight in PyTorch's layout."""
    return m.fp8_linear(x, weight.T if m is jaxact else weight, bias)


def casts(fw, x, multiple=1):
    run = fw.api._core.dispatch.run_checked
    call = Call(FP8_LINEAR, Options(multiple=multiple))
    both = functools.partial(fp8_linear.cast_to_fp8, run, call, casts=("by_row", "by_col"))
    return jax.tree.map(to_numpy, (jax.jit(both) if fw.api is jaxact else both)(fw.array(x)))


def assert_casts(found, x, multiple=1):
    for name, scales, vectors in (("by_row", "row_scales", x), ("by_col", "col_scales", x.T)):
        expected = np.pad(reference.cast(vectors), ((0, 0), (0, -vectors.shape[1] % multiple)))
        assert_same_bits(found[scales], reference.compute_scales(vectors).astype(np.float32))
        assert_same_bits(found[name].astype(np.float64), expected)


def assert_product(found, expected, of_terms=2**-9):
    """Within one rounding of the result, and this share of the sum of the terms' magnitudes.

    Tensor cores add 32 fp8 products at a time, and cut each to 13 bits below the largest.
    """
    value, terms = expected
    error = np.abs(found.astype(np.float64).reshape(value.shape) - value)
    assert (error <= ONE_ROUNDING * np.abs(value) + of_terms * terms).all()


def assert_passes(fw, x, weight, d_y):
    found = fw.vjp(layer, x, weight, dy=d_y)
    flat = (array.reshape(-1, array.shape[-1]) for array in (x, weight, d_y))
    for own, expected in zip(found, reference.compute_linear_matmuls(*flat), strict=True):
        assert own.dtype == x.dtype
        assert_product(own, expected, 2**-9 if fw.device == "cuda" else 2**-20)
    return found


def spread(shape, seed=0):
    """Rows and columns whose sizes differ by up to 2²⁴, so that no scale can serve another."""
    rows, cols = (2.0 ** np.random.default_rng(n).integers(-12, 12, n) for n in shape)
    return (normal(shape, seed=seed) * rows[:, None] * cols).astype(BF16)


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(37, 100), (144, 272), (1, 1)], ids=str)
@pytest.mark.parametrize("multiple", [1, 16])
@pytest.mark.sampled(cpu=2)
def test_the_casts_bit_for_bit(fw, shape, multiple):
    x = spread(shape)
    assert_casts(casts(fw, x, multiple), x, multiple)


def test_every_bfloat16_as_the_largest_of_a_row_and_beside_it(fw):
    """A row's first element sets its scale, and the others lie on and around the ties below it."""
    first = 0x0080 if fw.kernels else 0x0D80  # XLA flushes subnormal numbers on a CPU
    step = 1 if fw.device == "cuda" else 127
    largest = np.arange(first, 0x7F80, step)
    below = np.array([0, *range(1, 32), *range(1700, 2500, 25)])
    x = (np.maximum(largest[:, None] - below, 0) | (below % 2 << 15)).astype(np.uint16).view(BF16)
    assert_casts(casts(fw, x), x)


@pytest.mark.parametrize(("largest", "scale"), [(448, 1), (450, 2), (224, 0.5), (1, 2**-8)])
def test_known_scales(host, largest, scale):
    assert casts(host, np.array([[0, -largest]], BF16))["row_scales"] == [scale]


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(8192, 4096), (8200, 14336), (20001, 1001)], ids=str)
def test_the_casts_of_large_arrays_are_those_of_the_portable_path_in_both_packages(shape):
    x = spread(shape)
    expected = casts(Torch("cpu"), x)
    assert_same_bits([casts(Jax("cuda"), x), casts(Torch("cuda"), x)], [expected, expected])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("leading", "k", "n"), [((37,), 100, 50), ((2, 24), 32, 48), ((), 16, 16), ((3, 99), 260, 270)]
)
@pytest.mark.sampled(cpu=2)
def test_the_three_products(fw, leading, k, n):
    x, d_y = normal((*leading, k), "bfloat16", 1), normal((*leading, n), "bfloat16", 2)
    assert_passes(fw, x, spread((n, k)), d_y)


@pytest.mark.optimised
@pytest.mark.parametrize("exponents", [(120, -100), (-100, 120)], ids=str)
def test_a_large_scale_does_not_overflow_a_finite_result(host, exponents):
    x, weight = (np.full((2, 16), 2.0**exponent, BF16) for exponent in exponents)
    assert (host.run(layer, x, weight) == 16 * 2.0**20).all()


@pytest.mark.optimised
def test_xla_does_not_optimise_the_rounding_away(jx):
    x, weight = normal((8, 32), seed=1), normal((16, 32), seed=2)
    with jaxact.portable():
        found = jax.jit(functools.partial(layer, jaxact))(x, weight)
    np.testing.assert_allclose(found, reference.matmul(x, weight)[0], rtol=2**-13, atol=2**-5)


def test_xla_may_fold_the_cast_of_a_transposed_constant(jx):
    x, weight = normal((4, 16), "bfloat16"), spread((16, 16))
    frozen = jax.checkpoint(jax.jit(functools.partial(layer, jaxact)))
    assert_product(to_numpy(jax.jit(lambda: frozen(x, weight))()), reference.matmul(x, weight))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "sizes", [(131072, 256, 256), (256, 131072, 256), (256, 256, 131072)], ids=str
)
@pytest.mark.parametrize("package", ["jax", "torch"])
def test_a_long_sum_of_one_sign(package, sizes):
    """In each of the three products. Sums that keep only 14 bits would stop growing."""
    m, k, n = sizes
    arrays = [abs(normal(s, "bfloat16", i)) for i, s in enumerate([(m, k), (n, k), (m, n)])]
    assert_passes(create_framework(package, "cuda"), *arrays)


def test_a_large_product_under_vmap_and_scan(jx):
    """Large enough for XLA's fp8 product."""
    x, weight = normal((2, 2, 256, 256), "bfloat16"), spread((256, 256))
    mapped = jax.vmap(lambda x: layer(jaxact, x, weight))
    y = jax.jit(lambda x: jax.lax.map(mapped, x))(x)
    assert_product(to_numpy(y), reference.matmul(x.reshape(-1, 256), weight))


def test_the_bias_and_its_gradient_are_not_cast(fw):
    x, weight = normal((37, 100), "bfloat16", 1), spread((50, 100))
    bias, d_y = 2**10 * normal((50,), "bfloat16", 3), normal((37, 50), "bfloat16", 2)
    y, _, _, d_bias = fw.vjp(layer, x, weight, bias.astype(BF16), dy=d_y)
    value, terms = reference.matmul(x, weight)
    # JAX rounds the product before it adds the bias, as a Flax layer does.
    assert_product(y, (value + bias.astype(BF16), terms + 2 * abs(value)))
    exact = d_y.astype(np.float64)
    assert_product(d_bias, (exact.sum(0), abs(exact).sum(0)), 2**-20)


def test_rows_of_zeros_and_tiny_gradients(fw):
    x, weight = normal((37, 100), "bfloat16", 1), normal((50, 100), "bfloat16", 3, 0.02)
    d_y = normal((37, 50), "bfloat16", 2, 1e-30)
    x[3], x[:, 4], weight[5], d_y[6] = 0, 0, 0, 0
    y, d_x, d_weight = assert_passes(fw, x, weight, d_y)
    assert not (y[3].any() or y[:, 5].any() or d_x[6].any() or d_weight[:, 4].any())
    assert d_x[0].all()


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_vector_that_is_not_finite_spoils_its_own_results_only(fw, value):
    x, weight = normal((37, 100), "bfloat16", 1), normal((50, 100), "bfloat16", 3)
    x[3, 4] = value
    y, d_x, d_weight = (np.isfinite(a.astype("f4")) for a in fw.vjp(layer, x, weight))
    assert (y == (np.arange(37) != 3)[:, None]).all()
    assert (d_weight == (np.arange(100) != 4)).all()
    assert d_x.all()


@pytest.mark.parametrize("sizes", [(0, 16, 8), (4, 0, 8), (4, 16, 0)], ids=str)
@pytest.mark.sampled(cpu=2)
def test_empty_arrays(fw, sizes):
    m, k, n = sizes
    x, weight, bias = (np.ones(shape, BF16) for shape in [(m, k), (n, k), (n,)])
    expected = np.ones((m, n), BF16), 0 * x, 0 * weight, np.full(n, m, BF16)
    assert_same_bits(fw.vjp(layer, x, weight, bias), expected)


def kept(fw, frozen):
    """The bytes of each array that the backward pass keeps."""
    x, weight = (fw.array(normal(shape, "bfloat16")) for shape in [(64, 32), (48, 32)])
    if fw.api is jaxact:
        function = lambda x, w=weight.T: jaxact.fp8_linear(x, w)
        arrays = jax.tree.leaves(jax.vjp(function, *[x, weight.T][: 2 - frozen])[1])
    else:
        arrays = []
        with torch.autograd.graph.saved_tensors_hooks(arrays.append, id):
            torchact.fp8_linear(x.requires_grad_(), weight.requires_grad_(not frozen))
    return sorted(array.nbytes for array in arrays if array.nbytes)


def test_the_backward_pass_keeps_x_in_8_bits_and_for_a_frozen_weight_not_at_all(host):
    scales, weight = [4 * 32] * 2, 2 * 48 * 32
    assert kept(host, frozen=False) == [*scales, 64 * 32, weight]
    assert kept(host, frozen=True) == [*scales, weight]


@pytest.mark.parametrize(
    ("wanted", "cast_arrays", "products"), [("x", 4, 2), ("weight", 4, 2), ("x weight", 6, 3)]
)
def test_an_unwanted_gradient_costs_no_cast_and_no_product(wanted, cast_arrays, products):
    arrays = {"x": normal((64, 32), "bfloat16"), "weight": normal((32, 48), "bfloat16")}
    loss = lambda moving: jaxact.fp8_linear(**arrays | moving).sum()
    program = str(jax.make_jaxpr(jax.value_and_grad(loss))({n: arrays[n] for n in wanted.split()}))
    assert program.count("'float8_e4m3fn')") == cast_arrays
    assert program.count("dot_general") == products


def test_both_layouts_of_the_weight_give_the_same_bits(pt_all):
    x, weight = normal((37, 100), "bfloat16", 1), spread((50, 100))
    y, d_x, d_weight = pt_all.vjp(lambda m, x, w: m.fp8_linear(x, w.T), x, weight.T)
    assert_same_bits((y, d_x, d_weight.T), pt_all.vjp(layer, x, weight))


def make_siblings(fw):
    """`x`, three weights of different widths, and a bias for the second."""
    shapes = [(2, 9, 32), (48, 32), (16, 32), (1, 32), (16,)]
    return [fw.randn(*shape, dtype="bfloat16", seed=i) for i, shape in enumerate(shapes)]


def run_siblings(x, q, k, v, bias):
    return fp8_linear_siblings(x, [q, k, v], [None, bias, None])


@pytest.mark.parametrize("mode", ["eager", "torch.func", "compiled", "autocast", "mixed layouts"])
@pytest.mark.versions
def test_siblings_give_the_bits_of_separate_calls(pt, mode):
    inputs = x, q, k, v, bias = make_siblings(pt)
    expected = [torchact.fp8_linear(x, w, b) for w, b in [(q, None), (k, bias), (v, None)]]
    d_outputs = tuple(y.detach() + 1 for y in expected)
    if mode == "torch.func":
        outputs, vjp = torch.func.vjp(run_siblings, *inputs)
        gradients = vjp(d_outputs)
    else:
        function = {
            "eager": run_siblings,
            "compiled": torch.compile(run_siblings, fullgraph=True, backend="aot_eager"),
            "autocast": torch.autocast(pt.device, torch.bfloat16)(
                lambda *inputs: run_siblings(*[tensor.float() for tensor in inputs])
            ),
            "mixed layouts": lambda x, q, *rest: run_siblings(x, q.T.contiguous().T, *rest),
        }[mode]
        outputs = function(*inputs)
        gradients = torch.autograd.grad(outputs, inputs, d_outputs)
    assert_same_bits(outputs, expected)
    assert_same_bits(gradients, torch.autograd.grad(expected, inputs, d_outputs))


def test_siblings_cast_and_save_x_once_and_skip_an_unused_output(pt_all):
    inputs = x, q, k, v, bias = make_siblings(pt_all)
    saved = []
    with (
        mock.patch.object(fp8_linear, "cast_to_fp8", wraps=fp8_linear.cast_to_fp8) as spy,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        run_siblings(*inputs)[1].sum().backward()
    shapes = [tuple(call.args[2].shape) for call in spy.call_args_list]
    assert shapes == [(18, 32), q.shape, k.shape, v.shape, (18, 16), k.shape]
    assert [t.shape for t in saved if t.itemsize == 1] == [(32, 32)]  # 18 tokens, padded
    assert (q.grad, v.grad) == (None, None)
    expected = torch.autograd.grad(torchact.fp8_linear(x, k, bias).sum(), [x, k, bias])
    assert_same_bits([x.grad, k.grad, bias.grad], expected)


def test_second_derivatives_and_forward_mode_are_refused(host):
    """Those of a rounding would be zero, or worse."""
    weight = host.array(normal((16, 16), "bfloat16"))
    function = lambda m, x: m.fp8_linear(x, weight) ** 2
    with pytest.raises(NotImplementedError, match="first derivatives in reverse mode only"):
        host.second_derivative(function, normal((4, 16), "bfloat16"))
    if host.api is torchact:
        loss = lambda x: function(torchact, x).sum()
        with pytest.raises(NotImplementedError, match="first derivatives"):
            torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(weight)
        with pytest.raises(NotImplementedError, match="first derivatives"):
            torch.func.jvp(loss, (weight,), (weight,))


@pytest.mark.parametrize(
    ("shapes", "dtypes", "error", "message"),
    [
        ([(4, 8), (6, 6)], "ee", ValueError, r"weight has shape \(6, 6\); x of shape"),
        ([(), (6, 6)], "ee", ValueError, r"here \(\)"),
        ([(4, 6), (6,)], "ee", ValueError, r"weight has shape \(6,\)"),
        ([(4, 6), (6, 6), (4,)], "eee", ValueError, r"bias has shape \(4,\); weight needs \(6,\)"),
        ([(4, 6), (6, 6)], "ef", TypeError, "weight has dtype float32; x has float16"),
        ([(4, 6), (6, 6)], "ii", TypeError, "x has dtype int32; it must be bfloat16"),
    ],
)
def test_wrong_arguments(host, shapes, dtypes, error, message):
    with pytest.raises(error, match=message):
        host.run(lambda m, *arrays: m.fp8_linear(*arrays), *map(np.zeros, shapes, dtypes))


def test_the_kernels_take_bfloat16_only(twins):
    for fw in twins:
        with pytest.raises(TypeError, match="take bfloat16 on a GPU, got float32"):
            fw.run(layer, normal((4, 16)), normal((16, 16)))


@linux_only
def test_an_older_gpu_is_refused():
    from tests.support import offline

    x = torch.zeros(16, 16, dtype=torch.bfloat16)
    with (
        offline.record_compiled_kernels(80),
        pytest.raises(RuntimeError, match=r"sm_89 .* is sm_80"),
    ):
        torchact.fp8_linear(x, x)


def test_a_jagged_tensor_is_refused():
    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    with pytest.raises(TypeError, match=r"pass its values\(\)"):
        torchact.fp8_linear(x, torch.ones(4, 4))
