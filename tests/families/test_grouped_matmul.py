"""`moe.matmul`, against a float64 loop over the groups."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torchact
from tests.support import experts_reference as reference
from tests.support.frameworks import Torch, assert_close, assert_same_bits, create_framework, normal

TOLERANCE = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 1e-5}
"""Of the largest element: half a unit in its last place, in 16 bits."""


def product(fw, sizes, dtype="int32"):
    given = fw.array(np.asarray(sizes, dtype))
    return lambda m, rows, matrices: m.moe.matmul(rows, matrices, given)


def operands(rows, count, inner, cols, dtype):
    """d_y, the rows and the matrices."""
    shapes = (rows, cols), (rows, inner), (count, inner, cols)
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("sizes", "rows", "inner", "cols", "dtype"),
    [
        ([0, 5, 0], 5, 16, 16, "float32"),
        ([1, 63, 0, 129], 200, 72, 264, "bfloat16"),
        ([3, -2, 1, 9], 11, 37, 5, "float16"),
        ([1, 0, 0, 0, 1, 1, 0], 3, 1, 1, "float32"),
        ([0, 0], 4, 16, 16, "float32"),
        ([2, 3], 0, 16, 16, "float32"),
        ([2, 3], 5, 0, 16, "float32"),
    ],
    ids=str,
)
@pytest.mark.quick
@pytest.mark.versions(2)
def test_both_passes(fw, sizes, rows, inner, cols, dtype):
    """Rows past the last group hold NaN. A negative size is 0, and groups end at the last row."""
    d_y, x, matrices = operands(rows, len(sizes), inner, cols, dtype)
    end = sum(max(size, 0) for size in sizes)
    x[end:], d_y[end:] = np.nan, np.nan
    found = fw.vjp(product(fw, sizes), x, matrices, dy=d_y)
    assert_close(found, reference.matmul(sizes, d_y, x, matrices), TOLERANCE[dtype])


def test_a_nan_stays_in_its_group(fw):
    sizes = [1, 63, 0, 129]
    d_y, x, matrices = operands(200, 4, 72, 264, "bfloat16")
    expected = fw.vjp(product(fw, sizes), x, matrices, dy=d_y)
    for array in (x[1:64], d_y[1:64], matrices[1:3]):
        array[...] = np.nan
    found = fw.vjp(product(fw, sizes), x, matrices, dy=d_y)
    for array, clean, own in zip(found, expected, (slice(1, 64), slice(1, 64), 1), strict=True):
        assert np.isnan(array[own].astype("f4")).all()
        assert_same_bits(np.delete(array, own, 0), np.delete(clean, own, 0))


@pytest.mark.cuda
@pytest.mark.parametrize(("inner", "cols"), [(2048, 768), (520, 1000)])
def test_more_tiles_than_programs(inner, cols):
    fw, sizes = Torch("cuda"), np.random.default_rng(0).integers(0, 900, 20).tolist()
    d_y, x, matrices = operands(sum(sizes) + 300, 20, inner, cols, "bfloat16")
    found = fw.vjp(product(fw, sizes), x, matrices, dy=d_y)
    assert_close(found, reference.matmul(sizes, d_y, x, matrices), 2**-8)


@pytest.mark.cuda
@pytest.mark.parametrize("package", ["jax", "torch"])
def test_large_matrices(package):
    fw, sizes = create_framework(package, "cuda"), [129, 0, 300]
    d_y, x, matrices = operands(450, 3, 4096, 4096, "bfloat16")
    found = fw.vjp(product(fw, sizes), x, matrices, dy=d_y)
    assert_close(found, reference.matmul(sizes, d_y, x, matrices), 2**-8)


@pytest.mark.parametrize("dtype", ["int64", "uint8"])
def test_any_integer_sizes(pt_all, dtype):
    sizes = [2, 2**40 if dtype == "int64" else 255, 1]
    d_y, x, matrices = operands(5, 3, 16, 16, "float32")
    found = pt_all.vjp(product(pt_all, sizes, dtype), x, matrices, dy=d_y)
    assert_close(found, reference.matmul(sizes, d_y, x, matrices))


@pytest.mark.parametrize("widths", [(72, 264), pytest.param((24, 200), marks=pytest.mark.slow)])
def test_a_transposed_view_gets_a_gradient_of_its_own_layout(pt_all, widths):
    """A side of 24 takes other tensor-core instructions as a tile's rows than as its columns."""
    d_y, x, matrices = map(pt_all.array, operands(200, 4, *widths, "bfloat16"))
    sizes = pt_all.array([1, 63, 0, 129])

    def passes(matrices):
        inputs = x.requires_grad_(), matrices.requires_grad_()
        y = torchact.moe.matmul(*inputs, sizes)
        return y, *torch.autograd.grad(y, inputs, d_y)

    found = passes(view := matrices.mT.contiguous().mT)
    assert found[2].stride() == view.stride()
    compare = assert_same_bits if pt_all.kernels else lambda *pair: assert_close(*pair, 2**-7)
    compare([tensor.contiguous() for tensor in found], passes(matrices))


