"""Strides, alignment and far offsets, which only PyTorch can present to the kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchact
from shared_kernels.execution import launch
from shared_kernels.families.act import calls
from tests.support import reference
from tests.support.frameworks import DTYPES, assert_close, assert_same_bits
from tests.support.layouts import LAYOUTS, copy_with_layout
from torchact._core.autograd import functions
from torchact._core.cuda import launcher


def both_passes(function, *tensors):
    *inputs, dy = (tensor.detach() for tensor in tensors)
    before = [tensor.clone() for tensor in tensors]
    y = function(*(tensor.requires_grad_() for tensor in inputs))
    results = y, *torch.autograd.grad(y, inputs, dy)
    assert_same_bits(tensors, before)
    return results


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.sampled_from([1, 7, 24, 136, 259])),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 4),
    gated=st.booleans(),
)
def test_bits_do_not_depend_on_the_layout(pt_kernels, shape, dtype, layouts, gated):
    def function(x, bias, other):
        if gated:
            return torchact.swiglu(x, other, bias=(bias, None), p=0.2, key=1)
        return torchact.bias_act_dropout(x, bias, "gelu", 0.2, key=1, residual=other)

    if pt_kernels.device == "cpu":  # the interpreter takes a second for each wide row
        shape = shape[0], min(shape[1], 800 // shape[2]), shape[2]
    shapes = (shape, shape[-1:], shape, shape)
    tensors = [pt_kernels.randn(*s, dtype=dtype, seed=i).detach() for i, s in enumerate(shapes)]
    assert_same_bits(
        both_passes(function, *map(copy_with_layout, tensors, layouts)),
        both_passes(function, *tensors),
    )


@pytest.mark.parametrize("gap", [2, 4, 8])
def test_strides_that_keep_some_alignment_at_an_odd_width(pt_kernels, gap):
    wide = pt_kernels.randn(2, 5, 131 + gap, dtype="bfloat16").detach()
    (x, dy), bias = wide[..., :131], pt_kernels.randn(131)
    expected = both_passes(torchact.bias_gelu, x.contiguous(), bias, dy.contiguous())
    assert_same_bits(both_passes(torchact.bias_gelu, x, bias, dy), expected)


def test_a_batch_element_has_the_same_bits_wherever_it_starts(pt_kernels):
    x, bias = pt_kernels.randn(2, 11, 131).detach(), pt_kernels.randn(2, 131, seed=1).detach()
    batched = both_passes(torch.func.vmap(torchact.bias_gelu), x, bias, x)
    alone = both_passes(torchact.bias_gelu, x[1].clone(), bias[1], x[1].clone())
    assert_same_bits(tuple(result[1] for result in batched), alone)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("how", ["shifted", "odd rows"])
@pytest.mark.parametrize("width", [1024, 1027])
@pytest.mark.sampled(cuda=2)
def test_the_order_of_a_long_sum_does_not_depend_on_alignment(dtype, how, width):
    x, dy = torch.randn(2, 9000, width, device="cuda", dtype=dtype)
    bias = torch.randn(width, device="cuda")
    assert_same_bits(
        both_passes(torchact.bias_gelu, *(copy_with_layout(t, how) for t in (x, bias, dy))),
        both_passes(torchact.bias_gelu, x, bias, dy),
    )


def test_row_strided_and_packed_views_are_read_in_place(pt_kernels, monkeypatch):
    pointers, address = [], launcher.data_ptr

    def spy(tensor):
        pointers.append(tensor.data_ptr())
        return address(tensor)

    monkeypatch.setattr(launcher, "data_ptr", spy)
    base = pt_kernels.randn(3, 5, 4, 16).detach()
    for view, layout in ((base[:, :, 1], "interleaved"), (base[:, :, 1:3], "stacked")):
        y = torchact.swiglu(view, packed=layout)
        assert pointers[-2] == view.data_ptr()
        assert_same_bits(y, torchact.swiglu(view.contiguous(), packed=layout))


def test_expanded_gradients(pt_kernels):
    x, bias = pt_kernels.randn(6, 16), pt_kernels.randn(16)
    for dy in (x[0, 0].expand_as(x), x[0].expand_as(x), x[:, :1].expand_as(x)):
        expected = both_passes(torchact.bias_gelu, x, bias, dy.contiguous())
        assert_same_bits(both_passes(torchact.bias_gelu, x, bias, dy), expected)


@pytest.mark.parametrize("rows", [1, 4])
def test_views_that_are_negated_lazily(pt_kernels, rows):
    z = torch.view_as_complex(pt_kernels.randn(rows, 1, 2).detach())
    lazy, plain = z.conj().imag, -z.imag
    assert lazy.is_neg()
    expected = both_passes(torchact.bias_gelu, plain, plain[0], plain)
    x, bias = lazy.detach().requires_grad_(), lazy[0].detach().requires_grad_()
    y = torchact.bias_gelu(x, bias)
    assert_same_bits((y, *torch.autograd.grad(y, (x, bias), lazy)), expected)


def test_a_zero_gradient_that_has_no_memory(pt_kernels):
    x, bias = pt_kernels.randn(4, 8), pt_kernels.randn(8)
    y = torchact.bias_gelu(x, bias)
    (dy,) = torch.autograd.grad(y.sgn().sum(), y)
    assert dy.data_ptr() == 0
    assert_close(torch.autograd.grad(y, (x, bias), dy), (torch.zeros(4, 8), torch.zeros(8)))


def test_a_row_stride_of_2_to_the_30(pt_kernels):
    memory = torch.empty(
        2**31 + 8, dtype=torch.bfloat16, device=pt_kernels.device
    )  # mostly untouched
    x = pt_kernels.randn(3, 8, dtype="bfloat16").detach()
    view = memory.as_strided((3, 8), (2**30, 1)).copy_(x)
    assert_same_bits(both_passes(torchact.gelu, view, view), both_passes(torchact.gelu, x, x))


@pytest.mark.parametrize(("first_col", "width"), [(16, 24), (13, 21), (10, 7), (6, 133)])
def test_a_shard_has_its_part_of_the_mask(pt_kernels, first_col, width):
    x, rows = pt_kernels.randn(3, width).detach(), [7, 2, 30]
    positions = [
        torch.tensor(p, dtype=torch.int32, device=x.device)
        for p in (rows, range(first_col, first_col + width))
    ]
    call = calls.plain_call("identity").replace(
        p=0.5, ragged=first_col % 8 > 0, results=(("y", "float32"),)
    )
    arrays = {"x": x, "row_ids": positions[0], "col_ids": positions[1]}
    y = functions.run_differentiable(call, arrays, (0, 5))["y"]
    mask = reference.mask((31, 140), 0.5, 5)[rows, first_col : first_col + width]
    assert_close(y, 2 * x.cpu().numpy() * mask)


def test_a_grid_too_tall_for_one_axis(pt_kernels, monkeypatch):
    if pt_kernels.device == "cpu":  # the same wrap-around and overshoot, at a size it can interpret
        monkeypatch.setattr(launch, "_MAX_GRID_SIZE", 4)
    batch, rows = (9 + 2, 130) if pt_kernels.device == "cpu" else (65535 + 2, 2)
    x, bias = pt_kernels.randn(batch, rows, 3), pt_kernels.randn(batch, 3, seed=1)
    results = both_passes(torch.func.vmap(torchact.bias_gelu), x, bias, x)
    value, slope = reference.activation("gelu", (x + bias[:, None]).detach().cpu())
    dx = slope * x.detach().cpu().numpy()
    assert_close(results, (value, dx, dx.sum(1)))
