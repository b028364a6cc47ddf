"""Both passes of one linear layer in fp8, casts included, against the same layer in bfloat16."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F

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

TOKENS = 4, 2048
TOLERANCE = 0.045
"""Rounding both operands to 4 significant bits gives a matmul a relative error of about 3.8%."""


def _make_implementations(inputs: int, outputs: int) -> dict[str, Implementation]:
    x, weight = random_tensor(*TOKENS, inputs), random_tensor(outputs, inputs, scale=inputs**-0.5)
    kernel, d_y = weight.T.contiguous(), random_tensor(*TOKENS, outputs)
    by_name = {
        "PyTorch": prepare_torch(F.linear, [x, weight], [], d_y),
        "torchact": prepare_torch(torchact.fp8_linear, [x, weight], [], d_y),
        "JAX": prepare_jax(jnp.dot, [x, kernel], [], d_y, stored=True),
        "jaxact": prepare_jax(jaxact.fp8_linear, [x, kernel], [], d_y, stored=True),
    }
    for stock, package in (("PyTorch", "torchact"), ("JAX", "jaxact")):
        if (
            not max(
                map(relative_error, by_name[package].get_results(), by_name[stock].get_results())
            )
            < TOLERANCE
        ):
            raise AssertionError(f"{package} differs from bfloat16 at {inputs} → {outputs}")
    return by_name


@dataclasses.dataclass(frozen=True)
class Layers:
    widths: tuple[tuple[int, int], ...]
    """The input and output features of each layer."""
    memory = 12 * 2**30

    def prepare(self) -> Callable[[], list[dict[str, Any]]]:
        torch.manual_seed(0)
        layers = {widths: _make_implementations(*widths) for widths in self.widths}

        def measure(widths: tuple[int, int]) -> dict[str, Any]:
            times = kernel_times(
                [implementation.job for implementation in layers[widths].values()], 15
            )
            return {"widths": widths, "time": dict(zip(layers[widths], times, strict=True))}

        return lambda: [measure(widths) for widths in layers]


TASKS = [
    Layers(((4096, 14336), (4096, 4096))),
    Layers(((14336, 4096), (4096, 1024))),
    Layers(((2048, 8192), (2048, 2048), (1024, 3072))),
]
