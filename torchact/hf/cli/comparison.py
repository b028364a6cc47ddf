"""Running the stock and the patched model on the same batches, and printing their errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torchact.hf import FusionRecord, patch, record_fusions, unpatch
from torchact.hf.cli import reference, tolerance
from torchact.hf.cli.arguments import Arguments
from torchact.hf.cli.batches import Batch
from torchact.hf.cli.console import CannotCheckError, format_error, is_out_of_memory, print_progress
from torchact.hf.rewrite.wrapping import enable_in_evaluation


def compare_with_stock(
    model: Any,
    batches: Sequence[Batch],
    arguments: Arguments,
    fp8_layers: Sequence[Any] = (),
    prints_record: bool = True,
) -> tuple[bool, list[str]]:
    """Print what runs fused in `model`, and its errors on `batches` without and with the patch.

    `fp8_layers` are the modules that `--fp8` converts. They are compared separately, so that their
    wide tolerance hides no other fault. Where the errors of bfloat16 or fp8 are too large to verify
    a gradient, its norm is verified. For bfloat16, the comparison is then repeated in float32.

    Returns:
        Whether every error is within tolerance, and the names of the parameters whose gradients
        remain unverified, because their error exceeds `tolerance.MAX_ERROR`.
    """
    runs = []
    for number, batch in enumerate(batches, 1):
        compiles = number == 1 and reference.has_kernels(model)
        print_progress(f"Comparing batch {number} of {len(batches)}{' and compiling' * compiles}")
        errors, record = _measure_batch(model, batch, arguments, fp8_layers)
        runs.append(errors)
    if prints_record:
        print(f"\nIn one training step, {record}")
    stock, patched, *fp8_runs = zip(*runs, strict=True)

    data = "random tokens" if arguments.random_tokens else "tokens of text"
    table = tolerance.compare_errors(stock, patched, tolerance.TOLERANCES[arguments.dtype])
    print(
        f"\nLoss and gradients in {str(arguments.dtype).removeprefix('torch.')} without dropout, "
        f"on {len(batches)} batches of {arguments.batch_size} × {arguments.length} {data}.\n"
        f"An error is a distance from {reference.DESCRIPTIONS[arguments.dtype]}.\n"
        f"Stock's is the median over the batches, and the patched model's the minimum.\n{table}"
    )
    if unused_count := sum(p.requires_grad for p in model.parameters()) - len(table.parameters):
        print(f"{unused_count} parameters get no gradient from tokens, and are not checked.")
    passed = table.passed
    unverified = tolerance.find_unverified([run.gradients for run in patched])
    if passed and unverified and arguments.dtype != torch.float32:
        print(
            f"{len(unverified)} gradients have an error above {tolerance.MAX_ERROR:.0%}, "
            "so the comparison is repeated in float32."
        )
        with reference.upcast_to_float32(model):
            float32_arguments = replace(arguments, dtype=torch.float32)
            passed, unverified = compare_with_stock(
                model, batches, float32_arguments, prints_record=False
            )
        unverified += tolerance.find_unverified([run.gradient_norms for run in patched])
    if fp8_runs:
        table = tolerance.compare_errors(fp8_runs[0], fp8_runs[1], tolerance.FP8_TOLERANCE)
        print(
            "\nThe table above is without fp8. Below, the patch uses fp8, and stock's operands are "
            f"rounded to the same precision.\n{table}"
        )
        passed &= table.passed
        unverified += tolerance.find_unverified([run.gradient_norms for run in fp8_runs[1]])
    return passed, list(dict.fromkeys(unverified))


def _measure_batch(
    model: Any, batch: Batch, arguments: Arguments, fp8_layers: Sequence[Any]
) -> tuple[list[reference.Errors], FusionRecord]:
    """Return the errors of the stock and the patched `model` on `batch`, without fp8.

    If there are `fp8_layers`, the errors of stock with emulated fp8 and of the fp8 patch follow.
    The record is that of the last patched run.
    """
    try:
        expected = reference.Reference(model, batch)
        if not all(0 < value < math.inf for value in (expected.loss, expected.total_norm)):
            raise ValueError(f"the loss is {expected.loss} and gradient norm {expected.total_norm}")
        stock = expected.measure_errors()
        if not math.isfinite(stock.loss + stock.all_gradients):
            raise ValueError(f"the loss or the gradients are not finite in {arguments.dtype}")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise CannotCheckError(
            f"{arguments.model} fails on tokens and labels, even without the patch: "
            f"{format_error(error)}"
        ) from error

    def measure_patched(options: dict[str, bool]) -> tuple[reference.Errors, FusionRecord]:
        patch(model, **options)
        enable_in_evaluation(model)
        with record_fusions() as record:
            errors = expected.measure_errors()
        unpatch(model)
        return errors, record

    patched, record = measure_patched(arguments.patch_options | {"fp8": False})
    results = [stock, patched]
    if fp8_layers:
        with reference.emulate_fp8(fp8_layers):
            results.append(expected.measure_errors())
        patched, record = measure_patched(arguments.patch_options)
        results.append(patched)
    return results, record
