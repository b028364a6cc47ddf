"""What the transforms that run around a transformer layer have in common."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from torchact._core.compat import hooks, tracing
from torchact._core.runtime.matmul import autocast_dtype
from torchact.hf.rewrite import record, recorders
from torchact.hf.rewrite.snapshot import delete_caches
from torchact.hf.rewrite.transform import Fusion

Layer = GradientCheckpointingLayer
"""The base class of transformers' repeated layers."""

_IN_EVALUATION = "_torchact_acts_in_evaluation"
_CONSTANT_TYPES = (type(None), bool, int, float, str)


class UnsupportedError(Exception):
    """A layer must run as it is. The message completes "a layer ..." in a fallback's reason."""


def wrap_forward(fusion: Fusion, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A method that passes the current `forward` of `fusion`, and its arguments, to `wrapper`."""
    stock, fused = fusion.stock, fusion.methods.get("forward")

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inner = fused or stock.forward
        # A wrapper that took this method from the module may still call it after `unpatch`.
        if not hasattr(type(self), "_fusion"):
            return inner(self, *args, **kwargs)
        return wrapper(inner, self, *args, **kwargs)

    # `torch.compile` counts recompilations by code object, so each class needs its own.
    forward.__code__ = forward.__code__.replace(co_qualname=f"{stock.__name__}.forward")
    return functools.update_wrapper(forward, fused or stock.forward)


def enable_in_evaluation(model: nn.Module) -> None:
    """Make the wrappers in a patched `model` act in evaluation mode too, until the next patch."""
    for module in model.modules():
        if isinstance(module, (Layer, PreTrainedModel)):
            vars(module)[_IN_EVALUATION] = True


def is_enabled(module: nn.Module) -> bool:
    """Whether the wrappers around `module` act in its current mode."""
    return module.training or _IN_EVALUATION in vars(module)


def reset_wrappers(model: nn.Module) -> None:
    """Delete all that wrappers have stored on the modules of `model`."""
    for module in model.modules():
        delete_caches(module)
        vars(module).pop(_IN_EVALUATION, None)


def has_wrapper(module: nn.Module, kind: str) -> bool:
    """Whether the transform named `kind` runs around the `forward` of `module`."""
    fusion: Fusion | None = getattr(type(module), "_fusion", None)
    return fusion is not None and kind in fusion.wrapper_kinds


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor, also inside tuples.

    Any other object that is not a constant raises `UnsupportedError`: it may hold tensors, or be
    written to, as a cache is.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _CONSTANT_TYPES):
        return value
    if not isinstance(value, tuple):
        name = type(value).__name__
        advice = "; pass use_cache=False" if name.endswith("Cache") else ""
        raise UnsupportedError(f"takes or returns a {name}{advice}")
    return tuple.__new__(type(value), [map_tensors(function, item) for item in value])


@contextlib.contextmanager
def _replace_items(replacements: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Inside the block, `dictionary[key]` is `value` for each triple in `replacements`."""
    missing = object()
    originals = [
        (dictionary, key, dictionary.get(key, missing)) for dictionary, key, _ in replacements
    ]
    for dictionary, key, value in replacements:
        dictionary[key] = value
    try:
        yield
    finally:
        for dictionary, key, value in originals:
            if value is missing:
                del dictionary[key]
            else:
                dictionary[key] = value


def intercept_calls(modules: Iterable[nn.Module], function: Callable[..., Any]) -> Any:
    """A context in which each of `modules` runs `function(module, forward, *args, **kwargs)`."""
    return _replace_items(
        [(vars(m), "forward", functools.partial(function, m, m.forward)) for m in modules]
    )


def swap_tensors(module: nn.Module, replacements: Mapping[Any, Tensor]) -> Any:
    """A context in which `replacements` maps parameters and buffers of `module` to others."""
    owners = [owner for child in module.modules() for owner in hooks.get_own_tensors(child)]
    return _replace_items(
        [(d, name, replacements[t]) for d in owners for name, t in d.items() if t in replacements]
    )


@contextlib.contextmanager
def isolate_context(like: Tensor) -> Iterator[record.FusionRecord]:
    """Hide the block from dispatch modes, checkpoints, recorders and autocast's weight cache."""
    dtype = autocast_dtype(like)
    with (
        tracing.disable_modes(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.autocast(like.device.type, dtype, dtype is not None, cache_enabled=False),
        torch.autograd.set_multithreading_enabled(False),
        recorders.pause_recording(),
        record.divert_records() as diverted,
    ):
        yield diverted


@contextlib.contextmanager
def isolate_trial(module: nn.Module, like: Tensor) -> Iterator[None]:
    """Let the block call `module` on the device of `like`, and change no buffer or generator.

    transformers' checkpoint is off, since a reentrant one refuses `torch.autograd.grad`.
    """
    with (
        isolate_context(like),
        torch.random.fork_rng([like.device] if like.is_cuda else []),
        _replace_items([(vars(module), "gradient_checkpointing", False)]),
        swap_tensors(module, {buffer: buffer.clone() for buffer in module.buffers()}),
    ):
        yield
