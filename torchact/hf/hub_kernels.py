"""Keeping the default Hub kernels of transformers off the layers that the patch fuses.

`from_pretrained` sets `forward` on norms, activations and rotary functions, and `train()` and
`eval()` do so again. All three follow the model's `kernel_config`, which the patch extends with an
empty entry for each layer name that it takes over. The entries that the user chose stay.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Collection, Iterable
from typing import Any

import transformers
from torch import nn

from shared_kernels.base.versions import guard_private_api
from torchact.hf.rewrite.guards import get_hub_functions

_USER_CONFIG = "_torchact_user_config"
"""The attribute of an extended `kernel_config` that holds the one it was made from, or None."""


def disable_defaults(model: nn.Module, layers: Iterable[nn.Module]) -> None:
    """Disable the default Hub kernels of `model` for the layer names of `layers`, and no others."""
    layers = [each for layer in layers for each in (layer, *get_hub_functions(layer))]
    layer_names = {getattr(type(layer), "kernel_layer_name", "") for layer in layers} - {""}
    for owner in model.modules():
        if isinstance(owner, transformers.PreTrainedModel) and getattr(owner, "kernels_mode", None):
            config = getattr(owner.kernel_config, _USER_CONFIG, owner.kernel_config)
            config = _extend_config(config, layer_names) if layer_names else config
            if config is not owner.kernel_config:
                owner.kernel_config = config
                _apply_config(owner)


def _extend_config(user_config: Any, layer_names: Collection[str]) -> Any:
    config = copy.copy(user_config) or transformers.KernelConfig()
    no_kernels: Any = {name: {"cuda": {}, "cpu": {}} for name in layer_names}
    config.kernel_mapping = no_kernels | config.kernel_mapping
    setattr(config, _USER_CONFIG, user_config)
    return config


def _apply_config(model: Any) -> None:
    """Apply `model.kernel_config`, which would also drop any `forward` that the user has set."""
    with guard_private_api("transformers"):
        import kernels  # transformers has imported it, since the model uses it

        loaded = vars(inspect.getmodule(kernels.LayerRepository))["_CACHED_LAYER"].values()
    hub_forwards = {layer.forward for layer in loaded}
    user_forwards = {
        layer: forward
        for module in model.modules()
        for layer in (module, *get_hub_functions(module))
        if (forward := vars(layer).get("forward"))
        and getattr(forward, "__func__", None) not in (*hub_forwards, type(layer).forward)
    }
    model.set_use_kernels(True)
    for layer, forward in user_forwards.items():
        vars(layer)["forward"] = forward
