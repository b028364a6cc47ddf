"""Both passes of a SwiGLU expert layer, against torchact's routing around `F.grouped_mm`."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import jaxact
import torchact
from benchmarks.implementations import (
    Implementation,
    prepare_jax,
    prepare_torch,
    random_tensor,
    relative_error,
)
from benchmarks.timing import kernel_times

TOKENS = 8192


def _run_twinact(
    package: ModuleType, x: Any, weights: Any, up: Any, down: Any, experts: Any
) -> Any:
    swiglu = {"activation": "silu", "packed": "gate_first"}
    return package.moe.feed_forward(x, experts, weights, up, down, **swiglu)


def _run_separate(
    package: ModuleType, x: Any, weights: Any, gate: Any, up: Any, down: Any, experts: Any
) -> Any:
    return package.moe.feed_forward(x, experts, weights, up, down, gate=gate, activation="silu")


def _get_packed_results(implementation: Implementation) -> list[Tensor]:
    """Return the results, with the gradients of a separate gate and up side by side."""
    y, d_x, d_weights, *d_up, d_down = implementation.get_results()
    return [y, d_x, d_weights, torch.cat(d_up, -1), d_down]


def _run_grouped_mm(
    x: Tensor, weights: Tensor, up: Tensor, down: Tensor, experts: Tensor
) -> Tensor:
    routes = torchact.moe.route(experts, len(down))
    rows = F.grouped_mm(torchact.moe.dispatch(x, routes), up, offs=routes.offsets)
    scale = torchact.moe.sort(weights, routes)
    rows = torchact.swiglu(
        rows, packed="gate_first", row_scale=scale, group_sizes=routes.group_sizes
    )
    return torchact.moe.combine(F.grouped_mm(rows, down, offs=routes.offsets), routes)


def run_tokamax(x: Any, weights: Any, up: Any, down: Any, experts: Any) -> Any:
    """The layer from jaxact's single steps around `tokamax.ragged_dot`, without autotuning.

    Its Triton kernels need jax-triton 0.4. Their default tiles are those that most often win in its
    stored autotuning results for the H100. Its default implementation, Mosaic, fails the check in
    `ExpertLayer.prepare` with tokamax 0.0.17 and jax 0.11.2.
    """
    ragged_dot = importlib.import_module("tokamax").ragged_dot
    matmul = functools.partial(ragged_dot, implementation="triton")
    routes = jaxact.moe.route(experts, len(down))
    rows = matmul(jaxact.moe.dispatch(x, routes), up, routes.group_sizes)
    rows = jaxact.swiglu(rows, packed="gate_first", row_scale=jaxact.moe.sort(weights, routes))
    return jaxact.moe.combine(matmul(rows, down, routes.group_sizes), routes)


def _run_liger(x: Tensor, weights: Tensor, up: Tensor, down: Tensor, experts: Tensor) -> Any:
    os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # tuning takes over three minutes
    function = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    return function.apply(x, up.mT, down.mT, experts, weights)


@dataclasses.dataclass(frozen=True)
class ExpertLayer:
    """Some experts are more popular than others, so that the groups are uneven."""

    choices: int
    experts: int
    width: int
    hidden: int
    memory = 32 * 2**30

    def _make_implementations(self, expert_ids: Tensor) -> dict[str, Implementation]:
        shapes = (self.width, 2 * self.hidden), (self.hidden, self.width)
        matrices = [random_tensor(self.experts, *shape, scale=shape[0] ** -0.5) for shape in shapes]
        tokens = [
            random_tensor(TOKENS, self.width),
            random_tensor(TOKENS, self.choices, dtype="float32"),
        ]
        arguments = [expert_ids], random_tensor(TOKENS, self.width)
        contiguous, transposed = (
            tokens + matrices,
            tokens + [m.mT.contiguous().mT for m in matrices],
        )
        layers = {
            "grouped_mm": _run_grouped_mm,
            "torchact": functools.partial(_run_twinact, torchact),
        }
        implementations = {
            name: prepare_torch(layer, contiguous, *arguments) for name, layer in layers.items()
        }
        implementations["jaxact"] = prepare_jax(
            functools.partial(_run_twinact, jaxact), contiguous, *arguments, stored=True
        )
        separate = [*tokens, *(half.contiguous() for half in matrices[0].chunk(2, -1)), matrices[1]]
        implementations["torchact, separate gate"] = prepare_torch(
            functools.partial(_run_separate, torchact), separate, *arguments
        )
        implementations["jaxact, separate gate"] = prepare_jax(
            functools.partial(_run_separate, jaxact), separate, *arguments, stored=True
        )
        if importlib.util.find_spec("tokamax"):
            implementations["tokamax"] = prepare_jax(
                run_tokamax, contiguous, *arguments, stored=True
            )
        layers |= {"Liger": _run_liger} if importlib.util.find_spec("liger_kernel") else {}
        return implementations | {
            f"{n}, transposed": prepare_torch(f, transposed, *arguments) for n, f in layers.items()
        }

    def prepare(self) -> Callable[[], dict[str, Any]]:
        torch.manual_seed(0)
        popularity = random_tensor(self.experts, dtype="float32", scale=0.3)
        scores = random_tensor(TOKENS, self.experts, dtype="float32") + popularity
        expert_ids = scores.topk(self.choices).indices.int()
        implementations = self._make_implementations(expert_ids)

        expected = [
            array[..., ::61, :].clone() for array in implementations["grouped_mm"].get_results()
        ]
        for name, implementation in implementations.items():
            pairs = zip(_get_packed_results(implementation), expected, strict=True)
            if not all(relative_error(a[..., ::61, :], b) < 0.02 for a, b in pairs):
                raise AssertionError(f"{name} differs from grouped_mm in {self}")
        if not all(
            map(
                torch.equal,
                implementations["torchact"].get_results(),
                implementations["jaxact"].get_results(),
            )
        ):
            raise AssertionError(f"the packages differ in {self}")
        sizes = expert_ids.flatten().bincount()
        matrix_bytes = 2 * self.experts * 3 * self.width * self.hidden

        def measure() -> dict[str, Any]:
            times = kernel_times(
                [implementation.job for implementation in implementations.values()], 15
            )
            return {
                **dataclasses.asdict(self),
                "group_sizes": [int(sizes.min()), int(sizes.max())],
                "time": dict(zip(implementations, times, strict=True)),
                "saved_bytes": {
                    name: c.saved_bytes - matrix_bytes for name, c in implementations.items()
                },
            }

        return measure


TASKS = [ExpertLayer(8, 128, 2048, 768), ExpertLayer(2, 8, 4096, 14336)]
