"""The implementations that run a fine-tuning job, each at its fastest settings."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import torchact
from benchmarks.finetune import attention, models
from benchmarks.finetune.jobs import Batch, FinetuneJob

PATCH_OPTIONS = {
    "twinact": {"unpad": True},
    "twinact-graphs": {"unpad": True, "cuda_graphs": True},
    "twinact-no-unpad": {},
    "twinact-no-lora": {"lora": False},
    "floor": {},
}
"""The arguments of `hf.patch` besides `logits=False`."""

LIGER_CHUNK_MEM_CONST = 16
"""At Liger's default of 1, its loss takes several times as long: see the suite `head`."""


class Implementation:
    """A model and the way to call it. Building one may change globals of the process."""

    def __init__(self, name: str, job: FinetuneJob, device: str, adapters: bool = True) -> None:
        self.name, self.job, self.device = name, job, device
        self.has_adapters = adapters and job.rank is not None and name != "floor"
        self.has_graphs = name.endswith("-graphs")
        self._contexts = contextlib.ExitStack()
        self.model = self.build_model()

    def build_model(self) -> Any:
        model = models.build_stock_model(self.job, self.device, self.has_adapters)
        fuses_lora = self.name in PATCH_OPTIONS and self.name != "twinact-no-lora"
        if self.has_adapters and not fuses_lora:
            from peft.helpers import disable_input_dtype_casting

            self._contexts.enter_context(disable_input_dtype_casting(model))
        if self.name in PATCH_OPTIONS:
            report = torchact.hf.patch(model, logits=False, **PATCH_OPTIONS[self.name])
            print(f"{self.job.name}, {self.name}: {report}", flush=True)
        elif self.name != "stock":
            _PEERS[self.name](models.get_causal_lm(model))
        return model

    def discard_graphs(self) -> None:
        """Free twinact's graphs, so that the next step captures new ones without a delay."""
        if self.name == "twinact-graphs":
            torchact.hf.patch(self.model, logits=False, **PATCH_OPTIONS[self.name])

    def select_layout(self, layout: str) -> None:
        config = models.get_causal_lm(self.model).config
        config._attn_implementation = attention.register_attention(layout)

    def convert_batch(self, batch: Batch) -> Batch:
        """Turn a result of `make_batch` into this implementation's arguments. It is not timed."""
        return batch | {"chunk_mem_const": LIGER_CHUNK_MEM_CONST} if self.name == "liger" else batch

    def run_both_passes(self, batch: Batch) -> Tensor:
        if self.has_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self.device, torch.bfloat16):
            loss = self.model(**batch).loss
        loss.backward()
        return loss.detach().clone()


def _run_checkpointed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


def _untag_graph_inputs(graph: torch.fx.Graph) -> None:
    """With dropout, PyTorch 2.11 tags a symbolic size for recomputation, and fails to partition."""
    for node in graph.find_nodes(op="placeholder"):
        node.meta.pop("recompute", None)


def _compile_layers_and_loss(model: Any, mode: str | None = None) -> None:
    """The checkpoint is inside each graph, which then recomputes only what the gradients need."""
    torch._dynamo.config.recompile_limit = 64  # beyond the limit, a layer would run eagerly
    torch._dynamo.config.specialize_float = True
    importlib.import_module("torch._inductor.config").joint_custom_post_pass = _untag_graph_inputs
    for layer in model.model.layers:
        forward = layer.forward
        if layer.gradient_checkpointing:
            layer.gradient_checkpointing = False
            forward = functools.partial(_run_checkpointed, forward)
        layer.forward = torch.compile(forward, dynamic=True, mode=mode)
    model.loss_function = torch.compile(model.loss_function, dynamic=True)


def _apply_liger(model: Any) -> None:
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    apply_patch = getattr(patches, f"apply_liger_kernel_to_{model.config.model_type}")
    apply_patch(model=model, fused_linear_cross_entropy=True)


_PEERS = {
    "compiled": _compile_layers_and_loss,
    "compiled-graphs": functools.partial(_compile_layers_and_loss, mode="reduce-overhead"),
    "liger": _apply_liger,
}
