"""Running each layer of a forward pass packed, or padded around those of its parts that can be."""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from torchact._core.compat import hooks
from torchact._core.runtime.matmul import autocast_dtype
from torchact.hf.rewrite import recorders
from torchact.hf.rewrite.guards import is_plain_tensor
from torchact.hf.rewrite.record import count_fallback, count_fusion
from torchact.hf.rewrite.snapshot import LayerSnapshot, get_cache, refresh_snapshot
from torchact.hf.rewrite.wrapping import has_wrapper, intercept_calls
from torchact.hf.transforms.unpad import trials
from torchact.hf.transforms.unpad.attention import VarlenMask
from torchact.hf.transforms.unpad.batch import Omission, PaddedBatch
from torchact.hf.transforms.unpad.packing import Packing, pad_outputs
from torchact.hf.transforms.unpad.trials import ModuleCall, TrialResult

KEYWORD = "torchact_forward_pass"
"""The keyword argument in which a model passes a `ForwardPass` on to its layers."""
ALREADY_PACKED = "already packed"
"""The value of `KEYWORD` with which `loops.call_layer` makes the wrapper do nothing."""

_MAX_CONTROL_FLOWS = 8
"""Enough for a trainer that switches modes and adapters in every step."""

type Route = TrialResult | Callable[[ForwardPass, ModuleCall], Any]
"""The result of a passed trial if a call runs packed, or else the method that runs it."""


class _LayerCache:
    """The results of a layer's trials, for each `control_flow` that it has had."""

    def __init__(self) -> None:
        self._snapshot: LayerSnapshot | None = None
        self._results: dict[Hashable, dict[Hashable, Any]] = {}
        self._current_results: dict[Hashable, Any] = {}

    def select_results(self, snapshot: LayerSnapshot) -> None:
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            if len(self._results) >= _MAX_CONTROL_FLOWS:
                self._results.clear()
            self._current_results = self._results.setdefault(snapshot.control_flow, {})

    def run_once[T](self, key: Hashable, trial: Callable[..., T], *args: Any) -> T:
        if key not in self._current_results:
            self._current_results[key] = trial(*args)
        return self._current_results[key]  # type: ignore[no-any-return]


