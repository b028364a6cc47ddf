"""Finding the modules whose input a model overwrites after it has called them."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from types import FunctionType

from torch import nn

from torchact.hf.analysis import aliasing

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

_MethodCall = tuple[nn.Module, str, frozenset[str]]
"""A module, a method name, and the parameters, or "return", that the caller then overwrites."""


def find_modules_with_overwritten_input(model: nn.Module) -> set[nn.Module]:
    """The modules in `model` with an argument that may be overwritten after their call."""
    seen: set[_MethodCall] = set()
    pending: list[_MethodCall] = [(module, "forward", frozenset()) for module in model.modules()]
    while pending:
        if (call := pending.pop()) not in seen:
            seen.add(call)
            pending += _find_calls(*call)
    return {module for module, _, mutated_by_caller in seen if mutated_by_caller - {"return"}}


def _find_calls(
    module: nn.Module, method: str, mutated_by_caller: frozenset[str]
) -> Iterator[_MethodCall]:
    """The calls that `method` of `module` makes, if it or its caller overwrites any tensor."""
    function = inspect.getattr_static(type(module), method)
    if not list(module.children()):
        return
    analysis = aliasing.analyze_function(function, module, mutated_by_caller)
    if analysis is None or not analysis.overwritten:
        return
    for call in (node for node in analysis.buffers if isinstance(node, ast.Call)):
        for callee, name in _find_callees(module, call):
            values = [*aliasing.bind_arguments(getattr(type(callee), name), call), ("return", call)]
            yield callee, name, frozenset(k for k, value in values if value in analysis.overwritten)


def _find_callees(module: nn.Module, call: ast.Call) -> Iterator[tuple[nn.Module, str]]:
    """The modules and methods that `call` may run. A variable may hold any layer of a list."""
    attribute = aliasing.resolve_attribute(module, call.func)
    if isinstance(attribute, FunctionType) and isinstance(call.func, ast.Attribute):
        yield module, call.func.attr
    elif isinstance(attribute, nn.Module):
        yield from _flatten_container(attribute)
    elif isinstance(call.func, ast.Name):
        for child in module.children():
            yield from _flatten_container(child) if isinstance(child, _CONTAINERS) else ()


def _flatten_container(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    if isinstance(module, _CONTAINERS):
        for child in module.children():
            yield from _flatten_container(child)
    else:
        yield module, "forward"
