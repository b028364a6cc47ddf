"""A mixture-of-experts block."""

from typing import Any

import torch
from torch import Tensor, nn

from shared_kernels.arguments.activation import ActivationLike
from shared_kernels.base.scalars import check_flag
from shared_kernels.composites.feed_forward.module import check_config, should_normalize
from torchact import moe


class MoE(nn.Module):
    """A whole mixture-of-experts block: a linear router, and the experts that it chooses among.

        scores = router(x)
        experts = the indices of the top_k highest scores
        weights = softmax(scores)[experts]
        y = moe.feed_forward(x, experts, weights, up, down, ...)

    The softmax is computed in at least float32, and among equal scores the lowest expert wins. The
    block adds no loss that balances the experts' load; compute the one that you want from the
    scores.

    The parameters are the linear layer `router`, which has no bias, and `up`, `down` and optionally
    `bias` and `out_bias`, in the shapes that `moe.feed_forward` takes. A gated `up` holds the gates
    in its first N columns. Each expert is initialised as an `nn.Linear` is.

    Args:
        in_features: D. The input and the result have shape `(..., D)`.
        hidden_features: N, the hidden width of each expert.
        num_experts: E, the number of experts.
        top_k: How many experts each token goes to, from 1 to E.
        activation: Anything that `Activation` lists, or a gated name such as `"swiglu"`, which also
            makes the experts gated. Other callables and learnable modules are refused.
        gated: Whether the experts are gated, with `activation` applied to the gate.
        bias: Whether the experts have biases.
        normalize: Whether each token's weights are scaled to add up to 1. By default they are,
            unless `top_k` is 1, where that would leave the router without a gradient.
        return_router_logits: If True, a call returns `(y, scores)`, with scores of shape
            `(..., E)`.

    Example:
        >>> import torch, torchact
        >>> block = torchact.nn.MoE(8, 16, num_experts=4, top_k=2, return_router_logits=True)
        >>> y, scores = block(torch.ones(2, 8))
        >>> y.shape, scores.shape
        (torch.Size([2, 8]), torch.Size([2, 4]))
    """

    up: nn.Parameter
    down: nn.Parameter
    bias: nn.Parameter | None
    out_bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        activation: ActivationLike = "swiglu",
        *,
        gated: bool = False,
        bias: bool = False,
        normalize: bool | None = None,
        return_router_logits: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        bias = check_flag("bias", bias)
        self.activation, self.packed, shapes = check_config(
            in_features, hidden_features, num_experts, top_k, activation, gated, bias
        )
        self.top_k, self.normalize = int(top_k), should_normalize(normalize, top_k)
        self.return_router_logits = check_flag("return_router_logits", return_router_logits)
        self.router = nn.Linear(in_features, num_experts, False, device, dtype)
        self.bias = self.out_bias = None
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise each expert as `nn.Linear` does."""
        for matrices, bias in ((self.up, self.bias), (self.down, self.out_bias)):
            bound = matrices.shape[1] ** -0.5
            nn.init.uniform_(matrices, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(self, input: Tensor) -> Any:
        logits = self.router(input)
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
        # Among equal scores the lowest expert wins, as in JAX. `topk` promises no order for them.
        experts = scores.argsort(dim=-1, descending=True, stable=True)[..., : self.top_k]
        top = scores.gather(-1, experts)
        weights = top.softmax(-1) if self.normalize else scores.softmax(-1).gather(-1, experts)
        y = moe.feed_forward(
            input, experts, weights, self.up, self.down,
            activation=self.activation, packed=self.packed, bias=self.bias, out_bias=self.out_bias,
        )  # fmt: skip
        return (y, logits) if self.return_router_logits else y

    def extra_repr(self) -> str:
        (count, hidden, width), gated = self.down.shape, self.packed is not None
        return f"{width}, {hidden}, {count}, top_k={self.top_k}, {self.activation}, {gated=}"
