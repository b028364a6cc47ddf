"""`lora_linear` against float64, with masks from the NumPy implementation of the mask format."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchact
from tests.support import reference
from tests.support.frameworks import Torch, assert_close, assert_same_bits, normal
from torchact.lora import lora_linear_siblings

TOLERANCES = {"float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}


def make_arrays(leading, width, rank, dtype="float32", adapter_dtype=None, seed=0):
    """`x`, `weight`, `lora_a`, `lora_b`, `bias` and `d_y`, in PyTorch's layout."""
    shapes = (*leading, width), (12, width), (rank, width), (12, rank), (12,), (*leading, 12)
    dtypes = dtype, dtype, *2 * [adapter_dtype or dtype], dtype, dtype
    scales = 1, width**-0.5, width**-0.5, rank**-0.5, 1, 1
    return [
        normal(*own[:2], seed + i, own[2])
        for i, own in enumerate(zip(shapes, dtypes, scales, strict=True))
    ]


def compute_reference(arrays, scale, mask):
    """The result and the five gradients. `mask` holds the factor on each element of `x`."""
    x, weight, a, b, bias, d_y = (array.astype(np.float64) for array in arrays)
    rows, dropped, d_rows = (z.reshape(-1, z.shape[-1]) for z in (x, x * mask, d_y))
    y = x @ weight.T + bias + scale * (x * mask) @ a.T @ b.T
    d_x = d_y @ weight + scale * mask * (d_y @ b @ a)
    d_a, d_b = scale * (d_rows @ b).T @ dropped, scale * d_rows.T @ dropped @ a.T
    return y, d_x, d_rows.T @ rows, d_a, d_b, d_rows.sum(0)


def get_mask(shape, p, key):
    return reference.mask(shape, p, key) / (1 - p)


def run_both_passes(fw, arrays, **options):
    """`compute_reference` by the package of `fw`, with matrices in PyTorch's layout."""

    def transpose_matrices(values):
        return [
            v.T if i in (1, 2, 3) and not isinstance(fw, Torch) else v for i, v in enumerate(values)
        ]

    function = lambda m, *inputs: m.lora_linear(*inputs, **options)
    y, *gradients = fw.vjp(function, *transpose_matrices(arrays[:5]), dy=arrays[5])
    return y, *transpose_matrices(gradients)


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize(
    ("leading", "width", "rank", "dtype"),
    [
        ((), 8, 1, "float32"),
        ((2, 35), 77, 5, "float32"),
        ((530,), 648, 16, "bfloat16"),
        ((3, 23), 136, 40, "float16"),
        ((70,), 72, 256, "bfloat16"),
    ],
    ids=str,
)
@pytest.mark.sampled(jax=2)
def test_values_and_gradients(fw, leading, width, rank, dtype, p):
    arrays = make_arrays(leading, width, rank, dtype)
    expected = compute_reference(arrays, 1.5, get_mask(arrays[0].shape, p, 7))
    assert_close(run_both_passes(fw, arrays, scale=1.5, p=p, key=7), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_float32_adapters_get_unrounded_gradients(fw, p):
    """Sums of small integers are exact in float32, and too long for bfloat16's 8 bits."""
    rng = np.random.default_rng(0)
    arrays = make_arrays((1001,), 16, 2, "bfloat16", "float32")
    arrays = [rng.integers(0, 2, array.shape).astype(array.dtype) for array in arrays]
    expected = compute_reference(arrays, 1.0, get_mask(arrays[0].shape, p, 7))
    actual = run_both_passes(fw, arrays, p=p, key=7)
    assert [str(array.dtype) for array in actual[:2]] == ["bfloat16"] * 2
    assert_same_bits(actual[3:5], [array.astype(np.float32) for array in expected[3:5]])


def test_dropout_reaches_only_the_adapter(fw):
    ones, x = np.ones((1, 1), np.float32), np.ones((64, 1), np.float32)
    run = lambda x, **options: fw.run(lambda m, x, w: m.lora_linear(x, w, w, w, **options), x, ones)
    assert set(run(x, p=0.5, key=0).ravel()) == {1, 3}
    assert set(run(x, p=0.5, training=False).ravel()) == {2}
    assert set(run(x, p=1.0, key=0).ravel()) == {1}
    assert run(x[:0], p=0.5, key=0).shape == (0, 1)


def test_neither_the_mask_nor_the_dropped_input_is_saved(fw):
    x, square = normal((40, 12)), normal((12, 12))
    saved = fw.get_saved_shapes(
        lambda m, x, w: m.lora_linear(x, w, w[:2].T @ w[:2], w, p=0.5, key=0), x, square
    )
    assert [shape for shape in saved if 40 in shape] == [(40, 12), (40, 12)]  # x and h


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", np.float32(1), ValueError, r"x has shape \(\)"),
        ("x", np.ones((3, 8), np.int32), TypeError, "x"),
        ("weight", normal((7, 7)), ValueError, r"weight has shape \(7, 7\).*\(3, 8\)"),
        ("weight", normal((8, 8), "float16"), TypeError, "weight has dtype float16"),
        ("lora_a", normal((8,)), ValueError, r"lora_a has shape \(8,\)"),
        ("lora_a", normal((8, 8), "bfloat16"), TypeError, "lora_a has dtype bfloat16"),
        ("lora_b", normal((7, 7)), ValueError, r"lora_b has shape \(7, 7\).*\(8, 8\)"),
        ("bias", normal(7), ValueError, r"bias has shape \(7,\).*\(8,\)"),
        ("weight", None, TypeError, "weight must be"),
        ("scale", "2", TypeError, "scale must be a Python number"),
        ("p", 2.0, ValueError, "p must be between 0 and 1"),
    ],
)
def test_invalid_arguments(host, name, value, error, message):
    arguments = {
        "x": normal((3, 8)),
        **dict.fromkeys(["weight", "lora_a", "lora_b"], normal((8, 8))),
    }
    arguments[name] = value
    arguments = {n: host.array(v) if hasattr(v, "dtype") else v for n, v in arguments.items()}
    with pytest.raises(error, match=message):
        host.api.lora_linear(**arguments)


