"""compute-sanitizer on ragged shapes. Run as a script, this file is the workload."""

import functools
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import torchact
from shared_kernels.base.family import Call
from shared_kernels.families.act import calls
from shared_kernels.families.cross_entropy.options import SOFTMAX, Options, statistic_dtypes
from shared_kernels.families.dropout_matmul.declaration import DROPOUT_MATMUL
from shared_kernels.families.dropout_matmul.declaration import Options as AdapterOptions
from shared_kernels.families.norm import tuning as norm_tuning
from shared_kernels.families.rotary import tuning as rotary_tuning
from shared_kernels.tiling import heuristics
from tests.support.labels import disable_label_check
from tests.support.processes import ROOT
from torchact._core.autograd import functions

DRIVER_PROBE = re.compile(r"API call to cuFuncSetAttribute\.\n.*\n.*Host Frame: loadBinary")
"""Triton 3.9 tries an attribute that older drivers refuse, and memcheck reports that as an error.

Triton then sets another attribute, and raises if that fails too.
"""


def row_kernels(key):
    norm_tuning._WAVE = rotary_tuning.MAX_REDUCTION_CHUNKS = 2

    def random(*shape):
        return torch.randn(shape, dtype=torch.bfloat16).cuda().requires_grad_()

    for rows, width in ((37, 259), (21, 2560), (4, 10248), (3, 32776)):
        x, residual, weight, bias = (
            random(rows, width),
            random(rows, width),
            random(width),
            random(width),
        )
        results = torchact.add_layer_norm(x, residual, weight, bias, eps=1e-5, p=0.1, key=key)
        torch.autograd.grad(results, (x, residual, weight, bias), (x.detach(), residual.detach()))
    x, weight, table = random(2, 19, 3, 40).transpose(1, 2), random(40), random(19, 24).detach()
    y = torchact.rms_norm_rope(x, weight, table, table, eps=1e-6, pairs="halves", rotary_dim=24)
    torch.autograd.grad(y, (x, weight), x.detach())


def both_passes(function, *shapes):
    inputs = [torch.randn(s, dtype=torch.bfloat16).cuda().requires_grad_() for s in shapes]
    y = function(*inputs)
    torch.autograd.grad(y, inputs, torch.ones(y.shape, dtype=y.dtype).cuda())


def expert_kernels():
    """On real routes, and then on indices and sizes that point anywhere."""
    moe, (tokens, count, width) = torchact.moe, (37, 5, 264)
    real = moe.route(torch.randint(-1, count + 1, (tokens, 4)).cuda(), count)
    wild = torch.tensor([-(2**31), -1, 0, 4, 5, 147, 148, 10**6, 2**31 - 1], dtype=torch.int32)
    forged = moe.Routes(*(wild[torch.randint(len(wild), array.shape)].cuda() for array in real))

    def steps(routes):
        rows, weights, bias = (4 * tokens, width), (tokens, 4), (count, width)
        both_passes(lambda x: moe.dispatch(x, routes), (tokens, width))
        both_passes(lambda w: moe.sort(w, routes), weights)
        both_passes(lambda r, w, b: moe.combine(r, routes, w, bias=b), rows, weights, bias)
        grouped = functools.partial(torchact.bias_act_dropout, group_sizes=routes.group_sizes)
        both_passes(lambda x, b, s: grouped(x, b, "silu", row_scale=s), rows, bias, rows[:1])

    steps(real)
    steps(forged)


def grouped_products():
    """Empty groups, groups of one row, sizes that point anywhere, and widths that fill no tile."""
    for sizes in ([0, 1, 0, 129, 1], [-7, 2, 2**31 - 1, 0, 5], [0] * 5):
        product = functools.partial(torchact.moe.matmul, group_sizes=torch.tensor(sizes).cuda())
        for inner, cols in ((136, 264), (37, 5)):
            both_passes(product, (140, inner), (5, inner, cols))
    experts = torch.tensor([[1, 3]] * 70 + [[4, -1]]).cuda()

    def layer(x, weights, up, down):
        options = {"activation": "silu", "packed": "gate_first", "capacity": 141}
        return torchact.moe.feed_forward(x, experts, weights, up, down, **options)

    both_passes(layer, (71, 264), (71, 2), (5, 264, 272), (5, 136, 264))

    def separate(x, weights, gate, up, down):
        return torchact.moe.feed_forward(
            x, experts, weights, up, down, gate=gate, activation="silu"
        )

    both_passes(separate, (71, 264), (71, 2), (5, 264, 136), (5, 264, 136), (5, 136, 264))


