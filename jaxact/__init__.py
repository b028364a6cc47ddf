"""Fused activations, dropout, norms and rotary embedding for JAX, with the bits of `torchact`."""

import importlib
import sys
from types import ModuleType

from jaxact import _released as _released
from jaxact import _stock as _stock
from jaxact import moe as moe
from jaxact.activations import (
    celu,
    elu,
    gelu,
    gelu_10,
    gelu_tanh,
    hardsigmoid,
    hardswish,
    hardtanh,
    laplace,
    leaky_relu,
    log_sigmoid,
    mish,
    quick_gelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    smelu,
    snake,
    softplus,
    softsign,
    sqrt_softplus,
    squared_relu,
    star_relu,
    swish,
    tanh,
    xielu,
)
from jaxact.backends import backend, portable
from jaxact.fused import (
    bias_act,
    bias_act_dropout,
    bias_dropout,
    bias_dropout_add,
    bias_gelu,
    dropout,
    dropout_mask,
)
from jaxact.gating import bilinear, gated, geglu, glu, reglu, swiglu
from jaxact.keys import fold_in
from jaxact.lookup import get_activation
from jaxact.losses import LogProbs, cross_entropy, linear_cross_entropy, linear_log_probs
from jaxact.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxact.projection import act_linear
from jaxact.rotation import rms_norm_rope, rope
from shared_kernels import __version__ as __version__
from shared_kernels import formula as formula
from shared_kernels.names import Activation, is_gated

__all__ = [
    "Activation",
    "LogProbs",
    "act_linear",
    "add_layer_norm",
    "add_rms_norm",
    "backend",
    "bias_act",
    "bias_act_dropout",
    "bias_dropout",
    "bias_dropout_add",
    "bias_gelu",
    "bilinear",
    "celu",
    "cross_entropy",
    "dropout",
    "dropout_mask",
    "elu",
    "fold_in",
    "gated",
    "geglu",
    "gelu",
    "gelu_10",
    "gelu_tanh",
    "get_activation",
    "glu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "is_gated",
    "laplace",
    "layer_norm",
    "leaky_relu",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_sigmoid",
    "mish",
    "portable",
    "quick_gelu",
    "reglu",
    "relu",
    "relu6",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "selu",
    "sigmoid",
    "silu",
    "smelu",
    "snake",
    "softplus",
    "softsign",
    "sqrt_softplus",
    "squared_relu",
    "star_relu",
    "swiglu",
    "swish",
    "tanh",
    "xielu",
]

sys.modules[f"{__name__}.formula"] = formula  # for `from jaxact.formula import where`


def __getattr__(name: str) -> ModuleType:
    """Import Flax, which is optional, only for those who use it."""
    if name in ("linen", "nnx"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
