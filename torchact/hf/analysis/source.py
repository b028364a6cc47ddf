"""Parsing a live function into its syntax tree, and compiling an edited tree into a function."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from torchact._core.runtime.modules import get_package

_TRUSTED_DECORATORS = ("transformers", "kernels")
_ANNOTATIONS_FLAG = __future__.annotations.compiler_flag


class UnreadableError(Exception):
    """A function cannot be analyzed. The message completes "its forward ..." in a report."""


class Source:
    """A function's syntax tree, verified to compile to the bytecode that the function runs."""

    def __init__(self, function: Any) -> None:
        self.wrappers: list[FunctionType] = []
        """The wrapper functions that decorators put around `function`, outermost first."""
        while isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
            package = get_package(function)
            if package not in _TRUSTED_DECORATORS or not _find_wrapped_cell(function):
                raise UnreadableError(f"has been wrapped by {package or 'other code'}")
            self.wrappers.append(function)
            function = function.__wrapped__
        if not isinstance(function, FunctionType):
            raise UnreadableError("is not a plain Python function")
        self.function = function
        self.tree = copy.deepcopy(get_definition(function))
        names = function.__code__.co_names + function.__code__.co_varnames
        # Name mangling depends on the enclosing class, and `locals()` on the exact variables.
        if any(n in ("locals", "vars", "eval", "exec") or "__" in n.strip("_") for n in names):
            raise UnreadableError("uses private names or introspection")

    @property
    def parameter_names(self) -> list[str]:
        return [argument.arg for argument in self.tree.args.posonlyargs + self.tree.args.args]

    def resolve_global(self, node: ast.expr) -> Any:
        """The current value of `node` if it is a dotted global, such as `F.silu`, or None."""
        return resolve_global(self.function, node)

    def compile_body(self, body: list[ast.stmt], names: Mapping[str, object]) -> FunctionType:
        """A copy of the decorated function that runs `body`, with `names` added to its closure.

        It shares the original's globals, closure, file and line numbers, so it sees later changes
        to its module, and a traceback shows the model's own lines.
        """
        original = self.function
        cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
        cells |= {name: CellType(value) for name, value in names.items()}

        edited = copy.copy(self.tree)
        edited.name, edited.body = "<edited>", body
        scope: Any = ast.parse(f"def scope({', '.join(cells)}): pass")
        scope.body[0].body = [edited]
        filename, flags = original.__code__.co_filename, original.__code__.co_flags
        ast.fix_missing_locations(scope)
        module = compile(scope, filename, "exec", flags & _ANNOTATIONS_FLAG, dont_inherit=True)
        code = next(code for code in _walk_code(module) if code.co_name == "<edited>")

        function = _copy_function(original, code, [cells[name] for name in code.co_freevars])
        for wrapper in reversed(self.wrappers):
            cell = _find_wrapped_cell(wrapper)
            closure = [CellType(function) if c is cell else c for c in wrapper.__closure__ or ()]
            function = _copy_function(wrapper, wrapper.__code__, closure)
        return function

    def compile_expression(self, expression: str, names: Mapping[str, object]) -> FunctionType:
        """`compile_body` for a body that evaluates `expression` in the function's scope."""
        body = ast.parse(f"return {expression}").body
        ast.increment_lineno(body[0], self.tree.lineno - 1)
        return self.compile_body(body, names)


def resolve_global(function: FunctionType, node: ast.expr) -> Any:
    """The current value of `node` if it is a dotted global of `function`, such as `F.silu`."""
    if isinstance(node, ast.Attribute):
        owner = resolve_global(function, node.value)
        return getattr(owner, node.attr, None) if inspect.ismodule(owner) else None
    code = function.__code__
    local = code.co_varnames + code.co_cellvars + code.co_freevars
    if isinstance(node, ast.Name) and node.id not in local:
        return get_global(function, node.id)
    return None


def get_global(function: FunctionType, name: str) -> Any:
    """The global `name` of `function`, or None. Evaluating it completes a lazy import."""
    with contextlib.suppress(ImportError):
        return eval(name, function.__globals__) if name in function.__globals__ else None
    return None


def _copy_function(template: FunctionType, code: CodeType, closure: list[CellType]) -> FunctionType:
    original = template.__code__
    code = code.replace(co_name=original.co_name, co_qualname=original.co_qualname)
    function = FunctionType(code, template.__globals__, None, template.__defaults__, tuple(closure))
    function.__kwdefaults__ = template.__kwdefaults__
    return function


def _find_wrapped_cell(wrapper: Any) -> CellType | None:
    """The closure cell of `wrapper` that holds `wrapper.__wrapped__`, or None."""
    wrapped_cell = CellType(wrapper.__wrapped__)
    return next((cell for cell in wrapper.__closure__ or () if cell == wrapped_cell), None)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def get_definition(function: FunctionType) -> ast.FunctionDef:
    """The syntax tree of an undecorated `function`. It is cached, so callers must not mutate it."""
    code = function.__code__
    linecache.checkcache(code.co_filename)  # the file may have been edited and loaded again
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    definitions, codes = _parse_file(text, code.co_flags & _ANNOTATIONS_FLAG)
    tree = definitions.get((code.co_name, code.co_firstlineno))
    if tree is None:
        raise UnreadableError("has no source to read")
    if code not in codes:
        raise UnreadableError("is not the code in its source file")
    return tree


@functools.lru_cache(maxsize=8)
def _parse_file(
    text: str, flags: int
) -> tuple[dict[tuple[str, int], ast.FunctionDef], list[CodeType]]:
    """The function definitions in `text` by name and first line, and all its code objects."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            module = compile(text, "<source>", "exec", flags, dont_inherit=True)
    except SyntaxError:
        return {}, []
    definitions = {
        (node.name, min([node.lineno, *(d.lineno for d in node.decorator_list)])): node
        for node in _walk_statements(tree)
        if isinstance(node, ast.FunctionDef)
    }
    return definitions, list(_walk_code(module))


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _walk_statements(child)
