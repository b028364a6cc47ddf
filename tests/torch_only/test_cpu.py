"""The portable path on the CPU: blocks, and what they save."""

import gc
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import torchact
from benchmarks import cpu
from tests.contract.cases import CASES
from tests.support import reference
from tests.support.frameworks import Torch, assert_close, assert_same_bits
from torchact._core.portable import blocks


def both_passes(function, arrays):
    leaves = {name: array.detach().requires_grad_() for name, array in arrays.items()}
    results = function(leaves, 7)
    loss = sum(result.square().sum() for result in results)
    return results, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("elements", [8, 50, 200])
def test_blocks_change_no_result(name, elements):
    """They split the columns, the inner rows or the outer ones; the last block is smaller."""
    case = CASES[name]
    arrays = case.arrays(Torch("cpu"), (3, 5), 18)
    before = {n: array.clone() for n, array in arrays.items()}
    with mock.patch.object(blocks, "is_supported", return_value=False):
        expected = both_passes(case.in_torch, arrays)
    with mock.patch.multiple(blocks, ELEMENTS=elements, MASK_ELEMENTS=elements):
        first, again = (both_passes(case.in_torch, arrays) for _ in range(2))
    assert_close(first, expected)
    assert_same_bits(again, first)
    assert_same_bits(arrays, before)


@pytest.mark.parametrize("p", [1e-6, 0.3, 1 - 1e-6])
def test_masks_in_blocks(p):
    with mock.patch.multiple(blocks, ELEMENTS=32, MASK_ELEMENTS=100):
        mask = torchact.dropout_mask((3, 5, 43), p, 2**63 + 5)
    np.testing.assert_array_equal(mask, reference.mask((3, 5, 43), p, 2**63 + 5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["relu", "gelu", "mish", "reglu", "bilinear"])
def test_16_bits_are_float32_rounded_once(name, dtype):
    """Though these look values up, or skip the conversions."""
    count = 2 if torchact.is_gated(name) else 1
    d_y, *inputs = (4 * torch.randn(1 + count, 8, 64)).to(dtype)
    found = []
    for precision in (dtype, torch.float32):
        leaves = [x.to(precision, copy=True).requires_grad_() for x in inputs]
        y = getattr(torchact, name)(*leaves)
        found.append([t.to(dtype) for t in (y, *torch.autograd.grad(y, leaves, d_y.to(precision)))])
    assert_same_bits(*found)


def test_vmap_in_blocks():
    x, weight, keys = torch.randn(3, 4, 20), torch.randn(3, 20), torch.arange(3)

    def loss(x, weight, key):
        return torchact.add_layer_norm(x, x * x, weight, eps=1e-5, p=0.5, key=key)[0].square().sum()

    gradient = torch.func.grad(loss, (0, 1))
    expected = [torch.stack(own) for own in zip(*map(gradient, x, weight, keys), strict=True)]
    with mock.patch.multiple(blocks, ELEMENTS=50, MASK_ELEMENTS=50):
        assert_close(list(torch.vmap(gradient)(x, weight, keys)), expected)


def test_memory_stays_level_over_growing_lengths():
    weight = torch.randn(16, requires_grad=True)

    def steps(lengths):
        for length in lengths:
            y = torchact.swiglu(x := torch.randn(length, 16), torchact.rms_norm(x, weight, eps=1.0))
            y.sum().backward()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = steps(range(1, 20)), steps(range(20, 220))
    finally:
        tracemalloc.stop()
    assert after - before < 50_000  # a quarter of a kilobyte for each length


@pytest.mark.slow
@pytest.mark.parametrize("name", cpu.OPERATIONS)
def test_peak_memory_is_at_most_twice_that_of_stock(name):
    found = cpu.Operation(name, "bfloat16", rows=256, rounds=1).prepare()()["peak_mib"]
    assert 3 <= found["torchact"] <= 2 * found["stock"]


def test_a_call_holds_on_to_no_tensor():
    x = torch.randn(4, 8)
    memory = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        torchact.sigmoid(x)
        del x
        assert memory() is None
    finally:
        gc.enable()


def test_a_flat_array_goes_in_blocks_too():
    x = torch.randn(2**21)
    assert cpu.peak_bytes(lambda: torchact.mish(x)) < 3 * x.nbytes
