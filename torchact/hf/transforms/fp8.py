"""Running a model's large linear layers as `fp8_linear`, with one cast for a shared input."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from torchact import fp8
from torchact._core.compat import tensor_types
from torchact._core.runtime.modules import has_own_forward
from torchact.hf.rewrite import guards
from torchact.hf.rewrite.record import count_fusion
from torchact.hf.rewrite.rewriter import Rewriter
from torchact.hf.rewrite.siblings import match_siblings
from torchact.hf.rewrite.transform import Fusion, Transform
from torchact.hf.transforms.mlp import LINEAR_CLASSES

# The matmuls' time grows with a weight's size, and the casts' time with the sum of its widths.
MIN_LAYER_WIDTH = 1024
"""The minimum for both the input width and the output width of a linear layer."""
MIN_WEIGHT_SIZE = 2**22
"""The minimum number of elements in the weight of a linear layer."""
MIN_MODEL_WIDTH = 2048
"""Both widths of some linear layer in a transformer layer must reach this. In a narrower model,
launching the casts takes longer than the GPU saves."""

MIN_TOKEN_COUNT = 1024
"""With fewer tokens, as in generation, casting the weight takes longer than 8-bit matmuls save."""

NO_LAYERS_REASON = (
    "its transformer layers hold no plain nn.Linear or Conv1D that is large enough to gain from "
    f"fp8, which takes a model of width {MIN_MODEL_WIDTH} or more"
)


class Fp8Transform(Transform):
    """It replaces the `forward` of linear layers, and lets their parents share the input's cast."""

    name = "fp8"
    flag_help = "run the matmuls of large linear layers in 8-bit floating point"

    def is_enabled(self, options: Mapping[str, bool]) -> bool:
        return options["fp8"]

    def install(self, model: nn.Module) -> Iterable[tuple[nn.Module, str | None]]:
        return () if _find_large_linears(model) else [(model, NO_LAYERS_REASON)]

    def select_modules(self, model: nn.Module) -> Iterable[nn.Module]:
        linears, layers = _find_large_linears(model), [*super().select_modules(model)]
        parents = {type(m) for m in layers if not {*linears}.isdisjoint(m.children())}
        return [*linears, *(module for module in layers if type(module) in parents)]

    def match_class(self, fusion: Fusion) -> None:
        if fusion.stock in LINEAR_CLASSES:
            comment = f"Its forward runs torchact.fp8_linear for {MIN_TOKEN_COUNT} tokens or more."
            fusion.replace_forward(self.name, _run_linear, comment)

    def match_statement(self, rewriter: Rewriter, block: list[ast.stmt], index: int) -> None:
        match_siblings(rewriter, block[: index + 1])

    def run_siblings(self, layers: Sequence[Any], x: Tensor) -> dict[int, Tensor]:
        weights = {}
        for index, layer in enumerate(layers):
            is_patched = isinstance(layer, LINEAR_CLASSES) and guards.get_skippable_fusion(layer, x)
            if is_patched and (weight := _get_weight(layer, x)) is not None:
                weights[index] = weight
        count_fusion(self.name, len(weights))
        biases = [layers[index].bias for index in weights]
        outputs = fp8.fp8_linear_siblings(x, [*weights.values()], biases) if weights else ()
        return dict(zip(weights, outputs, strict=True))


def _find_large_linears(model: nn.Module) -> list[nn.Module]:
    """The plain linear layers inside the transformer layers that are large enough to gain."""
    layers = []
    for block in _find_transformer_layers(model):
        large = [
            linear
            for linear in _find_linears(block)
            if has_own_forward(linear) and _is_large(linear)
        ]
        if any(min(linear.weight.shape) >= MIN_MODEL_WIDTH for linear in large):
            layers += large
    return layers


def _find_transformer_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The members of lists in `model`, or else `model`, with more linear layers than a head."""
    lists = [m for m in model.modules() if isinstance(m, (nn.ModuleList, nn.Sequential))]
    for module in [member for members in lists for member in members] or [model]:
        contains_model = any(isinstance(m, PreTrainedModel) for m in module.modules())
        if not contains_model and len(list(_find_linears(module))) > 2:
            yield module


def _find_linears(module: nn.Module) -> Iterator[Any]:
    """The linear layers below `module`, except adapters, which a `ModuleDict` holds."""
    for child in module.children():
        if isinstance(child, LINEAR_CLASSES):
            yield child
        elif not isinstance(child, nn.ModuleDict):
            yield from _find_linears(child)


def _is_large(layer: Any) -> bool:
    weight = layer.weight
    is_large = min(weight.shape) >= MIN_LAYER_WIDTH and weight.numel() >= MIN_WEIGHT_SIZE
    return is_large and weight.is_floating_point() and not tensor_types.is_quantized(weight)


def _get_weight(layer: Any, x: Tensor) -> Tensor | None:
    """The weight of `layer` in the layout of `nn.Linear`, or None to run stock's `layer(x)`."""
    weight: Tensor = layer.weight
    is_unsuitable = x.is_nested or x.numel() < MIN_TOKEN_COUNT * x.shape[-1]
    if is_unsuitable or tensor_types.is_quantized(weight):
        return None
    return weight if isinstance(layer, nn.Linear) else weight.t()


def _run_linear(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    (x,) = *args, *kwargs.values()
    if (weight := _get_weight(layer, x)) is None:
        reason = f"its input has fewer than {MIN_TOKEN_COUNT} tokens, or its weight is quantized"
        guards.count_unsupported("fp8", [x], reason)
        return NotImplemented
    count_fusion("fp8")
    return fp8.fp8_linear(x, weight, layer.bias)
