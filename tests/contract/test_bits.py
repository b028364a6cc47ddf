"""Equal bits: from both packages, whichever gradients are wanted, and however the arrays lie."""

import functools
import itertools

import jax
import pytest
import torch

from shared_kernels.base.family import FAMILIES
from tests.contract.cases import CASES, every_case, every_kernel_case, passes
from tests.support.frameworks import assert_same_bits
from tests.support.layouts import LAYOUTS, copy_with_layout


def test_every_family_has_a_case():
    assert {name for case in CASES.values() for name in case.family.split()} == set(FAMILIES)


def subsets():
    for name, case in CASES.items():
        for size in range(1, len(case.axes) + 1) if "all" not in case.inexact else ():
            marks = [pytest.mark.quick] if size == 1 else [pytest.mark.slow]
            yield pytest.param(case, size, id=f"{name}-{size}", marks=marks)


@pytest.mark.parametrize(("case", "size"), list(subsets()))
@pytest.mark.sampled(interpreter=2)
def test_every_subset_of_the_gradients(twins, case, size):
    """In float32, which hides no change in the order of a sum."""
    jx, pt = twins
    sizes = ((2, 128), 256) if pt.device == "cuda" else ((1, 20), 128)
    arrays, tensors = case.arrays(jx, *sizes), case.arrays(pt, *sizes)
    expected = passes(case.in_torch, tensors, 7)
    for wanted in itertools.combinations(case.axes, size):
        case.assert_alike(passes(case.in_torch, tensors, 7, wanted), expected)
        in_jax = jax.jit(functools.partial(passes, case.in_jax, key=7, wanted=wanted))
        case.assert_alike(in_jax(arrays), expected)


@every_kernel_case
@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 40), ("float16", 21)])
@pytest.mark.versions
def test_16_bit_arrays(twins, case, dtype, width):
    jx, pt = twins
    sizes = (3, 700 if pt.device == "cuda" else 5), width, dtype
    in_jax = jax.jit(functools.partial(passes, case.in_jax, key=7))
    case.assert_alike(
        in_jax(case.arrays(jx, *sizes)), passes(case.in_torch, case.arrays(pt, *sizes), 7)
    )


@every_kernel_case
@pytest.mark.parametrize("how", LAYOUTS[1:])
@pytest.mark.sampled(interpreter=2, cuda=3)
def test_strides_and_alignment(pt_kernels, case, how):
    sizes = ((3, 700), 1032) if pt_kernels.device == "cuda" else ((2, 5), 24)
    tensors = case.arrays(pt_kernels, *sizes, "bfloat16")
    expected = passes(case.in_torch, tensors, 7)
    moved = {name: copy_with_layout(tensor, how) for name, tensor in tensors.items()}
    for _ in range(2):  # the second call takes the short cuts
        found = passes(
            case.in_torch, moved, 7, relay=functools.partial(copy_with_layout, layout=how)
        )
        case.assert_alike(found, expected)
    assert_same_bits(moved, tensors)
    assert found["y0"].is_contiguous()


@every_kernel_case
@pytest.mark.quick
def test_a_repeated_call_is_the_first_again(pt_kernels, case):
    tensors, words = case.arrays(pt_kernels), torch.tensor([0, 7], device=pt_kernels.device)
    expected = passes(case.in_torch, tensors, 7)
    for key in (7, words, words, 7):
        assert_same_bits(passes(case.in_torch, tensors, key), expected)
    if case.drops:
        assert not torch.equal(passes(case.in_torch, tensors, 8)["y0"], expected["y0"])


@every_case
@pytest.mark.parametrize(("leading", "width"), [((0, 3), 16), ((2, 0), 16)], ids=str)
@pytest.mark.sampled(jax=3)
def test_empty_arrays(host, case, leading, width):
    arrays = case.arrays(host, leading, width)
    found = passes(case.bound(host.api), arrays, 7)
    assert tuple(found["y0"].shape) == (leading if case.is_loss else (*leading, width))
    for name, array in arrays.items():
        assert found[f"d_{name}"].shape == array.shape
        assert not found[f"d_{name}"].any()
