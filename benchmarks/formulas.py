"""Activations as a user writes them, with learnable parameters, between a bias and dropout."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from benchmarks import stock
from benchmarks.comparison import PROCESS_BYTES, Arrays, Comparison, dropout_factor, relative_errors
from benchmarks.implementations import random_tensor
from torchact import formula


def star_relu(f: Any, x: Any, scale: Any, shift: Any) -> Any:
    return scale * f.relu(x) ** 2 + shift


def snake(f: Any, x: Any, alpha: Any) -> Any:
    return x + f.sin(alpha * x) ** 2 / (alpha + 1e-9)


def xielu(f: Any, x: Any, alpha_p: Any, alpha_n: Any) -> Any:
    left = (0.5 + f.softplus(alpha_n)) * (f.expm1(x) - x)
    return f.where(x > 0, f.softplus(alpha_p) * x * x, left) + 0.5 * x


_DEFINITIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "StarReLU": (star_relu, ("scale", "shift")),
    "Snake": (snake, ("alpha",)),
    "xIELU": (xielu, ("alpha_p", "alpha_n")),
}
_FORMULAS = {
    name: formula.activation(functools.partial(function, formula))
    for name, (function, _) in _DEFINITIONS.items()
}
_TORCH, _JAX = (
    SimpleNamespace(relu=nn.relu, softplus=nn.softplus, sin=xp.sin, expm1=xp.expm1, where=xp.where)
    for xp, nn in ((torch, torch.nn.functional), (jnp, jax.nn))
)
_BLOCK = 1024
"""The number of rows in each block of the float64 check."""


@dataclasses.dataclass(frozen=True)
class LearnableActivation:
    """Its functions take x, the bias if any, the parameters and the key. All are bfloat16."""

    name: str
    per_column: bool
    bias: bool = True
    p: float = 0.1
    rows: int = 16384
    width: int = 8192

    @property
    def memory(self) -> int:
        return 24 * self.rows * self.width * 2 + PROCESS_BYTES

    def run_twinact(self, package: ModuleType, x: Any, *arrays: Any) -> Any:
        bias, *values, key = arrays if self.bias else (None, *arrays)
        params = dict(zip(_DEFINITIONS[self.name][1], values, strict=True))
        activation = _FORMULAS[self.name]
        return package.bias_act_dropout(x, bias, activation, self.p, key=key, params=params)

    def run_stock(self, ops: SimpleNamespace, x: Any, *arrays: Any) -> Any:
        y = self._activate_without_dropout(_TORCH if ops is stock.TORCH else _JAX, x, *arrays[:-1])
        return ops.dropout(y, self.p, arrays[-1]) if self.p else y

    def _activate_without_dropout(self, f: SimpleNamespace, x: Any, *arrays: Any) -> Any:
        x, values = (x + arrays[0], arrays[1:]) if self.bias else (x, arrays)
        return _DEFINITIONS[self.name][0](f, x, *values)

    def prepare(self) -> Callable[[], dict[str, Any]]:
        x, size = random_tensor(self.rows, self.width), self.width if self.per_column else 1
        dy = (
            random_tensor(self.rows, self.width) + 1
        )  # or a scalar's gradient would be mostly rounding
        bias = [random_tensor(self.width, scale=0.1)] if self.bias else []
        values = [random_tensor(size, scale=0.1) + 1 for _ in _DEFINITIONS[self.name][1]]
        arrays = Arrays([x, *bias, *values], [], dy)
        comparison = Comparison(self, functools.partial(self._get_errors, arrays))
        comparison.add_pytorch(arrays)
        comparison.add_jax(arrays, drops=self.p > 0)
        stages = {"bias": self.bias, self.name: True, "dropout": self.p}
        return lambda: {
            "operation": " + ".join(stage for stage, present in stages.items() if present),
            "parameters": "per column" if self.per_column else "scalar",
            "shape": [self.rows, self.width],
            **comparison.measure(x.nbytes, 5),  # forward x and y; backward x, dy and dx
        }

    def _get_errors(self, arrays: Arrays, results: list[Tensor]) -> list[float]:
        """Errors against float64 with the same mask: of y and dx in one block, and of the sums."""
        (x, *parameters), (y, d_x, *sums) = arrays.inputs, results
        parameters = [array.double().requires_grad_() for array in parameters]
        for start in range(0, self.rows, _BLOCK):
            rows = slice(start, start + _BLOCK)
            block = x[rows].double().requires_grad_()
            reference = self._activate_without_dropout(_TORCH, block, *parameters)
            if self.p:
                reference = reference * dropout_factor((y[rows] != 0) | (d_x[rows] != 0), self.p)
            reference.backward(arrays.dy[rows].double())  # type: ignore[call-overload]
        expected = [reference.detach(), block.grad, *(array.grad for array in parameters)]
        return relative_errors([y[rows], d_x[rows], *sums], expected)


TASKS = [
    LearnableActivation("StarReLU", per_column=True, bias=False, p=0.0),
    LearnableActivation("StarReLU", per_column=True),
    LearnableActivation("StarReLU", per_column=False),
    LearnableActivation("Snake", per_column=True),
    LearnableActivation("xIELU", per_column=False),
]
