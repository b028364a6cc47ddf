"""Which of torchact's activations a module or function computes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations as hf_activations

import torchact.nn
from shared_kernels.arguments.activation import Activation
from shared_kernels.arguments.activation_spec import parameter_names
from shared_kernels.arguments.learnable import XIELU
from torchact._core.runtime.modules import CodeSnapshot, snapshot_forwards
from torchact.hf.rewrite.guards import can_skip_call, is_method_unchanged, is_plain_parameter

type ActivationSpec = tuple[Activation, dict[str, Tensor] | None]
"""The `activation=` and `params=` of a fused call."""


def _get_hf_classes(*names: str) -> list[Any]:
    """The activation classes among `names` that the installed transformers has."""
    return [getattr(hf_activations, name) for name in names if hasattr(hf_activations, name)]


_IMPLEMENTATIONS: dict[str, list[Any]] = {
    "elu": [F.elu],
    "gelu": [F.gelu],
    "gelu_tanh": _get_hf_classes("FastGELUActivation", "NewGELUActivation"),
    "hardsigmoid": [nn.Hardsigmoid],
    "hardswish": [nn.Hardswish, F.hardswish],
    "laplace": _get_hf_classes("LaplaceActivation"),
    "log_sigmoid": [nn.LogSigmoid],
    "mish": [nn.Mish, F.mish],
    "quick_gelu": _get_hf_classes("QuickGELUActivation"),
    "relu": [nn.ReLU, F.relu],
    "relu6": [F.relu6],
    "selu": [nn.SELU, F.selu],
    "sigmoid": [nn.Sigmoid],
    "silu": [*_get_hf_classes("SiLUActivation"), nn.SiLU, F.silu],
    "softsign": [nn.Softsign],
    "sqrt_softplus": _get_hf_classes("SqrtSoftplusActivation"),
    "squared_relu": _get_hf_classes("ReLUSquaredActivation"),
    "tanh": [nn.Tanh],
}
_FIXED_SPECS: dict[Any, ActivationSpec] = {
    cls: (Activation(name), None)
    for name, implementations in _IMPLEMENTATIONS.items()
    for cls in implementations
}
_GELUS = {"none": _FIXED_SPECS[F.gelu], "tanh": (Activation("gelu_tanh"), None)}
_GELU_10 = Activation("gelu_10"), None
_LEAKY_RELU = Activation("leaky_relu")
_XIELU_CLASS = getattr(hf_activations, "XIELUActivation", None)
_XIELU_CODE = CodeSnapshot(getattr(_XIELU_CLASS, "_xielu_python", None))
_METHOD_SPECS = {
    getattr(cls, method, None): spec
    for name, method, spec in (
        ("GELUActivation", "_gelu_python", _GELUS["none"]),
        ("GELUTanh", "_gelu_tanh_python", _GELUS["tanh"]),
    )
    for cls in _get_hf_classes(name)
}


def _match_act_attribute(module: Any) -> ActivationSpec | None:
    """Match a `module` that calls `module.act`, a PyTorch function or its own method."""
    act = getattr(module, "act", None)
    if isinstance(act, partial):
        is_gelu = act.func is F.gelu and not act.args and len(act.keywords) == 1
        return _GELUS.get(act.keywords.get("approximate", "")) if is_gelu else None
    if isinstance(act, MethodType):
        return _METHOD_SPECS.get(act.__func__)
    return None if isinstance(act, nn.Module) else match_activation(act)


def _match_accurate_gelu(module: Any) -> ActivationSpec | None:
    is_default = getattr(module, "precomputed_constant", None) == math.sqrt(2 / math.pi)
    return _GELUS["tanh"] if is_default else None


def _match_clipped_gelu(module: Any) -> ActivationSpec | None:
    return _GELU_10 if module.min <= -1 and module.max == 10 else None


def _match_parameters(name: str, module: Any) -> ActivationSpec | None:
    """Match a `module` whose attributes are named like the parameters of the activation `name`."""
    try:
        values = {key: getattr(module, key) for key in parameter_names(name)}
        return Activation(name, **values), None
    except (TypeError, ValueError):  # such as an infinite bound
        return None


def _match_softplus(module: Any) -> ActivationSpec | None:
    # From a threshold of 20 on, the linear tail equals softplus in float32.
    return _match_parameters("softplus", module) if module.threshold >= 20 else None


def _match_prelu(module: Any) -> ActivationSpec | None:
    # Several slopes run along axis 1, which need not be the last.
    slope = module.weight
    is_shared = is_plain_parameter(slope) and slope.shape == (1,)
    return (_LEAKY_RELU, {"negative_slope": slope}) if is_shared else None


def _match_xielu(module: Any) -> ActivationSpec | None:
    if not (_XIELU_CODE.function and is_method_unchanged(module, "_xielu_python", _XIELU_CODE)):
        return None
    if getattr(module, "_xielu_cuda_obj", True) is not None:
        return None
    params = {name: getattr(module, name) for name in ("alpha_p", "alpha_n", "beta", "eps")}
    are_scalars = all(is_plain_parameter(t) and t.shape in ((), (1,)) for t in params.values())
    return (XIELU, params) if are_scalars else None


_MATCHERS: dict[Any, Callable[[Any], ActivationSpec | None]] = {
    nn.CELU: partial(_match_parameters, "celu"),
    nn.ELU: partial(_match_parameters, "elu"),
    nn.GELU: lambda module: _GELUS.get(module.approximate),
    nn.Hardtanh: partial(_match_parameters, "hardtanh"),
    nn.LeakyReLU: partial(_match_parameters, "leaky_relu"),
    nn.PReLU: _match_prelu,
    nn.ReLU6: partial(_match_parameters, "hardtanh"),
    nn.Softplus: _match_softplus,
    **dict.fromkeys(_get_hf_classes("AccurateGELUActivation"), _match_accurate_gelu),
    **dict.fromkeys(_get_hf_classes("ClippedGELUActivation"), _match_clipped_gelu),
    **dict.fromkeys(
        _get_hf_classes("GELUActivation", "GELUTanh", "MishActivation"), _match_act_attribute
    ),
    **dict.fromkeys(_get_hf_classes("XIELUActivation"), _match_xielu),
}

# The modules of torchact.nn compute what their base classes do.
_BASES = {cls: cls.__base__ for cls in vars(torchact.nn).values() if isinstance(cls, type)}
_FIXED_SPECS |= {cls: _FIXED_SPECS[base] for cls, base in _BASES.items() if base in _FIXED_SPECS}
_MATCHERS |= {cls: _MATCHERS[base] for cls, base in _BASES.items() if base in _MATCHERS}

snapshot_forwards(*(cls for cls in (*_FIXED_SPECS, *_MATCHERS) if isinstance(cls, type)))


def match_activation(child: Any) -> ActivationSpec | None:
    """The activation that the module or function `child` computes out of place, or None."""
    if not isinstance(child, nn.Module):
        return _FIXED_SPECS.get(child) if inspect.isroutine(child) else None
    if child.__dict__.get("inplace"):
        return None
    cls = type(child)
    if (spec := _FIXED_SPECS.get(cls)) is not None:
        return spec
    matcher = _MATCHERS.get(cls)
    return None if matcher is None else matcher(child)


def get_skippable_activation(child: Any, x: Tensor) -> ActivationSpec | None:
    """`match_activation`, if the call `child(x)` may be skipped."""
    spec = match_activation(child)
    return (
        spec
        if spec is None or not isinstance(child, nn.Module) or can_skip_call(child, x)
        else None
    )
