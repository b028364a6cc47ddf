"""An activation on one shape, with the stages around it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks import implementations, stock
from benchmarks.comparison import (
    CHECKED_ROWS,
    PROCESS_BYTES,
    Arrays,
    Comparison,
    dropout_factor,
    import_liger_ops,
    relative_errors,
)


@dataclasses.dataclass(frozen=True)
class Operation:
    """Its functions take x, up if separate, the biases, the residual if any, and the key."""

    rows: int
    width: int
    dtype: str = "bfloat16"
    activation: str | None = None
    bias: bool = False
    p: float = 0.0
    residual: bool = False
    layout: str | None = None
    limit: float | None = None
    strided: bool = False
    """Whether PyTorch's `x` is the left half of a wider array. JAX has no such arrays."""

    @property
    def name(self) -> str:
        activation = self.activation
        if self.layout:
            activation = f"{'swiglu' if activation == 'silu' else 'geglu'} ({self.layout})"
        stages = {
            "bias": self.bias,
            activation: activation,
            "clamp": self.limit,
            "dropout": self.p,
            "residual": self.residual,
        }
        return (
            " + ".join(stage for stage, present in stages.items() if present)
            + " (strided)" * self.strided
        )

    @property
    def array_bytes(self) -> int:
        return self.rows * self.width * getattr(torch, self.dtype).itemsize

    @property
    def min_arrays(self) -> int:
        """The arrays that both passes must move: one read per large input, one write per output."""
        inputs = 2 if self.layout else 1
        forward, backward = inputs + self.residual + 1, 1 + inputs * bool(self.activation) + inputs
        return forward + backward

    @property
    def memory(self) -> int:
        arrays = (36 if self.p else 19) if self.layout else (16 if self.p else 10)
        return arrays * self.array_bytes + PROCESS_BYTES

    def _unpack_arrays(
        self, arrays: Sequence[Any]
    ) -> tuple[Sequence[Any], Sequence[Any], Any, Any]:
        count = 2 if self.layout == "pair" else 1
        biases = arrays[count : 2 * count] if self.bias else ()
        return arrays[:count], biases, arrays[-2] if self.residual else None, arrays[-1]

    def run_twinact(self, package: ModuleType, *arrays: Any) -> Any:
        inputs, biases, residual, key = self._unpack_arrays(arrays)
        bias = biases[0] if len(biases) == 1 else biases or None
        options = {"bias": bias, "activation": self.activation, "p": self.p, "key": key}
        if self.layout is None:
            return package.bias_act_dropout(*inputs, residual=residual, **options)
        packed = None if self.layout == "pair" else self.layout
        return package.gated(*inputs, packed=packed, limit=self.limit, **options)

    def run_stock(self, ops: SimpleNamespace, *arrays: Any) -> Any:
        inputs, biases, residual, key = self._unpack_arrays(arrays)
        if biases:
            inputs = [x + bias for x, bias in zip(inputs, biases, strict=True)]
        if self.layout is None:
            y = ops.activations[self.activation](inputs[0])
        else:
            gate, up = (
                inputs
                if self.layout == "pair"
                else stock.unpack_gate_up(ops, self.layout, inputs[0])
            )
            if self.limit:
                gate, up = ops.clip(gate, max=self.limit), ops.clip(up, -self.limit, self.limit)
            y = ops.activations[self.activation](gate) * up
        y = ops.dropout(y, self.p, key) if self.p else y
        return y if residual is None else residual + y

    def get_liger_function(self) -> Callable[..., Tensor] | None:
        liger_names = {
            ("silu", "pair"): ("swiglu", "LigerSiLUMulFunction"),
            ("silu", "gate_first"): ("swiglu", "LigerFusedGateUpSiLUMulFunction"),
            ("gelu_tanh", "pair"): ("geglu", "LigerGELUMulFunction"),
            ("squared_relu", None): ("relu_squared", "LigerReLUSquaredFunction"),
        }.get((self.activation, self.layout))
        if self.bias or self.p or not liger_names:
            return None
        function = getattr(import_liger_ops(liger_names[0]), liger_names[1], None)
        return function and (lambda *arrays: function.apply(*arrays[:-1]))

    def prepare(self) -> Callable[[], dict[str, Any]]:
        random = functools.partial(implementations.random_tensor, dtype=self.dtype)
        packed = (2, self.width) if self.layout == "stacked" else (2 * self.width,)
        row = (self.width,) if self.layout in (None, "pair") else packed
        count = 2 if self.layout == "pair" else 1
        inputs = [random(self.rows, *row) for _ in range(count)]
        inputs += [random(*row) for _ in range(count * self.bias)]
        residual = [random(self.rows, self.width)] if self.residual else []
        dy = random(self.rows, self.width)

        views = list(inputs)
        if self.strided:
            views[0] = random(self.rows, 2 * self.width)[:, : self.width].copy_(inputs[0])
        comparison = Comparison(self, functools.partial(self._get_errors, inputs, residual, dy))
        arrays = Arrays(views, residual, dy)
        comparison.add_pytorch(arrays)
        if liger := self.get_liger_function():
            comparison.add_function("Liger", liger, arrays, overwrites=views)
        if not self.strided:
            comparison.add_jax(arrays, drops=bool(self.p), stored=True)
        return lambda: {
            "operation": self.name,
            "rows": self.rows,
            "width": self.width,
            "dtype": self.dtype,
            **comparison.measure(self.array_bytes, self.min_arrays),
        }

    def _get_errors(
        self, inputs: list[Tensor], residual: list[Tensor], dy: Tensor, results: list[Tensor]
    ) -> list[float]:
        """Compare the first rows with float64, under the implementation's own dropout mask."""
        count = 2 if self.layout == "pair" else 1
        y, *gradients = (result[:CHECKED_ROWS] for result in results[: 1 + count])
        inputs_float64 = [x[:CHECKED_ROWS].double().requires_grad_() for x in inputs[:count]]
        value = dataclasses.replace(self, p=0.0, residual=False).run_stock(
            stock.TORCH, *inputs_float64, *inputs[count:], None
        )
        residual_rows = residual[0][:CHECKED_ROWS] if residual else 0
        if self.p:
            packed = self.layout not in (None, "pair")
            unpacked = (
                stock.unpack_gate_up(stock.TORCH, self.layout, *gradients) if packed else gradients
            )
            keep_mask = torch.stack(
                [y != residual_rows, *(gradient != 0 for gradient in unpacked)]
            ).any(0)
            value = value * dropout_factor(keep_mask, self.p)
        input_gradients = torch.autograd.grad(value, inputs_float64, dy[:CHECKED_ROWS].double())
        sums = [dx.sum(0, dtype=torch.float32) for dx in results[1 : 1 + count] if self.bias]
        return relative_errors(
            [y, *gradients, *results[1 + count :]],
            [value.detach() + residual_rows, *input_gradients, *sums],
        )
