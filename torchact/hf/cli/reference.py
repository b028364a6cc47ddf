"""The errors of a model's loss and gradients, relative to a reference run of the stock model."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

import torchact
from torchact.hf.cli.batches import Batch

DESCRIPTIONS = {
    torch.bfloat16: "stock in float32",
    torch.float32: "stock with its loss in float64 and each weight's last bit changed",
}
"""The reference for each dtype.

A float64 model would be no better, because transformers computes norms and losses in float32.
"""
_ZERO_THRESHOLD = 1e-6
"""A gradient below this fraction of the total norm counts as zero, as that of a key bias does.

Its error is relative to the total norm, and not to its own.
"""


class Errors(NamedTuple):
    """Relative errors of one run: Euclidean distances from the reference, divided by its norm."""

    loss: float
    all_gradients: float
    """The error of all gradients, concatenated into one vector."""
    gradients: dict[str, float]
    """The error of each gradient, by parameter name."""
    gradient_norms: dict[str, float]
    """The error of each gradient's norm, which rounding changes far less than the gradient."""


class Reference:
    """The expected loss and gradients of the stock `model` on `batch`; see `DESCRIPTIONS`."""

    def __init__(self, model: Any, batch: Batch) -> None:
        self._model, self._batch = model, batch
        with _perturb_rounding(model) if model.dtype == torch.float32 else upcast_to_float32(model):
            # One sequence at a time, since float32 doubles the memory of the activations.
            self.loss, self._gradients = _compute_gradients(model, batch.split(1))
        self._norms = {name: _compute_norm(gradient) for name, gradient in self._gradients.items()}
        self.total_norm = math.hypot(*self._norms.values())

    def measure_errors(self) -> Errors:
        """Run both passes of the model, patched or not, and return the relative errors of its loss
        and of each gradient against the reference. A missing gradient counts as zero.
        """
        loss, gradients = _compute_gradients(self._model, [self._batch])
        zero = torch.zeros(())
        distances, errors, norm_errors = [], {}, {}
        for name in self._gradients | gradients:
            actual, norm = gradients.get(name, zero), self._norms.get(name, 0)
            scale = norm if norm > _ZERO_THRESHOLD * self.total_norm else self.total_norm
            distances.append(_compute_norm(actual - self._gradients.get(name, zero)))
            errors[name] = distances[-1] / scale
            norm_errors[name] = abs(_compute_norm(actual) - norm) / scale
        total_error = math.hypot(*distances) / self.total_norm
        return Errors(abs(loss / self.loss - 1), total_error, errors, norm_errors)


def has_kernels(model: Any) -> bool:
    """Whether the Triton kernels run on the device of `model`."""
    return torchact.backend(next(model.parameters())) == "triton"


@contextlib.contextmanager
def emulate_fp8(layers: Sequence[Any]) -> Iterator[None]:
    """Round the input, the weight and the output gradient of each of `layers` to fp8's precision.

    Each matmul then has an error of about 4%. Random noise of that size would underestimate its
    effect: noise averages out over the tokens, whereas a weight's rounding is the same for all.
    """

    def round_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        return _round_to_e4m3(x.detach()) + (x - x.detach())

    def round_gradient(layer: nn.Module, inputs: Any, y: Tensor) -> None:
        y.register_hook(_round_to_e4m3)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            weight = layer.weight.data
            stack.callback(weight.copy_, weight.to("cpu", copy=True))
            weight.copy_(_round_to_e4m3(weight))
            stack.enter_context(layer.register_forward_pre_hook(round_input))
            stack.enter_context(layer.register_forward_hook(round_gradient))
        yield


def _round_to_e4m3(x: Tensor) -> Tensor:
    """Round `x` to the four significant bits of e4m3, and keep its dtype and exponent range."""
    mantissa, exponent = torch.frexp(x.float())
    return torch.ldexp(torch.round(mantissa * 16) / 16, exponent).to(x.dtype)


def _compute_norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float32))


def _compute_gradients(model: Any, batches: Sequence[Batch]) -> tuple[float, dict[str, Tensor]]:
    """Return the mean loss of `model` over `batches`, and its gradients by parameter name.

    Dropout is disabled, because the patched model draws different masks.
    """
    model.eval()
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.get_output_embeddings() is not None:
            module.training = True  # the head is fused into the loss in training mode only
        elif isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing:
            # So is a layer checkpointed. One that reads `training` would apply its own dropout.
            module.training = "training" not in inspect.unwrap(module.forward).__code__.co_names
    torch.manual_seed(0)
    mean_loss = 0.0
    # Without kernels, a patched model runs its fused code only inside portable().
    with contextlib.nullcontext() if has_kernels(model) else torchact.portable():
        for batch in batches:
            loss = batch.compute_loss(model).float() / len(batches)
            loss.backward()
            mean_loss += loss.item()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return mean_loss, gradients


@contextlib.contextmanager
def upcast_to_float32(model: Any) -> Iterator[None]:
    """Convert the bfloat16 parameters and buffers of `model` to float32, and back on exit.

    `model.to(torch.bfloat16)` would also round the tensors that were in float32 before.
    """
    tensors = [x for x in (*model.parameters(), *model.buffers()) if x.dtype == torch.bfloat16]
    for tensor in tensors:
        tensor.data = tensor.data.float()
    yield
    for tensor in tensors:
        tensor.data = tensor.data.bfloat16()


@contextlib.contextmanager
def _perturb_rounding(model: Any) -> Iterator[None]:
    """Increase each parameter of `model` by one ulp, and compute the loss in float64, until exit.

    Every operation then has a rounding error that is independent of the unperturbed model's.
    """

    def step_towards(limit: float) -> None:
        for parameter in model.parameters():
            parameter.data.nextafter_(parameter.new_tensor(limit))

    step_towards(math.inf)
    with _Float64LossMode():
        yield
    step_towards(-math.inf)


class _Float64LossMode(TorchFunctionMode):
    """Runs `F.cross_entropy` in float64.

    In float32, PyTorch's softmax over a vocabulary has a systematic error. The fused loss does not
    have it, so a float32 reference would attribute that error to the patch.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy:
            args = args[0].double(), *args[1:]
        return func(*args, **(kwargs or {}))
