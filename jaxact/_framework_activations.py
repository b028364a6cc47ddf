"""JAX's own activations, which are Flax's too, as `activation=` recognises them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn

from jaxact.fused import bias_act
from shared_kernels.arguments.activation import FRONTENDS, Frontend

_FUNCTIONS: dict[str, Any] = {
    "celu": nn.celu,
    "elu": nn.elu,
    "gelu": nn.gelu,
    "hardsigmoid": nn.hard_sigmoid,
    "hardswish": nn.hard_swish,
    "hardtanh": nn.hard_tanh,
    "identity": nn.identity,
    "leaky_relu": nn.leaky_relu,
    "log_sigmoid": nn.log_sigmoid,
    "mish": nn.mish,
    "relu": nn.relu,
    "relu6": nn.relu6,
    "selu": nn.selu,
    "sigmoid": nn.sigmoid,
    "silu": nn.silu,
    "softplus": nn.softplus,
    "softsign": nn.soft_sign,
    "tanh": jnp.tanh,
}


def _match_activation(function: Any, keywords: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    for name, candidate in _FUNCTIONS.items():
        if function is candidate:
            return name, {"approximate": True, **keywords} if name == "gelu" else keywords
    return None


FRONTENDS.append(Frontend((jax.Array, np.ndarray), bias_act, _match_activation))
