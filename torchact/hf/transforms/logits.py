"""Logits whose computation is deferred from a model's head to its loss.

`lm_head` has verified that the model's code applies only the operations of this class to them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchact._core.compat import hooks
from torchact.hf.rewrite.record import count_fallback


class DeferredLogits:
    """`outer_scale * tanh(inner_scale * head(x))`, or without a cap `inner_scale * head(x)`."""

    def __init__(self, head: nn.Linear, x: Tensor) -> None:
        self.head, self.x, self.device = head, x, x.device
        self.shape = torch.Size((*x.shape[:-1], head.out_features))
        self.inner_scale: Any = 1.0
        self.outer_scale: Any = None
        self.operations: list[tuple[Any, ...]] = []
        """Each function that the model has applied, with its other arguments, for `materialize`."""

    def __mul__(self, factor: Any) -> Any:
        if not _is_positive(factor):
            return self.materialize() * factor
        return self._apply_factor(factor, (operator.mul, factor))

    def __truediv__(self, divisor: Any) -> Any:
        if not _is_positive(divisor):
            return self.materialize() / divisor
        return self._apply_factor(1 / divisor, (operator.truediv, divisor))

    def _apply_factor(self, factor: Any, operation: tuple[Any, ...]) -> DeferredLogits:
        if self.outer_scale is None:
            self.inner_scale = self.inner_scale * factor
        else:
            self.outer_scale = self.outer_scale * factor
        self.operations.append(operation)
        return self

    def tanh(self) -> Any:
        if self.outer_scale is not None:
            return self.materialize().tanh()
        self.outer_scale = 1.0
        self.operations.append((torch.tanh,))
        return self

    def float(self) -> DeferredLogits:
        self.operations.append((Tensor.float,))
        return self

    def contiguous(self) -> DeferredLogits:
        return self

    def materialize(self) -> Any:
        """The logits as a tensor, computed as stock computes them."""
        count_fallback("logits: the loss cannot take the model's labels, factor or cap")
        logits = self.head(self.x)
        for function, *others in self.operations:
            logits = function(logits, *others)
        return logits

    def compute_loss(self, loss: Callable[..., Tensor]) -> Any:
        """`loss(x, weight, bias, scale=..., softcap=...)`.

        FSDP2 gathers a head's weight only while the head is called, so the loss runs in that call.
        The call's own result is not used, since FSDP2 has cast it to the dtype meant for logits.
        """
        head, softcap = self.head, self.outer_scale
        scale = self.inner_scale * (1.0 if softcap is None else softcap)
        losses = []

        def forward(x: Tensor) -> Tensor:
            losses.append(loss(x, head.weight, head.bias, scale=scale, softcap=softcap))
            return losses[0]

        if not hooks.has_hooks(head):
            return forward(self.x)
        vars(head)["forward"] = forward
        try:
            head(self.x)
        finally:
            del vars(head)["forward"]
        return losses[0]


def _is_positive(value: Any) -> bool:
    return isinstance(value, (float, int)) and 1e-10 < value < 1e10