@dataclass(eq=False)
class ForwardPass:
    """One pass through `layers`. Nothing is read from the GPU until a layer gets a mask."""

    layers: Sequence[nn.Module]
    attention_implementation: str
    make_batch: Callable[[ModuleCall], PaddedBatch | None]
    """Returns the batch of a layer's call, or None if the model's mask has other tokens."""
    batch: PaddedBatch | None = None
    safe_level: Omission = Omission.ALL
    """What the layers so far allow. If `batch` requires more, the pass must be repeated."""
    reason: str = ""
    """Why `safe_level` has been lowered."""
    _skip_reason: str | None = None
    _routes: dict[Hashable, Route] = field(default_factory=dict)

    def run_layer(self, call: ModuleCall) -> Any:
        return self._run_route(self.get_layer_route(call), call)

    def get_layer_route(self, call: ModuleCall) -> Route:
        return self._get_route(call, self._choose_layer_route)

    def get_packing(self) -> Packing:
        assert self.batch is not None
        return self.batch.packing

    def lower_level(self, level: Omission, reason: str) -> None:
        if level < self.safe_level:
            self.safe_level, self.reason = level, reason

    def _get_route(self, call: ModuleCall, choose_route: Callable[[ModuleCall], Route]) -> Route:
        """A recomputation gets the route of the forward pass."""
        if (key := (call.module, call.mask is None)) not in self._routes:
            self._routes[key] = choose_route(call)
        return self._routes[key]

    def _run_route(self, route: Route, call: ModuleCall) -> Any:
        if isinstance(route, TrialResult):
            return pad_outputs(self.run_packed(call, route), self.get_packing())
        return route(self, call)

    def _start_packing(self, call: ModuleCall) -> str | None:
        """Set `batch` at the first `call` that has a mask, or say why the pass stays padded."""
        x = call.hidden_states
        if any(isinstance(value, Cache) for value in (*call.args, *call.kwargs.values())):
            return "has a cache; pass use_cache=False"
        if not is_plain_tensor(x) or x.ndim < 3 or not x.numel():
            return "has hidden states that are not a plain (batch, length, width) tensor"
        for layer in self.layers:
            if not has_wrapper(layer, "unpad"):
                return f"is a {type(layer).__name__} that the patch has not wrapped"
            snapshot = refresh_snapshot(layer)
            if hooks.is_compiled(layer) or snapshot.has_hooks():
                return "has hooks or compiled code inside it, which expect padded tensors"
            get_cache(layer, _LayerCache).select_results(snapshot)
        self.batch = self.make_batch(call)
        return None if self.batch else "has other tokens than the model's attention_mask"

    def _choose_layer_route(self, call: ModuleCall) -> Route:
        if self.batch is None and call.mask is not None and self._skip_reason is None:
            self._skip_reason = self._start_packing(call)
        if self.batch is None:
            if self._skip_reason:
                count_fallback(f"unpad: a layer {self._skip_reason}")
            return ForwardPass._run_padded
        if call.hidden_states.shape[:2] != self.batch.is_computed.shape:
            self.lower_level(Omission.NONE, "the layers have different numbers of tokens")
            return ForwardPass._run_padded
        if call.module not in self.layers:
            self.lower_level(Omission.NONE, "a layer of an inner model gets the model's **kwargs")
            return ForwardPass._run_padded
        result = self._get_trial_result(call.module, call)
        if result.skip_reason is None:
            return self._choose_packed_route(result, call)

        count_fallback(f"unpad: a layer {result.skip_reason}")
        self.lower_level(Omission.TRAILING, f"a layer {result.skip_reason}")
        if self.batch.required_level != Omission.TRAILING:
            return ForwardPass._run_padded
        cache = get_cache(call.module, _LayerCache)
        if cache.run_once("reads", trials.reads_other_tokens, call, self.batch.is_computed):
            self.lower_level(
                Omission.NONE, f"a layer {result.skip_reason}, and may read the padding"
            )
            return ForwardPass._run_padded
        return ForwardPass._run_children_packed

    def _get_trial_result(self, layer: nn.Module, call: ModuleCall) -> TrialResult:
        """The result of `run_packed_trial` for a call of `layer`, or of a module in it."""
        x = call.hidden_states
        key = (
            id(call.module), x.device, x.dtype, autocast_dtype(x),
            torch.backends.cuda.flash_sdp_enabled(), self.attention_implementation,
            *call.kwargs, *map(type, (*call.args, *call.kwargs.values())),
        )  # fmt: skip
        return get_cache(layer, _LayerCache).run_once(key, trials.run_packed_trial, call)

    def _choose_packed_route(self, result: TrialResult, call: ModuleCall) -> Route:
        batch = self.batch
        assert batch is not None
        mask = batch.pack_mask(call.mask, result.can_run_varlen) if result.has_attention else None
        if result.has_attention and mask is None:
            self.lower_level(Omission.NONE, "a layer attends to tokens that attention_mask masks")
        elif batch.required_level > Omission.NONE or type(mask) is VarlenMask:
            return result
        return ForwardPass._run_padded

    def _run_padded(self, call: ModuleCall) -> Any:
        return call.forward(*call.args, **call.kwargs)

    def run_packed(self, call: ModuleCall, result: TrialResult, x: Tensor | None = None) -> Any:
        """The packed outputs of `call`. If given, the packed `x` replaces its hidden states."""
        batch = self.batch
        assert batch is not None
        x = batch.packing.pack(call.hidden_states) if x is None else x
        mask = batch.pack_mask(call.mask, result.can_run_varlen) if result.has_attention else None
        recorded = [(each, len(each)) for each in recorders.get_recorded_outputs().values()]
        outputs = call.run_packed(
            lambda t: x if t is call.hidden_states else batch.pack_table(t), mask
        )
        count_fusion("unpad")
        for each, count in recorded:
            each[count:] = [pad_outputs(output, batch.packing) for output in each[count:]]
        return outputs

    def _run_children_packed(self, call: ModuleCall) -> Any:
        """Run a layer padded, and each of its tokenwise parts, such as its MLP, packed."""

        def choose_route(inner: ModuleCall) -> Route:
            result = self._get_trial_result(call.module, inner)
            is_tokenwise = result.skip_reason is None
            return (
                self._choose_packed_route(result, inner)
                if is_tokenwise
                else ForwardPass._run_padded
            )

        def run_child(child: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            inner = describe_call(child, forward, args, kwargs)
            if inner is None or inner.hidden_states.shape[:2] != call.hidden_states.shape[:2]:
                return forward(*args, **kwargs)
            return self._run_route(self._get_route(inner, choose_route), inner)

        parts = [child for child in call.module.children() if [*child.children()]]
        with intercept_calls(parts, run_child):
            return self._run_padded(call)


running_pass = contextvars.ContextVar[ForwardPass | None]("running_pass", default=None)
"""Lets a layer report that it has not received the pass as an argument."""


@functools.lru_cache(maxsize=256)
def _get_parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def get_argument(module: nn.Module, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The argument `name` in a call of `module`, or None."""
    names = _get_parameter_names(type(module).forward)[: len(args)]
    return args[names.index(name)] if name in names else kwargs.get(name)


def describe_call(
    module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ModuleCall | None:
    """The call `forward(*args, **kwargs)` of `module`, or None if it has no hidden states."""
    x = args[0] if args else kwargs.get("hidden_states")
    mask = get_argument(module, "attention_mask", args, kwargs)
    return ModuleCall(module, forward, args, kwargs, x, mask) if isinstance(x, Tensor) else None


def run_layer(forward: Any, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper around the `forward` of a layer."""
    forward_pass = kwargs.pop(KEYWORD, None)
    if forward_pass is ALREADY_PACKED or torch.compiler.is_compiling():
        return forward(layer, *args, **kwargs)
    call = forward_pass and describe_call(layer, functools.partial(forward, layer), args, kwargs)
    if forward_pass and call:
        return forward_pass.run_layer(call)
    if (running := running_pass.get()) and layer in running.layers:
        running.lower_level(Omission.NONE, "a layer does not get the model's **kwargs")
    return forward(layer, *args, **kwargs)
