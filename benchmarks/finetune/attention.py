"""PyTorch's variable-length attention as an attention function of transformers."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

HAS_ENABLE_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters
"""PyTorch 2.11 takes grouped heads without that argument."""


def compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Causal attention within each sequence, from `(1, heads, tokens, head_dim)` inputs."""
    output = varlen_attn(
        *(x.squeeze(0).transpose(0, 1) for x in (query, key, value)),
        cu_seq_lens_q,
        cu_seq_lens_q,
        max_length_q,
        max_length_q,
        scale=scaling,
        window_size=(-1, 0),
        **({"enable_gqa": True} if HAS_ENABLE_GQA else {}),
    )
    return output.unsqueeze(0), None


def register_attention(layout: str) -> str:
    """Return the `attn_implementation` for `layout`. transformers builds no mask for "varlen"."""
    from transformers import AttentionInterface

    AttentionInterface.register("varlen", compute_packed_attention)
    return "varlen" if layout == "packed" else "sdpa"
