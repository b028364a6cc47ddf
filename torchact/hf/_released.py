"""The function `fusing._blank`, which pickles of release 0.1 name."""

from __future__ import annotations

from typing import Any

from torch import nn

from torchact.hf import fusing
from torchact.hf.rewrite.subclass import derive_class


def _blank(stock: type[nn.Module], recompute: bool) -> Any:
    """Pickles of release 0.1 lack roles, so a module is patched once its children have loaded."""
    switches = ["mlp", "norm", "residual", "rope", "experts", *["recompute"] * recompute]

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        self.__class__ = stock
        self.__setstate__(state)
        self.__class__ = fusing.get_fused_class(stock, fusing.get_roles(self), switches)

    return object.__new__(derive_class(fusing.Fused, stock, {"__setstate__": set_state}))


vars(fusing)["_blank"] = _blank
