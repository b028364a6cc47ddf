"""Reading a model's configuration, and loading its weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file, find_adapter_config_file

from torchact.hf.cli.adapters import prepare_for_training, read_base_model
from torchact.hf.cli.arguments import Arguments
from torchact.hf.cli.console import CannotCheckError, format_error

_LANGUAGE_MODELS = {
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
"""The auto classes whose loss needs only tokens and labels, in order of preference.

Each has its mapping from model type to class name.
"""
_REMOTE_CODE_MESSAGE = (
    "{} includes custom Python code. Review that code, and pass --trust-remote-code to run it."
)


@dataclass(frozen=True)
class Checkpoint:
    """The configuration and the class of `arguments.model`, before its weights are loaded."""

    arguments: Arguments
    config: Any
    model_class: Any
    """An auto class, or the subclass of `PreTrainedModel` of a model that is no language model."""
    adapter: str | None = None
    """The name or the directory of a LoRA adapter whose base model is `arguments.model`."""

    def build_meta_model(self) -> Any:
        """Return the model on the meta device, where it takes no memory."""
        try:
            with torch.device("meta"):
                if issubclass(self.model_class, transformers.PreTrainedModel):
                    model = self.model_class(self.config)
                else:
                    model = self.model_class.from_config(self.config, **self._get_options())
                return prepare_for_training(model, self.arguments, self.adapter)
        except Exception as error:
            raise self._wrap_error("build", error) from error

    def load_model(self) -> Any:
        """Return the model with its weights, on `arguments.device`."""
        name = self.arguments.model
        try:
            try:
                model = self.model_class.from_pretrained(name, **self._get_options())
            except OSError as error:
                # from_pretrained reports an HTTP error as a missing file. cached_file raises it.
                if "does not appear to have a file" in str(error):
                    cached_file(name, SAFE_WEIGHTS_NAME)
                raise
            prepare_for_training(model, self.arguments, self.adapter)
        except Exception as error:
            raise self._wrap_error("load", error) from error
        return model.to(self.arguments.device)

    def check_trainable(self, meta_model: Any) -> None:
        """Raise `CannotCheckError` if a training step of `meta_model` is known to be impossible."""
        arguments = self.arguments
        if self.model_class.__name__ not in _LANGUAGE_MODELS:
            raise CannotCheckError(
                f"{arguments.model} is a {type(meta_model).__name__}. The comparison needs a "
                "causal, masked or sequence-to-sequence language model with its head. The patch "
                "and --code take any model."
            )
        if getattr(self.config, "quantization_config", None):
            raise CannotCheckError(
                f"{arguments.model} is quantized, so its weights have no gradients to compare. "
                "Pass the unquantized model."
            )
        parameter_count = meta_model.num_parameters()
        trainable_count = meta_model.num_parameters(only_trainable=True)
        # The reference doubles every weight. A trained one has a gradient and two moments instead.
        required = 2 * (parameter_count + trainable_count) * arguments.dtype.itemsize
        if arguments.device.type == "cuda" and required > (free := torch.cuda.mem_get_info()[0]):
            raise CannotCheckError(
                f"{arguments.model} is too large: its {parameter_count:,} parameters need "
                f"{required / 2**30:.1f} GiB to train, and the GPU has {free / 2**30:.1f} GiB "
                "free. A smaller model of the same family runs the same code, and --code shows "
                "what is fused without loading any weights."
            )

    def _get_options(self) -> dict[str, Any]:
        arguments = self.arguments
        return {"dtype": arguments.dtype, "trust_remote_code": arguments.trust_remote_code}

    def _wrap_error(self, action: str, error: Exception) -> CannotCheckError:
        return CannotCheckError(
            f"cannot {action} {self.adapter or self.arguments.model}: {format_error(error)}"
        )


def find_checkpoint(arguments: Arguments) -> Checkpoint:
    """Read the configuration of `arguments.model`, or of its base model if it is an adapter."""
    name, adapter = arguments.model, None
    try:
        if adapter_file := find_adapter_config_file(name):
            adapter, name = name, read_base_model(adapter_file, arguments)
        if Path(name).exists() and not Path(name, "config.json").is_file():
            raise ValueError("it is not a directory with a config.json")
        config = transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=arguments.trust_remote_code
        )
    except CannotCheckError:
        raise
    except Exception as error:
        if "trust_remote_code=True" in str(error):
            raise CannotCheckError(_REMOTE_CODE_MESSAGE.format(name)) from error
        source = "" if Path(name).exists() else " (no such directory) from the Hugging Face Hub"
        raise CannotCheckError(
            f"cannot read the configuration of {name}{source}: {format_error(error)}"
        ) from error
    arguments = replace(arguments, model=name)
    return Checkpoint(arguments, config, _select_model_class(config, arguments), adapter)


def _select_model_class(config: Any, arguments: Arguments) -> Any:
    """Return the auto class if `config` describes a language model, and otherwise its own class.

    If `config.architectures` names no class of `config.model_type`, then the model type alone
    decides, as it does in transformers.
    """
    architecture = (config.architectures or [""])[0]
    remote = getattr(config, "auto_map", {})
    class_names = {
        auto: (built_in.get(config.model_type), remote.get(auto, "").rpartition(".")[2] or None)
        for auto, built_in in _LANGUAGE_MODELS.items()
    }
    candidates = [auto for auto, names in class_names.items() if architecture in names]
    saved_class = getattr(transformers, architecture, None)
    if not candidates and getattr(saved_class, "config_class", None) is type(config):
        return saved_class
    candidates += [auto for auto, names in class_names.items() if any(names)] + ["AutoModel"]
    if candidates[0] in remote and saved_class is None and not arguments.trust_remote_code:
        raise CannotCheckError(_REMOTE_CODE_MESSAGE.format(arguments.model))
    return getattr(transformers, candidates[0])
