"""Both passes of `jaxact.lora_linear`, against the same formula in `jax.numpy`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

import jaxact
from benchmarks import stock
from benchmarks.implementations import prepare_jax, random_tensor, relative_error
from benchmarks.timing import kernel_times

TOKENS = 4096
SCALE = 2.0
TOLERANCE = 0.02


def _run_formula(dropout: Any, x: Any, lora_a: Any, lora_b: Any, weight: Any, key: Any) -> Any:
    hidden = dropout(x, key) @ lora_a.astype(x.dtype)
    return x @ weight + SCALE * (hidden @ lora_b.astype(x.dtype))


@dataclasses.dataclass(frozen=True)
class LoraLayer:
    """A frozen bfloat16 weight with float32 adapters."""

    in_features: int
    out_features: int
    rank: int
    p: float
    memory = 5 * 2**30

    def _run_jaxact(self, x: Any, lora_a: Any, lora_b: Any, weight: Any, key: Any) -> Any:
        return jaxact.lora_linear(x, weight, lora_a, lora_b, scale=SCALE, p=self.p, key=key)

    def _drop_with_stock_mask(self, x: Any, key: Any) -> Any:
        return stock.JAX.dropout(x, self.p, key) if self.p else x

    def _drop_with_jaxact_mask(self, x: Any, key: Any) -> Any:
        return jaxact.dropout(x, self.p, key=key)

    def prepare(self) -> Callable[[], dict[str, Any]]:
        def make_matrix(rows: int, columns: int, dtype: str) -> torch.Tensor:
            return random_tensor(rows, columns, dtype=dtype, scale=rows**-0.5)

        torch.manual_seed(0)
        x, dy = random_tensor(TOKENS, self.in_features), random_tensor(TOKENS, self.out_features)
        weight = make_matrix(self.in_features, self.out_features, "bfloat16")
        lora_a = make_matrix(self.in_features, self.rank, "float32")
        lora_b = make_matrix(self.rank, self.out_features, "float32")

        def build(function: Any, stored: bool, impl: str = "threefry2x32") -> Any:
            constants = [weight, jax.random.key(0, impl=impl)]
            return prepare_jax(function, [x, lora_a, lora_b], constants, dy, stored)

        formula = functools.partial(_run_formula, self._drop_with_stock_mask)
        implementations = {}
        for suffix, stored in (("", False), (" stored", True)):
            implementations[f"jaxact{suffix}"] = build(self._run_jaxact, stored)
            implementations[f"XLA{suffix}"] = build(formula, stored)
            if self.p:
                implementations[f"XLA{suffix}, rbg"] = build(formula, stored, "rbg")

        expected = build(functools.partial(_run_formula, self._drop_with_jaxact_mask), False)
        for name in ("jaxact", "jaxact stored"):
            actual = implementations[name].get_results()
            errors = [*map(relative_error, actual, expected.get_results())]
            if not all(error < TOLERANCE for error in errors):
                raise AssertionError(f"{name} has the relative errors {errors} on {self}")

        def measure() -> dict[str, Any]:
            times = kernel_times([each.job for each in implementations.values()], 15)
            return dataclasses.asdict(self) | {
                "time": dict(zip(implementations, times, strict=True))
            }

        return measure


_SHAPES = (4096, 14336, 16), (14336, 4096, 16), (4096, 4096, 64), (2048, 2048, 16)
TASKS = [LoraLayer(*shape, p) for shape in _SHAPES for p in (0.0, 0.05)]
