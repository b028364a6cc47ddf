"""A mixture-of-experts block."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer, zeros
from jax.typing import DTypeLike

from jaxact._flax.moe import LECUN_NORMAL, run_moe
from shared_kernels.arguments.activation import ActivationLike
from shared_kernels.base.scalars import check_flag
from shared_kernels.composites.feed_forward.module import check_config, should_normalize


class MoE(nnx.Module):
    """A whole mixture-of-experts block: a linear router, and the experts that it chooses among.

    The input and the result have shape `(..., in_features)`. The formula, the parameters and the
    other arguments are as for `jaxact.linen.MoE`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> from flax import nnx
        >>> block = jaxact.nnx.MoE(8, 16, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
        >>> block(jnp.ones((2, 8))).shape
        (2, 8)
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        activation: ActivationLike = "swiglu",
        *,
        gated: bool = False,
        use_bias: bool = False,
        normalize: bool | None = None,
        return_router_logits: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        up_init: Initializer = LECUN_NORMAL,
        down_init: Initializer = LECUN_NORMAL,
        rngs: nnx.Rngs,
    ) -> None:
        use_bias = check_flag("use_bias", use_bias)
        self.activation, self.packed, shapes = check_config(
            in_features, hidden_features, num_experts, top_k, activation, gated, use_bias
        )
        self.top_k = int(top_k)
        self.normalize = should_normalize(normalize, top_k)
        self.dtype = dtype
        self.return_router_logits = check_flag("return_router_logits", return_router_logits)
        dtypes: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}
        self.router = nnx.Linear(in_features, num_experts, use_bias=False, **dtypes, rngs=rngs)
        inits, self.names = {"up": up_init, "down": down_init}, tuple(shapes)
        for name, shape in shapes.items():
            init = inits.get(name, zeros)
            setattr(self, name, nnx.Param(init(rngs.params(), shape, param_dtype)))

    def __call__(self, inputs: Array) -> Any:
        logits = self.router(inputs)
        parameters = {name: getattr(self, name)[...] for name in self.names}
        y = run_moe(
            inputs, logits, parameters, self.top_k, self.normalize, self.dtype,
            activation=self.activation, packed=self.packed,
        )  # fmt: skip
        return (y, logits) if self.return_router_logits else y
