"""Compiling on every core, then timing on an otherwise idle GPU.

A task has `memory`, an estimate in bytes, and `prepare()`, which compiles, checks results, and
returns the function that measures; that returns a result or a list of them. Once started, the
profiler stays attached to its process and slows every launch. So a task that reads the wall clock
sets `wall_clock = True`, and profiles only after it has. One that allocates most of its memory
while it measures sets `needs_whole_gpu = True`, and then waits until no other task is preparing.
It must have freed its GPU memory when `prepare` returns, so that further tasks can start meanwhile.

Each task has a new process, since JAX's allocator frees no memory. Its other allocator,
"platform", does not help: kernels that run soon after it frees memory take 17% longer. While a task
measures, all the others are stopped, together with the compilers that they have started.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, ProcessPoolExecutor, wait
from typing import Any

import torch

from benchmarks.timing import Job, is_out_of_memory, kernel_times

_DRAIN_SECONDS = 0.1
"""The time allowed for GPU work that the suspended processes have queued."""

_POLL_SECONDS = 0.5
_IDLE_BYTES = 3 * 2**28
"""The GPU memory of a process that has nothing but its CUDA context."""
_PROCESSES_PER_WORKER = 2.5
"""Limits the host memory that idle processes take."""

_prepared: list[Callable[[], Any]] = []


def _prepare_task(task: Any) -> None:
    _prepared.append(task.prepare())
    if not getattr(task, "wall_clock", False):
        kernel_times([Job(lambda: None)], 1)  # the profiler takes seconds to start the first time
    torch.cuda.empty_cache()


def _measure_task() -> Any:
    gc.unfreeze()  # as in a user's process
    return _prepared[-1]()


def _start_process_group() -> int:
    os.setpgrp()
    return os.getpid()


class _Worker:
    """A process that starts to prepare its task immediately."""

    def __init__(self, task: Any, memory: float, context: Any, timeout: float | None) -> None:
        self.memory, self.pool = memory, ProcessPoolExecutor(1, context)
        self._group = self.pool.submit(_start_process_group).result()
        self.prepared = self.pool.submit(_prepare_task, task)
        self.needs_whole_gpu = getattr(task, "needs_whole_gpu", False)
        self.deadline = time.monotonic() + (timeout or math.inf)

    def is_idle(self) -> bool:
        return self.needs_whole_gpu and self.prepared.done()

    def get_error(self) -> BaseException | None:
        if self.prepared.done():
            return self.prepared.exception()
        is_late = time.monotonic() > self.deadline
        return TimeoutError("the task exceeded prepare_timeout") if is_late else None

    def measure(self, timeout: float | None) -> Any:
        """The task's result, or the exception that it raised."""
        try:
            measured = self.pool.submit(_measure_task)
        except BrokenExecutor as error:
            return error
        if not wait([measured], timeout).done:
            return TimeoutError("the task exceeded measure_timeout")
        return measured.exception() or measured.result()

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._group, number)

    def close(self) -> None:
        self.signal(signal.SIGKILL)  # an orderly exit takes seconds
        self.pool.shutdown()


@contextlib.contextmanager
def _suspend_workers(workers: Collection[_Worker]) -> Iterator[None]:
    start = time.monotonic()
    for worker in workers:
        worker.signal(signal.SIGSTOP)
    time.sleep(_DRAIN_SECONDS)
    yield
    for worker in workers:
        worker.signal(signal.SIGCONT)
        worker.deadline += time.monotonic() - start


def _start_workers(
    tasks: Sequence[Any],
    waiting: dict[int, float],
    running: dict[int, _Worker],
    start_worker: Callable[[Any, float], _Worker],
    workers: int,
    free_bytes: float,
) -> None:
    """Move tasks from `waiting` to `running`, in their order, while they fit."""
    for i, memory in list(waiting.items()):
        active = [worker for worker in running.values() if not worker.is_idle()]
        idle_bytes = _IDLE_BYTES * (len(running) - len(active))
        reserved_bytes = idle_bytes + sum(worker.memory for worker in active)
        is_full = len(active) >= workers or len(running) >= _PROCESSES_PER_WORKER * workers
        if running and (is_full or reserved_bytes + memory > free_bytes):
            break
        running[i] = start_worker(tasks[i], waiting.pop(i))


def run_tasks(
    tasks: Sequence[Any],
    workers: int,
    prepare_timeout: float | None = None,
    measure_timeout: float | None = None,
) -> Iterator[tuple[int, Any]]:
    """Yield each task's index with its result, or with the exception that it raised.

    Tasks start in their order. One that runs out of memory is retried with twice its estimate. One
    that exceeds a timeout, in seconds during which it is not suspended, gives a `TimeoutError`.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or importing Inductor would start CUDA
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.preload"])
    start_worker = functools.partial(_Worker, context=context, timeout=prepare_timeout)
    free_bytes = 0.9 * torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else math.inf
    waiting = {i: task.memory for i, task in enumerate(tasks)}
    running: dict[int, _Worker] = {}
    is_draining = False  # whether idle tasks are being measured, which a new task would delay
    try:
        while waiting or running:
            is_draining = is_draining and bool(running)
            if not is_draining:
                _start_workers(tasks, waiting, running, start_worker, workers, free_bytes)
            preparing = [i for i, worker in running.items() if not worker.prepared.done()]
            ready = [i for i, worker in running.items() if worker.get_error()]
            needs_all = any(worker.needs_whole_gpu for worker in running.values())
            if not ready and not (needs_all and preparing):
                ready, is_draining = [i for i in running if i not in preparing], needs_all
            if not ready:
                wait([running[i].prepared for i in preparing], _POLL_SECONDS, FIRST_COMPLETED)
                continue
            worker = running[i := ready[0]]
            if (result := worker.get_error()) is None:
                with _suspend_workers([other for other in running.values() if other is not worker]):
                    result = worker.measure(measure_timeout)
            running.pop(i).close()
            can_retry = isinstance(result, BaseException) and worker.memory == tasks[i].memory > 0
            if can_retry and is_out_of_memory(result):
                print(f"out of memory, will retry: {tasks[i]}", file=sys.stderr)
                waiting[i] = 2 * worker.memory
            else:
                yield i, result
    finally:
        for worker in running.values():
            worker.close()
