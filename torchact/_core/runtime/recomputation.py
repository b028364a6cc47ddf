"""Making an activation checkpoint recompute the way it first ran.

Whether a module's call is fused depends on its hooks and on `portable()`, and either may change
between the forward and the backward pass. The other route would draw other dropout masks and save
other tensors. So inside a checkpoint each decision is recorded, and the recomputation replays it.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from torchact._core.compat import checkpoints, driver

_BY_CHECKPOINT: weakref.WeakKeyDictionary[Any, dict[Hashable, bool]] = weakref.WeakKeyDictionary()
"""For each live non-reentrant checkpoint, the decisions made inside it, by `decision_id`."""

_FUSED_MODULES: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
"""For each live checkpoint of either kind, the ids of the modules that ran fused code in it."""

_BY_GENERATOR: collections.OrderedDict[Any, bool] = collections.OrderedDict()
"""The decisions made inside any checkpoint, by `(decision_id, generator state)`. All checkpoints
restore that state, and it distinguishes forward passes whose masks differ."""

_MAX_DECISIONS = 2**16
"""Enough for a hundred layers with 64 micro-batches waiting for their backward passes."""


def replay_decision(decision_id: Hashable, value: bool, like: torch.Tensor) -> bool:
    """Return `value`, or in a recomputation the value that `decision_id` had in the forward pass.

    `like` gives the device whose generator state identifies that forward pass.
    """
    if is_dynamo_compiling() or not checkpoints.may_be_checkpointed() or is_compiling():
        return value
    return _record_or_replay(decision_id, value, value, like, checkpoints.current_checkpoint())


def runs_fused(module: torch.nn.Module, value: bool, like: torch.Tensor) -> bool:
    """`replay_decision`, for whether a patched `module` runs its fused code.

    A recomputation that finds no record first ran before the patch, so it runs the original code.
    """
    if is_dynamo_compiling() or not checkpoints.may_be_checkpointed() or is_compiling():
        return value
    checkpoint = checkpoints.current_checkpoint()
    if value and not checkpoints.is_in_backward():
        for owner in (checkpoint, *checkpoints.find_running_functions()):
            if owner is not None:
                _FUSED_MODULES.setdefault(owner, set()).add(id(module))
    return _record_or_replay((id(module), "fuses"), value, False, like, checkpoint)


def invalidate_checkpoints(modules: Iterable[torch.nn.Module]) -> None:
    """Make each checkpoint that ran the fused code of `modules` raise if it is recomputed."""

    def raise_error(*_: Any) -> None:
        raise RuntimeError(
            "torchact.hf.patch or unpatch was called between the forward pass of an activation "
            "checkpoint and its backward pass, which would recompute it with other code; "
            "call backward() first"
        )

    changed = set(map(id, modules))
    decision_ids = {(module_id, "fuses") for module_id in changed}
    for key in [key for key in _BY_GENERATOR if key[0] in decision_ids]:
        del _BY_GENERATOR[key]
    for checkpoint, fused in list(_FUSED_MODULES.items()):
        if fused & changed:
            checkpoints.intercept_recomputation(checkpoint, raise_error)


def _record_or_replay(
    decision_id: Hashable, value: bool, default: bool, like: torch.Tensor, checkpoint: Any
) -> bool:
    """Record `value` in a forward pass. Return the record, or `default`, in a backward pass."""
    records = {} if checkpoint is None else _BY_CHECKPOINT.setdefault(checkpoint, {})
    key = decision_id, _generator_state(like.device)
    if checkpoints.is_in_backward():
        # A nested checkpoint is new in the backward pass, so only the generator identifies it.
        return records.setdefault(decision_id, _BY_GENERATOR.get(key, default))
    records[decision_id] = _BY_GENERATOR[key] = value
    _BY_GENERATOR.move_to_end(key)
    if len(_BY_GENERATOR) > _MAX_DECISIONS:
        _BY_GENERATOR.popitem(last=False)
    return value


def _generator_state(device: torch.device) -> Hashable:
    if device.type != "cuda":
        return checkpoints.hash_cpu_rng_state()
    if driver.is_capturing():  # a capture forbids reading the offset
        return None
    generator = torch.cuda.default_generators[device.index]
    return generator.initial_seed(), generator.get_offset()
