"""The elementwise operations that a rewritten method has deferred, so that one kernel runs them.

The rewriter has verified that such a value has exactly one use, the next link of its chain. So no
other code receives one, and that link may mutate it.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

import torchact
from shared_kernels.arguments.activation import Activation
from torchact.hf.rewrite.record import count_fusion


class DeferredOp:
    """`dropout(activation(x + bias) * up, p)`, not yet computed. Any stage may be missing."""

    __slots__ = ("activation", "bias", "gating", "half", "p", "params", "x")

    def __init__(self, x: Tensor, bias: Any = None, half: int | None = None) -> None:
        self.x, self.bias = x, bias
        self.half = half
        """0 or 1 if the value is only that half of the last axis of `x`."""
        self.activation: Activation | None = None
        self.params: dict[str, Tensor] | None = None
        self.gating: dict[str, Any] | None = None
        """The keyword `up=` or `packed=` of `torchact.gated`."""
        self.p = 0.0


def get_input(value: Any) -> Any:
    """The input tensor of a `DeferredOp`, or any other `value` itself."""
    return value.x if type(value) is DeferredOp else value


def materialize(value: Any) -> Any:
    """The result of a `DeferredOp`, or any other `value` itself."""
    if type(value) is not DeferredOp:
        return value
    x, bias, activation, params, p = value.x, value.bias, value.activation, value.params, value.p
    if activation is not None:
        count_fusion("mlp")
    if value.gating is not None:
        return torchact.gated(
            x, activation=activation, bias=bias, p=p, params=params, **value.gating
        )
    if value.half is not None:
        x, bias = x.chunk(2, -1)[value.half], None if bias is None else bias.chunk(2)[value.half]
    return torchact.bias_act_dropout(x, bias, activation, p, params=params)
