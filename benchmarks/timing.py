"""Two clocks: summed GPU kernel time for operations, and wall-clock time for whole steps.

A wall-clock loop through autograd measures the host, so single operations are timed by PyTorch's
profiler, which also sees the kernels that XLA launches.
"""

from __future__ import annotations

import random
import re
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile


class Job(NamedTuple):
    run: Callable[[], object]
    """Launches the work. On another stream than PyTorch's, it also waits for it."""
    reset: Callable[[], object] = lambda: None
    """Restores anything that `run` overwrites. It is not timed."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether PyTorch, XLA or the driver ran out of GPU memory, which a retry may avoid."""
    return bool(re.search("out.of.memory|RESOURCE_EXHAUSTED|ALLOC_FAILED", str(error), re.I))


def _launch_marker() -> None:
    torch.cuda.synchronize()
    torch.cuda._sleep(1)  # shows up as a kernel named spin_kernel
    torch.cuda.synchronize()


def record_gpu_events(run: Callable[[], object]) -> list[tuple[str, float]]:
    """The name and the microseconds of each kernel and copy of `run`, in their order."""
    with (
        warnings.catch_warnings(action="ignore"),
        profile(activities=[ProfilerActivity.CUDA]) as trace,
    ):
        run()
        torch.cuda.synchronize()
    events = trace.profiler.kineto_results.events()
    events = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.start_ns())
    return [(event.name(), event.duration_ns() / 1000) for event in events]


def kernel_times(jobs: Sequence[Job], repeats: int = 9) -> list[float]:
    """The median microseconds of each job's kernels and copies, summed.

    Jobs are interleaved, so that clock drift affects all equally. Each starts on a flushed cache.
    The order changes with each round: a GPU runs faster after a job that has drawn little power.
    """
    shuffler = random.Random(0)
    order = [i for _ in range(repeats) for i in shuffler.sample(range(len(jobs)), len(jobs))]
    flush = torch.empty(2**27, dtype=torch.int8, device="cuda")
    for job in jobs:
        job.run()

    def run_jobs() -> None:
        for i in order:
            jobs[i].reset()
            flush.zero_()
            _launch_marker()
            jobs[i].run()
            _launch_marker()

    spans = [0.0]
    for name, microseconds in record_gpu_events(run_jobs):
        if "spin_kernel" in name:
            spans.append(0.0)
        else:
            spans[-1] += microseconds
    if len(spans) != 2 * len(order) + 1:
        raise RuntimeError(f"the profiler saw {len(spans) // 2} of {len(order)} runs")
    times: list[list[float]] = [[] for _ in jobs]
    for i, span in zip(order, spans[1::2], strict=True):
        times[i].append(span)
    return [round(statistics.median(samples), 1) for samples in times]


def wall_times(runs: Sequence[Callable[[], object]], calls: int, repeats: int) -> list[float]:
    """The median microseconds per call of each function, in batches that end with the GPU idle."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats + 1):
        for run, samples in zip(runs, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) / calls * 1e6)
    return [round(statistics.median(samples[1:]), 1) for samples in times]
