"""Deciding whether rounding explains the patched model's errors.

The rounding error of a gradient depends on the model, so the tolerance is a multiple of stock's
measured error. Occasionally one rounding changes a token's gradient entirely, as when a router
selects another expert. Such outliers occur in either model in a few batches, whereas a faulty patch
is wrong in all. So the patched model's minimum error over the batches is compared with stock's
median. `MAX_ERROR` keeps a noisy stock model from making that test vacuous.
"""

from __future__ import annotations

import collections
import math
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchact.hf.cli.console import format_table
from torchact.hf.cli.reference import Errors


class Tolerance(NamedTuple):
    """The allowed error is `factor * max(stock's error, min_error)`."""

    factor: int
    min_error: float


TOLERANCES = {
    torch.bfloat16: Tolerance(3, 2**-8),  # the unit roundoff
    torch.float32: Tolerance(3, 5e-5),  # the largest relative error that the kernels document
}
FP8_TOLERANCE = Tolerance(2, 2**-8)
"""The tolerance of the fp8 patch, relative to the error of stock under `emulate_fp8`."""
MAX_ERROR = 0.1
"""The largest relative error of a gradient that can count as a match, whatever stock's error."""


class ErrorRow(NamedTuple):
    """The relative errors of stock and the patched model in the quantity that `label` names."""

    label: str
    stock: float
    patched: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.patched <= self.allowed


class ErrorTable(NamedTuple):
    """The rows for the loss, for all gradients as one vector, and for each parameter's gradient."""

    loss: ErrorRow
    all_gradients: ErrorRow
    parameters: list[ErrorRow]

    @property
    def passed(self) -> bool:
        return all(row.passed for row in (self.loss, self.all_gradients, *self.parameters))

    def __str__(self) -> str:
        worst = sorted(self.parameters, key=lambda row: -row.patched / row.allowed)
        failure_count = sum(not row.passed for row in worst)
        rows = [("relative error", "stock", "patched", "allowed", "")]
        for row in (self.loss, self.all_gradients, *worst[: max(1, min(failure_count, 5))]):
            errors = f"{row.stock:.1e}", f"{row.patched:.1e}", f"{row.allowed:.1e}"
            rows.append((row.label, *errors, "ok" if row.passed else "MISMATCH"))
        return (
            f"{format_table(rows)}\n{len(worst) - failure_count} of {len(worst)} gradients are "
            "within tolerance. The table shows the worst."
        )


def compare_errors(
    stock: Sequence[Errors], patched: Sequence[Errors], tolerance: Tolerance
) -> ErrorTable:
    """Apply `tolerance` to the errors `stock` and `patched`, which have one entry per batch."""

    def build_row(
        label: str, stock_errors: list[float], errors: list[float], min_error: float = 0
    ) -> ErrorRow:
        stock_error = statistics.median(stock_errors)
        error = min(errors) if all(map(math.isfinite, errors)) else math.inf
        allowed = tolerance.factor * max(stock_error, min_error, tolerance.min_error)
        return ErrorRow(label, stock_error, error, allowed)

    loss = build_row("loss", [run.loss for run in stock], [run.loss for run in patched])
    total = build_row(
        "all gradients", [r.all_gradients for r in stock], [r.all_gradients for r in patched]
    )
    # The error of one tensor is a noisy estimate, so stock's error is the maximum for the same
    # parameter over all layers, and at least the error of all gradients.
    layer_maxima = [_reduce_over_layers(run.gradients) for run in stock]
    parameters = [
        build_row(
            f"gradient of {name}",
            [maxima[_mask_layer_index(name)] for maxima in layer_maxima],
            errors,
            total.stock,
        )
        for name, errors in _group_by_name([run.gradients for run in patched]).items()
    ]
    return ErrorTable(loss, total, parameters)


def find_unverified(runs: Sequence[dict[str, float]]) -> list[str]:
    """Return the parameter names whose median error over `runs` exceeds `MAX_ERROR`."""
    return [name for name, e in _group_by_name(runs).items() if statistics.median(e) > MAX_ERROR]


def _group_by_name(runs: Sequence[dict[str, float]]) -> dict[str, list[float]]:
    """Map each parameter name to its errors in those `runs` in which it has a gradient."""
    names = dict.fromkeys(name for run in runs for name in run)
    return {name: [run[name] for run in runs if name in run] for name in names}


def _mask_layer_index(name: str) -> str:
    """Replace the first index in the parameter name `name`: "h.3.bias" becomes "h.*.bias"."""
    return re.sub(r"\.\d+\.", ".*.", name, count=1)


def _reduce_over_layers(errors: dict[str, float]) -> dict[str, float]:
    """Map each parameter name, with its layer index masked, to its maximum in `errors`."""
    maxima: dict[str, float] = collections.defaultdict(float)
    for name, error in errors.items():
        maxima[_mask_layer_index(name)] = max(maxima[_mask_layer_index(name)], error)
    return maxima
