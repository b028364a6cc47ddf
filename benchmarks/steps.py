"""Whole training steps of transformers' models, with head, loss and AdamW; and generation."""

from __future__ import annotations

import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import hf_models
from benchmarks.hf_models import MODELS, Variant
from benchmarks.timing import Job, kernel_times, wall_times

VARIANTS = ("stock", "compiled", "Liger", "patched", "no logits", "recompute")
WITH_FP8 = (*VARIANTS, "fp8", "torchao")


@dataclasses.dataclass(frozen=True)
class Training:
    model: str
    batch: int = 4
    length: int = 2048
    variants: tuple[str, ...] = VARIANTS
    variable_length: bool = False
    """Whether each step has a length that no step had before. They average `length`."""
    rounds: int = 5
    memory: int = 7 * 2**30
    """The bytes needed to prepare. It measures only after other tasks have freed their memory."""
    min_length: int | None = None
    """If given, the batch has a mask, and its sequences have from this to `length` tokens."""
    wall_clock = True
    needs_whole_gpu = True

    def _build_variants(self, **changes: Any) -> dict[str, Variant]:
        return hf_models.build_variants(
            MODELS[self.model], self.variants, use_cache=False, **changes
        )

    def _random_tokens(self, variant: Variant, batch: int, length: int) -> Tensor:
        generator = torch.Generator(hf_models.DEVICE).manual_seed(length)
        classes = variant.model.config.vocab_size
        return torch.randint(classes, (batch, length), generator=generator, device=generator.device)

    def _make_inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        is_classifier = MODELS[self.model].head == "SequenceClassification"
        inputs = {"input_ids": tokens, "labels": tokens[:, 0] % 2 if is_classifier else tokens}
        if self.min_length:
            count, length = tokens.shape
            lengths = torch.linspace(
                min(self.min_length, length), length, count, device=tokens.device
            )
            inputs["attention_mask"] = torch.arange(length, device=tokens.device) < lengths[:, None]
        return inputs

    def _start_training(self, variants: dict[str, Variant]) -> None:
        for name, variant in variants.items():
            variant.model.train()
            if name in hf_models.COMPILED:
                hf_models.compile_layers_and_loss(MODELS[self.model], variant)

    def prepare(self) -> Callable[[], dict[str, Any]]:
        # cuDNN's attention is built anew for each length, which takes longer than a whole step.
        torch.backends.cuda.enable_cudnn_sdp(not self.variable_length)
        errors = self._check_and_compile()
        gc.collect()
        return lambda: self._measure() | {"error": errors}

    def _check_and_compile(self) -> dict[str, float]:
        """Check and compile the first few layers, which run all of the model's code."""
        variants = self._build_variants(num_hidden_layers=max(2, MODELS[self.model].period))

        def loss_and_gradient(variant: Variant, batch: int, length: int) -> tuple[Tensor, Tensor]:
            tokens = self._random_tokens(variant, batch, length)
            with variant.activate_globals() as model:
                (loss := model(**self._make_inputs(tokens)).loss).backward()
            gradient = model.get_input_embeddings().weight.grad
            model.zero_grad()
            return loss.detach(), gradient

        for variant in variants.values():
            variant.model.training = True  # but not its layers: the variants draw different masks
        errors = hf_models.check_errors(
            {n: loss_and_gradient(v, 4, 256) for n, v in variants.items()}
        )
        self._start_training(variants)
        for name, extra_tokens in itertools.product(
            variants, (-99, 99) if self.variable_length else (0,)
        ):
            if name not in ("stock", "patched"):
                loss_and_gradient(variants[name], self.batch, self.length + extra_tokens)
                torch.cuda.empty_cache()
        return errors

    def _measure(self) -> dict[str, Any]:
        variants = self._build_variants()
        self._start_training(variants)
        optimizer = torch.optim.AdamW(variants["stock"].model.parameters(), 1e-6, fused=True)
        tokens = self._random_tokens(
            variants["stock"], self.batch, self.length + 99 * self.variable_length
        )
        offsets = (sign * n for n in itertools.count(1) for sign in (1, -1))

        def run_step(variant: Variant, offsets: Iterator[int] | None = None) -> Tensor:
            batch = tokens[:, : self.length + (next(offsets) if offsets else 0)].contiguous()
            with variant.activate_globals() as model:
                loss = model(**self._make_inputs(batch)).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        def measure_peak_bytes(variant: Variant) -> int:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            losses.append(run_step(variant).item())
            return torch.cuda.max_memory_allocated() - before

        losses = [run_step(variants["stock"]).item()]  # which makes the optimizer's state
        peaks = {name: measure_peak_bytes(variant) for name, variant in variants.items()}
        # A classifier's loss is a mean of few terms, so dropout's masks change it more.
        tolerance = 0.2 if MODELS[self.model].head == "SequenceClassification" else 0.02
        if not all(abs(loss / losses[0] - 1) < tolerance for loss in losses):
            raise AssertionError(f"{self.model} has the losses {losses}")
        steps = [functools.partial(run_step, variant) for variant in variants.values()]
        varied = (
            [functools.partial(step_function, offsets) for step_function in steps]
            if self.variable_length
            else steps
        )
        return {
            "model": self.model,
            "work": f"{self.batch} × {'about ' * self.variable_length}{self.length}"
            + (f", masked from {self.min_length}" if self.min_length else ""),
            "time": dict(zip(variants, wall_times(varied, 2, self.rounds), strict=True)),
            "kernel_time": dict(zip(variants, kernel_times([*map(Job, steps)], 1), strict=True)),
            "peak_bytes": peaks,
        }


