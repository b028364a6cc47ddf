"""Comparing an implementation's loss and gradients with stock's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.finetune import models
from benchmarks.finetune.implementations import Implementation
from benchmarks.finetune.jobs import MIN_LENGTH, FinetuneJob, make_batch

LAYER_COUNT = 2
"""The number of layers that are compiled and checked before a task has the whole GPU."""

TOLERANCES = {"loss": 0.002, "gradient": 0.08, "dropout_loss": 0.01, "dropout_gradient_norm": 0.2}


class Outputs(NamedTuple):
    loss: float
    gradient: np.ndarray
    """Of the layers' trainable parameters, or of the embedded tokens if there are none."""


@contextlib.contextmanager
def _disable_dropout(implementation: Implementation) -> Iterator[None]:
    """Also disables compilation, which would compile every graph again for `p=0`."""
    modules = [m for m in implementation.model.modules() if isinstance(m, torch.nn.Dropout)]
    for module in modules:
        module.p = 0.0
    try:
        with torch.compiler.set_stance("force_eager" if modules else "default"):
            yield
    finally:
        for module in modules:
            module.p = implementation.job.dropout


def compute_outputs(implementation: Implementation, layout: str) -> Outputs:
    """Run both passes of an allocated model on a batch of short sequences."""
    job, model = implementation.job, models.get_causal_lm(implementation.model)
    lengths = [MIN_LENGTH + (61 + 37 * i) % 97 for i in range(job.sequence_count)]
    batch = make_batch(lengths, layout, model.config.vocab_size, implementation.device)
    parameters = sorted(model.model.layers.named_parameters())
    leaves = [parameter for _, parameter in parameters if parameter.requires_grad]

    def record_embeddings(module: Any, inputs: Any, output: torch.Tensor) -> None:
        leaves.append(output)

    with contextlib.ExitStack() as stack:
        if is_frozen := not leaves:
            stack.enter_context(model.model.embed_tokens.register_forward_hook(record_embeddings))
        implementation.select_layout(layout)
        implementation.discard_graphs()
        loss = implementation.run_both_passes(implementation.convert_batch(batch))
    gradients = [leaf.grad for leaf in leaves]
    if is_frozen and layout == "padded":
        gradients = [gradients[0][batch["attention_mask"].bool()]]
    model.zero_grad()
    gradient = torch.cat([gradient.flatten().float() for gradient in gradients])
    return Outputs(loss.item(), gradient.cpu().numpy())


def compute_expected(job: FinetuneJob, device: str, adapters: bool = True) -> Outputs:
    """Stock's outputs on a padded batch, without dropout."""
    stock = Implementation("stock", job, device, adapters)
    with models.truncate_layers(stock.model, LAYER_COUNT), _disable_dropout(stock):
        return compute_outputs(stock, "padded")


def check_outputs(
    implementation: Implementation, layout: str, expected: Outputs
) -> dict[str, float]:
    """Return the relative errors against `expected`, or raise if one exceeds its tolerance.

    With random weights the loss hardly depends on the layers, so the gradients are compared too.
    Dropout's masks differ between implementations, so with it only the gradient's norm is.
    """
    expected_norm, errors = np.linalg.norm(expected.gradient), {}
    if implementation.job.dropout:
        loss, gradient = compute_outputs(implementation, layout)
        errors["dropout_loss"] = abs(loss / expected.loss - 1)
        errors["dropout_gradient_norm"] = abs(np.linalg.norm(gradient) / expected_norm - 1)
    with _disable_dropout(implementation):
        loss, gradient = compute_outputs(implementation, layout)
    errors["loss"] = abs(loss / expected.loss - 1)
    errors["gradient"] = np.linalg.norm(gradient - expected.gradient) / expected_norm
    errors = {name: round(float(error), 5) for name, error in errors.items()}
    if not all(error < TOLERANCES[name] for name, error in errors.items()):
        raise AssertionError(f"the relative errors against stock are {errors}")
    return errors
