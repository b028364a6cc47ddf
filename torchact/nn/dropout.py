"""Dropout as a module, and as a part of others."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from shared_kernels.base import scalars
from shared_kernels.base.scalars import check_probability
from torchact import fused
from torchact._core.interop import fx
from torchact._core.interop.jagged import is_strided_nested
from torchact._core.runtime import modules
from torchact.keys import Key


class Dropout(nn.Dropout):
    """A `torch.nn.Dropout` that runs `dropout`, and so stores no mask.

    In training mode, it sets each element to 0 with probability `p` and multiplies the others by
    `1 / (1 - p)`. `broadcast_dims` and the `key` of a call are as for `bias_act_dropout`.

    Example:
        >>> import torch, torchact
        >>> drop = torchact.nn.Dropout(0.5)
        >>> drop(torch.ones(6), key=7)
        tensor([0., 2., 2., 0., 2., 0.])
        >>> drop.eval()(torch.ones(6))
        tensor([1., 1., 1., 1., 1., 1.])
    """

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, broadcast_dims: Sequence[int] = ()
    ) -> None:
        super().__init__(check_probability(p), inplace)
        self.broadcast_dims = scalars.check_broadcast_dims(broadcast_dims)

    def forward(self, input: Tensor, *, key: Key | None = None) -> Any:
        if isinstance(input, Proxy) and fx.can_be_leaf(self, input):
            return fx.record_module(self, input, key=key)
        if is_strided_nested(input) and not (self.training and self.p):
            return input
        y = fused.dropout(input, self.p, self.training, key=key, broadcast_dims=self.broadcast_dims)
        return input.copy_(y) if self.inplace and y is not input else y


modules.snapshot_forwards(Dropout, nn.Dropout)


class DropoutParent(nn.Module):
    """A module whose dropout is its child `dropout`, so that a search by module type finds it.

    The child is fused into the parent's kernel, unless it has hooks or has been replaced.
    """

    @property
    def p(self) -> float:
        return getattr(self._modules.get("dropout"), "p", 0.0)

    @p.setter
    def p(self, p: float) -> None:
        self._configure_dropout(check_probability(p), self.broadcast_dims)

    @property
    def broadcast_dims(self) -> tuple[int, ...]:
        return getattr(self._modules.get("dropout"), "broadcast_dims", ())

    @broadcast_dims.setter
    def broadcast_dims(self, broadcast_dims: Sequence[int]) -> None:
        self._configure_dropout(self.p, scalars.check_broadcast_dims(broadcast_dims))

    def _configure_dropout(self, p: float, broadcast_dims: tuple[int, ...]) -> None:
        child = self._modules.get("dropout")
        if isinstance(child, Dropout):
            child.p, child.broadcast_dims = p, broadcast_dims
        elif (p, broadcast_dims) != (self.p, self.broadcast_dims):
            self.dropout: nn.Module = Dropout(p, broadcast_dims=broadcast_dims).train(self.training)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "training" and (child := self._modules.get("dropout")) is not None:
            child.training = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "p" in state:  # pickled before there was a child
            p, broadcast_dims = vars(self).pop("p"), vars(self).pop("broadcast_dims")
            if p or broadcast_dims or not isinstance(self, nn.LayerNorm | nn.RMSNorm):
                self.dropout = Dropout(p, broadcast_dims=broadcast_dims).train(self.training)


def fused_options(child: Any, x: Tensor, key: Key | None) -> dict[str, Any] | None:
    """Return the dropout keywords that replace calling `child` on `x`, or None if it must be run.

    It is called under `torch.fx` too, which would otherwise record `training` as a constant.
    """
    if child is None:
        return {}
    is_dropout = type(child) is Dropout or type(child) is nn.Dropout
    if not is_dropout or not isinstance(x, Tensor) or not modules.can_skip_call(child, x):
        return None
    dims = child.broadcast_dims if type(child) is Dropout else ()
    return {"p": child.p, "training": child.training, "key": key, "broadcast_dims": dims}


def call_child(child: Any, x: Tensor, key: Key | None) -> Any:
    """Return `child(x)` for any dropout module, passing `key` if it is torchact's `Dropout`."""
    if isinstance(child, Dropout):
        return child(x, key=key)
    has_key = key is not None and not isinstance(key, Proxy)
    if has_key and child.training and not isinstance(child, nn.Identity):
        raise ValueError(
            f"key was given, but dropout is {type(child).__name__}, which takes none; "
            "use torchact.nn.Dropout there"
        )
    return child(x)
