"""Running a model's layers on the tokens that it needs, packed into one row.

models     a head notes its `targets`; the stack of layers starts a `ForwardPass`
layers     each layer packs its inputs, runs, and pads its outputs again
loops      where the stack only passes those outputs on, they stay packed
trials     whether a layer may be packed: it runs under a verifier that watches its operators
attention  variable-length if `masks` finds sequences in stock's mask, and otherwise padded
"""

from __future__ import annotations

import ast
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from torchact.hf.rewrite.rewriter import Rewriter
from torchact.hf.rewrite.transform import Transform
from torchact.hf.rewrite.wrapping import Layer, reset_wrappers
from torchact.hf.transforms.unpad import attention, layers, loops, models, targets

_REPLACED_FORWARD = "_torchact_replaced_forward"
"""The attribute that holds a `forward` that another library has set on a model."""


class UnpadTransform(Transform):
    name = "unpad"
    flag_help = "pad each sequence by a third, and run the layers without that padding"

    def select_modules(self, model: nn.Module) -> Iterable[nn.Module]:
        stacks = [m for m in model.modules() if _is_model(m) and _passes_keywords(m)]
        in_stacks = [layer for stack in stacks for layer in models.find_layers(stack)]
        if not in_stacks:
            return ()
        inner = [m for layer in in_stacks for m in super().select_modules(layer)]
        heads = [m for m in model.modules() if _is_model(m) and not _has_layers(m)]
        layer_set = set(in_stacks)
        lists = {m for m in model.modules() if not layer_set.isdisjoint(m.children())}
        # The `forward` of a list's owner, such as BERT's encoder, has the loop over the layers.
        owners = [m for m in model.modules() if not lists.isdisjoint(m.children())]
        return [*stacks, *heads, *owners, *inner]

    def match_statement(self, rewriter: Rewriter, block: list[ast.stmt], index: int) -> None:
        loops.match_layer_loop(rewriter, block[index])

    def match_expression(self, rewriter: Rewriter, node: ast.expr) -> None:
        attention.match_attention_call(rewriter, node)

    def get_wrapper(self, stock: type[nn.Module]) -> Callable[..., Any] | None:
        if issubclass(stock, Layer):
            return layers.run_layer
        return models.run_model if issubclass(stock, PreTrainedModel) else None

    def install(self, model: nn.Module) -> Iterator[tuple[nn.Module, str | None]]:
        if not any(map(_has_layers, filter(_is_model, model.modules()))):
            yield model, "it keeps its padding, since it has no GradientCheckpointingLayer"
            return
        for module in filter(_is_model, model.modules()):
            if reason := targets.get_model_skip_reason(module):
                yield module, f"it keeps its padding, since it {reason}"
            elif _has_layers(module) and not _passes_keywords(module):
                yield module, "it keeps its padding, since its forward takes no **kwargs"
            # If a third library has wrapped this transform's wrapper, that has survived `unpatch`.
            is_replaced = "forward" in vars(module) and _REPLACED_FORWARD not in vars(module)
            if is_replaced and (not _has_layers(module) or _passes_keywords(module)):
                _wrap_replaced_forward(module)
                yield module, None

    def uninstall(self, model: nn.Module) -> None:
        reset_wrappers(model)
        for module in filter(_is_model, model.modules()):
            forward = getattr(vars(module).get("forward"), "__func__", None)
            if getattr(forward, "__globals__", None) is globals():
                vars(module)["forward"] = vars(module).pop(_REPLACED_FORWARD)


def _is_model(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel)


def _has_layers(model: nn.Module) -> bool:
    return next(models.find_layers(model), None) is not None


def _passes_keywords(model: nn.Module) -> bool:
    parameters = inspect.signature(type(model).forward).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _wrap_replaced_forward(model: nn.Module) -> None:
    """Wrap a `forward` that another library, such as TRL, has set on `model` itself."""
    replaced = vars(model)[_REPLACED_FORWARD] = model.forward

    def call_replaced(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return vars(self)[_REPLACED_FORWARD](*args, **kwargs)  # `self` may be a deep copy

    @functools.wraps(getattr(replaced, "__func__", type(model).forward))
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return models.run_model(call_replaced, self, *args, **kwargs)

    vars(model)["forward"] = types.MethodType(forward, model)
