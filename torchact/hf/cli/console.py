"""Progress messages, error messages and tables."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch


class CannotCheckError(Exception):
    """The command exits with status 2 and prints this error's message, without a traceback."""


def print_progress(message: str) -> None:
    """Print `message` to stderr, so that stdout holds only the results."""
    sys.stdout.flush()
    print(f"{message} ...", file=sys.stderr, flush=True)


def format_error(error: BaseException) -> str:
    """Return the messages of `error` and of the exceptions that caused it, on one line.

    An HTTP error replaces the exceptions that wrap it, because transformers reports some HTTP
    statuses, such as 403, as a failed connection.
    """
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    chain = [cause for cause in chain if hasattr(cause, "response")][:1] or chain
    return " Caused by: ".join(" ".join(str(e).split()) or type(e).__name__ for e in chain)


def is_out_of_memory(error: Exception) -> bool:
    """Whether `error` is a failed allocation. On a CPU, PyTorch raises a plain `RuntimeError`."""
    has_type = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    return has_type or "DefaultCPUAllocator" in str(error)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as text, with the first column aligned left and the others aligned right."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([label.ljust(label_width), *map(str.rjust, cells, widths)] for label, *cells in rows)
    return "\n".join("  " + "   ".join(line).rstrip() for line in lines)
