"""Building the class that a patched module gets, and pickling it."""

from __future__ import annotations

import ast
import contextlib
import copyreg
import inspect
import weakref
from types import FunctionType
from typing import Any, ClassVar

from torch import nn

from torchact._core.runtime.modules import CodeSnapshot
from torchact.hf.analysis.source import UnreadableError
from torchact.hf.rewrite.guards import guard_method
from torchact.hf.rewrite.rewriter import Rewriter
from torchact.hf.rewrite.subclass import derive_class
from torchact.hf.rewrite.transform import Fusion, Roles
from torchact.hf.rewrite.wrapping import wrap_forward
from torchact.hf.transforms import TRANSFORMS


class Fused(nn.Module):
    """Mixed into the class of a patched module, which keeps its name, state and hooks.

    Unlike a `forward` set on the instance, a class survives `deepcopy` and `DataParallel`.
    """

    _fusion: ClassVar[Fusion]

    @classmethod
    def _reduce_class(cls) -> Any:
        """How pickle stores the class, whose name would lead to the stock class."""
        if "_fusion" not in vars(cls):
            return cls.__qualname__
        return get_fused_class, (cls._fusion.stock, cls._fusion.roles, sorted(cls._fusion.switches))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The default result without the class, which cloudpickle and dill store by value."""
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        if "_fusion" not in vars(type(self)) or isinstance(reduced, str):
            return reduced
        constructor, arguments, *state = reduced
        if constructor is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _patched, self._reduce_class()[1], *state
        # A class with its own `__reduce__` is rebuilt by that, as stock.
        parts = [self._fusion.stock if x is type(self) else x for x in (constructor, *arguments)]
        return parts[0], tuple(parts[1:]), *state


_FUSIONS: weakref.WeakValueDictionary[Any, Fusion] = weakref.WeakValueDictionary()
"""The cache of `get_fusion`. No key refers to a class, so an entry dies with its last module."""


def get_roles(module: nn.Module) -> Roles:
    """The roles of the attributes of `module`. Hooks can change, so only guards check those."""
    attributes = sorted({**vars(module), **module._modules}.items())
    return tuple((name, role) for name, child in attributes if (role := _get_role(child)))


def _get_role(child: Any) -> str | None:
    if role := next(filter(None, (transform.get_role(child) for transform in TRANSFORMS)), None):
        return role
    is_fused = isinstance(child, Fused) and child._fusion.stock.__call__ is nn.Module.__call__
    return child._fusion.role if is_fused else None


def _match_class(stock: type[nn.Module], roles: Roles, switches: frozenset[str]) -> Fusion:
    """Let the transforms named in `switches` match `stock`, whose children have `roles`."""
    transforms = [transform for transform in TRANSFORMS if transform.name in switches]
    fusion = Fusion(stock, roles, switches, transforms, CodeSnapshot(stock.forward), stock)
    reason = None
    for transform in transforms:
        try:
            transform.match_class(fusion)
        except UnreadableError as error:  # a later transform may need no source
            reason = str(error)
        if fusion.methods:
            return fusion
    try:
        nodes = ast.walk(fusion.parse_method().tree)
    except UnreadableError as error:
        reason = str(error)
    if reason:
        fusion.unreadable_reason = reason
        return fusion
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)} - {*dir(nn.Module)}
    helpers = [name for name in sorted(names) if inspect.isfunction(getattr(stock, name, None))]
    for name in (*helpers, "forward"):
        with contextlib.suppress(UnreadableError):
            rewriter = Rewriter(fusion.parse_method(name), fusion)
            if method := rewriter.rewrite_method():
                fusion.methods[name], fusion.is_rewritten = method, True
                fusion.kinds |= rewriter.kinds
                fusion.child_kinds |= rewriter.child_kinds
                fusion.listing.insert(0, rewriter.source.tree)
    if fusion.methods or fusion.role:
        fusion.methods.setdefault("forward", stock.forward)
    return fusion


def get_fusion(stock: type[nn.Module], roles: Roles, switches: frozenset[str]) -> Fusion:
    """The `Fusion` of `stock`, with its `fused_class`. Cached until the stock code changes."""
    key = id(stock), roles, switches, _hash_code(stock)
    fusion = _FUSIONS.get(key)
    if fusion is None or not fusion.stock_forward.matches(stock.forward):
        fusion = _FUSIONS[key] = _match_class(stock, roles, switches)
        fusion.methods = {n: guard_method(stock, n, fused) for n, fused in fusion.methods.items()}
        attributes = {**_add_wrappers(fusion), "_fusion": fusion}
        if fusion.methods:
            fusion.fused_class = derive_class(Fused, stock, {**fusion.methods, **attributes})
    return fusion


def _add_wrappers(fusion: Fusion) -> dict[str, Any]:
    """Put each transform's wrapper around the `forward` of `fusion`, the last one outermost.

    Returns the class attributes that those wrappers need.
    """
    attributes: dict[str, Any] = {}
    for transform in fusion.transforms:
        if wrapper := transform.get_wrapper(fusion.stock):
            fusion.methods["forward"] = wrap_forward(fusion, wrapper)
            fusion.kinds.add(transform.name)
            fusion.wrapper_kinds.add(transform.name)
            fusion.role = None  # a parent that fused this module's last steps would skip `wrapper`
            attributes |= transform.wrapper_attributes
    return attributes


def get_fused_class(stock: type[nn.Module], roles: Roles, switches: list[str]) -> type[nn.Module]:
    """The patched subclass of `stock`. Pickles name this function, so loading matches again."""
    return get_fusion(stock, roles, frozenset(switches)).fused_class


def _hash_code(stock: type[nn.Module]) -> int:
    """A hash of the methods of `stock` and of the functions in its file."""
    scopes = [vars(base) for base in stock.__mro__ if base not in nn.Module.__mro__]
    scopes.append(getattr(inspect.unwrap(stock.forward), "__globals__", {}))  # type: ignore[arg-type]
    functions = [v for scope in scopes for v in scope.values() if isinstance(v, FunctionType)]
    return hash(tuple((id(f), getattr(inspect.unwrap(f), "__code__", None)) for f in functions))


def _patched(stock: type[nn.Module], roles: Roles, switches: list[str]) -> nn.Module:
    """An empty instance of `get_fused_class`. Pickled modules name this function."""
    return object.__new__(get_fused_class(stock, roles, switches))
