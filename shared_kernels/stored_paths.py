"""The modules that pickles and `torch.fx` graphs name, and that the source no longer has.

Importing `shared_kernels` registers a stub for each in `sys.modules`. A stub imports the current
module only when one of its names is read, so an optional dependency stays optional.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

STORED_PATHS = {
    "jaxact.rotary.rms_norm_rope": "jaxact.rotation:rms_norm_rope",
    "jaxact.rotary.rope": "jaxact.rotation:rope",
    "shared_kernels.family.Call": "shared_kernels.base.family:Call",
    "shared_kernels.formula.activation": "shared_kernels.arguments.formula:activation",
    "shared_kernels.names.Activation": "shared_kernels.arguments.activation:Activation",
    "shared_kernels.names.Formula": "shared_kernels.arguments.activation:Formula",
    "shared_kernels.names.is_gated": "shared_kernels.arguments.activation:is_gated",
    "torchact.hf.loss.FusedLoss": "torchact.hf.transforms.loss:FusedLoss",
    "torchact.rotary.rms_norm_rope": "torchact.rotation:rms_norm_rope",
    "torchact.rotary.rope": "torchact.rotation:rope",
}
"""From a stored `module.name` to the current `module:name`. A stub hides a file of its name."""


class _StoredModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (path := STORED_PATHS.get(f"{self.__name__}.{name}")) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        value = pkgutil.resolve_name(path)
        if self.__name__ in ("jaxact.rotary", "torchact.rotary"):
            value = _infer_rotary_dim(value, self.__name__)
        return vars(self).setdefault(name, value)


def _infer_rotary_dim(function: Callable[..., Any], module: str) -> Callable[..., Any]:
    """Wrap `function` as release 0.2 had it in `module`: `rotary_dim` is the width of `cos`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call_with_rotary_dim(*args: Any, **kwargs: Any) -> Any:
        cos = signature.bind(*args, **kwargs).arguments["cos"]
        return function(*args, **{"rotary_dim": cos.shape[-1], **kwargs})

    call_with_rotary_dim.__module__ = module
    return call_with_rotary_dim


for _module in {path.rpartition(".")[0] for path in STORED_PATHS}:
    sys.modules[_module] = _StoredModule(_module)
