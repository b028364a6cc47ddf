"""Warming up, checking and timing one implementation of one job."""

from __future__ import annotations

import collections
import contextlib
import gc
import math
import statistics
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import torchact
from benchmarks import timing
from benchmarks.finetune import checks, models
from benchmarks.finetune.implementations import Implementation
from benchmarks.finetune.jobs import STEP_COUNT, Batch, count_tokens, make_batch

LOGGED_KERNEL_COUNT = 25
MIN_TIMED_SECONDS = 0.8
"""The timed steps are repeated for this long, since a short run is noisy."""


def _count_compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


class Measurement:
    """Has a row for each layout. An error in one layout goes into its row, as "failed"."""

    def __init__(self, implementation: Implementation, layouts: Sequence[str]) -> None:
        self._implementation, job = implementation, implementation.job
        self._lengths = job.sample_lengths()
        self._rows: dict[str, dict[str, Any]] = {
            layout: {
                "job": job.name,
                "rank": job.rank,
                "layout": layout,
                "implementation": implementation.name,
                "tokens": sum(count_tokens(each, layout) for each in self._lengths) // STEP_COUNT,
            }
            for layout in layouts
        }

    @contextlib.contextmanager
    def _record_failure(self, layout: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if timing.is_out_of_memory(error):  # the runner retries the task
                raise
            traceback.print_exc()
            self._rows[layout]["failed"] = f"{type(error).__name__}: {str(error)[:200]}"
            self._implementation.model.zero_grad()

    def _get_valid_layouts(self) -> list[str]:
        return [layout for layout, row in self._rows.items() if "failed" not in row]

    def _make_batches(self, layout: str) -> list[Batch]:
        """The timed batches, the largest first."""
        implementation = self._implementation
        implementation.select_layout(layout)
        vocab_size, device = implementation.job.model.settings["vocab_size"], implementation.device
        return [
            implementation.convert_batch(make_batch(each, layout, vocab_size, device))
            for each in sorted(self._lengths, key=lambda each: -count_tokens(each, layout))
        ]

    def prepare(self, expected: checks.Outputs) -> None:
        """Compile and check the first layers, and then free the GPU's memory."""
        implementation = self._implementation
        with models.truncate_layers(implementation.model, checks.LAYER_COUNT):
            for layout, row in self._rows.items():
                with self._record_failure(layout):
                    # Inductor tunes for the first shapes that it sees, so these precede the check.
                    # Stock compiles nothing, and its logits need too much memory to run here.
                    for batch in self._make_batches(layout) * (implementation.name != "stock"):
                        implementation.run_both_passes(batch)
                        implementation.model.zero_grad()
                        torch.cuda.empty_cache()
                    row["error"] = checks.check_outputs(implementation, layout, expected)
            implementation.discard_graphs()

    def measure(self) -> list[dict[str, Any]]:
        """Time the whole model. Times are in microseconds, and are means over the steps."""
        model = self._implementation.model
        models.initialize_parameters(model)
        self._optimizer = models.make_optimizer(model)
        gc.freeze()  # one full collection takes longer than a step, and would distort the mean
        for measure_layout in (self._measure_wall_time, self._measure_kernels):
            for layout in self._get_valid_layouts():
                with self._record_failure(layout):
                    self._rows[layout] |= measure_layout(layout)
        return list(self._rows.values())

    def _run_steps(self, batches: Sequence[Batch]) -> torch.Tensor:
        losses = []
        for batch in batches:
            losses.append(self._implementation.run_both_passes(batch))
            if self._optimizer:
                self._optimizer.step()
                self._optimizer.zero_grad()
        return losses[0]

    def _measure_wall_time(self, layout: str) -> dict[str, Any]:
        batches = self._make_batches(layout)
        implementation = self._implementation
        implementation.discard_graphs()
        torch.cuda.empty_cache()
        # Inductor's graph trees warm up each shape, and record it the next time.
        warm_up = batches if implementation.name == "stock" else batches[:1]
        with torchact.hf.record_fusions() as record:
            self._run_steps(batches * 2 if implementation.has_graphs else warm_up)
        if record.fallbacks:
            self._rows[layout]["fallbacks"] = dict(record.fallbacks)
        for _ in range(2):
            graph_count = _count_compiled_graphs()
            torch.cuda.reset_peak_memory_stats()
            runs = [self._time_steps(batches)]
            while sum(seconds for seconds, _ in runs) < MIN_TIMED_SECONDS:
                runs.append(self._time_steps(batches))
            times, losses = zip(*runs, strict=True)
            if not all(map(math.isfinite, losses)):
                raise AssertionError(f"the losses are {losses}")
            if _count_compiled_graphs() == graph_count:
                return {
                    "loss": round(losses[0], 4),
                    "time": round(statistics.median(times) * 1e6 / STEP_COUNT, 1),
                    "peak_bytes": torch.cuda.max_memory_allocated(),
                    "reserved_bytes": torch.cuda.max_memory_reserved(),
                }
        raise AssertionError("torch.compile recompiled during both timed runs")

    def _time_steps(self, batches: Sequence[Batch]) -> tuple[float, float]:
        """Return the seconds that `batches` take, and the first loss."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        loss = self._run_steps(batches)
        torch.cuda.synchronize()
        return time.perf_counter() - start, loss.item()

    def _measure_kernels(self, layout: str) -> dict[str, Any]:
        batches = self._make_batches(layout)
        if self._implementation.has_graphs:  # a change of layout discards twinact's graphs
            self._implementation.discard_graphs()
            self._run_steps(batches)
        events = timing.record_gpu_events(lambda: self._run_steps(batches))
        times, counts = collections.Counter(), collections.Counter(name for name, _ in events)
        for name, microseconds in events:
            times[name] += microseconds / STEP_COUNT
        title = "{job}, rank {rank}, {layout}, {implementation}".format(**self._rows[layout])
        print(f"kernels of {title}: µs and launches per step")
        for name, microseconds in times.most_common(LOGGED_KERNEL_COUNT):
            print(f"{microseconds:9.0f} {counts[name] / STEP_COUNT:7.1f}  {name[:140]}", flush=True)
        return {
            "kernel_time": round(times.total(), 1),
            "launch_count": round(len(events) / STEP_COUNT),
        }
