"""The fine-tuning jobs and their batches."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.hf_models import MODELS, Model

LAYOUTS = ("packed", "padded")
STEP_COUNT = 4
MIN_LENGTH = 16
PAD_MULTIPLE = 8
IGNORE_INDEX = -100

Batch = dict[str, Any]
"""The keyword arguments of a model's `forward`."""


@dataclasses.dataclass(frozen=True)
class FinetuneJob:
    name: str
    model: Model = dataclasses.field(repr=False)
    sequence_count: int
    median_length: int
    sigma: float
    max_length: int
    seed: int
    """Chosen so that the `STEP_COUNT` batches have the distribution's mean length and padding."""
    rank: int | None = 16
    """The rank of LoRA, with checkpointing. With None, all weights train, without checkpointing."""
    dropout: float = 0.0

    def sample_lengths(self, step_count: int = STEP_COUNT) -> list[list[int]]:
        """The log-normal sequence lengths of each of `step_count` batches."""
        generator = random.Random(self.seed)

        def sample_length() -> int:
            length = generator.lognormvariate(math.log(self.median_length), self.sigma)
            return min(max(round(length), MIN_LENGTH), self.max_length)

        return [[sample_length() for _ in range(self.sequence_count)] for _ in range(step_count)]


_JOBS = (
    FinetuneJob("8b-chat", MODELS["Llama-3-8B, 16 layers"], 4, 500, 0.9, 2048, seed=701),
    FinetuneJob("1.7b-chat", MODELS["Qwen3-1.7B"], 8, 500, 0.9, 2048, seed=822, dropout=0.05),
    FinetuneJob("8b-short", MODELS["Llama-3-8B, 16 layers"], 2, 150, 0.7, 1024, seed=114),
    FinetuneJob("0.6b-full", MODELS["Qwen3-0.6B"], 4, 500, 0.9, 2048, seed=701, rank=None),
)
JOBS = {job.name: job for job in _JOBS}


def count_tokens(lengths: Sequence[int], layout: str) -> int:
    """The number of positions in a batch, padding included."""
    if layout == "packed":
        return sum(lengths)
    return len(lengths) * PAD_MULTIPLE * math.ceil(max(lengths) / PAD_MULTIPLE)


def make_batch(lengths: Sequence[int], layout: str, vocab_size: int, device: str) -> Batch:
    """Random sequences, the same in both layouts. The first quarter of each has no labels."""
    generator = torch.Generator().manual_seed(sum(lengths))
    tokens = [torch.randint(vocab_size, (length,), generator=generator) for length in lengths]
    labels = [sequence.clone() for sequence in tokens]
    for sequence in labels:
        sequence[: len(sequence) // 4] = IGNORE_INDEX

    def pack(sequences: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(sequences)[None].to(device)

    def pad(sequences: list[torch.Tensor], value: int) -> torch.Tensor:
        widest = torch.empty(count_tokens(lengths, layout) // len(lengths), dtype=torch.int64)
        return pad_sequence([*sequences, widest], True, value)[:-1].clone().to(device)

    if layout == "padded":
        return {
            "input_ids": pad(tokens, 0),
            "labels": pad(labels, IGNORE_INDEX),
            "attention_mask": pad([*map(torch.ones_like, tokens)], 0),
        }
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return {
        "input_ids": pack(tokens),
        "labels": pack(labels),
        "position_ids": pack([*map(torch.arange, lengths)]),
        "cu_seq_lens_q": offsets,
        "max_length_q": max(lengths),
    }
