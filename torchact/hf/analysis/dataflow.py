"""Def-use analysis: the expression that defines each value, and whether it has a single use.

Only straight-line code and the branches of `if` are followed. A name that a loop, a `with`, a `try`
or a nested scope touches may be used any number of times.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from torchact.hf.analysis.aliasing import VIEW_METHODS

_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.Return, ast.Expr)
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.NamedExpr)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_READ_ONLY_NODES = (
    *(ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Starred, ast.Slice, ast.If, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, *_SIMPLE_STATEMENTS),
)
_READ_ONLY_METHODS = {*VIEW_METHODS, "size", "dim"}


class Origin(NamedTuple):
    """The expression that defines the value of a variable."""

    value: ast.expr
    tuple_index: int | None = None
    """The variable's position in the target, if `value` was unpacked into a tuple."""
    is_single_use: bool = True
    """Whether the value has exactly one use."""


class DataFlow:
    """The definitions and uses of the local variables of `function`."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.blocks: list[list[ast.stmt]] = []
        """The function's body, and those of the branches in it."""
        self._function = function
        self._nodes = [node for statement in function.body for node in ast.walk(statement)]
        self._origins: dict[ast.expr, Origin] = {}
        self.untracked_names: set[str] = set()
        """The names that `:=` or another scope may read or bind, which are not followed."""
        for node in self._nodes:
            if isinstance(node, _SCOPES + _COMPREHENSIONS):
                self.untracked_names.update(name.id for name in _walk_names(node))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.untracked_names.update(node.names)
        self._scan_block(function.body, [])

    def get_origin(self, node: ast.expr) -> Origin:
        """The expression that computes `node`, following assignments from variable to variable."""
        origin = Origin(node)
        while origin.tuple_index is None and (earlier := self._origins.get(origin.value)):
            origin = earlier._replace(is_single_use=origin.is_single_use and earlier.is_single_use)
        return origin

    def get_single_use_value(self, node: ast.expr) -> ast.expr:
        """The expression that defines `node` if `node` is its only use, and otherwise `node`."""
        value, tuple_index, is_single_use = self.get_origin(node)
        return value if is_single_use and tuple_index is None else node

    def is_bound(self, name: str, at: ast.expr) -> bool:
        """Whether the variable `name` is sure to have a value when `at` is evaluated."""
        if any(isinstance(n.ctx, ast.Del) for n in _walk_names(self._function, name)):
            return False
        earlier = (s for s in self.blocks[0] if get_end(s) <= _get_start(at))
        is_parameter = any(argument.arg == name for argument in self._function.args.args)
        return is_parameter or any(_is_rebound(statement, name) for statement in earlier)

    def walk_between(self, first: ast.expr, user: ast.expr) -> Iterator[ast.expr | ast.stmt]:
        """The nodes that may run after `first` is evaluated and before `user` is."""
        for node in self._nodes:
            if isinstance(node, ast.expr | ast.stmt):
                overlaps = get_end(node) >= get_end(first) and _get_start(node) < get_end(user)
                if overlaps and not _contains(first, node) and not _contains(node, user):
                    yield node

    def _scan_block(self, block: list[ast.stmt], after_block: list[ast.stmt]) -> None:
        self.blocks.append(block)
        for i, statement in enumerate(block):
            rest = block[i + 1 :]
            if isinstance(statement, ast.If):
                self._scan_block(statement.body, rest + after_block)
                self._scan_block(statement.orelse, rest + after_block)
            elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                for index, name in _get_targets(statement):
                    self._trace_variable(name, Origin(statement.value, index), rest, after_block)

    def _trace_variable(
        self, name: str, origin: Origin, rest: list[ast.stmt], after_block: list[ast.stmt]
    ) -> None:
        """Record `origin` for the reads of `name` in the next statement that mentions it."""
        for i, statement in enumerate(rest):
            if mentions := list(_walk_names(statement, name)):
                if isinstance(statement, _SIMPLE_STATEMENTS) and name not in self.untracked_names:
                    reads = [node for node in mentions if isinstance(node.ctx, ast.Load)]
                    later = rest[i + 1 :] + after_block
                    is_dead = _is_rebound(statement, name) or not _is_read(name, later)
                    origin = origin._replace(is_single_use=is_dead and len(reads) == 1)
                    self._origins |= dict.fromkeys(reads, origin)
                return


