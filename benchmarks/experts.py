"""The steps of an expert layer. Tokens choose experts at random."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import torchact
from benchmarks import stock
from benchmarks.comparison import PROCESS_BYTES, Arrays, Comparison, relative_errors
from benchmarks.implementations import random_tensor
from benchmarks.timing import Job, kernel_times

TOKENS, CHOICES, EXPERTS = 8192, 8, 128
ROWS = TOKENS * CHOICES


def _random_top_k(choices: int, experts: int) -> Tensor:
    return random_tensor(TOKENS, experts, dtype="float32").topk(choices).indices.int()


@dataclasses.dataclass(frozen=True)
class ExpertStep:
    """Its functions take the inputs, the arrays of `Routes`, and a key that they do not use."""

    step: str
    """One of `dispatch`, `combine` and `swiglu`, the last packed in halves."""
    width: int
    weighted: bool = False
    biased: bool = False

    @property
    def memory(self) -> int:
        return (24 if self.step == "swiglu" else 14) * ROWS * self.width * 2 + PROCESS_BYTES

    def _unpack_arrays(self, arrays: tuple[Any, ...]) -> tuple[Any, Any, Any, Any]:
        """The main input, the weights or None, the bias or None, and the routes."""
        remaining = iter(arrays[:-1])
        main = next(remaining)
        weights, bias = (next(remaining) if has else None for has in (self.weighted, self.biased))
        return main, weights, bias, torchact.moe.Routes(*remaining)

    def run_twinact(self, package: ModuleType, *arrays: Any) -> Any:
        x, weights, bias, routes = self._unpack_arrays(arrays)
        if self.step == "dispatch":
            return package.moe.dispatch(x, routes)
        if self.step == "combine":
            return package.moe.combine(x, routes, weights, bias=bias)
        return package.swiglu(
            x, packed="gate_first", bias=bias, row_scale=weights, group_sizes=routes.group_sizes
        )

    def run_stock(self, ops: SimpleNamespace, *arrays: Any) -> Any:
        x, weights, bias, routes = self._unpack_arrays(arrays)
        if self.step == "dispatch":
            return x[routes.sources // CHOICES]
        if self.biased:
            x = x + bias[routes.experts.reshape(-1)[routes.sources]]
        if self.step == "swiglu":
            gate, up = ops.halves(x)
            return ops.activations["silu"](gate) * up * weights[:, None]
        rows = ops.permuted(x, routes.places)
        return (rows * weights[..., None] if self.weighted else rows).sum(1)

    def prepare(self) -> Callable[[], dict[str, Any]]:
        """`min_arrays` is in units of (TOKENS, width). The experts' rows are CHOICES such units."""
        width, k = self.width, CHOICES
        main, dy, weights, min_arrays = {
            "dispatch": ((TOKENS, width), ROWS, (), 2 + 2 * k),
            "combine": ((ROWS, width), TOKENS, (TOKENS, k), 2 + (2 + self.weighted) * k),
            "swiglu": ((ROWS, 2 * width), ROWS, (ROWS,), 8 * k),
        }[self.step]
        shapes = [main, *[weights] * self.weighted, *[(EXPERTS, main[1])] * self.biased]
        routes = torchact.moe.route(_random_top_k(CHOICES, EXPERTS), EXPERTS)
        arrays = Arrays(
            [random_tensor(*shape) for shape in shapes], routes, random_tensor(dy, width)
        )

        inputs_float32 = [array.float().requires_grad_() for array in arrays.inputs]
        y, dy = self.run_stock(stock.TORCH, *inputs_float32, *routes, None), arrays.dy.float()
        expected = [
            a[:1024].clone() for a in (y.detach(), *torch.autograd.grad(y, inputs_float32, dy))
        ]
        del inputs_float32, y
        comparison = Comparison(
            self, lambda results: relative_errors([a[:1024] for a in results], expected)
        )
        comparison.add_pytorch(arrays)
        comparison.add_jax(arrays)
        name = " + ".join([self.step, *["weights"] * self.weighted, *["bias"] * self.biased])
        return lambda: {
            "operation": name,
            "width": width,
            **comparison.measure(TOKENS * width * 2, min_arrays),
        }


@dataclasses.dataclass(frozen=True)
class Route:
    """`route` against a sort, a count and an inverse permutation in PyTorch."""

    memory = PROCESS_BYTES

    def prepare(self) -> Callable[[], dict[str, Any]]:
        experts, rows = _random_top_k(CHOICES, EXPERTS), torch.arange(ROWS, device="cuda")

        def route_by_sorting() -> tuple[Tensor, Tensor]:
            ordered, sources = experts.flatten().sort(stable=True)
            ends = torch.histc(ordered, EXPERTS, 0, EXPERTS - 1).cumsum(0)
            return ends, torch.empty_like(sources).scatter_(0, sources, rows)

        def route_by_twinact() -> tuple[Tensor, Tensor]:
            routes = torchact.moe.route(experts, EXPERTS)
            return routes.offsets, routes.places.view(-1)

        if not all(
            (a == b).all() for a, b in zip(route_by_twinact(), route_by_sorting(), strict=True)
        ):
            raise AssertionError("route differs from a stable sort")
        jobs = {"torchact": Job(route_by_twinact), "eager": Job(route_by_sorting)}
        return lambda: {
            "operation": "route",
            "width": "",
            "floor": 0,
            "time": dict(zip(jobs, kernel_times([*jobs.values()]), strict=True)),
        }


STEPS = [
    Route(),
    *(
        ExpertStep(step, width, weighted)
        for step, weightings in {
            "dispatch": [False],
            "combine": [False, True],
            "swiglu": [True],
        }.items()
        for weighted in weightings
        for width in (768, 2048)
    ),
    ExpertStep("combine", 2048, True, True),
    ExpertStep("swiglu", 768, True, True),
]
