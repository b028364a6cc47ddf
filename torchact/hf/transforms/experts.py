"""Running transformers' experts modules on `torchact.moe`.

A class that is decorated with `use_experts_implementation` dispatches its call to the function
that the configuration selects. This replaces the one that uses grouped matmuls: it reads the same
attributes, and passes them to `moe.feed_forward`.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import torchact
from shared_kernels.base.versions import guard_private_api
from torchact._core.compat.tensor_types import PLAIN
from torchact._core.runtime import device
from torchact._core.runtime.matmul import autocast_dtype
from torchact._core.runtime.modules import CodeSnapshot, get_package
from torchact.hf.analysis.experts import is_experts_class
from torchact.hf.analysis.source import Source, UnreadableError
from torchact.hf.rewrite.guards import (
    count_unsupported,
    is_method_unchanged,
    is_plain_parameter,
    is_plain_tensor,
)
from torchact.hf.rewrite.record import count_fusion, is_recording
from torchact.hf.rewrite.transform import Fusion, Transform
from torchact.hf.transforms import gates, mlp
from torchact.hf.transforms.activations import get_skippable_activation, match_activation

_EXPERTS_NAME = re.compile("Experts")
_QUANTIZED_REASON = "its weights are quantized or sharded"

with guard_private_api("transformers"):
    from transformers.integrations import moe as interface

    _IMPLEMENTATIONS = interface.ALL_EXPERTS_FUNCTIONS
    _GROUPED = interface.grouped_mm_experts_forward
_GROUPED_CODE = CodeSnapshot(_GROUPED)
_AUTO = getattr(interface, "auto_experts_forward", _GROUPED)
_SUPPORTED_ATTRIBUTES = {
    *("num_experts", "has_gate", "has_bias", "is_transposed", "_is_expert_parallel"),
    *("gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias", "down_proj"),
    *("down_proj_bias", "_apply_gate", "act_fn"),
    *("has_post_expert_norm", "post_expert_norm", "_apply_post_expert_norm"),
}
"""The attributes that `_GROUPED` may read. One more would be a feature that is missing here."""


class ExpertsTransform(Transform):
    name = "experts"
    flag_help = "do not fuse mixtures of experts"

    def match_class(self, fusion: Fusion) -> None:
        if experts := _match_experts(fusion.stock):
            fusion.matches[self.name] = experts
            comment = "Its forward is one call of torchact.moe.feed_forward."
            fusion.replace_forward(self.name, experts.forward, comment)

    def get_skip_reason(self, module: nn.Module, fusion: Fusion) -> str | None:
        experts: Experts = fusion.matches[self.name]
        return experts.get_skip_reason(module)

    def explain_mismatch(self, module: nn.Module, fusion: Fusion) -> str | None:
        if fusion.kinds or mlp.contains_mlp(module) or not fusion.has_class_name(_EXPERTS_NAME):
            return None
        return _QUANTIZED_REASON if _is_quantized(module) else fusion.describe_mismatch("experts")

    def get_replaced_layers(self, module: nn.Module) -> Iterable[nn.Module]:
        return filter(match_activation, module.children())


@dataclass(frozen=True)
class Experts:
    """The gate of a class of experts modules, and the fused `forward` of that class."""

    apply_gate: CodeSnapshot
    gate: gates.Gate | None
    """What `apply_gate` computes."""

    def get_skip_reason(self, module: Any) -> str | None:
        """Why `module`, as it is now, would never be fused."""
        if not _is_grouped_supported():
            return "transformers' grouped_mm experts match no known pattern"
        if _get_implementation(module) not in (_GROUPED, _AUTO):
            selected = module.config._experts_implementation
            return f"its experts_implementation is {selected!r}, and only 'grouped_mm' is fused"
        if getattr(module, "has_post_expert_norm", False):
            return "it has a norm after each expert"
        if _is_quantized(module):
            return _QUANTIZED_REASON
        if _lacks_tensor_cores(module.down_proj):
            return "its GPU is older than sm_80"
        if module.has_gate and self._get_gate(module) is None:
            return "its gate matches no known pattern"
        if self._get_options(module, module.down_proj) is None:
            return "its activation is not one that torchact fuses"
        return None

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of `module(...)`, or `NotImplemented` if stock has to run."""
        selected, y = _get_implementation(module), None
        is_grouped = selected is _GROUPED or selected is _AUTO
        if is_grouped and _GROUPED_CODE.matches(interface.grouped_mm_experts_forward):
            y = self._run_experts(module, selected is not _GROUPED, *args, **kwargs)
        if y is None and is_recording():
            default = "transformers has selected or installed another implementation for this call"
            count_unsupported("experts", args[:1], self.get_skip_reason(module) or default)
        return NotImplemented if y is None else y

    def _get_gate(self, module: Any) -> gates.Gate | None:
        return self.gate if is_method_unchanged(module, "_apply_gate", self.apply_gate) else None

    def _get_options(self, module: Any, x: Tensor) -> dict[str, Any] | None:
        """The keywords of the activation between the two matmuls."""
        if module.has_gate:
            gate = self._get_gate(module)
            return None if gate is None else gate.get_options(module, x)
        spec = get_skippable_activation(module.act_fn, x)
        return None if spec is None else {"activation": spec[0], "params": spec[1]}

    def _run_experts(
        self, module: Any, is_auto: bool, hidden_states: Any, top_k_index: Any, top_k_weights: Any
    ) -> Tensor | None:
        x, indices, weights = hidden_states, top_k_index, top_k_weights  # stock's keywords
        if not _are_routes(x, indices, weights) or getattr(module, "has_post_expert_norm", False):
            return None
        if _lacks_tensor_cores(x):
            return None
        name = "gate_up_proj" if module.has_gate else "up_proj"
        up, down = getattr(module, name), module.down_proj
        biases = (getattr(module, f"{name}_bias"), module.down_proj_bias) if module.has_bias else ()
        options = self._get_options(module, x)
        if options is None or not all(is_plain_parameter(tensor) for tensor in (up, down, *biases)):
            return None
        best = interface.get_best_experts_implementation(module, x, indices) if is_auto else None
        if is_auto and best != "grouped_mm":
            return None

        if not module.is_transposed:
            up, down = up.mT, down.mT
        options.update(zip(("bias", "out_bias"), biases, strict=False))
        tokens = x if autocast_dtype(x) and up.dtype != torch.float64 else x.to(up.dtype)
        count_fusion("experts")
        return torchact.moe.feed_forward(tokens, indices, weights, up, down, **options).to(x.dtype)


