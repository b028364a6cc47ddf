"""The memory of CUDA graphs over many steps of random lengths, and the time of their captures."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

import torchact
from benchmarks.finetune import models
from benchmarks.finetune.implementations import Implementation
from benchmarks.finetune.jobs import JOBS, make_batch

STEP_COUNT = 500


def find_steady_state_interval(all_lengths: Sequence[Sequence[int]]) -> tuple[int, int]:
    """The first and the last step of the longest interval in which memory has no reason to grow.

    Only its first batch has more tokens, or a longer sequence, than all batches before it.
    """
    sizes = [(sum(lengths), max(lengths)) for lengths in all_lengths]
    maxima = list(itertools.accumulate(sizes, lambda a, b: tuple(map(max, a, b))))
    longest = max(maxima, key=maxima.count)
    return maxima.index(longest) + 1, maxima.index(longest) + maxima.count(longest)


@dataclasses.dataclass(frozen=True)
class LongRun:
    job: str
    implementation: str
    memory = 2**31
    wall_clock = True
    needs_whole_gpu = True

    def prepare(self) -> Callable[[], dict[str, Any]]:
        torch.backends.cuda.enable_cudnn_sdp(False)
        return self._measure

    def _measure(self) -> dict[str, Any]:
        from torchact.hf.transforms.cuda_graphs.cache import LayerGraphs

        job = JOBS[self.job]
        implementation = Implementation(self.implementation, job, "cuda")
        models.initialize_parameters(implementation.model)
        optimizer = models.make_optimizer(implementation.model)
        capture, capture_times, reserved_bytes = LayerGraphs._capture, [], {}
        all_lengths = job.sample_lengths(STEP_COUNT)
        reported_steps = (*find_steady_state_interval(all_lengths), STEP_COUNT)

        def time_capture(*args: Any) -> Any:
            start = time.perf_counter()
            graph = capture(*args)
            capture_times.append(time.perf_counter() - start)
            return graph

        with (
            mock.patch.object(LayerGraphs, "_capture", time_capture),
            torchact.hf.record_fusions() as record,
        ):
            for step, lengths in enumerate(all_lengths, 1):
                batch = make_batch(lengths, "padded", job.model.settings["vocab_size"], "cuda")
                loss = implementation.run_both_passes(batch)
                optimizer.step()
                optimizer.zero_grad()
                if step in reported_steps:
                    reserved_bytes[step] = torch.cuda.max_memory_reserved()
        return dataclasses.asdict(self) | {
            "loss": round(loss.item(), 4),
            "reserved_bytes": reserved_bytes,
            "capture_count": len(capture_times),
            "capture_seconds": round(sum(capture_times), 1),
            "fallbacks": dict(record.fallbacks),
        }


TASKS = [LongRun(job, name) for job in JOBS for name in ("twinact-graphs", "twinact")]
