"""The runner's tasks for the suite, and the command-line options that select them."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import itertools
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks.finetune import checks, unsloth_peer
from benchmarks.finetune.implementations import Implementation
from benchmarks.finetune.jobs import JOBS, LAYOUTS, FinetuneJob, count_tokens
from benchmarks.finetune.measurement import Measurement

IMPLEMENTATIONS = (
    *("unsloth", "unsloth-graphs", "compiled", "compiled-graphs", "twinact-graphs", "twinact"),
    *("floor", "liger", "twinact-no-unpad", "twinact-no-lora", "stock"),
)
"""The default ones. Those that take longest to compile start first."""
RANKS = (8, 16, 64, 128)
ROW_KEY = ("job", "rank", "layout", "implementation")
"""The fields that identify a row. A new row replaces the stored one that has the same values."""

_LORA_ONLY = ("floor", "twinact-no-lora", "unsloth-offload")
_ONLY_LAYOUT = {
    **dict.fromkeys(("unsloth-graphs", "twinact-no-unpad"), "padded"),
    **dict.fromkeys(("floor", "twinact-no-lora"), "packed"),
}
"""The implementations that run in one layout. Unsloth has graphs only for padded batches."""
_COMPILING = ("compiled", "compiled-graphs", *unsloth_peer.CHECKPOINTING)
_measurements: list[Measurement] = []


@dataclasses.dataclass(frozen=True)
class Finetune:
    job: FinetuneJob
    implementation: str
    layouts: tuple[str, ...]
    device: str = "cuda"
    wall_clock = True
    needs_whole_gpu = True

    @property
    def memory(self) -> int:
        """The bytes needed to prepare: the process, a truncated model and its activations."""
        settings = self.job.model.settings
        width, inner = settings["hidden_size"], settings["intermediate_size"]
        vocab_size = settings["vocab_size"]
        weight_count = (2 - settings["tie_word_embeddings"]) * vocab_size * width
        weight_count += checks.LAYER_COUNT * 4 * width * inner
        batches = itertools.product(self.job.sample_lengths(), self.layouts)
        token_count = max(itertools.starmap(count_tokens, batches))
        token_bytes = 16 * inner + 4 * vocab_size * self.implementation.startswith("compiled")
        return 2**31 + weight_count * (2 if self.job.rank else 4) + token_count * token_bytes

    def prepare(self) -> Callable[[], list[dict[str, Any]]]:
        # cuDNN's attention is built anew for each length, which takes longer than a whole step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if self.implementation in unsloth_peer.CHECKPOINTING:
            return self._prepare_in_subprocess()
        expected = checks.compute_expected(self.job, self.device, self.implementation != "floor")
        implementation = Implementation(self.implementation, self.job, self.device)
        measurement = Measurement(implementation, self.layouts)
        measurement.prepare(expected)
        return measurement.measure

    def _prepare_in_subprocess(self) -> Callable[[], list[dict[str, Any]]]:
        """Stock runs in a forked process, so that no CUDA context of it outlives the check."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as stock_pool:
            expected = stock_pool.submit(checks.compute_expected, self.job, self.device)
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            built = pool.submit(_build_unsloth, self)
        built.result()
        pool.submit(_prepare_unsloth, expected.result()).result()
        return lambda: pool.submit(_measure_unsloth).result()


def _build_unsloth(task: Finetune) -> None:
    implementation = unsloth_peer.Unsloth(task.implementation, task.job, task.device)
    _measurements.append(Measurement(implementation, task.layouts))


def _prepare_unsloth(expected: checks.Outputs) -> None:
    _measurements[0].prepare(expected)


def _measure_unsloth() -> list[dict[str, Any]]:
    version = importlib.metadata.version("unsloth")
    return [row | {"version": version} for row in _measurements[0].measure()]


def _is_installed(implementation: str) -> bool:
    if implementation == "liger":
        return importlib.util.find_spec("liger_kernel") is not None
    return not implementation.startswith("unsloth") or unsloth_peer.is_installed()


def select_tasks(
    jobs: Sequence[str] = tuple(JOBS),
    implementations: Sequence[str] | None = None,
    layouts: Sequence[str] = LAYOUTS,
    ranks: Sequence[int] | None = None,
) -> list[Finetune]:
    """A task for each combination. `implementations` defaults to those that are installed.

    Without `ranks`, each job has its own rank. The patch with and without `lora` then also runs the
    other `RANKS`, on the packed batches of the two LoRA chat jobs.
    """
    names = implementations or [*filter(_is_installed, IMPLEMENTATIONS)]
    tasks = []
    for job in map(JOBS.get, jobs):
        for rank, name in itertools.product(ranks if ranks and job.rank else [job.rank], names):
            own_layouts = tuple(each for each in layouts if _ONLY_LAYOUT.get(name, each) == each)
            if own_layouts and (rank or name not in _LORA_ONLY):
                groups = zip(own_layouts) if name in _COMPILING else [own_layouts]
                tasks += [Finetune(dataclasses.replace(job, rank=rank), name, g) for g in groups]
    chat_jobs = [job for job in jobs if job.endswith("-chat")]
    patches = [name for name in names if name in ("twinact", "twinact-no-lora")]
    if not ranks and patches and "packed" in layouts:
        tasks += select_tasks(chat_jobs, patches, ["packed"], [r for r in RANKS if r != 16])
    return tasks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add an option for each parameter of `select_tasks`."""
    group = parser.add_argument_group("filters of the suite finetune")
    group.add_argument("--jobs", nargs="+", choices=JOBS, default=tuple(JOBS))
    group.add_argument(
        "--implementations", nargs="+", choices=[*IMPLEMENTATIONS, "unsloth-offload"],
        help="unsloth-offload has Unsloth's default checkpoints on the host; it runs only if named",
    )  # fmt: skip
    group.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    group.add_argument("--ranks", nargs="+", type=int, choices=RANKS)