@disable_label_check()
def loss_kernels():
    """Rows that start anywhere in a vector, and labels that point anywhere."""
    labels = torch.tensor([0, -100, 2, -1, 2**40, 6146, 6147, 1, 1]).cuda()
    for classes in (3, 300, 6147):
        logits = torch.randn(9, classes, dtype=torch.bfloat16).cuda().requires_grad_()
        weights = torch.rand(9).cuda().requires_grad_()
        loss = torchact.cross_entropy(logits, labels, token_weights=weights, label_smoothing=0.1)
        torch.autograd.grad(loss, (logits, weights), torch.ones(()).cuda())
    options = Options(classes=6147, gathers=True)
    call = Call(SOFTMAX, options, results=(*statistic_dtypes(options, "float32").items(),))
    tokens = {"labels": torch.ones(3, dtype=torch.int32).cuda(), "indices": labels.view(3, 3)}
    gather = lambda logits: functions.run_differentiable(call, {"logits": logits, **tokens})
    both_passes(lambda logits: gather(logits)["picked"], (3, 6147))


def fp8_casts():
    for rows, inputs, outputs in ((37, 100, 50), (130, 272, 144)):
        both_passes(torchact.fp8_linear, (rows, inputs), (outputs, inputs))


def run_lora_kernels():
    """Without `lora_linear`'s own matmuls: the sanitizer would not see what cuBLAS has written."""
    call = Call(DROPOUT_MATMUL, AdapterOptions(), 0.1, results=(("h", "bfloat16"),))
    project = lambda x, a: functions.run_differentiable(call, {"x": x, "a": a}, (1, 2))["h"]
    for rows, width, rank, count in ((37, 100, 3, 1), (530, 648, 16, 3), (70, 136, 72, 1)):
        both_passes(project, (rows, width), (count, 1, rank, width))


def workload():
    """Only our kernels run: tensors are made on the CPU, and no gradient is accumulated."""
    heuristics.TARGET_PROGRAMS = 32  # so that programs loop on small arrays
    key = torch.tensor([1, 2], dtype=torch.int32).cuda()
    torchact.fold_in(key, key[0])
    shapes = [
        (1, 1, torch.float16),
        (37, 259, torch.bfloat16),
        (75, 133, torch.bfloat16),
        (131, 136, torch.bfloat16),
        (19, 72, torch.float32),
    ]
    for rows, width, dtype in shapes:
        sizes = (rows, width), (width,), (rows, 2 * width), (2 * width,)
        x, bias, packed, packed_bias = (
            torch.randn(s, dtype=dtype).cuda().requires_grad_() for s in sizes
        )
        strided, dy = packed.detach()[:, width:], x.detach()
        torch.autograd.grad(torchact.gelu(x), x, dy)
        y = torchact.bias_act_dropout(x, bias, "gelu", 0.1, key=key, residual=strided)
        torch.autograd.grad(y, (x, bias), strided)
        for layout in ("gate_last", "interleaved"):
            y = torchact.swiglu(packed, packed=layout, bias=packed_bias, p=0.1, key=1)
            torch.autograd.grad(y, (packed, packed_bias), dy)
        ids = {"row_ids": torch.arange(rows).cuda(), "col_ids": torch.arange(width).cuda()}
        call = calls.plain_call("identity").replace(p=0.1, ragged=True, results=(("y", "float32"),))
        functions.run_differentiable(call, {"x": dy, "key": key, **ids}, ())
    row_kernels(key)
    expert_kernels()
    grouped_products()
    loss_kernels()
    run_lora_kernels()
    if torch.cuda.get_device_capability() >= (8, 9):
        fp8_casts()
    torch.cuda.synchronize()
    print("finished")


@pytest.mark.cuda
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
@pytest.mark.long
def test_sanitizer_finds_nothing(tool, pytestconfig):
    if not shutil.which("compute-sanitizer") and not pytestconfig.getoption("--require-cuda"):
        pytest.skip("compute-sanitizer, from the CUDA toolkit, is not on the PATH")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--print-limit", "0"]
    command += ["--target-processes", "application-only", "--kernel-name", "kns=twinact"]
    result = subprocess.run(
        [*command, sys.executable, "-m", __name__],
        # One allocation for each tensor, or a stray access would land inside a cached block.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    log = result.stdout[-4000:] + result.stderr[-2000:]
    assert "finished" in result.stdout, log
    probe_count = len(DRIVER_PROBE.findall(result.stdout))
    assert re.search(rf"SUMMARY: .*\b{probe_count} error", result.stdout), log
    assert result.returncode == min(probe_count, 1), log


if __name__ == "__main__":
    workload()
