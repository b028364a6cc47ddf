"""Recognizing transformers' experts modules."""

from __future__ import annotations

import inspect
from typing import Any

from shared_kernels.base.versions import guard_private_api
from torchact._core.runtime.modules import get_package

with guard_private_api("transformers"):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

_DISPATCHING_FORWARD = "use_experts_implementation.<locals>.wrapper.<locals>.forward"


def is_experts_class(cls: Any) -> bool:
    """Whether the stock `forward` of `cls` dispatches to transformers' own implementations."""
    stock = cls._fusion.stock if "_fusion" in vars(cls) else cls
    forward = inspect.getattr_static(stock, "forward")
    is_stock = get_package(forward) == "transformers"
    if not is_stock or forward.__code__.co_qualname != _DISPATCHING_FORWARD:
        return False
    nonlocals = inspect.getclosurevars(forward).nonlocals
    return nonlocals.get("experts_interface") is ALL_EXPERTS_FUNCTIONS