def _match_experts(stock: Any) -> Experts | None:
    if not is_experts_class(stock):
        return None
    apply_gate = inspect.getattr_static(stock, "_apply_gate")
    return Experts(CodeSnapshot(apply_gate), gates.match_gate(stock, apply_gate))


def _is_quantized(module: nn.Module) -> bool:
    """Whether a parameter of `module` itself is a tensor subclass, or has narrow elements."""
    return any(
        type(tensor) not in PLAIN or not tensor.is_floating_point() or tensor.itemsize == 1
        for tensor in module.parameters(recurse=False)
    )


def _lacks_tensor_cores(tensor: Tensor) -> bool:
    """Whether `tensor` is on a GPU before sm_80, whose tensor cores Triton does not use."""
    return tensor.is_cuda and not device.is_ampere_or_later(tensor.device.index)


def _get_implementation(module: Any) -> Any:
    return _IMPLEMENTATIONS.get(module.config._experts_implementation)


def _are_routes(x: Any, indices: Any, weights: Any) -> bool:
    """Whether `x` is (tokens, width), and `indices` and `weights` are (tokens, top k)."""
    return (
        is_plain_tensor(x)
        and is_plain_tensor(weights)
        and type(indices) is Tensor
        and indices.dtype in (torch.int64, torch.int32)
        and x.ndim == indices.ndim == 2
        and indices.shape == weights.shape
        and indices.shape[0] == x.shape[0]
    )


@functools.cache
def _is_grouped_supported() -> bool:
    """Whether `_GROUPED` is transformers' own, and reads only `_SUPPORTED_ATTRIBUTES`."""
    try:
        nodes = list(ast.walk(Source(_GROUPED).tree))
    except UnreadableError:
        return False
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == "self"}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    supported = {node.value for node in attributes if node.attr in _SUPPORTED_ATTRIBUTES}
    is_stock = get_package(_GROUPED) == "transformers"
    return is_stock and uses <= supported and "_grouped_linear" in _GROUPED.__code__.co_names
