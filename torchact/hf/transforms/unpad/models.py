"""The wrapper around a model's `forward`: a head notes its targets, and a stack starts a pass."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torchact._core.compat import checkpoints, tracing
from torchact._core.runtime.modules import get_package
from torchact.hf.rewrite.guards import can_run_fused, find_first_tensor
from torchact.hf.rewrite.record import count_fallback
from torchact.hf.rewrite.snapshot import get_cache
from torchact.hf.rewrite.wrapping import Layer, has_wrapper, is_enabled
from torchact.hf.transforms.unpad.batch import Omission, PaddedBatch, StaticSizes
from torchact.hf.transforms.unpad.layers import KEYWORD, ForwardPass, get_argument, running_pass
from torchact.hf.transforms.unpad.targets import Targets, find_needed_tokens, get_model_skip_reason
from torchact.hf.transforms.unpad.trials import ModuleCall

_targets = contextvars.ContextVar("targets", default=Targets())  # noqa: B039


class _ModelCache:
    def __init__(self) -> None:
        self.level, self.reason = Omission.ALL, ""
        self.static_sizes = StaticSizes()


def find_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The layers in `module` but in no model inside it, and all that shares a list with them."""
    children = [child for child in module.children() if not isinstance(child, PreTrainedModel)]
    members = [*map(_unwrap_layer, children)]
    if isinstance(module, nn.ModuleList) and any(isinstance(m, Layer) for m in members):
        yield from members
        return
    for member in members:
        yield from [member] if isinstance(member, Layer) else find_layers(member)


def _unwrap_layer(module: nn.Module) -> nn.Module:
    """The layer inside one of PyTorch's wrappers, such as that for checkpoints, or `module`."""
    children = [] if isinstance(module, (Layer, nn.ModuleList)) else [*module.children()]
    is_wrapper = len(children) == 1 and get_package(type(module).forward) == "torch"
    return _unwrap_layer(children[0]) if is_wrapper else module


def run_model(forward: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper around the `forward` of a transformers model."""
    if torch.compiler.is_compiling():
        return forward(model, *args, **kwargs)
    outer = _targets.get()
    labels = [get_argument(model, name, args, kwargs) for name in ("labels", "shift_labels")]
    targets = Targets(
        (*outer.labels, *(each for each in labels if isinstance(each, Tensor))),
        kwargs.get("ignore_index", outer.ignore_index),
        outer.reads_first_token or hasattr(model, "pooler") or hasattr(model, "classifier"),
        outer.reads_last_token or hasattr(model, "score"),
        outer.skip_reason or get_model_skip_reason(model),
    )
    with _set_variable(_targets, targets):
        return _run_stack(functools.partial(forward, model), model, targets, args, kwargs)


@contextlib.contextmanager
def _set_variable[T](variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _run_stack(
    forward: Any, model: Any, targets: Targets, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `forward`, and pass a `ForwardPass` on to the layers that `model` itself has."""
    x = find_first_tensor(args, kwargs)
    if not (is_enabled(model) and x is not None and (layers := [*find_layers(model)])):
        return forward(*args, **kwargs)
    if reason := _get_skip_reason(targets, x):
        count_fallback(f"unpad: the model {reason}")
        return forward(*args, **kwargs)

    cache = get_cache(model, _ModelCache)
    mask, ids = (
        get_argument(model, name, args, kwargs) for name in ("attention_mask", "input_ids")
    )
    has_graphs = has_wrapper(layers[0], "cuda_graphs")

    def make_batch(call: ModuleCall) -> PaddedBatch | None:
        is_needed = find_needed_tokens(call.hidden_states, mask, ids, targets, model.config)
        sizes = cache.static_sizes if has_graphs else None
        return None if is_needed is None else PaddedBatch(is_needed, call.mask, cache.level, sizes)

    while True:
        forward_pass = ForwardPass(layers, model.config._attn_implementation, make_batch)
        with _set_variable(running_pass, forward_pass):
            outputs = forward(*args, **kwargs | {KEYWORD: forward_pass})
        if forward_pass.safe_level < cache.level:
            cache.level, cache.reason = forward_pass.safe_level, forward_pass.reason
        if forward_pass.batch is None or forward_pass.batch.required_level <= cache.level:
            break
        del outputs  # a layer may have read tokens that an earlier one left out
    if cache.level == Omission.NONE:
        count_fallback(f"unpad: {cache.reason}")
    return outputs


def _get_skip_reason(targets: Targets, x: Tensor) -> str | None:
    if not can_run_fused(x):
        return "is on a device without kernels"
    if tracing.is_transformed() or tracing.is_tracing() or torch.is_inference_mode_enabled():
        return "runs under torch.func, a tracer or inference mode"
    if checkpoints.is_in_checkpoint():  # a recomputation would not see the targets
        return "is inside a checkpoint as a whole"
    return targets.skip_reason
