"""transformers' language-model losses on `torchact.cross_entropy`."""

from __future__ import annotations

import inspect
import operator
import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchact
from shared_kernels.base.versions import guard_private_api
from torchact._core.runtime.modules import CodeSnapshot, get_package
from torchact.hf.rewrite.guards import can_run_fused, count_unsupported, is_plain_tensor
from torchact.hf.rewrite.record import count_fallback, count_fusion
from torchact.hf.rewrite.transform import Transform
from torchact.hf.transforms.logits import DeferredLogits

with guard_private_api("transformers"):
    from transformers import PreTrainedModel
    from transformers.loss import loss_utils

    _PROPERTY = PreTrainedModel.loss_function
    _LOSSES_BY_TYPE = loss_utils.LOSS_MAPPING
    _CAUSAL, _MASKED, _FIXED_CROSS_ENTROPY = (
        CodeSnapshot(function if get_package(function) == "transformers" else None)
        for function in (
            loss_utils.ForCausalLMLoss,
            loss_utils.ForMaskedLMLoss,
            loss_utils.fixed_cross_entropy,
        )
    )

_CROSS_ENTROPY = F.cross_entropy if get_package(F.cross_entropy) == "torch" else None
_ATTRIBUTE = "_loss_function"
"""The attribute in which transformers stores a `loss_function` that is set on a model."""

_LANGUAGE_MODEL_NAME = re.compile(r"CausalLM|MaskedLM|LMHead|ConditionalGeneration")


class LossTransform(Transform):
    name = "loss"
    flag_help = "do not fuse the loss"

    def install(self, model: nn.Module) -> Iterator[tuple[nn.Module, str | None]]:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                reason = _install_loss(module)
                names = " ".join(base.__name__ for base in type(module).__mro__)
                if reason is None or _LANGUAGE_MODEL_NAME.search(names):
                    yield module, reason

    def uninstall(self, model: nn.Module) -> None:
        for module in filter(has_fused_loss, model.modules()):
            delattr(module, _ATTRIBUTE)


def has_fused_loss(module: nn.Module) -> bool:
    """Whether `LossTransform` has installed a `FusedLoss` on `module`."""
    return type(vars(module).get(_ATTRIBUTE)) is FusedLoss


class FusedLoss:
    """A model's `loss_function`. It replaces the one that the model's `loss_type` names."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = None if model is None else weakref.ref(model)  # a cycle would delay freeing
        self._first_type = getattr(model, "loss_type", None)

    def __reduce__(self) -> Any:
        """A copy of the model gets a loss that refers to the copy."""
        model = self._model and self._model()
        return FusedLoss, (model,), {"_first_type": self._first_type}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stock = self.get_stock_loss()
        if _is_supported(stock):
            compute = _compute_causal_loss if stock is _CAUSAL.function else _compute_masked_loss
            return compute(stock, *args, **kwargs)
        count_fallback("loss: its loss_type or transformers' loss has changed since the patch")
        return stock(*args, **kwargs)

    def get_stock_loss(self) -> Any:
        """The function that the model would have without the patch."""
        model = None if self._model is None else self._model()
        loss_type = getattr(model, "loss_type", self._first_type)
        return _LOSSES_BY_TYPE.get(loss_type, _LOSSES_BY_TYPE["ForCausalLM"])


def _is_supported(stock: Any) -> bool:
    """Whether `stock` is the causal or the masked loss, and no library has changed its code."""
    is_known = _CAUSAL.matches(stock) or _MASKED.matches(stock)
    is_unchanged = _FIXED_CROSS_ENTROPY.matches(loss_utils.fixed_cross_entropy)
    return is_known and is_unchanged and F.cross_entropy is _CROSS_ENTROPY


def is_loss_fused(model: Any) -> bool:
    """Whether calling the `loss_function` of `model` would run the fused loss."""
    loss = model.loss_function
    return type(loss) is FusedLoss and _is_supported(loss.get_stock_loss())


def calls_loss_function(cls: type) -> bool:
    """Whether the `forward` of `cls` or of one of its bases names `loss_function`."""
    forwards = [vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base)]
    codes = [getattr(inspect.unwrap(forward), "__code__", None) for forward in forwards]
    return any(code and "loss_function" in code.co_names for code in codes)


def _install_loss(model: nn.Module) -> str | None:
    """Give `model` the fused loss and return None, or return the reason not to."""
    if not calls_loss_function(type(model)):
        return "its forward does not call loss_function"
    is_inherited = inspect.getattr_static(model, "loss_function", None) is _PROPERTY
    if hasattr(model, _ATTRIBUTE) or not is_inherited:
        return "it has a loss function of its own"
    if not _is_supported((loss := FusedLoss(model)).get_stock_loss()):
        return "its loss is not transformers' own for causal or masked language models"
    setattr(model, _ATTRIBUTE, loss)
    return None


def _compute_causal_loss(
    stock: Any,
    /,
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Any:
    """`ForCausalLMLoss`: each token predicts the next, unless `shift_labels` is given."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if _are_operands_supported(logits, shift_labels, vocab_size):
        return _compute_loss(logits, shift_labels, num_items_in_batch, ignore_index)
    options = num_items_in_batch, ignore_index, shift_labels.contiguous()
    return stock(_materialize(logits), labels, vocab_size, *options, **kwargs)


def _compute_masked_loss(
    stock: Any,
    /,
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    **kwargs: Any,
) -> Any:
    if _are_operands_supported(logits, labels, vocab_size):
        return _compute_loss(logits, labels, num_items_in_batch, ignore_index)
    options = num_items_in_batch, ignore_index
    return stock(_materialize(logits), labels, vocab_size, *options, **kwargs)


def _are_operands_supported(logits: Any, labels: Any, vocab_size: int) -> bool:
    is_fused = type(logits) is DeferredLogits or (is_plain_tensor(logits) and can_run_fused(logits))
    are_labels_plain = is_fused and type(labels) is Tensor and labels.dtype == torch.int64
    shape = logits.shape
    if are_labels_plain and shape[-1] == vocab_size and shape[:-1].numel() == labels.numel():
        return True
    count_unsupported("loss", [logits], "its labels are not int64, one for each row of logits")
    return False


def _materialize(logits: Any) -> Any:
    return logits.materialize() if type(logits) is DeferredLogits else logits


def _compute_loss(logits: Any, labels: Tensor, count: Any, ignore_index: int) -> Any:
    """The mean loss, or the sum over `count`, the token count of all accumulation steps."""
    labels = labels.to(logits.device).reshape(logits.shape[:-1])
    reduction = "mean" if count is None else "sum"
    options: Any = {"ignore_index": operator.index(ignore_index), "reduction": reduction}

    def divide_by_count(loss: Tensor) -> Any:
        if count is None:
            return loss
        divisor = count.to(loss.device) if isinstance(count, Tensor) else count
        return loss / (divisor + ((loss == 0) & (divisor == 0)))  # the loss of no tokens is 0

    def compute_head_loss(x: Tensor, weight: Tensor, bias: Tensor | None, **scaling: Any) -> Any:
        loss = torchact.linear_cross_entropy(x, weight, labels, bias, **options, **scaling)
        return divide_by_count(loss)

    count_fusion("loss")
    if type(logits) is DeferredLogits:
        count_fusion("logits")
        return logits.compute_loss(compute_head_loss)
    return divide_by_count(torchact.cross_entropy(logits, labels, **options))
