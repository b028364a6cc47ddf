"""Alias analysis: which values in a function may share memory, and which are overwritten later."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from torchact._core.runtime.modules import get_package
from torchact.hf.analysis.source import UnreadableError, get_definition, resolve_global

VIEW_METHODS = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("transpose", "t", "permute", "movedim", "swapaxes", "expand", "expand_as", "contiguous"),
    *("chunk", "split", "unbind", "narrow", "select", "detach"),
    *("to", "type", "type_as", "float", "half", "bfloat16"),
}
"""The tensor methods and `torch` functions whose result may alias their first argument."""

_MAX_CALL_DEPTH = 2


class Buffer(NamedTuple):
    """The memory of a function parameter, or of one evaluation of the expression `source`."""

    source: ast.AST
    number: int


type Buffers = frozenset[Buffer]


class AliasAnalysis:
    """Interprets `function` abstractly: both branches of an `if`, and two iterations of a loop.

    Args:
        module: The module whose method `function` is, to resolve `self.name`.
        mutated_by_caller: The parameters that the caller overwrites after the call, and
            "return" if it overwrites the result.
        depth: The number of calls between `function` and the function first analyzed.
    """

    def __init__(
        self,
        function: FunctionType,
        tree: ast.FunctionDef,
        module: nn.Module | None = None,
        mutated_by_caller: Collection[str] = (),
        depth: int = 0,
    ) -> None:
        self.buffers: dict[ast.AST, Buffers] = {}
        """The buffers that each parameter and expression may alias."""
        self.overwritten: set[ast.AST] = set()
        """The parameters and expressions whose memory may be mutated after their evaluation."""
        self._function, self._module, self._depth = function, module, depth
        self._buffer_count = 0
        self._variables: dict[str, Buffers] = {}
        self._returned: Buffers = frozenset()
        self.parameters = [node for node in ast.walk(tree.args) if isinstance(node, ast.arg)]
        for node in self.parameters:
            self._variables[node.arg] = self.buffers[node] = self._allocate_buffer(node)
        self._visit_statements(tree.body)
        for node in self.parameters:
            if node.arg in mutated_by_caller:
                self._mark_overwritten(self.buffers[node])
        if "return" in mutated_by_caller:
            self._mark_overwritten(self._returned)

    def _allocate_buffer(self, source: ast.AST) -> Buffers:
        self._buffer_count += 1
        return frozenset([Buffer(source, self._buffer_count)])

    def _mark_overwritten(self, target: Buffers) -> None:
        if target:
            self.overwritten |= {node for node, aliases in self.buffers.items() if aliases & target}

    def _visit_statements(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=value):
                    buffers = self._visit_expression(value)
                    for target in targets:
                        self._bind_target(target, buffers)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._bind_target(target, self._visit_expression(value))
                case ast.AugAssign(target=target, value=value):
                    self._visit_expression(value)
                    if not isinstance(value, ast.Tuple):  # which extends a tuple of outputs
                        self._mark_overwritten(self._visit_expression(target))
                case ast.Return(value=ast.expr() as value):
                    self._returned |= self._visit_expression(value)
                case ast.If(test=test, body=body, orelse=orelse):
                    self._visit_expression(test)
                    self._visit_branches(body, orelse)
                case ast.For(target=target, iter=items, body=body):
                    self._bind_target(target, self._visit_expression(items))
                    self._visit_branches([*body, *body], [])
                case ast.While(body=body):
                    self._visit_branches([*body, *body], [])
                case _:
                    self._visit_children(statement)

    def _visit_children(self, node: ast.AST) -> None:
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.stmt):
                self._visit_statements([part])
            elif isinstance(part, ast.expr):
                self._visit_expression(part)
            else:
                self._visit_children(part)

    def _visit_branches(self, first: list[ast.stmt], second: list[ast.stmt]) -> None:
        before = dict(self._variables)
        self._visit_statements(first)
        after_first, self._variables = self._variables, before
        self._visit_statements(second)
        for name, buffers in after_first.items():
            self._variables[name] = self._variables.get(name, frozenset()) | buffers

    def _bind_target(self, target: ast.expr, buffers: Buffers) -> None:
        match target:
            case ast.Name(name):
                self._variables[name] = buffers
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._bind_target(part, buffers)
            case ast.Starred(part):
                self._bind_target(part, buffers)
            case ast.Subscript(base):
                self._mark_overwritten(self._visit_expression(base))

    def _visit_expression(self, node: ast.expr) -> Buffers:
        buffers: Buffers
        match node:
            case ast.Name("self") | ast.Attribute(attr="shape" | "dtype" | "device"):
                self._visit_children(node)
                buffers = frozenset()
            case ast.Name(name):
                buffers = self._variables.get(name, frozenset())
            case ast.Attribute(base) | ast.Subscript(base) | ast.Starred(base):
                buffers = self._visit_expression(base)
            case ast.Tuple(parts) | ast.List(parts) | ast.BoolOp(values=parts):
                buffers = frozenset().union(*map(self._visit_expression, parts))
            case ast.IfExp(body=body, orelse=orelse):
                buffers = self._visit_expression(body) | self._visit_expression(orelse)
            case ast.NamedExpr(target, value):
                self._bind_target(target, buffers := self._visit_expression(value))
            case ast.Call():
                buffers = self._visit_call(node)
            case _:
                self._visit_children(node)
                buffers = self._allocate_buffer(node)
        self.buffers[node] = self.buffers.get(node, frozenset()) | buffers
        return buffers

    def _visit_call(self, call: ast.Call) -> Buffers:
        receiver = self._visit_expression(call.func)
        positional = [self._visit_expression(value) for value in call.args]
        keywords = {keyword.arg: self._visit_expression(keyword.value) for keyword in call.keywords}
        callee = resolve_attribute(self._module, call.func)
        callee = resolve_global(self._function, call.func) if callee is None else callee
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        first = receiver if callee is None or not positional else positional[0]

        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place or "inplace" in keywords or getattr(callee, "inplace", False):
            self._mark_overwritten(first)
            return first
        if "out" in keywords:
            self._mark_overwritten(keywords["out"])
            return keywords["out"]
        if inner := analyze_function(callee, self._module, (), self._depth + 1):
            written = {node.arg for node in inner.parameters if node in inner.overwritten}
            for parameter, value in bind_arguments(callee, call):
                self._mark_overwritten(self.buffers[value] if parameter in written else frozenset())
        return first if name in VIEW_METHODS and first else self._allocate_buffer(call)


def analyze_function(
    function: Any, module: nn.Module | None, mutated_by_caller: Collection[str], depth: int = 0
) -> AliasAnalysis | None:
    """The `AliasAnalysis` of `function`. None if it is PyTorch's, unreadable, or too deep."""
    is_followed = isinstance(function, FunctionType) and depth <= _MAX_CALL_DEPTH
    function = inspect.unwrap(function) if is_followed else None
    if isinstance(function, FunctionType) and get_package(function) not in ("torch", "torchact"):
        with contextlib.suppress(UnreadableError):
            tree = get_definition(function)
            return AliasAnalysis(function, tree, module, mutated_by_caller, depth)
    return None


def resolve_attribute(module: nn.Module | None, node: ast.expr) -> Any:
    """The child or method that `self.name` or `self.name[i]` refers to in `module`, or None."""
    match node:
        case ast.Attribute(ast.Name("self"), name) if module is not None:
            child = dict(module.named_children()).get(name)
            return inspect.getattr_static(type(module), name, None) if child is None else child
        case ast.Subscript(value):
            return resolve_attribute(module, value)
    return None


def bind_arguments(function: Any, call: ast.Call) -> list[tuple[str, ast.expr]]:
    """The arguments of `call`, each with the name of its parameter in `function`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    positional = code.co_varnames[: code.co_argcount] if code else ()
    names = [name for name in positional if name != "self"]
    keywords = [(keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg]
    return [*zip(names, call.args, strict=False), *keywords]
