"""Inlining a small function into one expression, and matching expressions against patterns.

A pattern is a Python expression in which an uppercase name is a wildcard. Matching ignores the
names of variables, the order of the operands of `+` and `*`, and casts between floating dtypes:
the kernels compute in float32, so only the dtype of the result matters, which `infer_dtypes` gives.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch

from torchact.hf.analysis.source import Source, UnreadableError, get_global

type Bindings = dict[str, ast.expr]

_HALVES = "A.chunk(2, dim=-1)"
_CANONICAL_FORMS = {
    "A.chunk(2, -1)": _HALVES,
    "torch.chunk(A, 2, dim=-1)": _HALVES,
    "torch.chunk(A, 2, -1)": _HALVES,
    "A.clamp(min=None, max=B)": "A.clamp(max=B)",
    "A.float()": "A.to(torch.float32)",
    "A.to(torch.float)": "A.to(torch.float32)",
    "A.to(dtype=B)": "A.to(B)",
    "A.type_as(B)": "A.to(B.dtype)",
    "A ** 2": "A.pow(2)",
    "A.square()": "A.pow(2)",
    "A.mean(dim=-1, keepdim=True)": "A.mean(-1, keepdim=True)",
    "torch.pow(A, -0.5)": "torch.rsqrt(A)",
    "A / torch.sqrt(B)": "A * torch.rsqrt(B)",
    "A[..., 0::2]": "A[..., ::2]",
    "torch.cat([A, B], dim=-1)": "torch.cat((A, B), dim=-1)",
    "torch.stack([A, B], dim=-1)": "torch.stack((A, B), dim=-1)",
    # A float32 value that is cast to a weight's dtype unless that is float32 already.
    "A.to(B.dtype) if B.dtype in [torch.float16, torch.bfloat16] else A": "A.to(B.dtype)",
}
_BINDING_NODES = (ast.comprehension, ast.Lambda, ast.NamedExpr)
_MAX_CALL_DEPTH = 3
_MAX_STATEMENTS = 20


class InlinedExpression:
    """The return value of `function` as one expression of its parameters, with helpers inlined.

    Raises `UnreadableError` if `function` does anything besides computing that value.
    """

    def __init__(self, function: Any, owner: type | None) -> None:
        self.source = Source(function)
        self.parameter_names = names = self.source.parameter_names
        self.helpers: dict[str, FunctionType] = {}
        """The inlined functions by name: globals or, for a method of `owner`, its other methods."""
        self._owner, self._function = owner, self.source.function
        self._self = names[0] if owner and names else None
        self._unused: set[ast.expr] = set()
        self._depth = 0
        self.value = self._inline_call(self.source, {n: parse_expression(n) for n in names})
        if self._unused or get_global(self._function, "torch") is not torch:
            raise UnreadableError("is not one expression")

    def _inline_call(self, source: Source, variables: Bindings) -> ast.expr:
        body = source.tree.body[ast.get_docstring(source.tree) is not None :]
        is_small = self._depth <= _MAX_CALL_DEPTH and 0 < len(body) <= _MAX_STATEMENTS
        if source.wrappers or source.function.__closure__ or not is_small:
            raise UnreadableError("is not one expression")
        *statements, last = body
        if not isinstance(last, ast.Return) or last.value is None:
            raise UnreadableError("is not one expression")
        self._depth += 1
        self._inline_statements(statements, variables)
        value = self._inline_expression(last.value, variables)
        self._depth -= 1
        return value

    def _inline_statements(self, statements: list[ast.stmt], variables: Bindings) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=[target], value=value):
                    self._bind_target(target, self._inline_expression(value, variables), variables)
                case ast.If(test=test, body=body, orelse=[]):
                    condition, taken = self._inline_expression(test, variables), dict(variables)
                    self._inline_statements(body, taken)
                    assigned = [n for n, value in taken.items() if value is not variables.get(n)]
                    for name in map(parse_expression, assigned):
                        values = [self._inline_expression(name, v) for v in (taken, variables)]
                        merged = _canonicalize(ast.IfExp(condition, *values))
                        self._bind_target(name, merged, variables)
                case _:
                    raise UnreadableError("is not one expression")

    def _bind_target(self, target: ast.expr, value: ast.expr, variables: Bindings) -> None:
        match target, value:
            case ast.Name(id=name), _:
                variables[name] = value
                self._unused.add(value)
            case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._bind_target(*pair, variables)
            case ast.Tuple(elts=[_, _] as targets), _ if match_halves(value):
                for i, half in enumerate(targets):
                    self._bind_target(
                        half, ast.Subscript(value, ast.Constant(i), ast.Load()), variables
                    )
            case _:
                raise UnreadableError("is not one expression")

    def _inline_expression(self, node: ast.expr, variables: Bindings) -> ast.expr:
        def visit_node(part: ast.expr) -> ast.expr:
            if isinstance(part, ast.Name) and part.id in variables:
                self._unused.discard(variables[part.id])
                return variables[part.id]
            if isinstance(part, ast.Call) and (match := self._find_helper(part)):
                name, helper, arguments = match
                source = Source(helper)
                if part.keywords or len(arguments) != len(source.parameter_names):
                    raise UnreadableError("is not one expression")
                self.helpers[name] = helper
                parameters = dict(zip(source.parameter_names, arguments, strict=True))
                self._unused.update(a for a in arguments if not isinstance(a, ast.Name))
                return self._inline_call(source, parameters)
            return _canonicalize(part)

        if any(isinstance(part, _BINDING_NODES) for part in ast.walk(node)):
            raise UnreadableError("is not one expression")
        value: ast.expr = _map_tree(node, visit_node)
        return value

    def _find_helper(self, call: ast.Call) -> tuple[str, FunctionType, list[ast.expr]] | None:
        match call.func:
            case ast.Name(id=name) if self._owner is None:
                helper, arguments = get_global(self._function, name), call.args
            case ast.Attribute(value=ast.Name(id=self._self) as this, attr=name):
                helper, arguments = getattr(self._owner, name, None), [this, *call.args]
            case _:
                return None
        if isinstance(helper, FunctionType) and helper.__globals__ is self._function.__globals__:
            return name, helper, arguments
        return None


def inline_function(function: Any, owner: type | None = None) -> InlinedExpression | None:
    """`function`, or a method of the class `owner`, as one expression. None if it is not one."""
    try:
        return InlinedExpression(function, owner)
    except UnreadableError:
        return None


@functools.cache
def parse_expression(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def find_matches(pattern: str, node: ast.expr, x: str) -> Iterator[Bindings]:
    """Each binding of the wildcards with which `node` matches `pattern`. X is the variable `x`."""
    return _unify_nodes(parse_expression(pattern), node, {"X": parse_expression(x)}, True)


def match_exactly(pattern: str, node: ast.expr) -> Bindings | None:
    """The first binding with which `node` matches `pattern`, casts included, or None."""
    return next(_unify_nodes(parse_expression(pattern), node, {}, False), None)


def match_halves(node: ast.expr) -> ast.expr | None:
    """The operand `x` if `node` is a form of `x.chunk(2, dim=-1)`, and otherwise None."""
    bindings = match_exactly(_HALVES, _canonicalize(node))
    return bindings["A"] if bindings else None


def strip_casts(node: ast.expr) -> ast.expr:
    """`node` without the casts around it."""
    while cast := _match_cast(node):
        node = cast[0]
    return node


def infer_dtypes(node: ast.expr, leaves: Mapping[str, str]) -> frozenset[str]:
    """The dtypes that promote to that of `node`: "float32", "unknown", or values of `leaves`.

    The keys of `leaves` are the source text of the tensors that `node` is computed from.
    """
    if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in leaves:
        return frozenset([leaves[ast.unparse(node)]])
    if cast := _match_cast(node):
        if cast[1] is None:
            return frozenset(["float32"])
        return infer_dtypes(cast[1], leaves) or frozenset(["unknown"])
    match node:
        case ast.BinOp(left=left, right=right):
            parts = [left, right]
        case ast.Tuple(elts=parts) | ast.Call(func=ast.Attribute(ast.Name("torch")), args=parts):
            pass
        case ast.Call(func=ast.Attribute(part)) | ast.Subscript(part) | ast.UnaryOp(operand=part):
            parts = [part]
        case ast.Constant() | ast.Attribute():  # a Python number, such as `self.eps`
            parts = []
        case _:
            return frozenset(["unknown"])
    return frozenset().union(*(infer_dtypes(part, leaves) for part in parts))


def _match_cast(node: ast.AST) -> tuple[ast.expr, ast.expr | None] | None:
    """If `node` is a cast: its operand, and the tensor whose dtype it takes (None: float32)."""
    match node:
        case ast.Call(func=ast.Attribute(value, "to"), args=[dtype], keywords=[]):
            match dtype:
                case ast.Attribute(ast.Name("torch"), "float32"):
                    return value, None
                case ast.Attribute(like, "dtype"):
                    return value, like
    return None


def _unify_nodes(
    pattern: Any, node: Any, bindings: Bindings, ignore_casts: bool
) -> Iterator[Bindings]:
    if isinstance(pattern, ast.Name) and pattern.id.isupper():
        if pattern.id in bindings:
            if _is_equal(bindings[pattern.id], node, ignore_casts):
                yield bindings
        elif isinstance(node, ast.expr):
            yield {**bindings, pattern.id: node}
    elif isinstance(pattern, list):
        if isinstance(node, list) and len(pattern) == len(node):
            if not pattern:
                yield bindings
                return
            for first in _unify_nodes(pattern[0], node[0], bindings, ignore_casts):
                yield from _unify_nodes(pattern[1:], node[1:], first, ignore_casts)
    elif isinstance(pattern, ast.AST):
        node = strip_casts(node) if ignore_casts else node
        if type(pattern) is type(node):
            fields = _get_fields(pattern)
            yield from _unify_nodes(fields, _get_fields(node), bindings, ignore_casts)
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult):
                yield from _unify_nodes(fields, _get_fields(node)[::-1], bindings, ignore_casts)
    elif pattern == node:
        yield bindings


def _is_equal(a: Any, b: Any, ignore_casts: bool) -> bool:
    if ignore_casts:
        a, b = strip_casts(a), strip_casts(b)
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, ast.AST):
        return _is_equal(_get_fields(a), _get_fields(b), ignore_casts)
    if isinstance(a, list):
        return len(a) == len(b) and all(_is_equal(x, b[i], ignore_casts) for i, x in enumerate(a))
    return bool(a == b)


def _get_fields(node: ast.AST) -> list[Any]:
    return [getattr(node, name, None) for name in node._fields]


def _map_tree(node: Any, visit_node: Callable[[ast.expr], ast.expr]) -> Any:
    """A copy of `node` with each expression passed through `visit_node`, innermost first."""
    if isinstance(node, list):
        return [_map_tree(item, visit_node) for item in node]
    if not isinstance(node, ast.AST):
        return node
    node = type(node)(*_map_tree(_get_fields(node), visit_node))
    return visit_node(node) if isinstance(node, ast.expr) else node


def _canonicalize(node: ast.expr) -> ast.expr:
    """`node` in its spelling of `_CANONICAL_FORMS`. The nodes inside it are not changed."""
    for variant, canonical in _CANONICAL_FORMS.items():
        is_same_type = type(parse_expression(variant)) is type(node)
        if is_same_type and (bindings := match_exactly(variant, node)):
            return _fill_pattern(canonical, bindings)
    return node


def _fill_pattern(pattern: str, bindings: Bindings) -> ast.expr:
    tree = parse_expression(pattern)
    filled: ast.expr = _map_tree(tree, lambda node: bindings.get(getattr(node, "id", ""), node))
    return filled
