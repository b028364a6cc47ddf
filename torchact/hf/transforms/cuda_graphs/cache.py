"""When a layer replays a graph, captures one, or runs eagerly.

All forward graphs on a device share one pool. Each is captured while the earlier layers hold their
activations, so a step takes the memory of an eager one, and steps of other sizes reuse it. In turn,
a graph may replay only if every replay that awaits its backward pass was among those layers.
"""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from torchact._core.compat import graphs, hooks, tensor_types
from torchact.hf.rewrite import recorders
from torchact.hf.rewrite.snapshot import LayerSnapshot, refresh_snapshot
from torchact.hf.rewrite.wrapping import UnsupportedError
from torchact.hf.transforms.cuda_graphs.call import LayerCall
from torchact.hf.transforms.cuda_graphs.graph import LayerGraph, Replay, warm_up

MAX_GRAPHS = 32
"""The number of different calls that one layer captures. Any others run eagerly."""
_MAX_DELAY = 255


class _Backoff:
    """Doubles a delay with each restart, so that frequent changes cause few captures."""

    def __init__(self) -> None:
        self._delay = self._remaining = 0

    def restart(self) -> None:
        self._delay = self._remaining = min(2 * self._delay + 1, _MAX_DELAY)

    def has_elapsed(self) -> bool:
        """Count one call, and return whether the delay was over before it."""
        self._remaining -= 1
        return self._remaining < 0


class _DeviceMemory:
    """The pools of one device. Its layers own it."""

    def __init__(self) -> None:
        self.activations, self.scratch = graphs.GraphPool(), graphs.GraphPool()
        self.pending: weakref.WeakSet[Replay] = weakref.WeakSet()
        """The replays whose saved activations are in `activations`."""
        self.layers: weakref.WeakSet[LayerGraphs] = weakref.WeakSet()
        self.backoff = _Backoff()
        self.warm_calls: set[int] = set()
        """The hashes of the calls whose kernels are loaded, and which can be captured."""

    def reset(self) -> None:
        """Start again with empty pools. A pending replay keeps its own graph and memory."""
        for layer in self.layers:
            layer.graphs.clear()
        self.activations, self.scratch = graphs.GraphPool(), graphs.GraphPool()
        self.pending.clear()
        torch.cuda.empty_cache()


_MEMORIES: weakref.WeakValueDictionary[torch.device, _DeviceMemory] = weakref.WeakValueDictionary()


