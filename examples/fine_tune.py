"""Fine-tune a pretrained language model on a text file twice: as it comes, and patched.

Both runs use transformers' Trainer and see the same batches. All that differs is one call of
`torchact.hf.patch`. Their losses are printed side by side, and on a GPU their time and memory too.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import torchact.hf

ON_GPU = torch.cuda.is_available()


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_bytes: int


class Progress(TrainerCallback):
    """Notes each step's loss and the time at which it ends, and shows the loss on stderr."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.losses: list[float] = []
        self.times: list[float] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # Trainer has waited for the GPU to read it
            self.times.append(time.perf_counter())
            self.losses.append(logs["loss"])
            step = f"{state.global_step}/{state.max_steps}"
            print(f"{self.label}: step {step}, loss {logs['loss']:.4f}", file=sys.stderr)


def train(options: argparse.Namespace, sequences: Sequence[Tensor], patched: bool) -> Run:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if patched:
        print(torchact.hf.patch(model, logits=False))

    progress = Progress("patched" if patched else "stock")
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=options.learning_rate,
            bf16=ON_GPU,
            dataloader_pin_memory=ON_GPU,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[progress])
        trainer.remove_callback(PrinterCallback)
        if ON_GPU:
            gc.collect()  # the earlier run's model must not count
            torch.cuda.reset_peak_memory_stats()
        # Without a GPU, a patched model runs stock's operations unless `portable()` is in force.
        with contextlib.nullcontext() if ON_GPU else torchact.portable():
            trainer.train()

    seconds = statistics.median(b - a for a, b in itertools.pairwise(progress.times))
    return Run(progress.losses, seconds, torch.cuda.max_memory_allocated() if ON_GPU else 0)


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Sequence[Tensor]]:
    """The options, and the text as sequences of tokens."""
    parser = argparse.ArgumentParser(
        prog="python -m examples.fine_tune",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file to train on")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--steps", type=int, default=20, help="training steps in each run")
    add("--batch", type=int, default=4 if ON_GPU else 2, help="sequences in a batch")
    add("--length", type=int, default=1024 if ON_GPU else 64, help="tokens in a sequence")
    add("--learning-rate", type=float, default=1e-4, help="AdamW's first learning rate")
    options = parser.parse_args(argv)
    for name, least in (("steps", 1), ("batch", 1), ("length", 2), ("learning_rate", 0)):
        if not (value := getattr(options, name)) >= least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, got {value}")

    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    try:
        config = AutoConfig.from_pretrained(options.model, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    if options.length > (longest := getattr(config, "max_position_embeddings", options.length)):
        parser.error(f"--length must be at most {longest} for {options.model}")

    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    per_batch = options.batch * options.length
    if len(tokens) < per_batch:
        parser.error(
            f"{options.text} has {len(tokens)} tokens, and one batch needs {per_batch}; "
            "pass a longer text, or a smaller --batch or --length"
        )
    return options, tokens[: len(tokens) // per_batch * per_batch].split(options.length)


def main(argv: Sequence[str] | None = None) -> None:
    options, sequences = parse(argv)
    stock, patched = (train(options, sequences, patched) for patched in (False, True))

    print(f"\n{'step':>5} {'stock loss':>11} {'patched loss':>13} {'difference':>11}")
    for step, (before, after) in enumerate(zip(stock.losses, patched.losses, strict=True), 1):
        print(f"{step:5} {before:11.5f} {after:13.5f} {abs(after - before):11.1e}")
    if ON_GPU:
        print()
        for label, run in (("stock", stock), ("patched", patched)):
            cost = f"{run.step_seconds * 1e3:.0f} ms a step, {run.peak_bytes / 2**30:.1f} GiB"
            print(f"{label}: {cost} at the peak")
    else:
        print("\nThere is no GPU, so the patch ran without its kernels and nothing was timed.")


if __name__ == "__main__":
    main()
