"""Rewriting the chains of calls in a method that one kernel can compute.

A link of a chain is a value whose only use is the next link, and no code between the links may
mutate a tensor. Each call is replaced in place, so the rest of the method runs unchanged and in
its order. Without the prefix `_torchact_` of each function, Llama's MLP becomes

    self.down_proj(materialize(defer_gate(defer_activation(self.act_fn, self.gate_proj(x)),
                                          self.up_proj(x))))
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torchact.hf.analysis import dataflow
from torchact.hf.analysis.aliasing import AliasAnalysis
from torchact.hf.analysis.source import Source

type Edit = Callable[[Any], Any]
"""Maps a node, whose inner nodes have already been replaced, to its replacement."""


@dataclass
class Chain:
    """Edits that defer the work of some calls to a later one. `Rewriter.commit` applies them."""

    edits: dict[ast.AST, Edit] = field(default_factory=dict)
    inputs: list[ast.expr] = field(default_factory=list)
    """The tensors that the fused call reads later than stock does, and other code may alias."""
    kinds: set[str] = field(default_factory=set)
    """The transforms that it includes, besides the one that commits it."""
    inlined_child: str | None = None
    """The name of a child module whose last operations it defers."""
    has_dropout: bool = False

    def add_edit(self, node: ast.AST, edit: Edit = lambda node: node) -> Chain:
        """Replace `node` with `edit(node)`. The default only stops other chains from editing it."""
        self.edits[node] = edit
        return self

    def merge(self, other: Chain) -> Chain:
        """Add the edits, inputs and kinds of `other` to this chain, and return this chain."""
        self.edits |= other.edits
        self.inputs += other.inputs
        self.kinds |= other.kinds
        return self


class Rewriter(ast.NodeTransformer):
    """Collects the chains that the transforms of `fusion` match in `source`, and compiles them.

    `fusion` is a `transform.Fusion`. That module imports this one, so it cannot be annotated here.
    """

    def __init__(self, source: Source, fusion: Any) -> None:
        self.source, self.fusion = source, fusion
        self.roles: dict[str, str] = dict(fusion.roles)
        self.dataflow = dataflow.DataFlow(source.tree)
        self.aliases = AliasAnalysis(source.function, source.tree)
        self.edits: dict[ast.AST, Edit] = {}
        self.kinds: set[str] = set()
        self.child_kinds: dict[str, str] = {}
        self._closure: dict[str, object] = {}
        self._temporaries: dict[ast.AST, list[str]] = {}

    def rewrite_method(self) -> FunctionType | None:
        """The method with all matching chains fused, or None if there are none.

        Matching runs backwards, so that the last link of a chain claims the links before it.
        """
        for block in self.dataflow.blocks:
            for index in reversed(range(len(block))):
                for transform in self.fusion.transforms:
                    transform.match_statement(self, block, index)
                for node in reversed(list(dataflow.walk_evaluated(block[index]))):
                    for transform in self.fusion.transforms:
                        if node not in self.edits:
                            transform.match_expression(self, node)
        if not self.edits:
            return None
        self.generic_visit(self.source.tree)
        return self.source.compile_body(self.source.tree.body, self._closure)

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        new = ast.copy_location(self.edits[node](node), node) if node in self.edits else node
        if node not in self._temporaries:
            return new
        delete = ast.Delete([ast.Name(name, ast.Del()) for name in self._temporaries[node]])
        return [new, ast.copy_location(delete, node)]

    def get_role(self, node: ast.AST) -> str:
        """The role of the child that `node` calls, or "" if there is none."""
        return self.roles.get(dataflow.get_child_name(node) or "", "")

    def get_operand(self, node: ast.expr, *roles: str) -> ast.expr | None:
        """`x`, if `node` is an unclaimed call `self.child(x)` of a child with one of `roles`."""
        is_match = self.get_role(node) in roles and node not in self.edits
        return get_only_argument(node) if is_match else None

    def commit(self, chain: Chain, user: ast.expr, kind: str) -> None:
        """Apply `chain`, whose result `user` consumes, as a fusion of `kind`, if that is safe."""
        if self.is_safe(chain, user):
            self.edits |= chain.edits
            self.kinds |= {kind, *chain.kinds}
            if chain.inlined_child:
                self.child_kinds[chain.inlined_child] = kind

    def is_safe(self, chain: Chain, user: ast.expr) -> bool:
        """Whether no code can mutate the inputs of `chain` before `user` consumes its result.

        A child with a role may be called in between, if it cannot reach those inputs.
        """
        links = [node for node in chain.edits if isinstance(node, ast.expr)]
        buffers = frozenset().union(*(self.aliases.buffers[node] for node in chain.inputs))
        are_local = all(self.get_role(buffer.source) for buffer in buffers)

        def is_harmless(node: ast.expr | ast.stmt) -> bool:
            role = self.get_role(node)
            if node in links and role not in ("projection", "biased"):
                return True
            if role and isinstance(node, ast.Call) and not role.endswith("branch"):
                arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
                return are_local and not any(self.aliases.buffers[x] & buffers for x in arguments)
            return dataflow.is_read_only(node)

        first = min([user, *links], key=dataflow.get_end)
        return all(map(is_harmless, self.dataflow.walk_between(first, user)))

    def add_temporary(self, name: str, last_use: ast.stmt) -> str:
        """The name of a new local variable, which is deleted after the statement `last_use`."""
        variable = f"_torchact_{name}_{sum(map(len, self._temporaries.values()))}"
        self._temporaries.setdefault(last_use, []).append(variable)
        return variable

    def add_constant(self, value: object, name: str) -> ast.Name:
        """An expression that evaluates to the Python object `value` in the rewritten method."""
        name = f"_torchact_{name}"
        while self._closure.setdefault(name, value) is not value:
            name += "_"
        return ast.Name(name, ast.Load())

    def make_call(self, function: Callable[..., Any], *args: Any, keywords: Any = ()) -> ast.Call:
        """The expression `function(*args, **keywords)`, for a Python function and syntax nodes."""
        return ast.Call(self.add_constant(function, function.__name__), [*args], [*keywords])

    def redirect_to(self, function: Callable[..., Any], *extra: ast.expr) -> Edit:
        """The edit from `f(x)` to `function(f, x, *extra)`, or from `a + b` to `function(a, b)`."""

        def edit_node(node: ast.Call | ast.BinOp) -> ast.expr:
            if isinstance(node, ast.BinOp):
                return self.make_call(function, node.left, node.right)
            return self.make_call(function, node.func, *node.args, *extra, keywords=node.keywords)

        return edit_node


def get_only_argument(node: ast.expr) -> ast.expr | None:
    """`x`, if `node` is a call `f(x)` with no other argument."""
    match node:
        case ast.Call(args=[x], keywords=[]) if not isinstance(x, ast.Starred):
            return x
    return None