def test_the_rank_is_limited(host):
    shapes = [(3, 8), (8, 8), (257, 8), (8, 257)]
    arrays = [normal(s if isinstance(host, Torch) or s == (3, 8) else s[::-1]) for s in shapes]
    with pytest.raises(ValueError, match="rank 257; it must be from 1 to 256"):
        host.run(lambda m, *a: m.lora_linear(*a), *arrays)


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_siblings_have_their_own_masks_and_one_input_gradient(pt_all, dtype, p):
    """The third sibling's output is unused, and the second has no weight."""
    siblings = [make_arrays((2, 37), 136, 4, dtype, "float32", seed=10 * i) for i in range(3)]
    for arrays in siblings:
        arrays[0] = siblings[0][0]
    siblings[1][1] *= 0
    masks = get_mask((3, 2, 37, 136), p, 7)
    expected = [compute_reference(a, 0.5, mask) for a, mask in zip(siblings, masks, strict=True)]

    x = pt_all.array(siblings[0][0]).requires_grad_()
    names = "weight", "lora_a", "lora_b", "bias"
    projections = [
        {n: pt_all.array(a).requires_grad_() for n, a in zip(names, arrays[1:], strict=False)}
        for arrays in siblings
    ]
    del projections[1]["weight"]
    outputs = lora_linear_siblings(x, projections, 0.5, p, key=7)
    torch.autograd.backward(outputs[:2], [pt_all.array(arrays[5]) for arrays in siblings[:2]])

    assert_close(outputs, [results[0] for results in expected], TOLERANCES[dtype])
    assert_close(x.grad, expected[0][1] + expected[1][1], TOLERANCES[dtype])
    for projection, results in zip(projections[:2], expected, strict=False):
        for name, tensor in projection.items():
            assert_close(tensor.grad, results[2 + names.index(name)], TOLERANCES[dtype])
    assert [tensor.grad for tensor in projections[2].values()] == [None] * 4


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_frozen_weight_costs_two_matmuls_also_at_the_end_of_a_checkpoint(is_checkpointed):
    x, weight = torch.randn(64, 256, requires_grad=True), torch.randn(256, 256)
    adapter = [torch.randn(shape, requires_grad=True) for shape in ((1, 256), (256, 1))]
    function = lambda x: torchact.lora_linear(x.sin(), weight, *adapter)
    expected = torch.autograd.grad(function(x).sum(), (x, *adapter))
    with FlopCounterMode(display=False) as counter:
        y = checkpoint(function, x, use_reentrant=False) if is_checkpointed else function(x)
        actual = torch.autograd.grad(y.sum(), (x, *adapter))
    assert round(counter.get_total_flops() / (2 * 64 * 256 * 256), 1) == 2
    assert_close(actual, expected)


def test_a_checkpoint_frees_its_input_and_can_be_differentiated_twice():
    def differentiate_twice(run):
        x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
        weight = torch.eye(4).requires_grad_()
        y = run(lambda x: torchact.lora_linear(x.sin(), weight, weight, weight, p=0.5, key=1), x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    run_checkpointed = lambda function, x: checkpoint(function, x, use_reentrant=False)
    assert_close(differentiate_twice(run_checkpointed), differentiate_twice(lambda f, x: f(x)))

    x = torch.eye(4, requires_grad=True) * 2
    y = run_checkpointed(lambda x: torchact.lora_linear(x, x, x, x), x)
    reference_to_x = weakref.ref(x)
    del x
    y.sum().backward()
    assert reference_to_x() is None
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


@pytest.mark.parametrize("p", [0.0, 0.25])
def test_autocast(pt, p):
    arrays = make_arrays((9,), 16, 4)
    tensors = [pt.array(array).requires_grad_() for array in arrays[:5]]
    with torch.autocast(pt.device, torch.bfloat16):
        y = torchact.lora_linear(*tensors, p=p, key=7)
    gradients = torch.autograd.grad(y, tensors, pt.array(arrays[5]).bfloat16())
    assert (y.dtype, {g.dtype for g in gradients}) == (torch.bfloat16, {torch.float32})
    assert_close((y, *gradients), compute_reference(arrays, 1.0, get_mask((9, 16), p, 7)), 2**-6)