class LayerGraphs:
    """The graphs of one layer, valid while its snapshot and its weights' addresses match."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, LayerGraph | str] = {}
        """For each `LayerCall.key`, the graph or the reason that there is none."""
        self._snapshot: LayerSnapshot | None = None
        self._skip_reason: str | None = None
        self._addresses: list[Any] = []
        self._backoff = _Backoff()
        self._has_warmed_up = False
        self._max_input_bytes = 0
        self._last_replay: Any = lambda: None

    def prepare_replay(self, call: LayerCall) -> Replay:
        """A replay of `call`, captured now if necessary. Raises `UnsupportedError` otherwise."""
        snapshot = self._check_layer(call.layer)
        if snapshot.recorded_keys & recorders.get_recorded_outputs().keys():
            raise UnsupportedError("is asked for attention weights or router logits")
        if self._last_replay() is not None:
            raise UnsupportedError("has an earlier forward pass that awaits its backward pass")
        device = call.inputs[0].device
        # `_MEMORIES` is weak, so this attribute keeps the pools alive.
        self._memory = memory = _MEMORIES[device] = _MEMORIES.get(device) or _DeviceMemory()
        memory.layers.add(self)

        graph = self.graphs.get(call.key)
        if isinstance(graph, str):
            raise UnsupportedError(graph)
        if graph is None or not graph.predecessors >= _get_serial_numbers(memory):
            graph = self._capture(call, snapshot, memory)
        replay = Replay(graph, call.inputs, snapshot.tensors)
        memory.pending.add(replay)
        self._last_replay = weakref.ref(replay)
        return replay

    def _check_layer(self, layer: nn.Module) -> LayerSnapshot:
        """The snapshot of `layer`, once that has been unchanged for a while."""
        # `unpad` replaces these during a call, which would make a new snapshot each time.
        if any("forward" in vars(child) for child in layer.children()):
            raise UnsupportedError("has a part that is unpadded alone, or has a replaced forward")
        snapshot = refresh_snapshot(layer)
        if snapshot is not self._snapshot or (
            not self._skip_reason and self._addresses != _get_addresses(snapshot)
        ):
            if self._snapshot:
                self._backoff.restart()
            self._snapshot, self._has_warmed_up = snapshot, False
            self._skip_reason = _get_skip_reason(layer, snapshot)
            self._addresses = [] if self._skip_reason else _get_addresses(snapshot)
            self.graphs.clear()
        if not self._backoff.has_elapsed() or self._skip_reason:
            reason = "has had an attribute, a hook or a weight replaced in the last steps"
            raise UnsupportedError(self._skip_reason or reason)
        return snapshot

    def _capture(
        self, call: LayerCall, snapshot: LayerSnapshot, memory: _DeviceMemory
    ) -> LayerGraph:
        if any(x.device != call.inputs[0].device for x in call.inputs):
            raise UnsupportedError("has inputs on several devices")
        # Smaller calls fit into the blocks of the largest one, if that has been captured first.
        if (input_bytes := sum(x.nbytes for x in call.inputs)) > self._max_input_bytes:
            self._max_input_bytes = input_bytes
            if self.graphs:
                memory.reset()
        if len(self.graphs) >= MAX_GRAPHS and call.key not in self.graphs:
            raise UnsupportedError(f"has had over {MAX_GRAPHS} input shapes")
        # The allocator knows only of activations that have been captured, not of replayed ones.
        if not all(replay.holds_activations() for replay in memory.pending):
            if not memory.backoff.has_elapsed():
                raise UnsupportedError("runs after other layers than at its capture")
            memory.backoff.restart()
            memory.reset()
        try:
            self._warm_up(call, snapshot, memory)
            graph = LayerGraph(
                call, memory.activations, memory.scratch, _get_serial_numbers(memory)
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # a failed checkpoint still has its hooks
            is_expected = isinstance(error, UnsupportedError)
            reason = str(error) if is_expected else f"cannot be captured: {error!r:.200}"
            self.graphs[call.key] = reason
            raise UnsupportedError(reason) from None
        self.graphs[call.key] = graph
        return graph

    def _warm_up(self, call: LayerCall, snapshot: LayerSnapshot, memory: _DeviceMemory) -> None:
        """Each layer warms up once, and the first of several equal layers for each new call."""
        layouts = [address[1:] for address in self._addresses]
        call_hash = hash((snapshot.control_flow, call.key, *layouts))
        if not self._has_warmed_up or call_hash not in memory.warm_calls:
            warm_up(call)
            if not snapshot.matches(call.layer):
                raise UnsupportedError("changes its own attributes")
            self._has_warmed_up = True
            memory.warm_calls.add(call_hash)


def _get_serial_numbers(memory: _DeviceMemory) -> frozenset[int]:
    return frozenset([replay.graph.serial_number for replay in memory.pending])


def _get_addresses(snapshot: LayerSnapshot) -> list[Any]:
    return [(t.data_ptr(), t.dtype, t.shape, t.stride(), t.requires_grad) for t in snapshot.tensors]


def _get_skip_reason(layer: nn.Module, snapshot: LayerSnapshot) -> str | None:
    """Why `layer` cannot be captured, whatever its inputs are."""
    if hooks.is_managed_by_fsdp(layer):
        return "is under FSDP, which moves its weights"
    if snapshot.has_hooks():
        return "has hooks or compiled code inside it"
    parameters = {*layer.parameters()}
    for tensor in snapshot.tensors:
        if (
            tensor_types.is_dtensor(tensor)
            or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        ):
            return f"has a {type(tensor).__name__}, whose memory may move"
        if tensor.requires_grad and tensor not in parameters:
            return "refers to a tensor that needs a gradient and is not its parameter"
    if len({tensor.device for tensor in snapshot.tensors}) > 1:
        return "has tensors on several devices, such as a scalar on the CPU"
    return None
