"""The loss at the sizes of real vocabularies: its PTX, its bits and its memory."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import jaxact
import torchact
from tests.contract.cases import CASES, passes
from tests.support.frameworks import Jax, Torch, assert_close, assert_same_bits
from tests.support.layouts import copy_with_layout
from tests.support.offline import lower_for_cuda, record_compiled_kernels

MIB = 2**20


@pytest.mark.parametrize(("classes", "capability"), [(50257, 90), (32000, 80), (32000, 100)])
@pytest.mark.slow
def test_whole_vectors_move_at_any_vocabulary(classes, capability):
    logits = torch.empty(9, classes, dtype=torch.bfloat16, requires_grad=True)
    with record_compiled_kernels(capability) as kernels:
        torchact.cross_entropy(logits, torch.zeros(9).long(), label_smoothing=0.1).backward()
    ptx = {k.name: re.split(r"\.section\s+\.debug", k.asm["ptx"])[0] for k in kernels}
    assert re.search(r"cp\.async\.cg.* 0x10\b", ptx["twinact_softmax_forward"])
    assert re.search(r"ld\.global\.v4\.b32", ptx["twinact_softmax_backward"])
    assert re.search(r"st\.global\.v4\.b32", ptx["twinact_softmax_backward"])
    for code in ptx.values():
        assert not re.search(r"f64|\b(add|sub|mul)\.f32|\b(atom|red)\.|\.local", code)


@pytest.mark.slow
def test_several_labels_and_a_new_array_temperature_need_no_other_kernel():
    x, weight, compiled = torch.zeros(9, 8, requires_grad=True), torch.zeros(4096, 8), {}
    for temperature in torch.tensor([0.5, 1.0]):
        with record_compiled_kernels() as kernels:
            labels = torch.zeros(9, 20).long()
            torchact.linear_log_probs(x, weight, labels, temperature=temperature)[
                0
            ].sum().backward()
        compiled |= {kernel.hash: kernel for kernel in kernels}
    assert [re.search(r"v4\.b32", k.asm["ptx"]) is not None for k in compiled.values()] == [
        True
    ] * 2


@pytest.mark.versions
def test_jax_writes_the_gradient_over_the_logits():
    x, table, labels = jnp.ones((8, 16), "bfloat16"), jnp.ones((50, 16), "bfloat16"), jnp.arange(8)
    loss = lambda x, table: jaxact.linear_cross_entropy(x, table.T, labels)
    lines = lower_for_cuda(jax.grad(loss, (0, 1)), x, table).splitlines()
    (aliased,) = [line for line in lines if "output_operand_alias<" in line]
    assert aliased.endswith("-> tensor<8x64xbf16>")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(5, "float32"), (300, "float16"), (1000, "bfloat16"), (32000, "float32"), (50257, "bfloat16")],
)
def test_both_packages_and_any_alignment(classes, dtype):
    case, sizes = CASES["cross_entropy"], ((3, min(2**22 // classes, 2301)), classes, dtype)
    tensors = case.arrays(Torch("cuda"), *sizes)
    expected = passes(case.in_torch, tensors, 7)
    in_jax = jax.jit(functools.partial(passes, case.in_jax, key=7))
    assert_same_bits(in_jax(case.arrays(Jax("cuda"), *sizes)), expected)

    labels = torch.arange(sizes[0][1], device="cuda") % classes
    loss = lambda arrays, key: (torchact.cross_entropy(arrays["x"], labels, label_smoothing=0.1),)
    logits = tensors["x"][0]
    found = passes(loss, {"x": logits}, None)
    for how in ("shifted", "odd rows", "even rows"):
        assert_same_bits(passes(loss, {"x": copy_with_layout(logits, how)}, None), found)
    exact = passes(loss, {"x": logits.double()}, None)
    assert_close(found, exact, 1e-5 if dtype == "float32" else 2**-7)


def _head(tokens, width, classes):
    torch.manual_seed(0)
    x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(classes, width, device="cuda", dtype=torch.bfloat16) * 2 * width**-0.5
    labels = torch.randint(classes, (tokens,), device="cuda")
    labels[::7] = -100
    return x.requires_grad_(), weight.requires_grad_(), labels


@pytest.mark.cuda
@pytest.mark.large
def test_the_gradients_are_as_accurate_as_stocks():
    """In two chunks, with a vocabulary that is padded."""
    x, weight, labels = _head(16000, 256, 50257)

    def stock(x, weight, labels):
        return F.cross_entropy(
            F.linear(x, weight).to(torch.promote_types(x.dtype, torch.float32)), labels
        )

    def gradients(loss, *leaves):
        return torch.autograd.grad(loss(*leaves, labels), leaves)

    in_jax = jax.grad(lambda x, w, t: jaxact.linear_cross_entropy(x, w.T, t), (0, 1))
    arrays = [jax.dlpack.from_dlpack(t.detach()) for t in (x, weight, labels.int())]
    exact = gradients(stock, x.double(), weight.double())
    found = gradients(stock, x, weight), gradients(torchact.linear_cross_entropy, x, weight)
    found += (map(torch.from_dlpack, jax.block_until_ready(jax.jit(in_jax)(*arrays))),)
    theirs, *ours = (
        torch.stack([(g - e).norm() / e.norm() for g, e in zip(own, exact, strict=True)])
        for own in found
    )
    assert all((errors < 1.05 * theirs).all() for errors in ours), (theirs, ours)


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_long_batch_takes_one_chunk_of_logits(reduction):
    """All of them would be 12 GiB."""
    x, weight, labels = _head(40960, 256, 151936)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torchact.linear_cross_entropy(x, weight, labels, reduction=reduction).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < (1280 + 400) * MIB

    loss = lambda x, w, t: jaxact.linear_cross_entropy(x, w.T, t, reduction=reduction).sum()
    arrays = [jax.dlpack.from_dlpack(t.detach()) for t in (x, weight, labels.int())]
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (1280 + 400) * MIB


@pytest.mark.cuda
@pytest.mark.large
def test_more_than_2_to_the_31_logits():
    logits = torch.zeros(2**31 // 50257 + 2, 50257, dtype=torch.bfloat16, device="cuda")
    logits[-1, -1] = 100
    labels = torch.zeros(len(logits), dtype=torch.int64, device="cuda")
    losses = torchact.cross_entropy(logits.requires_grad_(), labels, reduction="none")
    losses.sum().backward()
    assert_close(losses[-2:], torch.tensor([10.824905, 100]), 1e-7)
    assert logits.grad[-1, [0, 1, -1]].tolist() == [-1, 0, 1]
