"""The entry point, which runs the command's stages in order."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from shared_kernels.families.fp8_cast.plan import MIN_FP8_CAPABILITY
from torchact._core.runtime import device
from torchact.hf import Report, patch, unpatch
from torchact.hf.cli import comparison, listing, loading, reference, timing
from torchact.hf.cli.arguments import Arguments, parse_arguments
from torchact.hf.cli.batches import build_batches
from torchact.hf.cli.console import CannotCheckError, is_out_of_memory, print_progress
from torchact.hf.cli.tolerance import MAX_ERROR
from torchact.hf.transforms.fp8 import MIN_TOKEN_COUNT

MATCH, MISMATCH, NOT_CHECKED = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with the arguments `argv`, and return its exit status."""
    arguments = parse_arguments(argv)
    try:
        return _run_command(arguments)
    except CannotCheckError as error:
        message = str(error)
    except Exception as error:
        if not is_out_of_memory(error):  # uncaught, it would exit with the status of MISMATCH
            traceback.print_exc()
            return NOT_CHECKED
        message = (
            f"{arguments.model} ran out of memory on {arguments.batch_size} × {arguments.length} "
            "tokens. Pass a smaller --batch or --length, or a smaller model of the same family."
        )
    sys.stdout.flush()
    print(f"error: {message}", file=sys.stderr)
    return NOT_CHECKED


def _run_command(arguments: Arguments) -> int:
    print_progress(f"Reading the configuration of {arguments.model}")
    checkpoint = loading.find_checkpoint(arguments)
    meta_model = checkpoint.build_meta_model()
    report = _apply_patch(meta_model, arguments.patch_options)
    if arguments.code is not None:
        print(f"{report}\n\n{listing.format_code(meta_model, report, arguments.code)}")
        return MATCH
    checkpoint.check_trainable(meta_model)
    fp8_names = [name for name, kinds in report.kinds.items() if "fp8" in kinds]
    if "fp8" in arguments.patch_options:
        _check_fp8_runs(arguments, fp8_names, report)
    batches = build_batches(checkpoint)

    print_progress(f"Loading {meta_model.num_parameters():,} parameters")
    model = checkpoint.load_model()
    print(report := _apply_patch(model, arguments.patch_options))
    unpatch(model)
    if not report.changed:
        raise CannotCheckError("the patch changes nothing in this model, so nothing is compared")

    fp8_layers = [model.get_submodule(name) for name in fp8_names]
    passed, unverified = comparison.compare_with_stock(model, batches, arguments, fp8_layers)
    if not reference.has_kernels(model):
        print(
            "\nThe kernels need an NVIDIA GPU. This compared the patch's portable path, which is "
            "made of PyTorch's\nown operations, and measured neither time nor memory."
        )
    elif passed:
        timing.print_benchmark(model, batches[0], arguments.patch_options)
    if passed and unverified:
        raise CannotCheckError(
            f"the comparison is inconclusive. It found no mismatch, but {len(unverified)} "
            f"gradients, such as that of {unverified[0]}, have an error above {MAX_ERROR:.0%}, so "
            "rounding could hide a fault. The error is smallest with --dtype float32, and without "
            "--fp8 and --random-tokens."
        )
    print(f"\nThe patched model {'matches' if passed else 'DOES NOT MATCH'} stock.")
    return MATCH if passed else MISMATCH


def _apply_patch(model: Any, options: dict[str, bool]) -> Report:
    try:
        return patch(model, **options)
    except ValueError as error:
        raise CannotCheckError(f"cannot apply the patch: {error}") from error


def _check_fp8_runs(arguments: Arguments, fp8_names: list[str], report: Report) -> None:
    """Raise `CannotCheckError` if no matmul of the layers named `fp8_names` would run in fp8."""
    if not fp8_names:
        raise CannotCheckError(f"--fp8 does nothing for this model: {report.left['']}")
    if (token_count := arguments.batch_size * arguments.length) < MIN_TOKEN_COUNT:
        raise CannotCheckError(
            f"--fp8 needs at least {MIN_TOKEN_COUNT} tokens in a batch, got {token_count}. "
            "Pass a larger --batch or --length."
        )
    if arguments.device.type == "cuda":
        if arguments.dtype != torch.bfloat16:
            raise CannotCheckError("--fp8 needs --dtype bfloat16 on a GPU")
        if device.get_capability(torch.cuda.current_device()) < MIN_FP8_CAPABILITY:
            raise CannotCheckError(
                f"--fp8 needs a GPU of sm_{MIN_FP8_CAPABILITY} or later, such as an H100"
            )
