"""A real run of TRL's `SFTTrainer`, and TRL's chunked head beside `linear_log_probs`."""

from __future__ import annotations

import dataclasses
import gc
import importlib.metadata
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

import torchact
from benchmarks import timing
from benchmarks.finetune import models, unsloth_peer
from benchmarks.finetune.jobs import IGNORE_INDEX, JOBS, STEP_COUNT, FinetuneJob

TIMED_STEP_COUNT = 3 * STEP_COUNT
LEARNING_RATE = 2e-4
TOKEN_IDS = (16, 64)
"""The range of the data's tokens. It is narrow, so that the loss falls within a few steps."""
CURVE_TOLERANCE = 0.05
"""The largest difference from stock's loss in any step, as a share of the fall of that loss."""

Row = dict[str, Any]


def _make_dataset(job: FinetuneJob) -> Any:
    """Sequences that repeat the lengths of `job`. The first quarter of each has no labels."""
    from datasets import Dataset

    generator = torch.Generator().manual_seed(0)
    batches = itertools.islice(itertools.cycle(job.sample_lengths()), TIMED_STEP_COUNT + 1)
    lengths = itertools.chain.from_iterable(batches)
    tokens = [torch.randint(*TOKEN_IDS, (n,), generator=generator).tolist() for n in lengths]
    labels = [[IGNORE_INDEX] * (len(each) // 4) + each[len(each) // 4 :] for each in tokens]
    return Dataset.from_dict({"input_ids": tokens, "labels": labels})


def _make_tokenizer() -> Any:
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"<{index}>": index for index in range(TOKEN_IDS[1])}
    tokenizer = Tokenizer(WordLevel(vocabulary, unk_token="<1>"))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<0>", eos_token="<2>")


class _Run:
    """An `SFTTrainer` at its defaults, whose model has the same weights in each implementation."""

    def __init__(self, name: str, model: Any, job: FinetuneJob, device: str) -> None:
        import transformers
        import trl

        self._name, self._job, self._directory = name, job, tempfile.TemporaryDirectory()
        self._losses: list[float] = []
        self._step_ends: list[float] = []
        models.initialize_parameters(model)
        config = trl.SFTConfig(
            output_dir=self._directory.name,
            per_device_train_batch_size=job.sequence_count,
            gradient_accumulation_steps=1,
            max_length=job.max_length,
            train_sampling_strategy="sequential",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            weight_decay=0.0,
            bf16=True,
            use_cpu=device == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        clock = transformers.TrainerCallback()
        clock.on_step_end = self._record_step_end
        self._trainer = trl.SFTTrainer(
            model=model,
            args=config,
            train_dataset=_make_dataset(job),
            processing_class=_make_tokenizer(),
            callbacks=[clock],
        )
        self._trainer.remove_callback(transformers.PrinterCallback)
        if name == "twinact":
            print(torchact.hf.patch_trainer(self._trainer), flush=True)

    def _record_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        self._step_ends.append(time.perf_counter())

    def train(self, step_count: int) -> None:
        self._trainer.args.max_steps = step_count
        self._trainer.train()
        logs = self._trainer.state.log_history
        self._losses += [round(float(log["loss"]), 4) for log in logs if "loss" in log]

    def measure(self) -> Row:
        """Continue training. The first step, which starts the loop, is not timed."""
        gc.freeze()  # one full collection takes longer than a step, and would distort the mean
        self.train(1 + TIMED_STEP_COUNT)
        seconds = (self._step_ends[-1] - self._step_ends[-1 - TIMED_STEP_COUNT]) / TIMED_STEP_COUNT
        return {
            "job": self._job.name,
            "implementation": self._name,
            "trl": importlib.metadata.version("trl"),
            "time": round(seconds * 1e6, 1),
            "samples_per_second": round(self._job.sequence_count / seconds, 2),
            "losses": self._losses,
        }


def check_loss_curve(actual: Sequence[float], expected: Sequence[float]) -> None:
    """Raise unless `actual` follows `expected`. Dropout's masks differ, so they are not equal."""
    allowed = CURVE_TOLERANCE * (expected[0] - expected[-1])
    if not all(abs(a - b) < allowed for a, b in zip(actual, expected, strict=True)):
        raise AssertionError(f"the losses {actual} differ from stock's {expected}")


@dataclasses.dataclass(frozen=True)
class StockAndPatched:
    job: FinetuneJob
    device: str = "cuda"
    wall_clock = True
    memory = 28 * 2**30

    def prepare(self) -> Callable[[], list[Row]]:
        # cuDNN's attention is built anew for each length, which takes longer than a whole step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        stock, patched = (
            _Run(name, models.build_stock_model(self.job, self.device), self.job, self.device)
            for name in ("stock", "twinact")
        )
        stock.train(STEP_COUNT)
        with torchact.hf.record_fusions() as record:
            patched.train(STEP_COUNT)
        print(f"in {STEP_COUNT} steps, {record}", flush=True)

        def measure() -> list[Row]:
            rows = [stock.measure(), patched.measure()]
            try:
                check_loss_curve(rows[1]["losses"], rows[0]["losses"])
            except AssertionError as error:
                error.add_note(f"the results were {rows}")
                raise
            return rows

        return measure


_unsloth_runs: list[tuple[_Run, Any]] = []
"""In Unsloth's process, its run and the implementation that owns the working directory."""


@dataclasses.dataclass(frozen=True)
class UnslothRun:
    """Unsloth replaces TRL's trainer when it is imported, so it runs in a process of its own."""

    job: FinetuneJob
    device: str = "cuda"
    wall_clock = True
    memory = 14 * 2**30

    def prepare(self) -> Callable[[], Row]:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(_prepare_unsloth, self).result()
        return lambda: pool.submit(_measure_unsloth).result()


def _prepare_unsloth(task: UnslothRun) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)
    peer = unsloth_peer.Unsloth("unsloth", task.job, task.device)
    run = _Run("unsloth", peer.model, task.job, task.device)
    run.train(STEP_COUNT)
    _unsloth_runs.append((run, peer))


