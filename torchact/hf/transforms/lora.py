"""PEFT's plain LoRA layers on `torchact.lora_linear`. PEFT itself is never imported.

Adapters may be added after the patch. So each call `self.projection(x)` in a layer's code is routed
through this file, and each call reads the state of its layer: the active adapters, their scales,
and whether they are merged or disabled. Whatever is not plain LoRA runs PEFT's code.
"""

from __future__ import annotations

import ast
import collections
import functools
import importlib.util
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from shared_kernels.composites.lora_linear import MAX_RANK
from torchact import lora
from torchact._core.compat import dynamo, hooks
from torchact._core.runtime.matmul import autocast_dtype
from torchact._core.runtime.modules import get_package, is_unmodified, snapshot_forwards
from torchact._core.runtime.recomputation import replay_decision
from torchact.hf.analysis.mutation import find_modules_with_overwritten_input
from torchact.hf.rewrite import guards
from torchact.hf.rewrite.record import count_fallback, count_fusion, is_recording
from torchact.hf.rewrite.rewriter import Rewriter
from torchact.hf.rewrite.siblings import match_siblings
from torchact.hf.rewrite.transform import Fusion, Transform
from torchact.hf.transforms.mlp import LINEAR_CLASSES

_PEFT_CLASSES = (
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.bnb.Linear4bit",
    "peft.tuners.lora.bnb.Linear8bitLt",
)
"""The layers whose `forward` adds `scaling * lora_B(lora_A(dropout(x)))` to a base layer's."""

snapshot_forwards(nn.Dropout, nn.Identity)


class LoraTransform(Transform):
    name = "lora"
    flag_help = "do not fuse LoRA adapters"

    def select_modules(self, model: nn.Module) -> Iterable[nn.Module]:
        return super().select_modules(model) if importlib.util.find_spec("peft") else ()

    def exclude_modules(self, model: nn.Module) -> Mapping[nn.Module, str]:
        """PEFT may save a copy of the input, or nothing, so `x += ...` can follow its layer."""
        layers = {module for module in model.modules() if _is_peft_class(type(module))}
        overwritten = layers and layers & find_modules_with_overwritten_input(model)
        return dict.fromkeys(
            overwritten, "its input is overwritten later, and lora_linear saves it"
        )

    def match_class(self, fusion: Fusion) -> None:
        if _is_peft_class(fusion.stock):
            comment = "Its forward runs torchact.lora_linear, unless its parent does so."
            fusion.replace_forward(self.name, _run_forward, comment)

    def match_statement(self, rewriter: Rewriter, block: list[ast.stmt], index: int) -> None:
        match_siblings(rewriter, block[: index + 1])
        statement = block[index]
        for node in ast.walk(statement.test if isinstance(statement, ast.If) else statement):
            if isinstance(node, ast.Call) and rewriter.get_role(node) in ("projection", "biased"):
                _route_call(rewriter, node)

    def run_siblings(self, layers: Sequence[Any], x: Tensor) -> dict[int, Tensor]:
        return _run_layers(
            {i: layer for i, layer in enumerate(layers) if _can_skip_layer(layer, x)}, x
        )

    def get_skip_reason(self, module: nn.Module, fusion: Fusion) -> str | None:
        return _get_layer_skip_reason(module)


def _route_call(rewriter: Rewriter, call: ast.Call) -> None:
    """Send the callee of `call`, after any earlier edit of it, through `select_lora`."""
    edit = rewriter.edits.get(call.func, lambda node: node)
    if rewriter.aliases.overwritten.isdisjoint(call.args):
        rewriter.edits[call.func] = lambda node: rewriter.make_call(select_lora, edit(node))


def select_lora(layer: Any) -> Any:
    """A callable for `layer(x)`, which fuses a PEFT layer that was added after the patch."""
    is_unpatched = type(layer) not in LINEAR_CLASSES and _is_peft_class(type(layer))
    return functools.partial(_call_layer, layer) if is_unpatched else layer


def _call_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    x = guards.find_first_tensor(args, kwargs)
    is_skipped = x is not None and _can_skip_layer(layer, x)
    y = _run_forward(layer, *args, **kwargs) if is_skipped else NotImplemented
    return layer(*args, **kwargs) if y is NotImplemented else y


