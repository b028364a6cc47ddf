"""Noticing any change to the Python state of a layer, in tens of microseconds."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchact._core.compat import hooks
from torchact.hf.rewrite.recorders import get_recorder_settings
from torchact.hf.rewrite.transform import Fusion

_CACHES = "_torchact_caches"
_MAX_OBJECT_DEPTH = 2
"""How many levels of plain objects, such as configurations, are followed from a module."""


class _Caches(dict[type, Any]):
    """What transforms remember about one module. A copy or a pickle of the module has none."""

    def __reduce__(self) -> Any:
        return type(None), ()


def get_cache[T](module: nn.Module, cls: type[T]) -> T:
    """The instance of `cls` that lives as long as `module` is patched."""
    if (caches := vars(module).get(_CACHES)) is None:
        caches = vars(module)[_CACHES] = _Caches()
    if cls not in caches:
        caches[cls] = cls()
    return caches[cls]  # type: ignore[no-any-return]


def delete_caches(module: nn.Module) -> None:
    """Delete all that `get_cache` has created for `module`."""
    vars(module).pop(_CACHES, None)


class _Identity:
    """Equals only the array `value` itself, whose own `==` would compare elements."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


class LayerSnapshot:
    """The attributes of the modules in a layer, and the code and the globals of their `forward`.

    It pairs every container with a shallow copy, so that `matches` is a few comparisons of lists,
    which run in C. The values in tensors, and the hooks of the layer itself, are not part of it.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        """Parameters, buffers and any other tensors that the modules refer to."""
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._empty_containers: list[Any] = []
        """Nine in ten are empty, since each module has a dictionary for each kind of hook."""
        self._switches: list[Any] = []
        self._visited = {id(layer)}
        self._attributes = {k: self._visit(v, 0) for k, v in _get_attributes(layer).items()}

        children = [module for module in layer.modules() if module is not layer]
        self._classes = [*map(type, children)]
        self._children = children
        bindings = [*_find_code_bindings({type(layer), *self._classes})]
        self._namespaces, self._names = [b[0] for b in bindings], [b[1] for b in bindings]
        self._values = [self._visit(namespace[name], 1) for namespace, name in bindings]
        self.control_flow = (*self._classes, *self._switches)
        """What may select code: classes, functions, strings, and which numbers are zero."""

        settings = [get_recorder_settings(h) for m in children for h in hooks.forward_hooks(m)]
        self.recorded_keys = {each["key"] for each in settings if each}
        """The outputs of modules in the layer that transformers can record."""
        self._has_hooks = None in settings or any(
            hooks.has_hooks(child, forward=False) or hooks.has_override(child, "forward")
            or hooks.is_compiled(child)
            for child in children
        )  # fmt: skip
        self._had_global_hooks = hooks.has_global_hooks()

    def _visit(self, value: Any, depth: int) -> Any:
        """Watch the containers in `value`, and return what stands for `value` in a copy."""
        if value is None or isinstance(value, (int, float, str, FunctionType)):
            self._switches.append(bool(value) if isinstance(value, (int, float)) else value)
            return value
        is_new = id(value) not in self._visited
        self._visited.add(id(value))
        if isinstance(value, (Tensor, np.ndarray)):
            self.tensors += [value] if is_new and isinstance(value, Tensor) else []
            return _Identity(value)
        if isinstance(value, tuple):
            return tuple([self._visit(item, depth) for item in value])
        if not is_new or isinstance(value, (type, ModuleType, Fusion)):
            return value
        if isinstance(value, dict):
            self._watch(value, {key: self._visit(item, depth) for key, item in value.items()})
        elif isinstance(value, list):
            self._watch(value, [self._visit(item, depth) for item in value])
        elif isinstance(value, set):
            self._watch(value, set(value))
        elif isinstance(value, nn.Module):
            self._visit(vars(value), depth)
        elif depth < _MAX_OBJECT_DEPTH and hasattr(value, "__dict__"):
            self._visit(vars(value), depth + 1)
        return value

    def _watch(self, container: Any, copy: Any) -> None:
        if copy:
            self._containers.append(container)
            self._copies.append(copy)
        else:
            self._empty_containers.append(container)

    def matches(self, layer: nn.Module) -> bool:
        """Whether `layer`, of which this is a snapshot, is unchanged."""
        try:
            return (
                not any(self._empty_containers)
                and self._copies == self._containers
                and self._attributes == _get_attributes(layer)
                and self._classes == [*map(type, self._children)]
                and self._values == [*map(operator.getitem, self._namespaces, self._names)]
                and self._had_global_hooks == hooks.has_global_hooks()
            )
        except (KeyError, RuntimeError, ValueError):  # a name is gone, or has become an array
            return False

    def has_hooks(self) -> bool:
        """Whether a module in the layer is compiled, or has a hook other than a recorder."""
        return self._has_hooks


class _SnapshotCache:
    snapshot: LayerSnapshot | None = None


def refresh_snapshot(layer: nn.Module) -> LayerSnapshot:
    """The snapshot of `layer`. It is a new object if and only if `layer` has changed."""
    cache = get_cache(layer, _SnapshotCache)
    if cache.snapshot is None or not cache.snapshot.matches(layer):
        cache.snapshot = LayerSnapshot(layer)
    return cache.snapshot


def _get_attributes(layer: nn.Module) -> dict[str, Any]:
    """The attributes of `layer`, without its hooks and caches."""
    return {k: v for k, v in vars(layer).items() if k != _CACHES and "_hooks" not in k}


def _find_code_bindings(classes: set[type]) -> Iterator[tuple[Any, str]]:
    """The namespace and name of each attribute of `classes`, and each global of a `forward`."""
    bases = {base for cls in classes for base in cls.__mro__} - {*nn.Module.__mro__}
    for base in sorted(bases, key=id):
        namespace = vars(base)
        yield from ((namespace, name) for name in namespace if not name.startswith("__"))
        forward = inspect.unwrap(namespace["forward"]) if "forward" in namespace else None
        if isinstance(forward, FunctionType):
            scope = forward.__globals__
            yield from ((scope, name) for name in forward.__code__.co_names if name in scope)
