"""The time and the peak memory of a training step on a GPU."""

from __future__ import annotations

import gc
import statistics
import time
from typing import Any

import torch

from torchact.hf import patch
from torchact.hf.cli.batches import Batch
from torchact.hf.cli.console import format_table, print_progress

WARMUP_STEPS, TIMED_STEPS = 3, 10
_METRICS = {"step time": "ms", "peak memory": "MiB", "beyond weights and optimizer state": "MiB"}
"""The label and the unit of each value that `_measure_step` returns."""


def print_benchmark(model: Any, batch: Batch, patch_options: dict[str, bool]) -> None:
    """Print the cost of a training step on `batch`, before and after patching `model` in place."""
    print_progress("Timing stock")
    stock = _measure_step(model, batch)
    print_progress("Timing the patched model")
    patch(model, **patch_options)
    patched = _measure_step(model, batch)
    rows = [
        (label, f"{before:,.1f} {unit}", f"{after:,.1f} {unit}", f"{after / before - 1:+.0%}")
        for (label, unit), before, after in zip(_METRICS.items(), stock, patched, strict=True)
    ]
    print(
        f"\nA training step with AdamW on {torch.cuda.get_device_name()}, as the median of "
        f"{TIMED_STEPS}:\n{format_table([('', 'stock', 'patched', 'change'), *rows])}"
    )


def _measure_step(model: Any, batch: Batch) -> tuple[float, float, float]:
    """Measure a training step of `model` on `batch`, with dropout and AdamW.

    Returns:
        The median time in ms, the peak allocated memory in MiB, and the MiB by which that peak
        exceeds the memory that stays allocated between steps.
    """
    model.train()
    # With a learning rate of zero, the optimizer does all its work and the weights stay the same.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def time_step() -> float:
        start = time.perf_counter()
        batch.compute_loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    gc.collect()  # frees the optimizer state of an earlier call
    torch.cuda.empty_cache()
    for _ in range(WARMUP_STEPS):
        time_step()
    torch.cuda.reset_peak_memory_stats()
    persistent_bytes = torch.cuda.memory_allocated()
    seconds = statistics.median(time_step() for _ in range(TIMED_STEPS))
    peak_bytes = torch.cuda.max_memory_allocated()
    return 1e3 * seconds, peak_bytes / 2**20, (peak_bytes - persistent_bytes) / 2**20