def _measure_unsloth() -> Row:
    return _unsloth_runs[0][0].measure() | {"version": importlib.metadata.version("unsloth")}


def _compute_trl_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """TRL's head, with the outputs that its `SFTTrainer` asks for."""
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk_size

    options = 1.0, chunk_size, None, 1.0, ("log_probs", "entropy", "is_top1")
    return -ChunkedLogProbFunction.apply(x, weight, None, labels, *options)[0].mean()


def _compute_twinact_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return -torchact.linear_log_probs(x, weight, labels, entropy=True).log_probs.mean()


HEADS = {"TRL": _compute_trl_loss, "linear_log_probs": _compute_twinact_loss}


@dataclasses.dataclass(frozen=True)
class Heads:
    """Both passes of each head on the labelled tokens of an average batch of `job`."""

    job: FinetuneJob
    device: str = "cuda"
    memory = 10 * 2**30

    def prepare(self) -> Callable[[], list[Row]]:
        settings, lengths = self.job.model.settings, self.job.sample_lengths()
        token_count = sum(n - n // 4 for batch in lengths for n in batch) // STEP_COUNT
        width, vocab_size = settings["hidden_size"], settings["vocab_size"]
        torch.manual_seed(0)
        x = torch.randn(token_count, width, dtype=torch.bfloat16, device=self.device)
        weight = x.new_empty(vocab_size, width).normal_(std=0.02)
        labels = torch.randint(vocab_size, (token_count,), device=self.device)

        def make_job(compute_loss: Callable[..., Tensor], is_frozen: bool) -> timing.Job:
            leaves = x.detach().requires_grad_(), weight.detach().requires_grad_(not is_frozen)

            def run() -> tuple[Tensor, ...]:
                loss = compute_loss(*leaves, labels)
                return loss.detach(), *torch.autograd.grad(loss, leaves[: 2 - is_frozen])

            return timing.Job(run)

        jobs = {frozen: [make_job(f, frozen) for f in HEADS.values()] for frozen in (True, False)}
        for trl_job, twinact_job in jobs.values():
            for expected, actual in zip(trl_job.run(), twinact_job.run(), strict=True):
                if not (actual - expected).float().norm() < 0.02 * expected.float().norm():
                    raise AssertionError(f"linear_log_probs differs from TRL's head in {self}")

        return lambda: [
            {
                "shape": [token_count, width, vocab_size],
                "frozen": is_frozen,
                "time": dict(zip(HEADS, timing.kernel_times(pair, 5), strict=True)),
            }
            for is_frozen, pair in jobs.items()
        ]


_JOB = JOBS["1.7b-chat"]
TASKS = [*[UnslothRun(_JOB)] * unsloth_peer.is_installed(), StockAndPatched(_JOB), Heads(_JOB)]