@contextlib.contextmanager
def tf32_allowed():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with jax.default_matmul_precision("tensorfloat32"):
            yield
    finally:
        matmul.fp32_precision = before


def test_float32_follows_the_frameworks_precision(twins):
    """TensorFloat-32 has 10 bits of fraction, and 1 + 3/4096 is nearest to 1 + 4/4096."""
    x, ones = np.full((2, 16), 1 + 3 / 4096, "f4"), np.ones((1, 16, 16), "f4")
    x[1, 0] = np.array(0x7FFFFFFF, "i4").view("f4")
    for fw in twins:
        with tf32_allowed():
            rounded = fw.run(product(fw, [2]), x, ones)
        assert (rounded[0] == 16 * (1 + 4 / 4096)).all()
        assert np.isnan(rounded[1]).all()
        assert (fw.run(product(fw, [2]), x, ones)[0] == 16 * (1 + 3 / 4096)).all()


@pytest.mark.parametrize("twins", ["interpreter"], indirect=True)
def test_float32_is_not_rounded_on_a_gpu_without_tf32(twins):
    x, ones = np.full((2, 16), 1 + 3 / 4096, "f4"), np.ones((1, 16, 16), "f4")
    with (
        mock.patch("jaxact._core.launcher.get_capability", return_value=75),
        mock.patch("torchact._core.runtime.device.get_capability", return_value=75),
        tf32_allowed(),
    ):
        for fw in twins:
            for result in fw.vjp(product(fw, [2]), x, ones, dy=x)[:2]:
                assert (result == 16 * (1 + 3 / 4096)).all()


@pytest.mark.parametrize("count", [1, 7, 64, 1000])
def test_the_portable_form_costs_at_most_two_dense_products(count):
    sizes = torch.bincount(torch.arange(256) ** 2 % count, minlength=count)
    with torchact.portable(), FlopCounterMode(display=False) as counter:
        torchact.moe.matmul(torch.ones(256, 8), torch.ones(count, 8, 4), sizes)
    assert 1 <= counter.get_total_flops() / (2 * 256 * 8 * 4) <= 2


def test_frozen_matrices_keep_no_rows(host):
    _, x, matrices = operands(5, 3, 7, 4, "float32")
    own = product(host, [2, 0, 3])
    assert (5, 7) not in host.get_saved_shapes(lambda m, x: own(m, x, host.array(matrices)), x)
    assert (5, 7) in host.get_saved_shapes(own, x, matrices)


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        (((1, 5, 7), (3, 7, 4), (3,)), ValueError, r"rows has shape \(1, 5, 7\)"),
        (((5, 7), (7, 4), (3,)), ValueError, r"weights has shape \(7, 4\); it must be a stack"),
        (((5, 7), (0, 7, 4), (0,)), ValueError, "one or more matrices"),
        (((5, 7), (3, 4, 7), (3,)), ValueError, r"need \(E, 7, N\)"),
        (((5, 7), (3, 7, 4), (2,)), ValueError, r"group_sizes has shape \(2,\).* need \(3,\)"),
    ],
)
def test_wrong_shapes(host, shapes, error, message):
    arrays = [np.zeros(s, dtype) for s, dtype in zip(shapes, ("f4", "f4", "i4"), strict=True)]
    with pytest.raises(error, match=message):
        host.api.moe.matmul(*map(host.array, arrays))


def test_wrong_dtypes(host):
    x, matrices = host.array(normal((5, 7))), host.array(normal((3, 7, 4)))
    sizes = host.array(np.ones(3, "i4"))
    with pytest.raises(TypeError, match="group_sizes has dtype float32"):
        host.api.moe.matmul(x, matrices, matrices[:, 0, 0])
    with pytest.raises(TypeError, match="rows has dtype int32"):
        host.api.moe.matmul(host.array(np.ones((5, 7), "i4")), matrices, sizes)
    with pytest.raises(TypeError, match=r"group_sizes must be a .*, got NoneType"):
        host.api.moe.matmul(x, matrices, None)
    narrow = host.array(normal((5, 7), "bfloat16"))
    if host.api is torchact:
        with pytest.raises(TypeError, match="weights has dtype float32; rows has bfloat16"):
            torchact.moe.matmul(narrow, matrices, sizes)
    else:
        assert host.api.moe.matmul(narrow, matrices, sizes).dtype == "float32"
