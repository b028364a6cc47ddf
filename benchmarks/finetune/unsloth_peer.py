"""Unsloth as an implementation. It patches globals on import, so it needs a process of its own."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import varlen

from benchmarks.finetune import attention, models
from benchmarks.finetune.implementations import Implementation
from benchmarks.finetune.jobs import Batch

PATH_VARIABLE = "BENCHMARK_UNSLOTH_PATH"
"""The environment variable that names a directory with Unsloth and its dependencies."""

CHECKPOINTING = {"unsloth": True, "unsloth-graphs": True, "unsloth-offload": "unsloth"}
"""Each implementation's `use_gradient_checkpointing`. "unsloth" moves the inputs to the host."""


def is_installed() -> bool:
    return PATH_VARIABLE in os.environ or importlib.util.find_spec("unsloth") is not None


def _run_varlen_attn(
    *args: Any, scale: float | None, window_size: tuple[int, int], enable_gqa: bool = False
) -> Any:
    return attention.varlen_attn(*args, scale=scale, window_size=window_size)


def _import_unsloth() -> Any:
    if "transformers" in sys.modules:
        raise RuntimeError("unsloth must be imported before transformers")
    if PATH_VARIABLE in os.environ:
        sys.path.insert(0, os.environ[PATH_VARIABLE])
    switches = (
        "HF_HUB_OFFLINE",
        "UNSLOTH_DISABLE_STATISTICS",
        "UNSLOTH_DISABLE_AUTO_UPDATES",
        "UNSLOTH_FORCE_SINGLE_COMPILE_WORKER",
    )
    os.environ.update(dict.fromkeys(switches, "1"))
    if not attention.HAS_ENABLE_GQA:  # without that parameter, Unsloth calls SDPA per sequence
        varlen.varlen_attn = _run_varlen_attn
    return importlib.import_module("unsloth")


def _save_tokenizer(directory: str) -> None:
    from tokenizers import Tokenizer
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    tokens = {f"{name}_token": f"<{name}>" for name in ("pad", "unk", "bos", "eos")}
    vocabulary = {token: index for index, token in enumerate(tokens.values())}
    tokenizer = Tokenizer(BPE(vocabulary, [], unk_token=tokens["unk_token"]))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **tokens).save_pretrained(directory)


class Unsloth(Implementation):
    def build_model(self) -> Any:
        directory = self._contexts.enter_context(tempfile.TemporaryDirectory())
        os.chdir(directory)  # Unsloth writes generated modules to the working directory
        os.environ["UNSLOTH_BLOCK_CUDAGRAPHS"] = str(int(self.has_graphs))
        loader, job = _import_unsloth().FastLanguageModel, self.job
        from transformers import PreTrainedModel

        config = models.make_config(job)
        config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        config.save_pretrained("model")
        _save_tokenizer("model")

        def build_random_model(path: str, *, config: Any, **options: Any) -> Any:
            model = models.build_unallocated_model(
                config, self.device, attn_implementation=options.get("attn_implementation")
            )
            models.initialize_parameters(model, layer_count=1)
            return model.eval()

        checkpointing = CHECKPOINTING[self.name] if job.rank else False
        with mock.patch.object(PreTrainedModel, "from_pretrained", build_random_model):
            model, _ = loader.from_pretrained(
                os.path.abspath("model"),
                max_seq_length=job.max_length,
                dtype=torch.bfloat16,
                load_in_4bit=False,
                full_finetuning=job.rank is None,
                use_gradient_checkpointing=checkpointing,
            )
        if job.rank:
            options = models.get_lora_options(job)
            model = loader.get_peft_model(
                model, use_gradient_checkpointing=checkpointing, **options
            )
        model.for_training(use_gradient_checkpointing=checkpointing)
        return model.train()

    def select_layout(self, layout: str) -> None:
        if layout == "packed":  # as Unsloth's trainer does for padding-free batches
            importlib.import_module("unsloth.utils.packing")._enable_hf_packed_attention()

    def convert_batch(self, batch: Batch) -> Batch:
        if "cu_seq_lens_q" not in batch:
            return batch
        inputs = {name: batch[name] for name in ("input_ids", "labels", "position_ids")}
        return inputs | {"packed_seq_lengths": batch["cu_seq_lens_q"].diff().cpu()}
