"""Subclassing a module's class without running its registration hooks."""

from __future__ import annotations

import abc
import copyreg
import functools
from typing import Any


def derive_class(mixin: type, stock: type, members: dict[str, Any]) -> Any:
    """A subclass of `mixin` and `stock` with `members`, and with the name of `stock`.

    A metaclass or an `__init_subclass__` may keep a registry, in which the new class would replace
    `stock`. So it gets that base only after it has been created. The hook of transformers'
    layers does run, since it wraps `forward` in gradient checkpointing.
    """
    hooked_bases = [
        base
        for base in stock.__mro__[1:]
        if base.__module__ == "transformers.modeling_layers" and "__init_subclass__" in vars(base)
    ]
    metadata = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    constructor: Any = abc.ABCMeta.__new__ if isinstance(stock, abc.ABCMeta) else type.__new__
    derived = constructor(
        _get_metaclass(type(stock)), stock.__name__, (mixin, *hooked_bases), {**metadata, **members}
    )
    derived.__bases__ = mixin, stock
    return derived


@functools.cache
def _get_metaclass(base: type) -> type:
    """A subclass of `base` whose classes say how they are pickled, in `_reduce_class`."""
    if vars(base).get("__module__") == __name__:
        return base
    metaclass = type(base.__name__, (base,), {})
    copyreg.pickle(metaclass, lambda cls: cls._reduce_class())
    return metaclass
