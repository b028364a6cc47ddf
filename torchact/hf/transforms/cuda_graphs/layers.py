"""Replaying a layer's call where a graph can, and running it eagerly otherwise.

The graphs of a checkpointed layer contain the recomputation. So such a layer is first called
without its checkpoint, which takes much host time, and again with it if it cannot replay.
transformers 5.17 checkpoints a layer's `__call__` with its hooks, and 5.27 only its `forward`.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchact._core.compat import checkpoints, graphs, hooks, tracing
from torchact.hf.rewrite.guards import find_first_tensor
from torchact.hf.rewrite.record import count_fallback, count_fusion
from torchact.hf.rewrite.recorders import get_recorder_settings
from torchact.hf.rewrite.snapshot import get_cache
from torchact.hf.rewrite.wrapping import UnsupportedError, is_enabled
from torchact.hf.transforms.cuda_graphs.cache import LayerGraphs
from torchact.hf.transforms.cuda_graphs.call import LayerCall
from torchact.hf.transforms.cuda_graphs.graph import lock

_CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
"""The attribute that transformers calls as `function(run_layer, *args)` to checkpoint a layer."""
_STOCK_FUNCTION = "_torchact_checkpoint_function"
"""A copy of that attribute. Dynamo would read even `vars(layer)` through the property."""

_layer_without_checkpoint = contextvars.ContextVar[Any]("layer_without_checkpoint", default=None)


def run_layer(forward: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper around the `forward` of a layer."""
    if torch.compiler.is_compiling() or not is_enabled(layer):
        return forward(layer, *args, **kwargs)
    if layer.gradient_checkpointing and layer.training:
        if _layer_without_checkpoint.get() is layer:  # `_run_checkpoint` catches its error
            return _replay_layer(forward, layer, args, kwargs, is_checkpointed=True)
    else:
        try:
            _check_context()
            return _replay_layer(forward, layer, args, kwargs, is_checkpointed=False)
        except UnsupportedError as error:
            count_fallback(f"cuda_graphs: a layer {error}")
    return forward(layer, *args, **kwargs)


def _run_checkpoint(
    layer: nn.Module, stock: Any, function: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    """Return `function(*args)` from a replay of `layer`, or under the checkpoint `stock`."""
    if options or _layer_without_checkpoint.get() is layer:  # not transformers' call for `layer`
        return stock(function, *args, **options)
    token = _layer_without_checkpoint.set(layer)
    try:
        _check_context()
        _check_checkpoint(layer, stock)
        return function(*args)
    except UnsupportedError as error:
        count_fallback(f"cuda_graphs: a layer {error}")
    finally:
        _layer_without_checkpoint.reset(token)
    return stock(function, *args)


def _get_checkpoint_function(layer: nn.Module) -> Any:
    stock = getattr(layer, _STOCK_FUNCTION)
    if torch.compiler.is_compiling():
        return stock
    return functools.partial(_run_checkpoint, layer, stock)


def _set_checkpoint_function(layer: nn.Module, function: Any) -> None:
    vars(layer).update(dict.fromkeys([_CHECKPOINT_FUNCTION, _STOCK_FUNCTION], function))


def copy_checkpoint_function(layer: nn.Module) -> None:
    """Let the property find a function that was set before the patch."""
    if _CHECKPOINT_FUNCTION in vars(layer):
        _set_checkpoint_function(layer, vars(layer)[_CHECKPOINT_FUNCTION])


def delete_checkpoint_copy(layer: nn.Module) -> None:
    vars(layer).pop(_STOCK_FUNCTION, None)


CHECKPOINT_PROPERTY = {
    _CHECKPOINT_FUNCTION: property(_get_checkpoint_function, _set_checkpoint_function)
}
"""A property, since `Trainer` enables checkpointing after the patch."""


def _replay_layer(
    forward: Any, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any],
    is_checkpointed: bool,
) -> Any:  # fmt: skip
    """Return the outputs of a replay, or raise `UnsupportedError` before anything has run."""
    if (x := find_first_tensor(args, kwargs)) is None or not graphs.can_replay(x):
        raise UnsupportedError("is not on the default stream of the current GPU")
    with lock:
        call = LayerCall(forward, layer, args, kwargs, is_checkpointed)
        replay = get_cache(layer, LayerGraphs).prepare_replay(call)
        count_fusion("cuda_graphs")
        return replay.run_forward()


def _check_context() -> None:
    """Raise `UnsupportedError` if autograd or the dispatcher would have to see the operators."""
    if not torch.is_grad_enabled() or checkpoints.is_in_backward():
        raise UnsupportedError("runs without gradients, or in a reentrant checkpoint")
    if not tracing.is_eager() or torch.is_anomaly_enabled():
        raise UnsupportedError("runs under a dispatch mode, torch.func or anomaly detection")
    if checkpoints.has_saved_tensor_hooks():
        raise UnsupportedError("runs under saved-tensor hooks other than its own checkpoint's")


def _check_checkpoint(layer: nn.Module, function: Any) -> None:
    """Raise `UnsupportedError` unless the graphs' own checkpoint can stand for `function`."""
    is_stock = type(function) is functools.partial and function.func is checkpoint
    options = function.keywords if is_stock else {}
    if options.get("use_reentrant", True) or "context_fn" in options:
        raise UnsupportedError("has a reentrant, selective, offloading or custom checkpoint")
    if (
        hooks.has_hooks(layer, forward=False)
        or not all(map(get_recorder_settings, hooks.forward_hooks(layer)))
        or hooks.has_override(layer, "forward")
        or hooks.is_compiled(layer)
    ):
        raise UnsupportedError("has hooks or is compiled, and its checkpoint may run them again")
