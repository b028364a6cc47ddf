"""transformers' models in bfloat16, and their variants: stock, patched, compiled and baselines.

The variants of a model share their weights, and run interleaved in one process.
"""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchact

DEVICE = "cuda"
PATCHES = {
    "patched": {},
    "no logits": {"logits": False},
    "recompute": {"logits": False, "recompute": True},
    "fp8": {"logits": False, "fp8": True},
    "unpad": {"logits": False, "unpad": True},
    "graphs": {"logits": False, "cuda_graphs": True},
    "fp8, graphs": {"logits": False, "fp8": True, "cuda_graphs": True},
}
COMPILED = ("compiled", "torchao")
FP8_VARIANTS = ("fp8", "fp8, graphs", "torchao")


class Model(NamedTuple):
    type: str
    settings: dict[str, Any]
    layers: str = "model.layers"
    """The name of the list of layers."""
    period: int = 1
    """The period of the pattern of layer types."""
    head: str = "CausalLM"


def _decoder_config(
    layers: int, width: int, inner: int, heads: str, classes: int, tied: bool
) -> Any:
    """`heads` has the numbers of query heads and of key heads, and their width."""
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "vocab_size": classes,
        "tie_word_embeddings": tied,
        **dict(zip(names, map(int, heads.split()), strict=True)),
    }


_MOE_CONFIG = {
    **_decoder_config(2, 2048, 6144, "32 4 128", 151936, False),
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    # Stock's best here: "eager" loops on the host, and "batched_mm" copies an expert for each row.
    "experts_implementation": "grouped_mm",
}
_GEMMA = {**_decoder_config(26, 1152, 6912, "4 1 256", 262144, True), "sliding_window": 512}
MODELS = {
    "Qwen3-0.6B": Model("qwen3", _decoder_config(28, 1024, 3072, "16 8 128", 151936, True)),
    "Qwen3-0.6B, 12 layers": Model(
        "qwen3", _decoder_config(12, 1024, 3072, "16 8 128", 151936, True)
    ),
    "Qwen3-1.7B": Model("qwen3", _decoder_config(28, 2048, 6144, "16 8 128", 151936, True)),
    "Llama-3.2-1B": Model("llama", _decoder_config(16, 2048, 8192, "32 8 64", 128256, True)),
    "Gemma-3-1B": Model("gemma3_text", _GEMMA, period=6),
    "Llama-3-8B, 4 layers": Model(
        "llama", _decoder_config(4, 4096, 14336, "32 8 128", 128256, False)
    ),
    "Llama-3-8B, 16 layers": Model(
        "llama", _decoder_config(16, 4096, 14336, "32 8 128", 128256, False)
    ),
    "Qwen3-30B-A3B, 2 layers": Model("qwen3_moe", _MOE_CONFIG),
    "GPT-2": Model("gpt2", {}, "transformer.h"),
    "BERT-base": Model("bert", {}, "bert.encoder.layer", head="MaskedLM"),
    "BERT-base classifier": Model("bert", {}, "bert.encoder.layer", head="SequenceClassification"),
}


class Variant(NamedTuple):
    model: Any
    replaced: dict[str, Any]
    """Globals of the model's module in transformers that only this variant may see."""

    @contextlib.contextmanager
    def activate_globals(self) -> Iterator[Any]:
        scope = vars(sys.modules[type(self.model).__module__])
        before = {name: scope[name] for name in self.replaced}
        scope.update(self.replaced)
        try:
            yield self.model
        finally:
            scope.update(before)


def build_variants(model: Model, names: Sequence[str], **changes: Any) -> dict[str, Variant]:
    """The variants in `names` that are installed, in evaluation mode and not yet compiled."""
    import transformers

    tokens = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        model.type, **{**model.settings, **tokens, **changes}
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        auto = getattr(transformers, f"AutoModelFor{model.head}")
        stock = auto.from_config(config, dtype=torch.bfloat16).eval()

    by_name = {}
    for name in names:
        clone = copy.deepcopy(stock, {id(p): p for p in stock.parameters()})
        if name in PATCHES:
            skipped = torchact.hf.patch(clone, **PATCHES[name]).left
            # BERT has its own loss, and a small model has no layer for fp8.
            if skipped.keys() - ({""} if model.type == "bert" or "fp8" in name else set()):
                raise AssertionError(f"the patch skipped {skipped}")
        if name not in _BASELINES:
            by_name[name] = Variant(clone, {})
        elif importlib.util.find_spec(_BASELINES[name][0]):
            by_name[name] = Variant(clone, _BASELINES[name][1](clone))
    return by_name


def compile_layers_and_loss(model: Model, variant: Variant) -> None:
    for layer in variant.model.get_submodule(model.layers):
        layer.compile()
    variant.model.loss_function = torch.compile(variant.model.loss_function)


def _apply_liger(model: Any) -> dict[str, Any]:
    """Apply Liger's patch with its fused loss. Restore and return the globals that it sets."""
    os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # tuning takes over three minutes
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    scope = vars(sys.modules[type(model).__module__])
    before = dict(scope)
    getattr(patches, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
    replaced = {name: scope[name] for name, value in before.items() if scope[name] is not value}
    scope.update(before)
    return replaced


def _apply_torchao(model: Any) -> dict[str, Any]:
    """Apply torchao's row-wise fp8 recipe to every linear layer but the head."""
    float8 = importlib.import_module("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name("rowwise")
    float8.convert_to_float8_training(model.model.layers, config=config)
    return {}


_BASELINES = {"Liger": ("liger_kernel", _apply_liger), "torchao": ("torchao", _apply_torchao)}
"""The package that each baseline needs, and the function that applies it."""


def check_errors(results: dict[str, Sequence[Tensor]]) -> dict[str, float]:
    """Each variant's maximum relative error against stock. Raises above the tolerance."""
    by_name = {}
    for name, tensors in results.items():
        pairs = zip(tensors, results["stock"], strict=True)
        distances = [(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]
        by_name[name] = round(torch.stack(distances).max().item(), 4)
        if not by_name[name] < (0.3 if name in FP8_VARIANTS else 0.08):
            raise AssertionError(
                f"{name} has a relative error of {by_name[name]:.1%} against stock"
            )
    return by_name
