"""transformers' output recorders: the hooks that collect attention weights or router logits.

They are installed the first time a call asks for any such output, and stay. Each appends to a list
in a context variable, if the running call has asked for its key.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from shared_kernels.base.versions import guard_private_api

with guard_private_api("transformers"):
    from transformers.utils.output_capturing import _active_collector

_HOOK = ("transformers.utils.output_capturing", "output_capturing_hook")


def get_recorder_settings(hook: Any) -> dict[str, Any] | None:
    """The `key` and the `index` of the output that `hook` records, or None for any other hook."""
    name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    if name != _HOOK or hasattr(hook, "__wrapped__"):
        return None
    cells = zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def get_recorded_outputs() -> dict[str, list[Any]]:
    """The outputs that the running model has recorded so far, under each key that it asks for."""
    collected = _active_collector.get() or {}
    return {key: outputs for key, outputs in collected.items() if isinstance(outputs, list)}


@contextlib.contextmanager
def pause_recording() -> Iterator[None]:
    """Inside the block, no recorder collects anything."""
    token = _active_collector.set({})
    try:
        yield
    finally:
        _active_collector.reset(token)
