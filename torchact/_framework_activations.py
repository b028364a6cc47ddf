"""PyTorch's own activations, as `activation=` recognises them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_kernels.arguments.activation import FRONTENDS, Frontend
from shared_kernels.arguments.activation_spec import parameter_names
from torchact._core.runtime import modules
from torchact.fused import bias_act

_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "celu": (nn.CELU, F.celu, torch.celu),
    "elu": (nn.ELU, F.elu),
    "gelu": (nn.GELU, F.gelu),
    "hardsigmoid": (nn.Hardsigmoid, F.hardsigmoid),
    "hardswish": (nn.Hardswish, F.hardswish),
    "hardtanh": (nn.Hardtanh, nn.ReLU6, F.hardtanh),
    "identity": (nn.Identity,),
    "leaky_relu": (nn.LeakyReLU, F.leaky_relu),
    "log_sigmoid": (nn.LogSigmoid, F.logsigmoid),
    "mish": (nn.Mish, F.mish),
    "relu": (nn.ReLU, F.relu, torch.relu),
    "relu6": (F.relu6,),
    "selu": (nn.SELU, F.selu, torch.selu),
    "sigmoid": (nn.Sigmoid, F.sigmoid, torch.sigmoid),
    "silu": (nn.SiLU, F.silu),
    "softplus": (nn.Softplus, F.softplus),
    "softsign": (nn.Softsign, F.softsign),
    "tanh": (nn.Tanh, F.tanh, torch.tanh),
}
_PAIRS = [(op, name) for name, ops in _FUNCTIONS.items() for op in ops]
modules.snapshot_forwards(*(op for op, _ in _PAIRS if isinstance(op, type)))
_EXTRA_KEYWORDS = {"gelu": ["approximate"], "softplus": ["threshold"]}


def _match_activation(function: Any, keywords: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Return the built-in's name and parameters for PyTorch's `function` with `keywords`, or None.

    A module matches if it is PyTorch's or torchact's subclass of it, unmodified and without hooks.
    """
    is_module, target = isinstance(function, nn.Module), function
    is_modified = is_module and (keywords or not modules.is_unmodified(function))
    if isinstance(function, type) or is_modified:
        return None
    if is_module:
        target = type(function)
        target = target.__base__ if target.__module__ == "torchact.nn.activations" else target
    for op, name in _PAIRS:
        if target is op:
            if is_module:
                settings = parameter_names(name) + _EXTRA_KEYWORDS.get(name, [])
                keywords = {key: getattr(function, key) for key in settings}
            if keywords.get("threshold", 20) < 20:
                return None  # from 20 on, softplus's threshold makes no difference in float32
            return name, {k: v for k, v in keywords.items() if k not in ("inplace", "threshold")}
    return None


# First, because Dynamo refuses to ask whether a tensor is a `jax.Array`.
FRONTENDS.insert(0, Frontend((Tensor, torch.fx.Proxy), bias_act, _match_activation))
