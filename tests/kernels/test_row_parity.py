"""Equal bits from the kernels that hold whole rows, at each width where their tiles change."""

import functools

import jax
import pytest
import torch

import torchact
from tests.contract.cases import CASES, passes
from tests.support.frameworks import Jax, Torch, assert_close
from tests.support.layouts import copy_with_layout

pytestmark = pytest.mark.cuda

NORMS = [
    (1, "bfloat16"), (7, "float32"), (128, "float16"), (300, "bfloat16"), (768, "bfloat16"),
    (1024, "float32"), (2560, "bfloat16"), (4099, "bfloat16"), (5120, "float32"),
    (8192, "float16"), (12288, "bfloat16"), (16384, "bfloat16"), (20001, "float32"),
    (65535, "bfloat16"), (65536, "bfloat16"),
]  # fmt: skip
HEADS = [(64, "bfloat16"), (80, "float16"), (128, "float32"), (256, "bfloat16"), (1027, "bfloat16")]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, size) for size in NORMS[::-1] for name in ("add_layer_norm", "rms_norm")),
        *(("rms_norm_rope", size) for size in HEADS),
    ],
    ids=str,
)
@pytest.mark.sampled(cuda=2)
@pytest.mark.long
def test_both_packages_and_any_alignment(name, size):
    """With rows enough for each backward program to loop, and against the float64 portable path."""
    width, dtype = size
    most = 2301 if dtype == "float16" else 20011  # or its sums would overflow
    case, sizes = CASES[name], ((3, min(2**21 // width + 45, most)), width, dtype)
    tensors = case.arrays(Torch("cuda"), *sizes)
    expected = passes(case.in_torch, tensors, 7)
    in_jax = jax.jit(functools.partial(passes, case.in_jax, key=7))
    case.assert_alike(in_jax(case.arrays(Jax("cuda"), *sizes)), expected)
    if width % 8 == 0:  # any other is misaligned already
        moved = {name: copy_with_layout(tensor, "odd rows") for name, tensor in tensors.items()}
        relay = functools.partial(copy_with_layout, layout="shifted")
        case.assert_alike(passes(case.in_torch, moved, 7, relay=relay), expected)
    if width > 1:  # where the gradient of x is more than rounding error
        exact = passes(case.in_torch, {name: t.double() for name, t in tensors.items()}, 7)
        assert_close(expected, exact, 1e-4 if dtype == "float32" else 2**-6)


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**19 + 1, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    weight = torch.ones(4096, device="cuda", requires_grad=True)
    y = torchact.rms_norm(x, weight, eps=7.0)
    y.backward(x)
    assert (y[-1] == 0.75).all()
    assert_close(weight.grad, torch.full((4096,), 2.25))
    cos, sin = torch.zeros(128, device="cuda"), torch.ones(128, device="cuda")
    y = torchact.rope(x.view(-1, 32, 128).transpose(0, 1), cos, sin, pairs="halves")
    assert (y[:, -1] == torch.tensor([-3] * 64 + [3] * 64, device="cuda")).all()
