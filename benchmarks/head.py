"""A head with its loss, both passes, against the time of its three matmuls alone."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import torch
import torch.nn.functional as F
from torch import Tensor

import jaxact
import torchact
from benchmarks.implementations import random_tensor, relative_error
from benchmarks.jax_losses import chunked_loss, optax_loss
from benchmarks.timing import Job, kernel_times

Loss = Callable[[Any, Any, Any], Any]
"""A function of `x`, a weight of shape (V, D) and the labels."""


_NO_TRITON_GEMM = {"xla_gpu_enable_triton_gemm": False}


def _stock_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def _get_baselines() -> dict[str, Loss]:
    losses = {"stock": _stock_loss, "torch.compile": torch.compile(_stock_loss, dynamic=False)}
    if hasattr(F, "linear_cross_entropy"):
        losses["F.linear_cross_entropy"] = F.linear_cross_entropy
    if importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        loss = liger.liger_fused_linear_cross_entropy
        losses["Liger"] = loss
        for size in (16, 64):
            losses[f"Liger, chunk_mem_const={size}"] = functools.partial(loss, chunk_mem_const=size)
    return losses


_OTHER_USES: dict[str, Loss] = {
    "torchact, matmul + cross_entropy": lambda x, w, t: torchact.cross_entropy(F.linear(x, w), t),
    "torchact, linear_log_probs": lambda *a: -torchact.linear_log_probs(*a).log_probs.mean(),
}


def _prepare_torch(loss: Loss, x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Job, int]:
    """The job, and its peak memory, gradients included."""
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()

    def run() -> tuple[Tensor, ...]:
        value = loss(*leaves, labels)
        return value.detach(), *torch.autograd.grad(value, leaves)

    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return Job(run), torch.cuda.max_memory_allocated() - before


def _prepare_jax(
    loss: Loss, x: Tensor, weight: Tensor, labels: Tensor, options: Any = None
) -> Callable[[], tuple[Job, int]]:
    """Return a function that compiles `loss`, of a (D, V) weight, into its job and peak memory.

    XLA chooses each matmul's kernel by timing it, so call that while the GPU is otherwise idle.
    """
    tensors = x, weight, labels.int()
    torch.cuda.synchronize()
    arrays = [jax.dlpack.from_dlpack(tensor) for tensor in tensors]
    step = jax.value_and_grad(lambda x, table, labels: loss(x, table.T, labels), (0, 1))
    lowered = jax.jit(step).lower(*arrays)

    def compile_job() -> tuple[Job, int]:
        compiled = lowered.compile(options)
        analysis = compiled.memory_analysis()
        job = Job(lambda: jax.tree.leaves(jax.block_until_ready(compiled(*arrays))))
        return job, analysis.temp_size_in_bytes + analysis.output_size_in_bytes

    return compile_job


_JAX_LOSSES: dict[str, Loss] = {
    "jaxact": jaxact.linear_cross_entropy,
    "optax": optax_loss,
    "optax, chunked": chunked_loss,
}


@dataclasses.dataclass(frozen=True)
class Head:
    tokens: int
    width: int
    classes: int
    other_uses: bool = False
    """Whether to add the other functions, half the labels ignored, and ten times the tokens."""
    memory = 22 * 2**30

    def _make_inputs(self, tokens: int) -> tuple[Tensor, Tensor]:
        return random_tensor(tokens, self.width), torch.randint(
            self.classes, (tokens,), device="cuda"
        )

    def prepare(self) -> Callable[[], dict[str, Any]]:
        padded = random_tensor(-(-self.classes // 64) * 64, self.width, scale=self.width**-0.5)
        weight, (x, labels) = padded[: self.classes], self._make_inputs(self.tokens)
        torch_losses = {**_get_baselines(), "torchact": torchact.linear_cross_entropy}
        torch_losses |= _OTHER_USES if self.other_uses else {}
        jobs = {
            name: _prepare_torch(loss, x, weight, labels) for name, loss in torch_losses.items()
        }
        expected = jobs["stock"][0].run()
        torch.cuda.empty_cache()
        uncompiled = {}
        for name, loss in _JAX_LOSSES.items():
            uncompiled[name] = _prepare_jax(loss, x, weight, labels)
            flagged = _prepare_jax(loss, x, weight, labels, _NO_TRITON_GEMM)
            uncompiled[f"{name}, enable_triton_gemm=false"] = flagged
        comparable = [*torch_losses, *uncompiled][1:]

        if self.other_uses:
            fused_loss, half = torch_losses["torchact"], labels.masked_fill(labels % 2 == 0, -100)
            jobs["torchact, half ignored"] = _prepare_torch(fused_loss, x, weight, half)
            long_x, long_labels = self._make_inputs(10 * self.tokens)
            jobs["torchact, ten times the tokens"] = _prepare_torch(
                fused_loss, long_x, weight, long_labels
            )
            uncompiled["jaxact, ten times the tokens"] = _prepare_jax(
                jaxact.linear_cross_entropy, long_x, weight, long_labels
            )

        def run_matmuls() -> Any:
            logits = F.linear(x, padded)
            return logits @ padded, logits.T @ x

        def measure() -> dict[str, Any]:
            with ThreadPoolExecutor() as pool:
                jobs.update(
                    zip(uncompiled, pool.map(operator.call, uncompiled.values()), strict=True)
                )
            for name in comparable:
                pairs = zip(map(torch.from_dlpack, jobs[name][0].run()), expected, strict=True)
                samples = ([tensor.flatten()[::7] for tensor in pair] for pair in pairs)
                if not all(relative_error(*pair) < 0.02 for pair in samples):
                    raise AssertionError(f"{name} differs from stock in {self}")
            for name in ("torchact", "jaxact") if self.other_uses else ():
                job, peak = jobs[name]  # equal load, and so an equal GPU clock
                repeated = Job(lambda job=job: [job.run()[0] for _ in range(10)])
                jobs[f"{name}, ten calls"] = repeated, peak

            matmul_time, *times = kernel_times(
                [Job(run_matmuls), *(job for job, _ in jobs.values())], 5
            )
            return {
                "shape": [self.tokens, self.width, self.classes],
                "products": matmul_time,
                "time": dict(zip(jobs, times, strict=True)),
                "peak_bytes": {name: peak for name, (_, peak) in jobs.items()},
            }

        return measure


TASKS = [Head(8192, 1024, 151936, True), Head(8192, 4096, 128256), Head(16384, 768, 50257)]
