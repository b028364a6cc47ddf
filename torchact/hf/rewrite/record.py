"""Counting the fused calls that run, and the reasons of those that do not."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.compiler import is_dynamo_compiling


@dataclass(eq=False)
class FusionRecord:
    """What ran inside a `hf.record_fusions` block. Printing it lists both counters.

    Example:
        >>> import torchact.hf
        >>> with torchact.hf.record_fusions() as record:
        ...     pass
        >>> record.counts["mlp"], record.fallbacks.total()
        (0, 0)
    """

    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    """The number of fused calls of each kind, named like the keywords of `patch`."""
    fallbacks: collections.Counter[str] = field(default_factory=collections.Counter)
    """The number of calls that ran stock's code, by reason."""

    def __str__(self) -> str:
        if not (self.counts or self.fallbacks):
            return "no patched code ran outside torch.compile"
        lines = [f"{self.counts.total()} calls ran fused, {self.fallbacks.total()} fell back"]
        lines += [f"  fused {count} × {kind}" for kind, count in sorted(self.counts.items())]
        lines += [f"  fell back {count} × {why}" for why, count in self.fallbacks.most_common()]
        return "\n".join(lines)


_records: list[FusionRecord] = []
"""The records of the open blocks. Not thread-local, since autograd recomputes on its own thread."""


@contextlib.contextmanager
def record_fusions() -> Iterator[FusionRecord]:
    """Count the fused calls that run inside the block, and each fallback with its reason.

    The block yields a `hf.FusionRecord`. It counts the calls of all patched models in all threads,
    including those that a checkpoint recomputes, but none inside `torch.compile`. Each norm, sum,
    rotation, MLP or projection counts once, even if it shares a kernel with another. What the patch
    has left stock is in its `hf.Report` instead.

    Example:
        >>> import torch, torchact, transformers
        >>> config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> report = torchact.hf.patch(model)
        >>> with torchact.portable(), torchact.hf.record_fusions() as record:
        ...     outputs = model(torch.tensor([[1, 2, 3]]))
        >>> record.counts["mlp"], record.fallbacks.total()
        (2, 0)
    """
    _records.append(record := FusionRecord())
    try:
        yield record
    finally:
        _records.remove(record)


@contextlib.contextmanager
def divert_records() -> Iterator[FusionRecord]:
    """Like `record_fusions`, but the enclosing blocks count nothing meanwhile."""
    enclosing, _records[:] = [*_records], [FusionRecord()]
    try:
        yield _records[0]
    finally:
        _records[:] = enclosing


def add_record(other: FusionRecord) -> None:
    """Count all the calls in `other`, as a CUDA graph that has captured them replays."""
    for record in _records:
        record.counts.update(other.counts)
        record.fallbacks.update(other.fallbacks)


def is_recording() -> bool:
    """Whether a block is open. Dynamo never reads `_records`, so no block makes it recompile."""
    return not is_dynamo_compiling() and bool(_records)


def count_fusion(kind: str, count: int = 1) -> None:
    """Count `count` fused calls of `kind`."""
    if not is_dynamo_compiling() and _records and count:
        for record in _records:
            record.counts[kind] += count


def count_fallback(reason: str) -> None:
    """Count one call that runs stock's code for `reason`."""
    if is_recording():
        for record in _records:
            record.fallbacks[reason] += 1
