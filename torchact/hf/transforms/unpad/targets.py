"""The tokens that a model needs: those that are attended to, and those that a head reads."""

from __future__ import annotations

import functools
import re
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchact.hf.transforms.unpad import masks

_LANGUAGE_MODEL_NAME = re.compile(
    r"(ForCausalLM|LMHeadModel|ForMaskedLM|ForConditionalGeneration)$"
)
_KNOWN_HEAD_NAME = re.compile(
    rf"{_LANGUAGE_MODEL_NAME.pattern}|(?<!PreTrained)Model$|(Encoder|Decoder|DecoderWrapper)$"
    r"|For(TokenClassification|SequenceClassification|MultipleChoice|PreTraining)$"
)
"""Heads that read labelled tokens, the first token, or the last one that is not padding."""


class Targets(NamedTuple):
    """What the heads around a running model read of its outputs."""

    labels: tuple[Tensor, ...] = ()
    ignore_index: int = -100
    reads_first_token: bool = False
    reads_last_token: bool = False
    skip_reason: str | None = None


def get_model_skip_reason(model: nn.Module) -> str | None:
    """Why `model` may read outputs at any masked position.

    Question answering normalizes over all positions, for example, and SigLIP pools the last one.
    """
    bases = type(model).__mro__
    owner = next(base for base in bases if "forward" in vars(base))
    stock = next(base for base in bases if base.__module__.startswith("transformers"))
    if owner not in stock.__mro__ or not _is_known_model(stock.__module__, stock.__name__):
        return "is not one of transformers' language models or classifiers, and may read padding"
    return None


@functools.cache
def _is_known_model(module_name: str, class_name: str) -> bool:
    """A language model has a language-model head in its file, which may be remote code."""
    names = vars(sys.modules[module_name])
    has_language_model = any(_LANGUAGE_MODEL_NAME.search(n) for n in names if "AutoModel" not in n)
    return has_language_model and bool(_KNOWN_HEAD_NAME.search(class_name))


def find_needed_tokens(
    x: Tensor, attention_mask: Any, input_ids: Any, targets: Targets, config: Any
) -> Tensor | None:
    """The tokens of the hidden states `x` that must be computed. None if the mask has others."""
    shape = x.shape[:2]
    is_attended = masks.find_attended_tokens(attention_mask)
    if is_attended is None:
        return torch.ones(shape, dtype=torch.bool, device=x.device)
    if is_attended.shape != shape:
        return None
    is_attended = is_attended.to(x.device)
    labels = [each.to(x.device) for each in targets.labels if each.shape == shape]
    # Without labels, a loss outside the model may have any unmasked token as a target.
    is_target = (
        torch.stack([y != targets.ignore_index for y in labels]).any(0) if labels else is_attended
    )
    is_needed = is_attended | is_target | F.pad(is_target[:, 1:], (0, 1))
    if targets.reads_first_token:
        is_needed[:, 0] = True
    if targets.reads_last_token:
        is_needed.scatter_(1, _find_last_token(x, input_ids, config.pad_token_id), True)
    is_needed[0, 0] |= ~is_needed.any()  # no kernel then gets an empty row
    parts = attention_mask.values() if isinstance(attention_mask, dict) else [attention_mask]
    is_additive = any(masks.is_dense(part) and part.is_floating_point() for part in parts)
    if is_additive or config._attn_implementation == "eager":
        # Under an additive mask, a query whose keys are all masked attends to every token.
        has_masked_query = (is_needed & ~is_attended).any(1, keepdim=True)
        is_needed |= has_masked_query | ~is_attended.any(1, keepdim=True)  # as in cross-attention
    return is_needed


def _find_last_token(x: Tensor, input_ids: Any, pad_token_id: int | None) -> Tensor:
    """The index of the token in each row that a decoder's classifier reads."""
    positions = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
    if input_ids is not None and pad_token_id is not None:
        positions = positions * (input_ids.to(x.device).view(x.shape[:2]) != pad_token_id)
    return positions.argmax(1, keepdim=True)
