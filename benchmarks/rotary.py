"""Rotary embedding of the queries of one projection, in that projection's output layout."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from benchmarks import stock
from benchmarks.comparison import CHECKED_ROWS, PROCESS_BYTES, Arrays, Comparison, relative_errors
from benchmarks.implementations import random_tensor

EPS = 1e-6
LENGTH, WIDTH = 2048, 4096
"""The tokens of a sequence, and the width of all heads together."""


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Its functions take x, the weight if any, cos, sin and a key that they do not use."""

    function: str
    """Either `rope` or `rms_norm_rope`."""
    head: int
    layout: str
    """`transposed`: (B, H, S, D) viewed from (B, S, H, D). `packed`: a third of (B, S, 3, H, D)."""
    batches: tuple[int, ...] = (6, 16)
    """Each gives a result."""

    @property
    def memory(self) -> int:
        return 16 * max(self.batches) * LENGTH * WIDTH * 2 + PROCESS_BYTES

    def run_twinact(self, package: ModuleType, *arrays: Any) -> Any:
        options = {} if self.function == "rope" else {"eps": EPS}
        return getattr(package, self.function)(*arrays[:-1], pairs="halves", **options)

    def run_stock(self, ops: SimpleNamespace, *arrays: Any) -> Any:
        x, *weight, cos, sin, _ = arrays
        if weight and self.layout == "transposed" and ops is stock.TORCH:
            # Models normalize before they transpose, or `F.rms_norm` would copy its input.
            x = ops.rms_norm(x.transpose(1, 2), *weight, EPS).transpose(1, 2)
        elif weight:
            x = ops.rms_norm(x, *weight, EPS)
        first, second = ops.halves(x)
        return x * cos + ops.join([-second, first]) * sin

    def prepare(self) -> Callable[[], list[dict[str, Any]]]:
        tokens, heads = (max(self.batches), LENGTH), (WIDTH // self.head, self.head)
        angles = random_tensor(LENGTH, self.head // 2).repeat(1, 2)
        x, dy = (
            random_tensor(*tokens, 3 if self.layout == "packed" else 1, *heads),
            random_tensor(*tokens, *heads),
        )
        if self.layout == "packed":
            x, angles = x[:, :, 0], angles[:, None]
        else:
            x, dy = x[:, :, 0].transpose(1, 2), dy.transpose(1, 2)
        dense_x, dense_dy = x.contiguous(), dy.contiguous()  # JAX has no other arrays
        weight = [] if self.function == "rope" else [random_tensor(self.head)]
        tables = [angles.cos(), angles.sin()]

        comparisons = {}
        for batch in sorted(self.batches, reverse=True):
            arrays = Arrays([x[:batch], *weight], tables, dy[:batch])
            comparison = Comparison(
                self, functools.partial(self._get_errors, self._compute_reference(arrays))
            )
            comparison.add_pytorch(arrays)
            comparison.add_jax(Arrays([dense_x[:batch], *weight], tables, dense_dy[:batch]))
            comparisons[batch] = comparison

        return lambda: [
            {
                "operation": self.function,
                "head": self.head,
                "layout": self.layout,
                "MiB": x[:batch].nbytes // 2**20,
                # Forward x and y, backward dy and dx, and x again for the norm.
                **comparisons[batch].measure(x[:batch].nbytes, 4 + len(weight)),
            }
            for batch in self.batches
        ]

    def _slice_positions(self, array: Tensor, start: int) -> Tensor:
        """A few positions of x or of a table, in float64."""
        return array.narrow(-3 if self.layout == "packed" else -2, start, CHECKED_ROWS).double()

    def _compute_reference(self, arrays: Arrays) -> list[Tensor]:
        """y and dx at the first positions, and the weight's whole gradient."""
        x, *weight = arrays.inputs
        weight = [array.double().requires_grad_() for array in weight]
        for start in reversed(range(0, LENGTH if weight else 1, CHECKED_ROWS)):
            block, dy, *tables = (
                self._slice_positions(a, start) for a in (x, arrays.dy, *arrays.constants)
            )
            y = self.run_stock(stock.TORCH, block.requires_grad_(), *weight, *tables, None)
            y.backward(dy)
        return [y.detach(), block.grad, *(array.grad for array in weight)]

    def _get_errors(self, expected: list[Tensor], results: list[Tensor]) -> list[float]:
        return relative_errors(
            [self._slice_positions(r, 0) if r.ndim > 1 else r for r in results], expected
        )
