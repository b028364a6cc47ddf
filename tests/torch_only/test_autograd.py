import gc
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch import func

import torchact
from tests.support.frameworks import assert_close, assert_same_bits
from tests.torch_only.functions import fused, with_gradients


def test_grad_of_vmap(pt_all):
    x, bias = pt_all.randn(2, 3, 16), pt_all.randn(16, seed=1)
    got = func.grad(lambda bias: func.vmap(lambda x: fused(x, bias, 1))(x).sum())(bias)
    assert_close(got, torch.autograd.grad(sum(fused(row, bias, 1).sum() for row in x), bias))


def test_vmap_randomness(pt):
    x = torch.ones(3, 64, device=pt.device)
    for randomness, masks in (("same", 1), ("different", 3)):
        assert len(func.vmap(torchact.dropout, randomness=randomness)(x).unique(dim=0)) == masks
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(torchact.dropout)(x)
    steps = torch.arange(3, device=pt.device)
    folded = func.vmap(lambda x, n: torchact.dropout(x, key=torchact.fold_in(1, n)))(x, steps)
    assert_same_bits(
        folded, torch.stack([torchact.dropout(x[0], key=torchact.fold_in(1, n)) for n in range(3)])
    )


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_second_derivative_in_every_mode(pt, outer, inner):
    assert outer(inner(torchact.silu))(torch.zeros((), device=pt.device)) == 0.5


def test_only_the_gradients_that_are_needed(pt_all):
    x, bias = pt_all.randn(5, 16), pt_all.randn(16, seed=1)
    _, dx, d_bias = with_gradients(torchact.bias_gelu, x, bias)
    assert_same_bits(torch.autograd.grad(torchact.bias_gelu(x, bias.detach()), x, x), [dx])
    assert_same_bits(torch.autograd.grad(torchact.bias_gelu(x.detach(), bias), bias, x), [d_bias])


def test_a_kept_input_may_not_be_changed_in_place(pt_all):
    x = pt_all.randn(2, 5, 16)
    y = torchact.gelu(changed := x + 0)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_repeated_call_is_still_checked(pt_all):
    x = pt_all.randn(4, 8)
    assert_same_bits(torchact.bias_gelu(x, x[0]), torchact.bias_gelu(x, x[0]))
    with pytest.raises(ValueError, match="bias has shape"):
        torchact.bias_gelu(x, x[0, :4])
    with pytest.raises(ValueError, match="bias is on meta"):
        torchact.bias_gelu(x, x[0].to("meta"))
    with pytest.raises(TypeError, match="dense tensor"):
        torchact.bias_gelu(x.to_sparse(), x[0])


@pytest.mark.cuda
def test_wrong_devices():
    x = torch.ones(4, 8, device="cuda")
    with pytest.raises(ValueError, match="bias is on cpu; it must be on cuda:0"):
        torchact.bias_gelu(x, torch.ones(8))
    with pytest.raises(ValueError, match="key is on cuda:0"):
        torchact.dropout(x.cpu(), key=x[0, :2].int())


def test_a_checkpoint_inside_portable_is_recomputed_portably(pt_kernels):
    x, paths = pt_kernels.randn(4, 8), []

    def block(x):
        paths.append(torchact.backend(x))
        return torchact.gelu(x)

    with torchact.portable():
        torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False).sum().backward()
    assert paths == ["portable", "portable"]
    assert torch.autograd.is_multithreading_enabled()


def test_results_are_freed_without_the_collector(pt_all):
    x = pt_all.randn(4, 8)
    gc.disable()
    try:
        for _ in range(2):  # the second call takes the short cut
            results = list(map(weakref.ref, torchact.add_rms_norm(x, x + 1, eps=1e-6)))
            assert [result() for result in results] == [None, None]
    finally:
        gc.enable()
