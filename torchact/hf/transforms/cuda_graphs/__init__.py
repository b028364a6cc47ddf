"""Replaying each layer's passes as CUDA graphs, so that a step does not wait for Python.

    layers  what runs in place of a layer's `forward`, and of its checkpoint
    call    a layer's call, apart from its tensors
    graph   capturing both of its passes, and replaying them
    cache   which calls replay, and how their graphs share memory

Hooks on a layer, DDP and the optimizer stay outside the graphs. `torch.cuda.make_graphed_callables`
returns the same tensors from every replay, which also corrupts accumulated gradients, and keeps the
memory of each shape apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from torch import nn

from torchact.hf.rewrite.transform import Transform
from torchact.hf.rewrite.wrapping import Layer, reset_wrappers
from torchact.hf.transforms.cuda_graphs import layers


class CudaGraphsTransform(Transform):
    name = "cuda_graphs"
    flag_help = "replay the layers as CUDA graphs"
    wrapper_attributes: ClassVar[Mapping[str, Any]] = layers.CHECKPOINT_PROPERTY

    def select_modules(self, model: nn.Module) -> Iterable[nn.Module]:
        all_layers = [module for module in model.modules() if isinstance(module, Layer)]
        nested = {m for layer in all_layers for child in layer.children() for m in child.modules()}
        return [layer for layer in all_layers if layer not in nested]

    def get_wrapper(self, stock: type[nn.Module]) -> Callable[..., Any] | None:
        return layers.run_layer

    def install(self, model: nn.Module) -> Iterable[tuple[nn.Module, str | None]]:
        selected = self.select_modules(model)
        for layer in selected:
            layers.copy_checkpoint_function(layer)
        return [] if selected else [(model, "it has no layers for CUDA graphs")]

    def uninstall(self, model: nn.Module) -> None:
        reset_wrappers(model)
        for module in model.modules():
            layers.delete_checkpoint_copy(module)
