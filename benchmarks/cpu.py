"""The portable path against stock PyTorch on one CPU thread, and against Flax's dropout.

Times are the CPU time of a forward and a backward pass, with the implementations interleaved.
Memory is the peak allocation during those passes, results included.
"""

from __future__ import annotations

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen
import jax
import torch
import torch.nn.functional as F
from torch import Tensor

import jaxact
import torchact

EPS = 1e-5
Run = Callable[[], Sequence[Tensor]]


class OperationPair(NamedTuple):
    """One operation in stock PyTorch and in torchact."""

    stock: Callable[..., Tensor]
    twinact: Callable[..., Tensor]
    matrices: int = 1
    vectors: int = 0
    p: float = 0.0
    """The dropout probability. If it is not 0, both functions take it as a keyword."""


OPERATIONS = {
    "gelu": OperationPair(F.gelu, torchact.gelu),
    "silu": OperationPair(F.silu, torchact.silu),
    "relu": OperationPair(F.relu, torchact.relu),
    "swiglu": OperationPair(lambda gate, up: F.silu(gate) * up, torchact.swiglu, matrices=2),
    "RMSNorm": OperationPair(
        lambda x, weight: F.rms_norm(x, weight.shape, weight, EPS),
        functools.partial(torchact.rms_norm, eps=EPS),
        vectors=1,
    ),
    "LayerNorm": OperationPair(
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
        functools.partial(torchact.layer_norm, eps=EPS),
        vectors=2,
    ),
    "bias + gelu + dropout": OperationPair(
        lambda x, bias, p: F.dropout(F.gelu(x + bias), p),
        lambda x, bias, p: torchact.bias_act_dropout(x, bias, "gelu", p),
        vectors=1,
        p=0.1,
    ),
}


def peak_bytes(run: Run) -> int:
    """The peak memory of `run` in PyTorch's allocator."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    allocated = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        allocated += event.nbytes()
        peak = max(peak, allocated)
    return peak


def _measure_ms(runs: dict[str, Run], rounds: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + rounds):
        for name, run in runs.items():
            start = time.process_time()
            run()
            seconds[name].append(time.process_time() - start)
    return {
        name: round(1e3 * statistics.median(samples[1:]), 2) for name, samples in seconds.items()
    }


def _measure_runs(runs: dict[str, Run], rounds: int) -> dict[str, Any]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        times = _measure_ms(runs, rounds)
        memory = {name: round(peak_bytes(run) / 2**20, 1) for name, run in runs.items()}
    finally:
        torch.set_num_threads(threads)
    return {"ms": times, "peak_mib": memory}


def _check_results(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Before anything is timed, the results must differ by no more than rounding."""
    for result, reference in zip(actual, expected, strict=True):
        error = (result.float() - reference.float()).norm() / reference.float().norm()
        if not error <= (1e-4 if result.dtype == torch.float32 else 2e-2):
            raise AssertionError(
                f"result of shape {tuple(result.shape)}: relative error {error:.1e}"
            )


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    dtype: str
    rows: int = 1024
    width: int = 3072
    rounds: int = 41

    memory = 0
    wall_clock = True

    def prepare(self) -> Callable[[], dict[str, Any]]:
        pair, shape = OPERATIONS[self.name], (self.rows, self.width)
        torch.manual_seed(0)
        shapes = [shape] * (1 + pair.matrices) + [shape[1:]] * pair.vectors
        d_y, *inputs = (torch.randn(s, dtype=getattr(torch, self.dtype)) for s in shapes)

        def run(
            function: Callable[..., Tensor], p: float, upcast: bool = False
        ) -> Sequence[Tensor]:
            leaves = [(t.float() if upcast else t).detach().requires_grad_() for t in inputs]
            y = function(*leaves, **({"p": p} if pair.p else {}))
            return y, *torch.autograd.grad(y, leaves, d_y.to(y.dtype))

        _check_results(run(pair.twinact, 0.0), run(pair.stock, 0.0, upcast=True))
        functions = {"stock": pair.stock, "torchact": pair.twinact}
        runs = {name: functools.partial(run, f, pair.p) for name, f in functions.items()}
        metadata = {"name": self.name, "dtype": self.dtype, "shape": list(shape)}
        return lambda: metadata | _measure_runs(runs, self.rounds)


@dataclasses.dataclass(frozen=True)
class JaxDropout:
    """Under `jit`, on all of XLA's threads. Memory is XLA's results plus temporaries."""

    dtype: str
    shape: tuple[int, int] = (1024, 3072)
    p: float = 0.1
    rounds: int = 9

    memory = 0
    wall_clock = True

    def prepare(self) -> Callable[[], dict[str, Any]]:
        reference = flax.linen.Dropout(self.p, deterministic=False)
        functions = {
            "stock": lambda x, key: reference.apply({}, x, rng=key),
            "jaxact": lambda x, key: jaxact.dropout(x, self.p, key=key),
        }

        def both_passes(function: Any, x: Any, d_y: Any, key: Any) -> Any:
            y, pullback = jax.vjp(lambda x: function(x, key), x)
            y, pullback, d_y = jax.lax.optimization_barrier((y, pullback, d_y))
            return y, *pullback(d_y)

        with jax.default_device(cpu := jax.devices("cpu")[0]):
            ones = jax.numpy.ones(self.shape, self.dtype)
            arguments = jax.device_put((ones, ones, jax.random.key(0)), cpu)
        runs, memory = {}, {}
        for name, function in functions.items():
            compiled = jax.jit(functools.partial(both_passes, function)).lower(*arguments).compile()
            runs[name] = lambda compiled=compiled: jax.block_until_ready(compiled(*arguments))
            y, d_x = runs[name]()
            if (y != d_x).any() or abs((y == 0).mean() - self.p) > 0.01:
                raise AssertionError(
                    f"{name} does not apply one mask with p={self.p} in both passes"
                )
            analysis = compiled.memory_analysis()
            memory[name] = round(
                (analysis.output_size_in_bytes + analysis.temp_size_in_bytes) / 2**20, 1
            )
        metadata = {"name": "dropout in JAX", "dtype": self.dtype, "shape": list(self.shape)}
        return lambda: metadata | {"ms": _measure_ms(runs, self.rounds), "peak_mib": memory}


TASKS = [
    *(Operation(name, dtype) for dtype in ("float32", "bfloat16") for name in OPERATIONS),
    *map(JaxDropout, ("float32", "bfloat16")),
]