def walk_evaluated(statement: ast.AST) -> Iterator[ast.expr]:
    """The expressions that `statement` evaluates exactly once, innermost first."""
    if isinstance(statement, ast.stmt) and not isinstance(statement, _SIMPLE_STATEMENTS):
        return
    if isinstance(statement, (*_SCOPES, *_COMPREHENSIONS, ast.IfExp, ast.BoolOp, ast.Compare)):
        return
    for child in ast.iter_child_nodes(statement):
        yield from walk_evaluated(child)
    if isinstance(statement, ast.expr):
        yield statement


def find_first_call(statement: ast.stmt) -> ast.Call | None:
    """The first call in `statement`, if the statement makes it unconditionally."""
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    first = min(calls, key=get_end, default=None)
    return first if any(node is first for node in walk_evaluated(statement)) else None


def _walk_names(node: ast.AST, only_name: str | None = None) -> Iterator[ast.Name]:
    return (n for n in ast.walk(node) if isinstance(n, ast.Name) and only_name in (None, n.id))


def _get_targets(statement: ast.stmt) -> list[tuple[int | None, str]]:
    """`(tuple index or None, name)` for each target of `a = ...` or `a, b = ...`, or else `[]`."""
    match statement:
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(ast.Name(name), value=ast.expr()):
            return [(None, name)]
        case ast.Assign(targets=[ast.Tuple(items)]):
            names = [item.id for item in items if isinstance(item, ast.Name)]
            if len(names) == len(items):
                return [(i, name) for i, name in enumerate(names) if names.count(name) == 1]
    return []


def _is_rebound(statement: ast.stmt, name: str) -> bool:
    return any(name == bound for _, bound in _get_targets(statement))


def is_assigned(statement: ast.stmt, name: str) -> bool:
    """Whether any part of `statement` binds or deletes the variable `name`."""
    return any(not isinstance(node.ctx, ast.Load) for node in _walk_names(statement, name))


def _is_read(name: str, statements: list[ast.stmt]) -> bool:
    """Whether some path through `statements` may read `name` before binding it anew."""
    for i, statement in enumerate(statements):
        if not (mentions := list(_walk_names(statement, name))):
            continue
        if isinstance(statement, ast.If) and not any(_walk_names(statement.test, name)):
            rest = statements[i + 1 :]
            return _is_read(name, statement.body + rest) or _is_read(name, statement.orelse + rest)
        return len(mentions) > 1 or not _is_rebound(statement, name)
    return False


def is_read_only(node: ast.expr | ast.stmt) -> bool:
    """Whether `node`, not counting the nodes inside it, cannot mutate a tensor."""
    match node:
        case ast.Subscript(ctx=context) | ast.Attribute(ctx=context):
            return isinstance(context, ast.Load)
        case ast.Call(func=ast.Attribute(owner, method), keywords=keywords):
            is_view = method in _READ_ONLY_METHODS and all(k.arg != "out" for k in keywords)
            return is_view and ast.unparse(owner) != "self"
    return isinstance(node, _READ_ONLY_NODES)


def _contains(outer: ast.expr | ast.stmt, inner: ast.expr | ast.stmt) -> bool:
    return _get_start(outer) <= _get_start(inner) and get_end(outer) >= get_end(inner)


def _get_start(node: ast.expr | ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def get_end(node: ast.expr | ast.stmt) -> tuple[int, int]:
    """The line and the column at which `node` ends, which order the evaluation of calls."""
    return node.end_lineno or 0, node.end_col_offset or 0


def get_child_name(node: ast.AST) -> str | None:
    """The attribute `name` if `node` is a call `self.name(...)`, and otherwise None."""
    match node:
        case ast.Call(func=ast.Attribute(ast.Name("self"), name)):
            return name
    return None
