"""Convergence in fp8: a small Llama trains on real text from two seeds, in bfloat16 and in fp8.

The text is the source of Python's standard library, which every installation has, read as bytes.
Every twentieth file is held out.
"""

from __future__ import annotations

import dataclasses
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchact

DEVICE = "cuda"
MODEL = {
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "vocab_size": 256,
}
"""It is wide enough for `patch` to run all seven linear layers of a block in fp8."""
BATCH, LENGTH, LEARNING_RATE, WARMUP_STEPS, HELD_OUT_BATCHES = 16, 256, 3e-4, 100, 32


def _load_corpus() -> tuple[Tensor, Tensor]:
    """The bytes to train on, and those that are held out."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(p for p in root.rglob("*.py") if not {"site-packages", "test"} & set(p.parts))
    parts = [p for i, p in enumerate(files) if i % 20], files[::20]
    texts = (bytearray().join(path.read_bytes() for path in part) for part in parts)
    train, held_out = (torch.frombuffer(text, dtype=torch.uint8).to(DEVICE) for text in texts)
    return train, held_out


def _sample_batches(text: Tensor, count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - LENGTH, (count, BATCH), generator=generator)
    return text.unfold(0, LENGTH, 1)[starts.to(DEVICE)].long()


def _compute_loss(model: Any, tokens: Tensor) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(tokens, labels=tokens).loss


@dataclasses.dataclass(frozen=True)
class TrainingRun:
    """The seed sets the initial weights and the order of the text. Nothing here is timed."""

    fp8: bool
    seed: int
    steps: int = 1500
    eval_interval: int = 100
    memory = 8 * 2**30

    def prepare(self) -> Callable[[], dict[str, Any]]:
        result = self.train()
        return lambda: result

    def train(self) -> dict[str, Any]:
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(self.seed)
        with torch.device(DEVICE):
            model = LlamaForCausalLM(LlamaConfig(**MODEL, use_cache=False)).train()
        kinds = torchact.hf.patch(model, fp8=self.fp8).kinds
        if (
            sum("fp8" in module_kinds for module_kinds in kinds.values())
            != 7 * len(model.model.layers) * self.fp8
        ):
            raise AssertionError(f"expected 7 fp8 layers in each block only with fp8=True: {kinds}")
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1 - step / self.steps)
        )
        text, held_out = _load_corpus()
        eval_batches, curve = _sample_batches(held_out, HELD_OUT_BATCHES, 0), {}
        for step, tokens in enumerate(_sample_batches(text, self.steps, self.seed), 1):
            _compute_loss(model, tokens).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % self.eval_interval == 0:
                with torch.no_grad():
                    losses = torch.stack([_compute_loss(model, batch) for batch in eval_batches])
                curve[step] = round(losses.mean().item(), 4)
        return {
            "fp8": self.fp8,
            "seed": self.seed,
            "parameters": model.num_parameters(),
            "bytes": len(text),
            "held_out_loss": curve,
        }


TASKS = [TrainingRun(False, 0), TrainingRun(True, 0), TrainingRun(False, 1), TrainingRun(True, 1)]