def _run_forward(layer: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    """`layer.forward(x)`, or `NotImplemented` for a call that is left to PEFT."""
    if args or kwargs or not guards.is_plain_tensor(x):  # such as `adapter_names`
        guards.count_unsupported("lora", [x], "it is called with adapter_names or other arguments")
        return NotImplemented
    y = _run_layers({0: layer}, x).get(0, NotImplemented)
    if y is NotImplemented and is_recording() and (reason := _get_layer_skip_reason(layer)):
        count_fallback(f"lora: {reason}")
    return y


def _is_peft_class(cls: Any) -> bool:
    """Whether `cls` is one of `_PEFT_CLASSES` with its own `forward`, and so is not patched."""
    return (
        f"{cls.__module__}.{cls.__name__}" in _PEFT_CLASSES and get_package(cls.forward) == "peft"
    )


def _can_skip_layer(layer: Any, x: Tensor) -> bool:
    """Whether `layer` is a PEFT layer, patched or not, whose call nothing could observe."""
    if _is_peft_class(type(layer)):
        return guards.can_skip_call(
            layer, x, hooks.is_unhooked(layer) and not hooks.is_compiled(layer)
        )
    fusion = guards.get_skippable_fusion(layer, x)
    return fusion is not None and "lora" in fusion.kinds


def _get_skip_reason(layer: Any, name: str) -> str | None:
    """Why the adapter `name` of `layer` must run PEFT's code."""
    a, b, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    is_dropout = type(dropout) is nn.Identity or (
        type(dropout) is nn.Dropout and not dropout.inplace
    )
    if not (is_dropout and is_unmodified(dropout) and is_unmodified(a) and is_unmodified(b)):
        return f"its adapter {name!r} has hooks, or its modules have been replaced"
    if name in layer.lora_variant or b.bias is not None or a.bias is not None:
        return f"its adapter {name!r} is a variant of LoRA, such as DoRA, or has a bias"
    are_plain = guards.is_plain_parameter(a.weight) and guards.is_plain_parameter(b.weight)
    if not (are_plain and a.weight.dtype == b.weight.dtype):
        return f"its adapter {name!r} is sharded or quantized, or has two dtypes"
    if len(a.weight) > MAX_RANK:
        return f"its adapter {name!r} has rank {len(a.weight)}; the maximum is {MAX_RANK}"
    return None if isinstance(layer.scaling[name], (float, int)) else "its scaling is a tensor"


def _get_layer_skip_reason(layer: Any) -> str | None:
    reasons = (_get_skip_reason(layer, name) for name in _get_active_names(layer))
    return next(filter(None, reasons), None)


def _get_active_names(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _get_adapter_names(layer: Any, x: Tensor) -> list[str]:
    """The adapters that `layer(x)` adds to its base layer, if all are plain. Otherwise none."""
    if layer.disable_adapters or layer.merged:
        return []
    names = _get_active_names(layer)
    are_plain = not any([_get_skip_reason(layer, name) for name in names])  # noqa: C419
    return names if replay_decision((id(layer), "lora"), are_plain, x) else []


def _get_base_parameters(base: Any, x: Tensor, dtype: Any) -> dict[str, Tensor | None]:
    """The weight and bias of a `base` layer that can join an adapter of `dtype`, or nothing."""
    is_skipped = type(base) in LINEAR_CLASSES and guards.can_skip_call(base, x)
    if not (is_skipped and (parameters := guards.get_plain_parameters(base))):
        return {}
    weight, bias = parameters
    if not (autocast_dtype(x) or weight.dtype == x.dtype == dtype):
        return {}
    return {"weight": weight if type(base) is nn.Linear else weight.t(), "bias": bias}


def _run_layers(layers: dict[int, Any], x: Tensor) -> dict[int, Tensor]:
    """The outputs of those of the PEFT `layers` that can be fused, under the same keys.

    Adapters with the same settings are one call. Without autocast they keep their own precision, as
    in PEFT, so a base layer of another dtype is called, like one that is quantized or has hooks.
    """
    groups: dict[Any, list[tuple[int, dict[str, Any]]]] = collections.defaultdict(list)
    for index, layer in layers.items():
        for position, name in enumerate(_get_adapter_names(layer, x)):
            a, b, dropout = (
                layer.lora_A[name].weight,
                layer.lora_B[name].weight,
                layer.lora_dropout[name],
            )
            base = {} if position else _get_base_parameters(layer.base_layer, x, a.dtype)
            p = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
            settings = dynamo.specialize_scalars((layer.scaling[name], p, len(a)))
            groups[*settings, a.dtype].append((index, {**base, "lora_a": a, "lora_b": b}))

    base_outputs, terms = {}, collections.defaultdict(list)
    for (scale, p, _, dtype), members in groups.items():
        operand = x if autocast_dtype(x) else x.to(dtype)
        outputs = lora.lora_linear_siblings(operand, [member[1] for member in members], scale, p)
        for (index, projection), y in zip(members, outputs, strict=True):
            if "weight" in projection:
                base_outputs[index] = y
            else:
                terms[index].append(y)
    # Base layers come last, so that a checkpoint's recomputation can stop before the last one.
    for index, addends in terms.items():
        y = base_outputs[index] if index in base_outputs else layers[index].base_layer(x)
        base_outputs[index] = functools.reduce(operator.add, addends, y).to(y.dtype)
    count_fusion("lora", len(base_outputs))
    return base_outputs
