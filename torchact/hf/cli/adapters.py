"""Setting a model up for fine-tuning, with LoRA adapters and checkpointing."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from torchact.hf.cli.arguments import Arguments
from torchact.hf.cli.console import CannotCheckError


def read_base_model(adapter_file: str, arguments: Arguments) -> str:
    """Return the name of the base model in `adapter_file`, a LoRA's adapter_config.json."""
    config = json.loads(Path(adapter_file).read_bytes())
    if (peft_type := config.get("peft_type")) != "LORA":
        raise ValueError(f"its adapter is of type {peft_type}, not LORA. Pass its base model.")
    if arguments.lora_rank:
        raise CannotCheckError(
            f"{arguments.model} is an adapter with its own rank, so it takes no --lora-rank"
        )
    if not (name := config.get("base_model_name_or_path")):
        raise ValueError("its adapter_config.json has no base_model_name_or_path")
    return str(name)


def prepare_for_training(model: Any, arguments: Arguments, adapter: str | None) -> Any:
    """Give `model`, in place, checkpointing and the stored `adapter` or new ones, as requested."""
    if arguments.checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)  # since transformers 5.23
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    if not (adapter or arguments.lora_rank):
        return model
    import peft  # only adapters need it

    if adapter is None:
        rank = arguments.lora_rank
        torch.manual_seed(0)
        peft.get_peft_model(
            model, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        )
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # with PEFT's zeros, lora_A would have no gradient to compare
                torch.nn.init.normal_(parameter, std=0.002)
    elif model.device.type == "meta":
        config = peft.LoraConfig.from_pretrained(adapter)
        config.inference_mode = False
        peft.get_peft_model(model, config)
    else:
        peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model