@dataclasses.dataclass(frozen=True)
class Generation:
    """Greedy decoding of one sequence, which is host-bound. The time is per token."""

    model: str
    variants: tuple[str, ...] = ("stock", "Liger", "patched")
    tokens: int = 16
    memory: int = 3 * 2**30
    wall_clock = True

    def prepare(self) -> Callable[[], dict[str, Any]]:
        variants = hf_models.build_variants(MODELS[self.model], self.variants)
        prompt = torch.randint(1024, (1, 16), device=hf_models.DEVICE)
        mask = torch.ones_like(prompt)

        def compute_logits(variant: Variant) -> list[Tensor]:
            with variant.activate_globals() as module, torch.no_grad():
                return [module(prompt).logits]

        def generate(variant: Variant) -> Tensor:
            with variant.activate_globals() as module:
                return module.generate(
                    prompt, attention_mask=mask, max_new_tokens=self.tokens, do_sample=False
                )

        errors = hf_models.check_errors(
            {name: compute_logits(variant) for name, variant in variants.items()}
        )
        runs = [functools.partial(generate, variant) for variant in variants.values()]
        for name, run in zip(variants, runs, strict=True):
            if run().shape[1] != prompt.shape[1] + self.tokens:
                raise AssertionError(f"{name} stopped early")

        def measure() -> dict[str, Any]:
            times = (round(time / self.tokens, 1) for time in wall_times(runs, 1, 7))
            metadata = {"model": self.model, "work": "one token at batch 1", "error": errors}
            return metadata | {"time": dict(zip(variants, times, strict=True))}

        return measure


STEPS = [
    Training("Qwen3-0.6B", variants=WITH_FP8[:-1]),
    Training("Llama-3.2-1B", variants=WITH_FP8),
    Training("Gemma-3-1B", memory=13 * 2**30),
    Training("Llama-3-8B, 4 layers", variants=WITH_FP8, memory=11 * 2**30),
    Training("Qwen3-30B-A3B, 2 layers", variants=VARIANTS[:-1], memory=13 * 2**30),
    Training("Qwen3-0.6B, 12 layers", 8, 1000, variable_length=True, memory=6 * 2**30),
    Training("GPT-2", 16, 1024, ("stock", "compiled", "patched", "no logits"), memory=5 * 2**30),
    Training("BERT-base", 32, 512, ("stock", "patched"), rounds=15, memory=2**30),
    Training("BERT-base", 8, 128, ("stock", "patched"), rounds=31, memory=2**30),
    Generation("Qwen3-0.6B, 12 layers", memory=2**30),
]

PATCH_OPTIONS = [
    Training("Qwen3-0.6B", variants=("stock", "no logits", "unpad", "graphs"), min_length=2048),
    Training("Llama-3.2-1B", variants=("stock", "graphs", "fp8", "fp8, graphs")),
    Training("BERT-base", 8, 128, ("stock", "patched", "graphs"), rounds=31, memory=2**30),
    Training(
        "BERT-base classifier", 32, 512, ("stock", "patched", "unpad"), memory=2**30, min_length=32
    ),
]
