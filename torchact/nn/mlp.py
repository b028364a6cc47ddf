"""A transformer's feed-forward block."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from shared_kernels.arguments.activation import ActivationLike, resolve_gating
from shared_kernels.base import scalars
from shared_kernels.base.scalars import check_flag
from torchact import fused, gating
from torchact._core.compat import tensor_types
from torchact._core.interop import fx
from torchact._core.runtime import modules
from torchact.keys import Key
from torchact.nn.dropout import Dropout, DropoutParent, call_child, fused_options
from torchact.nn.learnable import fused_activation
from torchact.projection import act_linear


class MLP(DropoutParent):
    """A transformer's feed-forward block, with or without gating.

        y = down_proj(dropout(activation(up_proj(x))))
        y = down_proj(dropout(activation(gate_proj(x)) * up_proj(x)))      # gated

    The children `gate_proj`, `up_proj` and `down_proj` are `nn.Linear` layers. The block runs
    `act_linear`, so it does not save the activation's output for the backward pass. A layer that
    has hooks, or has been wrapped or replaced (by LoRA, for example), is called as usual instead.

    Args:
        in_features: The width of the input, which has shape `(..., in_features)`.
        hidden_features: The width between the layers.
        activation: The activation. A gated name such as `"swiglu"` also makes the block gated.
        p, broadcast_dims: The dropout after the activation.
        out_features: The width of the result, which has shape `(..., out_features)`. The default is
            `in_features`.
        gated: Whether the block is gated, with `activation` applied to the gate.
        bias: Whether the linear layers have biases.

    Example:
        >>> import torch, torchact
        >>> mlp = torchact.nn.MLP(8, 16, "swiglu", p=0.1)
        >>> mlp(torch.ones(2, 8)).shape
        torch.Size([2, 8])
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        activation: ActivationLike = "gelu",
        p: float = 0.0,
        *,
        out_features: int | None = None,
        gated: bool = False,
        bias: bool = True,
        broadcast_dims: Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation, gated = resolve_gating(activation, gated)
        hidden = scalars.check_size("hidden_features", hidden_features)
        width = out_width = scalars.check_size("in_features", in_features)
        if out_features is not None:
            out_width = scalars.check_size("out_features", out_features, 1)
        linear_args = (check_flag("bias", bias), device, dtype)
        self.gate_proj = nn.Linear(width, hidden, *linear_args) if gated else None
        self.up_proj = nn.Linear(width, hidden, *linear_args)
        self.dropout = Dropout(p, broadcast_dims=broadcast_dims)
        self.down_proj = nn.Linear(hidden, out_width, *linear_args)

    def forward(self, input: Tensor, *, key: Key | None = None) -> Any:
        if isinstance(input, Proxy) and fx.can_be_leaf(self, input):
            return fx.record_module(self, input, key=key)
        child, down = self._modules["dropout"], self.down_proj
        drop = fused_options(child, input, key)
        options = fused_activation(self.activation, input)
        x, bias = _split_linear(self.up_proj if self.gate_proj is None else self.gate_proj, input)
        if options is None:
            x = self.activation(fused.bias_act(x, bias, None))
            options, bias = {"activation": None}, None
        up = None
        options.update(drop or {}, bias=bias)
        if self.gate_proj is not None:
            up, up_bias = _split_linear(self.up_proj, input)
            options["bias"] = (bias, up_bias)

        if drop is not None and _can_skip_layer(down, x):
            return act_linear(x, down.weight, up, out_bias=down.bias, **options)
        y = fused.bias_act_dropout(x, **options) if up is None else gating.gated(x, up, **options)
        return down(call_child(child, y, key) if drop is None else y)

    def extra_repr(self) -> str:
        return f"{self.activation}, p={self.p}"


modules.snapshot_forwards(nn.Linear)


def _can_skip_layer(layer: nn.Module, x: Tensor) -> bool:
    """Whether `layer` is a plain `nn.Linear` whose call on `x` may be replaced by a matmul."""
    is_linear = type(layer) is nn.Linear and not tensor_types.is_quantized(layer.weight)
    return is_linear and isinstance(x, Tensor) and modules.can_skip_call(layer, x)


def _split_linear(layer: nn.Linear, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return `layer(x)` without its bias, and the bias; or `(layer(x), None)` if it must be run."""
    if not _can_skip_layer(layer, x):
        return layer(x), None
    return F.linear(x, layer.weight), layer.bias
