"""Attention inside a packed layer. The layer gets one of the classes here in place of its mask.

    attention_interface(self, q, k, v, mask, ...)  becomes  run_attention(attention_interface, ...)

Code that reads such a mask itself fails in the layer's trial, and that layer then stays padded.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.integrations import sdpa_attention

from torchact._core.compat import attention
from torchact._core.runtime.matmul import autocast_dtype
from torchact._core.runtime.modules import CodeSnapshot, get_package
from torchact.hf.rewrite.rewriter import Rewriter
from torchact.hf.transforms.unpad.packing import Packing

type AttentionOutputs = tuple[Tensor, Tensor | None]
"""The result, `(batch, tokens, heads, head_dim)`, and the attention weights."""

_SDPA = CodeSnapshot(sdpa_attention.sdpa_attention_forward)


def match_attention_call(rewriter: Rewriter, node: ast.expr) -> None:
    """Send `node` through `run_attention`, if it calls one of transformers' attention functions."""
    match node:
        case ast.Call(ast.Name(name), [ast.Name("self"), _, _, _, *_]):
            values = [
                assignment.value
                for assignment in ast.walk(rewriter.source.tree)
                if isinstance(assignment, (ast.Assign, ast.AnnAssign)) and assignment.value
                if ast.unparse(assignment).startswith((f"{name} =", f"{name}:"))
            ]
            if any("ALL_ATTENTION_FUNCTIONS" in ast.unparse(value) for value in values):
                rewriter.edits[node] = rewriter.redirect_to(run_attention)


def run_attention(function: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`function(module, *args, **kwargs)`, unless the mask among the arguments is a packed one."""
    mask: Any = args[3] if len(args) > 3 else kwargs.get("attention_mask")
    if not hasattr(mask, "run_attention") or len(args) > 4:
        return function(module, *args, **kwargs)
    kwargs.pop("attention_mask", None)
    return mask.run_attention(function, module, *args[:3], **kwargs)


class VarlenMask(NamedTuple):
    """Runs variable-length attention. `masks.Sequences` describes the last two fields."""

    offsets: Tensor
    max_length: int
    window: tuple[int, int]
    has_keys: Tensor | None

    def run_attention(
        self, function: Any, module: nn.Module, *operands: Tensor, **kwargs: Any
    ) -> AttentionOutputs:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in _cast_operands(operands))
        output = attention.run_varlen(
            query, key, value, self.offsets, self.max_length, self.window,
            kwargs.get("dropout", 0.0), kwargs.get("scaling"),
        )  # fmt: skip
        return (output if self.has_keys is None else output * self.has_keys)[None], None


class PaddedMask(NamedTuple):
    """Pads queries, keys and values again, and runs stock's attention with stock's `mask`."""

    packing: Packing
    mask: Any

    def run_attention(
        self, function: Callable[..., Any], module: nn.Module, *operands: Tensor, **kwargs: Any
    ) -> AttentionOutputs:
        pad = self.packing.pad
        if kwargs.get("position_ids") is not None and kwargs["position_ids"].ndim == 2:
            kwargs["position_ids"] = pad(kwargs["position_ids"])
        padded = [pad(x.transpose(1, 2)).transpose(1, 2) for x in operands]
        output, weights = function(module, *padded, self.mask, **kwargs)
        return self.packing.pack(output), weights


def can_run_varlen(function: Any, operands: tuple[Tensor, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `VarlenMask` computes what the attention `function` would, given a matching mask."""
    is_stock_sdpa = _SDPA.matches(function) and get_package(function) == "transformers"
    is_plain = kwargs.get("position_bias") is None and kwargs.get("softcap") is None
    query, key, value = _cast_operands(operands)
    has_dense_heads = query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    p = kwargs.get("dropout", 0.0)
    return (
        is_stock_sdpa
        and is_plain
        and has_dense_heads
        and attention.supports_varlen(query, key, value, p)
    )


def _cast_operands(operands: tuple[Tensor, ...]) -> list[Tensor]:
    """Queries, keys and values, as autocast would pass them to `scaled_dot_product_attention`."""
    dtype = autocast_dtype(operands[0])
    return [x if dtype is None else x.to(dtype) for x in operands]
