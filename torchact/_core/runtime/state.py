"""The thread-local execution mode."""

import threading


class _State(threading.local):
    def __init__(self) -> None:
        self.portable = False
        """Whether `portable()` is active."""
        self.in_blocks = False
        """Whether `portable.blocks` is running a pass on the CPU."""


# `torch.compile` can read a thread-local, and guards on it. It cannot read a context variable.
state = _State()
