"""A norm of one width, with the stages before it, on arrays of one or more sizes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks import stock
from benchmarks.comparison import (
    CHECKED_ROWS,
    PROCESS_BYTES,
    Arrays,
    Comparison,
    dropout_factor,
    import_liger_ops,
    relative_errors,
)
from benchmarks.implementations import random_tensor

EPS = 1e-5
_CHECKED_COLUMNS = 8


@dataclasses.dataclass(frozen=True)
class Norm:
    """Its functions take the arrays in `_names`, and then the key."""

    function: str
    """Either `rms_norm` or `layer_norm`."""
    width: int
    residual: bool = False
    p: float = 0.0
    x_bias: bool = False
    mebibytes: tuple[int, ...] = (96,)
    """The sizes of `x`, in bfloat16. Each gives a result."""

    @property
    def name(self) -> str:
        stages = {"bias": self.x_bias, "dropout": self.p, "add": self.residual}
        norm = "RMSNorm" if self.function == "rms_norm" else "LayerNorm"
        return " + ".join([*(stage for stage, present in stages.items() if present), norm])

    @property
    def min_arrays(self) -> int:
        """Forward x and y, backward x, dy and dx. A sum adds the residual, h and its cotangent.

        Only with dropout does the residual's gradient differ from that of x.
        """
        return 5 + 3 * self.residual + bool(self.p)

    @property
    def memory(self) -> int:
        arrays = 17 if self.p else 15 if self.residual else 9
        return arrays * max(self.mebibytes) * 2**20 + PROCESS_BYTES

    @property
    def _names(self) -> list[str]:
        optional = {
            "bias": self.function == "layer_norm",
            "x_bias": self.x_bias,
            "residual": self.residual,
        }
        return ["x", "weight", *(name for name, present in optional.items() if present)]

    def _name_arrays(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return dict(zip([*self._names, "key"], arrays, strict=True))

    def run_twinact(self, package: ModuleType, *arrays: Any) -> Any:
        named = self._name_arrays(arrays)
        if self.residual:
            return getattr(package, f"add_{self.function}")(**named, eps=EPS, p=self.p)
        return getattr(package, self.function)(*arrays[:-1], eps=EPS)

    def run_stock(self, ops: SimpleNamespace, *arrays: Any) -> Any:
        named = self._name_arrays(arrays)
        h = named["residual"] + self._bias_dropout(ops, named) if self.residual else named["x"]
        parameters = [named[name] for name in ("weight", "bias") if name in named]
        y = getattr(ops, self.function)(h, *parameters, EPS)
        return (y, h) if self.residual else y

    def _bias_dropout(self, ops: SimpleNamespace, named: dict[str, Any]) -> Any:
        x = named["x"] + named["x_bias"] if self.x_bias else named["x"]
        return ops.dropout(x, self.p, named["key"]) if self.p else x

    def _add_liger(self, comparison: Comparison, arrays: Arrays) -> None:
        """Eager PyTorch does the stages that Liger's kernels lack."""
        fused = self.residual and self.function == "rms_norm"
        if (module := import_liger_ops("fused_add_rms_norm" if fused else self.function)) is None:
            return
        if self.function == "layer_norm":
            ops = {**vars(stock.TORCH), "layer_norm": module.LigerLayerNormFunction.apply}
            function = functools.partial(self.run_stock, SimpleNamespace(**ops))
            comparison.add_function("Liger", function, arrays)
            return

        def rms_norm(casting: str, in_place: bool, *arrays: Any) -> Any:
            named = self._name_arrays(arrays)
            rest = (named["weight"], EPS, 0.0, casting, in_place)
            if not fused:
                return module.LigerRMSNormFunction.apply(named["x"], *rest)
            x = self._bias_dropout(stock.TORCH, named)
            return module.LigerFusedAddRMSNormFunction.apply(x, named["residual"], *rest)

        dy = arrays.dy[:1] if fused else [arrays.dy]
        comparison.add_function("Liger", functools.partial(rms_norm, "llama", True), arrays, dy)
        comparison.add_function("Liger, gemma", functools.partial(rms_norm, "gemma", False), arrays)

    def prepare(self) -> Callable[[], list[dict[str, Any]]]:
        counts = [size * 2**19 // self.width for size in self.mebibytes]
        shape = (max(counts), self.width)
        full_arrays = [
            random_tensor(*shape[name not in ("x", "residual") :]) for name in self._names
        ]
        cotangents = [random_tensor(*shape) for _ in range(1 + self.residual)]

        comparisons = {}
        for rows in sorted(counts, reverse=True):  # the smaller reuse the memory of the largest
            inputs = [array[:rows] if array.ndim == 2 else array for array in full_arrays]
            dy = tuple(array[:rows] for array in cotangents)
            arrays = Arrays(inputs, [], dy if self.residual else dy[0])
            comparison = Comparison(self, functools.partial(self._get_errors, inputs, dy))
            comparison.add_pytorch(arrays)
            self._add_liger(comparison, arrays)
            if self.residual and not self.p:  # XLA would copy a gradient to return it twice
                arrays = Arrays(inputs[:-1], inputs[-1:], dy)
            comparison.add_jax(arrays, drops=bool(self.p))
            comparisons[rows] = comparison

        return lambda: [
            {
                "operation": self.name,
                "width": self.width,
                "MiB": size,
                **comparisons[rows].measure(2 * rows * self.width, self.min_arrays),
            }
            for size, rows in zip(self.mebibytes, counts, strict=True)
        ]

    def _get_errors(
        self, inputs: Sequence[Tensor], dy: Sequence[Tensor], results: list[Tensor]
    ) -> list[float]:
        """The first rows of the large results, and the first columns of the sums over rows."""
        outputs = results[: len(dy)]
        gradients = dict(zip(self._names, results[len(dy) :], strict=False))
        large = [name for name, gradient in gradients.items() if gradient.ndim == 2]

        def first_rows(array: Tensor) -> Tensor:
            return (array[:CHECKED_ROWS] if array.ndim == 2 else array).double()

        def dropout(x: Tensor, p: float, key: None) -> Tensor:
            keep_mask = (first_rows(outputs[1]) != named["residual"]) | (
                first_rows(gradients["x"]) != 0
            )
            return x * dropout_factor(keep_mask, p)

        named = self._name_arrays([*(first_rows(array).requires_grad_() for array in inputs), None])
        ops = SimpleNamespace(**{**vars(stock.TORCH), "dropout": dropout})
        reference = self.run_stock(ops, *named.values())
        reference = reference if self.residual else (reference,)
        input_gradients = torch.autograd.grad(
            reference, [named[name] for name in large], list(map(first_rows, dy))
        )
        actual = [*map(first_rows, outputs), *(first_rows(gradients[name]) for name in large)]
        expected = [*(array.detach() for array in reference), *input_gradients]

        h = outputs[1] if self.residual else inputs[0]
        for name, sums in self._parameter_gradients(h, dy[0], gradients["x"]).items():
            if name in gradients:
                actual.append(gradients[name][:_CHECKED_COLUMNS])
                expected.append(sums)
        return relative_errors(actual, expected)

    def _parameter_gradients(self, h: Tensor, dy: Tensor, dx: Tensor) -> dict[str, Tensor]:
        """The parameters' gradients, without a float32 copy of any whole array."""
        square = torch.linalg.vector_norm(h, dim=1, keepdim=True, dtype=torch.float32) ** 2
        mean = h.mean(1, keepdim=True, dtype=torch.float32) * (self.function == "layer_norm")
        h, dy, dx = (array[:, :_CHECKED_COLUMNS] for array in (h, dy, dx))
        normalized = (h - mean) * (square / self.width - mean**2 + EPS).rsqrt()
        terms = {"weight": dy * normalized, "bias": dy, "x_bias": dx}
        return {name: term.sum(0, dtype=torch.float64) for name, term in terms.items()}
