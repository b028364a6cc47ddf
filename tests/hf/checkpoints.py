"""Tiny models written with `save_pretrained`. Nothing here needs the network."""

import tokenizers
import torch
import transformers

from tests.hf import tiny

_LLAMA = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "initializer_range": 0.1,  # or attention would be almost uniform, whatever the rotation
}


def save_llama(directory, **overrides):
    """Save a Llama and a tokenizer with one token per ASCII character to `directory`."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**_LLAMA | overrides)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    vocabulary = {"<pad>": 0, "<s>": 1, "</s>": 2} | {chr(i): i for i in range(3, 128)}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
    ).save_pretrained(directory)
    return str(directory)


def save_model(directory, model_type, auto_class=transformers.AutoModelForCausalLM, **overrides):
    torch.manual_seed(0)
    auto_class.from_config(tiny.configuration(model_type, **overrides)).save_pretrained(directory)
    return str(directory)
