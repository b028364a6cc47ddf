"""Models whose parameters are allocated on demand, with the same values in every process."""

from __future__ import annotations

import contextlib
import gc
import re
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.finetune.jobs import FinetuneJob

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def make_config(job: FinetuneJob) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(
        job.model.type,
        **job.model.settings,
        max_position_embeddings=job.sequence_count * job.max_length,
        bos_token_id=None,
        eos_token_id=None,
        use_cache=False,
    )


def get_lora_options(job: FinetuneJob) -> dict[str, Any]:
    """The arguments of `LoraConfig`. The scale is 2, so that no implementation can omit it."""
    sizes = {"r": job.rank, "lora_alpha": 2 * job.rank}
    return {**sizes, "lora_dropout": job.dropout, "target_modules": PROJECTIONS}


def _make_placeholder(parameter: Tensor, device: Any) -> Tensor:
    return torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)


def build_unallocated_model(config: Any, device: str, **options: Any) -> Any:
    """A bfloat16 model on `device` whose parameters have their shapes, but one element each."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
    replacements = {id(p): nn.Parameter(_make_placeholder(p, device)) for p in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[id(parameter)])
    model.model.rotary_emb = type(model.model.rotary_emb)(config=model.config).to(device)
    return model


def build_stock_model(job: FinetuneJob, device: str, adapters: bool = True) -> Any:
    """The unallocated model of `job`, in training mode. Without `adapters`, it is frozen."""
    model = build_unallocated_model(make_config(job), device).train()
    if job.rank is None:
        return model
    model.gradient_checkpointing_enable({"use_reentrant": False})  # the input requires a gradient
    if not adapters:
        return model.requires_grad_(False)
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", **get_lora_options(job))
    return peft.get_peft_model(model, config).train()


def get_causal_lm(model: Any) -> Any:
    """The transformers model inside PEFT's wrapper, if there is one."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def initialize_parameters(model: Any, layer_count: int | None = None) -> None:
    """Allocate all parameters outside the layers, and those of the first `layer_count` layers.

    The seed of a parameter is its name, so its values do not depend on adapters or patches.
    """
    for name, parameter in get_causal_lm(model).named_parameters():
        layer = re.search(r"layers\.(\d+)\.", name)
        if layer and layer_count is not None and int(layer[1]) >= layer_count:
            continue
        seed = zlib.crc32(name.replace(".base_layer", "").encode())
        generator = torch.Generator(parameter.device).manual_seed(seed)
        dtype = torch.float32 if "lora_" in name else torch.bfloat16  # Unsloth may upcast norms
        values = torch.empty(parameter.shape, dtype=dtype, device=parameter.device)
        mean = 1.0 if parameter.ndim == 1 else 0.0
        parameter.data = values.normal_(mean, 0.02, generator=generator).to(parameter.dtype)


def make_optimizer(model: Any) -> torch.optim.Optimizer | None:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, 1e-6, fused=True) if trainable else None


def release_parameters(model: Any) -> None:
    for parameter in model.parameters():
        parameter.data, parameter.grad = _make_placeholder(parameter, parameter.device), None
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def truncate_layers(model: Any, layer_count: int) -> Iterator[None]:
    """Inside the block, `model` is allocated and has only its first `layer_count` layers."""
    decoder = get_causal_lm(model).model
    layers = decoder.layers
    decoder.layers = layers[:layer_count]
    initialize_parameters(model)
    try:
        yield
    finally:
        decoder.layers = layers
        release_parameters(model)
