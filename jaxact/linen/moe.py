"""A mixture-of-experts block."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.nn.initializers import Initializer, zeros
from jax.typing import DTypeLike

from jaxact._flax.moe import LECUN_NORMAL, run_moe
from shared_kernels.arguments.activation import ActivationLike
from shared_kernels.base.scalars import check_flag
from shared_kernels.composites.feed_forward.module import check_config, should_normalize


class MoE(nn.Module):
    """A whole mixture-of-experts block: a linear router, and the experts that it chooses among.

        scores = router(x)
        experts = the indices of the top_k highest scores
        weights = softmax(scores)[experts]
        y = moe.feed_forward(x, experts, weights, up, down, ...)

    The input and the result have shape `(..., D)`. The softmax is computed in at least float32, and
    among equal scores the lowest expert wins. The block adds no loss that balances the experts'
    load; compute the one that you want from the scores.

    The parameters are the linear layer `router`, which has no bias, and `up`, `down` and optionally
    `bias` and `out_bias`, in the shapes that `moe.feed_forward` takes. A gated `up` holds the gates
    in its first N columns.

    Args:
        hidden_features: N, the hidden width of each expert.
        num_experts: E, the number of experts.
        top_k: How many experts each token goes to, from 1 to E.
        activation: Anything that `Activation` lists, or a gated name such as `"swiglu"`, which also
            makes the experts gated. Other callables and learnable modules are refused.
        gated: Whether the experts are gated, with `activation` applied to the gate.
        use_bias: Whether the experts have biases, which start at 0.
        normalize: Whether each token's weights are scaled to add up to 1. By default they are,
            unless `top_k` is 1, where that would leave the router without a gradient.
        return_router_logits: If True, a call returns `(y, scores)`, with scores of shape
            `(..., E)`.
        up_init, down_init: The initializers of `up` and `down`. One that scales by the number of
            inputs needs `batch_axis=0`, or it counts the experts among them.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> block = jaxact.linen.MoE(16, num_experts=4, top_k=2)
        >>> y, variables = block.init_with_output(jax.random.key(0), jnp.ones((2, 8)))
        >>> y.shape, variables["params"]["up"].shape
        ((2, 8), (4, 8, 32))
    """

    hidden_features: int
    num_experts: int
    top_k: int
    activation: ActivationLike = "swiglu"
    _: dataclasses.KW_ONLY
    gated: bool = False
    use_bias: bool = False
    normalize: bool | None = None
    return_router_logits: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    up_init: Initializer = LECUN_NORMAL
    down_init: Initializer = LECUN_NORMAL

    @nn.compact
    def __call__(self, inputs: Array) -> Any:
        activation, packed, shapes = check_config(
            inputs.shape[-1], self.hidden_features, self.num_experts, self.top_k,
            self.activation, self.gated, check_flag("use_bias", self.use_bias),
        )  # fmt: skip
        inits = {"up": self.up_init, "down": self.down_init}
        parameters = {
            name: self.param(name, inits.get(name, zeros), shape, self.param_dtype)
            for name, shape in shapes.items()
        }
        router = nn.Dense(self.num_experts, False, self.dtype, self.param_dtype, name="router")
        logits = router(inputs)
        normalize = should_normalize(self.normalize, self.top_k)
        y = run_moe(
            inputs, logits, parameters, self.top_k, normalize, self.dtype,
            activation=activation, packed=packed,
        )  # fmt: skip
        return (y, logits) if check_flag("return_router_logits", self.return_router_logits) else y
