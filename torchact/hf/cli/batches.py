"""The batches of tokens that the models are compared and timed on."""

from __future__ import annotations

import inspect
import itertools
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from torchact.hf.cli.arguments import Arguments
from torchact.hf.cli.console import CannotCheckError, format_error
from torchact.hf.cli.loading import Checkpoint

BATCH_COUNT = 5
_CHARACTERS_PER_TOKEN = 8
"""An overestimate, which limits how much text is tokenized. Too few sequences are repeated."""


class Batch(NamedTuple):
    """Token ids and labels of shape (batch size, sequence length).

    All sequences have equally many labels, so the loss of a batch is the mean of their losses.
    """

    tokens: Tensor
    labels: Tensor
    padding: int = 0
    """The number of masked tokens that the model gets after each sequence."""

    def split(self, batch_size: int) -> list[Batch]:
        pairs = zip(self.tokens.split(batch_size), self.labels.split(batch_size), strict=True)
        return [Batch(tokens, labels, self.padding) for tokens, labels in pairs]

    def compute_loss(self, model: Any) -> Tensor:
        has_cache = "use_cache" in inspect.signature(model.forward).parameters
        options: dict[str, Any] = {"use_cache": False} if has_cache else {}
        tokens, labels, sides = self.tokens, self.labels, (0, self.padding)
        if self.padding:
            options["attention_mask"] = F.pad(torch.ones_like(tokens), sides)
            tokens, labels = F.pad(tokens, sides), F.pad(labels, sides, value=-100)
        # Float32 adapters on a bfloat16 model train under autocast, as with `Trainer(bf16=True)`.
        is_mixed = model.dtype == torch.bfloat16 and hasattr(model, "peft_config")
        with torch.autocast(self.tokens.device.type, torch.bfloat16, enabled=is_mixed):
            loss: Tensor = model(input_ids=tokens, labels=labels, **options).loss
        return loss


def build_batches(checkpoint: Checkpoint) -> list[Batch]:
    """Return `BATCH_COUNT` batches, with the shape and the device in `checkpoint.arguments`."""
    arguments, config = checkpoint.arguments, checkpoint.config.get_text_config()
    max_length = getattr(config, "max_position_embeddings", None)
    padding = -(-arguments.length // 3) if "unpad" in arguments.patch_options else 0
    if isinstance(max_length, int) and 0 < max_length < arguments.length + padding:
        raise CannotCheckError(
            f"--length is {arguments.length}{f', and --unpad adds {padding}' if padding else ''}, "
            f"but {arguments.model} takes at most {max_length} tokens in a sequence. "
            "Pass a smaller --length."
        )
    shape = BATCH_COUNT * arguments.batch_size, arguments.length
    if arguments.random_tokens:
        tokens = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    else:
        tokens = _tokenize_help_text(arguments, *shape)
    tokens = tokens.to(arguments.device)
    # With its own input as labels, a bidirectional model would have almost no loss or gradients.
    is_causal = checkpoint.model_class in (AutoModelForCausalLM, AutoModelForImageTextToText)
    labels = tokens if is_causal else tokens.roll(-1, 0)
    return Batch(tokens, labels, padding).split(arguments.batch_size)


def _tokenize_help_text(arguments: Arguments, sequence_count: int, length: int) -> Tensor:
    """Return token ids of shape (`sequence_count`, `length`) from Python's built-in help.

    A trained model has far smaller rounding errors on text than on random tokens.
    """
    text = " ".join(" ".join(topics.values()).split())
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            arguments.model, trust_remote_code=arguments.trust_remote_code
        )
        chunks = tokenizer(
            [text[: _CHARACTERS_PER_TOKEN * sequence_count * length]],
            max_length=length,
            truncation=True,
            return_overflowing_tokens=True,
        ).input_ids
        sequences = [chunk for chunk in chunks if len(chunk) == length]
        if sum(bool(set(ids) - set(tokenizer.all_special_ids)) for ids in sequences) < 2:
            raise ValueError(f"it does not split English text into sequences of {length} tokens")
    except Exception as error:
        raise CannotCheckError(
            f"cannot use the tokenizer of {arguments.model}: {format_error(error)}\n"
            "Pass --random-tokens to run without a tokenizer."
        ) from error
    return torch.tensor(list(itertools.islice(itertools.cycle(sequences), sequence_count)))
