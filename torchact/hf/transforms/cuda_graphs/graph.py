"""The two CUDA graphs of a layer's call, and the autograd Function that replays them.

Inputs are copied in before a replay, and outputs and gradients are copied out after it. So nothing
that a caller holds is ever overwritten. Only the saved activations stay in the graph's memory.
"""

from __future__ import annotations

import collections
import itertools
import pickle
import random
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchact._core.compat import checkpoints, dispatcher, graphs
from torchact.hf.rewrite.record import add_record
from torchact.hf.rewrite.wrapping import UnsupportedError, isolate_context, isolate_trial
from torchact.hf.transforms.cuda_graphs.call import LayerCall, replace_tensors, split_tensors

lock = threading.RLock()
"""Held from copying a graph's inputs in to copying its results out."""

_serial_numbers = itertools.count()


def warm_up(call: LayerCall) -> None:
    """Run both passes eagerly, which loads their kernels. Raises if they cannot be captured."""

    def run_both_passes() -> None:
        with isolate_trial(call.layer, call.inputs[0]), call.detach_parameters() as parameters:
            inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in call.inputs]
            before = _get_host_state(call.layer, inputs)
            outputs = [y for y in split_tensors(call.run(inputs))[1] if y.requires_grad]
            if _get_host_state(call.layer, inputs) != before:
                raise UnsupportedError("writes to an input or a weight, or uses a CPU generator")
            if not outputs:
                raise UnsupportedError("has no gradient to compute")
            leaves = [x for x in (*inputs, *parameters.values()) if x.requires_grad]
            torch.autograd.grad(
                outputs, leaves, [*map(torch.zeros_like, outputs)], allow_unused=True
            )

    # The first run may wait while a library initializes, so a wait counts only if it repeats.
    if all(graphs.detect_synchronization(run_both_passes) for _ in range(2)):
        raise UnsupportedError("waits for the GPU")


def _get_host_state(layer: nn.Module, inputs: Sequence[Tensor]) -> Any:
    """The identities and versions of all tensors, and the states of the CPU's generators."""
    versions = [(id(t), t._version) for t in (*inputs, *layer.parameters(), *layer.buffers())]
    torch_state = inputs[0].is_cuda and checkpoints.hash_cpu_rng_state()
    return versions, torch_state, random.getstate(), pickle.dumps(np.random.get_state())


class LayerGraph:
    """Captures the forward pass of `call` into `activations`, and the backward into `scratch`."""

    def __init__(
        self, call: LayerCall, activations: graphs.GraphPool, scratch: graphs.GraphPool,
        predecessors: frozenset[int],
    ) -> None:  # fmt: skip
        self.serial_number = next(_serial_numbers)
        self.predecessors = predecessors
        """The graphs whose saved activations this one is known not to overwrite."""
        with isolate_context(call.inputs[0]) as self.record, call.detach_parameters() as aliases:
            with activations.capture() as self.forward:
                inputs = [torch.empty_like(x).requires_grad_(x.requires_grad) for x in call.inputs]
                result = call.run(inputs)
                outputs = split_tensors(result)[1]
                roots = [y.view_as(y) for y in outputs if y.requires_grad]
            leaves = {i: x for i, x in enumerate([*inputs, *aliases.values()]) if x.requires_grad}
            with scratch.capture() as self.backward:
                d_outputs = [*map(torch.empty_like, roots)]
                gradients = torch.autograd.grad(
                    roots, [*leaves.values()], d_outputs, retain_graph=True, allow_unused=True
                )

        self.autograd_nodes: Any = [root.grad_fn for root in roots]
        """Keeps the saved activations allocated, until the first `Replay` takes it over."""
        self.is_differentiable = [y.requires_grad for y in outputs]
        self.inputs, self.outputs, self.d_outputs = (
            [*map(graphs.make_weak_alias, tensors)] for tensors in (inputs, outputs, d_outputs)
        )
        self.result = replace_tensors(result, self.outputs)
        groups = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for index, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None:
                groups[gradient.dtype][index] = graphs.make_weak_alias(gradient)
        self.gradients: list[list[Tensor]] = [[*group.values()] for group in groups.values()]
        """Grouped by dtype. `leaf_indices` says whose they are, among inputs and `parameters`."""
        self.leaf_indices = [index for group in groups.values() for index in group]
        self.parameters = [*aliases]


class Replay:
    """A forward replay whose backward pass can still run. It reads the tensors `weights`."""

    def __init__(
        self, graph: LayerGraph, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> None:
        self.graph, self.inputs = graph, inputs
        self._autograd_nodes, graph.autograd_nodes = graph.autograd_nodes, None
        self.generator = graphs.get_generator(inputs[0].device)
        self.rng_state = self.generator.get_state()
        self._storages = [*map(Tensor.untyped_storage, weights)]  # in case `.data` is rebound
        # Buffers may change, as a router's bias does, and as DDP's broadcast makes them.
        self._versions = [(w, w._version) for w in weights if isinstance(w, nn.Parameter)]

    def holds_activations(self) -> bool:
        """Whether the graph has just been captured, so that its activations are still allocated."""
        return self._autograd_nodes is not None

    def run_forward(self) -> Any:
        graph, candidates = self.graph, [*self.inputs, *self.graph.parameters]
        outputs = _apply_replay(self, *[candidates[index] for index in graph.leaf_indices])
        self.inputs = ()
        add_record(graph.record)
        return replace_tensors(graph.result, outputs)

    def check_weights(self) -> None:
        for weight, version in self._versions:
            if weight._version != version:
                raise RuntimeError(
                    f"a layer's parameter of shape {tuple(weight.shape)} has been modified by an "
                    "inplace operation between its forward pass and its backward pass"
                )


class _ReplayFunction(dispatcher.BareFunction):
    @staticmethod
    def forward(ctx: Any, replay: Replay, *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.replay, graph = replay, replay.graph
        dispatcher.copy_all(graph.inputs, [*replay.inputs])
        graph.forward.replay()
        outputs = [y.clone() for y in graph.outputs]
        pairs = zip(outputs, graph.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*[y for y, is_differentiable in pairs if not is_differentiable])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if (replay := ctx.replay) is None:
            raise RuntimeError(
                "trying to backward through the graph a second time; pass retain_graph=True"
            )
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True needs a model patched with cuda_graphs=False")
        replay.check_weights()
        graph, generator = replay.graph, replay.generator
        with lock:
            d_outputs = itertools.compress(grads, graph.is_differentiable)
            for static, grad in zip(graph.d_outputs, d_outputs, strict=True):
                static.copy_(grad)
            current_state = generator.get_state()
            generator.set_state(replay.rng_state)  # a recomputation draws the forward pass's masks
            graph.backward.replay()
            generator.set_state(current_state)
            gradients = [grad for group in graph.gradients for grad in graphs.clone_all(group)]
        if not checkpoints.is_graph_retained():
            ctx.replay = None
        return None, *gradients


_apply_replay = dispatcher.bare_apply(_ReplayFunction)
