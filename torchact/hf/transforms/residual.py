"""Residual sums: `[norm] (a + [dropout] (projection | branch | b))`.

A branch is a child module whose `forward` ends in a bias or in dropout. Its class gets a second
rewritten `forward`, which defers those operations to the sum in its parent.
"""

from __future__ import annotations

import ast
from types import FunctionType
from typing import Any, NamedTuple

import torchact
from torchact.hf.analysis import dataflow, patterns
from torchact.hf.rewrite import guards
from torchact.hf.rewrite.deferred import DeferredOp, materialize
from torchact.hf.rewrite.guards import is_row_major
from torchact.hf.rewrite.record import count_fusion
from torchact.hf.rewrite.rewriter import Chain, Rewriter
from torchact.hf.rewrite.transform import Fusion, Transform
from torchact.hf.transforms import mlp
from torchact.hf.transforms.norm import get_norm_operand, get_skippable_norm

_TRANSPARENT_DECORATORS = ("deprecate_kwarg.", "use_kernelized_func.")
"""The decorators that return the result of a `forward` without reading it."""
_MISMATCH_REASON = "its terms differ in shape or are not row-major, or its norm is not supported"


class Branch(NamedTuple):
    """A `forward` that returns a `DeferredOp`, alone or as the first item of a tuple."""

    forward: FunctionType
    returns_tuple: bool


class ResidualTransform(Transform):
    name = "residual"
    flag_help = "do not fuse residual sums"

    def match_class(self, fusion: Fusion) -> None:
        """Give the class a `Branch` if its `forward` ends in a biased projection or in dropout."""
        source = fusion.parse_method()
        returns = [node for node in ast.walk(source.tree) if isinstance(node, ast.Return)]
        if returns != source.tree.body[-1:] or (result := returns[0].value) is None:
            return
        decorators = [wrapper.__code__.co_qualname for wrapper in source.wrappers]
        if not all(name.startswith(_TRANSPARENT_DECORATORS) for name in decorators):
            return
        first = result.elts[0] if isinstance(result, ast.Tuple) and result.elts else result
        rewriter = Rewriter(source, fusion)
        chain = _match_branch(rewriter, first)
        if not (chain.inputs or chain.inlined_child):
            rewriter.commit(chain, result, self.name)
        if rewriter.edits and (forward := rewriter.rewrite_method()):
            fusion.matches[self.name] = Branch(forward, first is not result)
            fusion.role = "dropped branch" if chain.has_dropout else "biased branch"
            comment = "If its parent fuses the last bias and dropout into a sum, it runs this:"
            fusion.listing += [comment, source.tree]

    def match_expression(self, rewriter: Rewriter, node: ast.expr) -> None:
        """`norm(a + b)`, or a sum alone if it includes dropout."""

        def edit_norm(call: Any) -> ast.expr:
            total = call.args[0]
            fused = rewriter.make_call(add_and_normalize, call.func, total.left, total.right)
            return ast.Subscript(fused, ast.Constant(1), ast.Load())

        if (x := get_norm_operand(rewriter, node)) is not None:
            if chain := _match_sum(rewriter, x):
                rewriter.commit(chain.add_edit(x).add_edit(node, edit_norm), node, self.name)
        elif (chain := _match_sum(rewriter, node)) and chain.has_dropout:
            chain.add_edit(node, rewriter.redirect_to(add_residual))
            rewriter.commit(chain, node, self.name)

    def match_statement(self, rewriter: Rewriter, block: list[ast.stmt], index: int) -> None:
        """`h = a + b`, and a later statement that begins with `norm(h)`."""
        match block[index]:
            case ast.Assign(targets=[ast.Name(name)], value=total):
                chain = _match_sum(rewriter, total)
                later = _find_next_norm(rewriter, name, block[index + 1 :])
            case _:
                return
        if chain is None or later is None or not rewriter.is_safe(chain, total):
            return
        statement, call, condition = later
        variable = rewriter.add_temporary("normalized", statement)
        norm = ast.IfExp(condition, ast.Constant(None), call.func) if condition else call.func

        def edit_sum(old: Any) -> ast.stmt:
            targets = ast.Tuple([*old.targets, ast.Name(variable, ast.Store())], ast.Store())
            fused = rewriter.make_call(add_and_normalize, norm, old.value.left, old.value.right)
            return ast.Assign([targets], fused)

        def edit_norm(old: ast.Call) -> ast.expr:
            result = ast.Name(variable, ast.Load())
            return ast.IfExp(ast.Compare(result, [ast.Is()], [ast.Constant(None)]), old, result)

        chain.add_edit(total).add_edit(block[index], edit_sum).add_edit(call, edit_norm)
        rewriter.commit(chain, total, self.name)


def _match_sum(rewriter: Rewriter, node: ast.expr) -> Chain | None:
    """For `a + b`, the chain of the operand that defers more. It may have no edits."""
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Add):
        return None
    left, right = node.left, node.right
    chains = _match_branch(rewriter, right, left), _match_branch(rewriter, left, right)
    return max(chains, key=lambda chain: (chain.has_dropout, bool(chain.edits)))


def _match_branch(rewriter: Rewriter, node: ast.expr, residual: ast.expr | None = None) -> Chain:
    """Defer the bias and the dropout of `node`, which is added to `residual`."""
    value = rewriter.dataflow.get_single_use_value(node)
    if (x := mlp.get_dropout_operand(rewriter, value)) is not None:
        return mlp.append_dropout(rewriter, _match_producer(rewriter, x, residual), value)
    chain = _match_producer(rewriter, node, residual)
    return chain if chain.edits else Chain()


def _match_producer(rewriter: Rewriter, node: ast.expr, residual: ast.expr | None) -> Chain:
    """Defer the last operations of the branch or the projection that computes `node`."""
    value, tuple_index, is_single_use = rewriter.dataflow.get_origin(node)
    # A bias is free inside its matmul, so it stays there if the sum would not take it.
    is_enabled: ast.expr = ast.Constant(True)
    if isinstance(residual, ast.Name) and rewriter.dataflow.is_bound(residual.id, value):
        is_enabled = rewriter.make_call(is_row_major, residual)
    role = rewriter.get_role(value)
    if not role.endswith("branch") or tuple_index or not is_single_use:
        return mlp.match_projection(rewriter, node, is_enabled)

    def edit_call(old: ast.Call) -> ast.expr:
        leading = old.func, ast.Constant(tuple_index == 0), is_enabled
        return rewriter.make_call(call_branch, *leading, *old.args, keywords=old.keywords)

    child = dataflow.get_child_name(value)
    return Chain({value: edit_call}, inlined_child=child, has_dropout=role == "dropped branch")


def _find_next_norm(
    rewriter: Rewriter, name: str, statements: list[ast.stmt]
) -> tuple[ast.stmt, ast.Call, ast.expr | None] | None:
    """The statement that begins with `norm(name)`, that call, and the condition of a block between.

    Only copies of the variable `name` and one `if x is not None` block, such as cross-attention,
    may come before it. The norm is not fused in calls where that block runs.
    """
    names, condition = {name}, None
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(copy)], value=ast.Name(old)) if old in names:
                names.add(copy)
                continue
            case ast.If(test=test, orelse=[]) if condition is None:
                tested = (patterns.match_exactly("X is not None", test) or {}).get("X")
                if isinstance(tested, ast.Name) and tested.id not in names:
                    condition = test
                    continue
        call = dataflow.find_first_call(statement)
        if call is None or not isinstance(x := get_norm_operand(rewriter, call), ast.Name):
            return None
        is_sum = x.id in names and not names & rewriter.dataflow.untracked_names
        return (statement, call, condition) if is_sum else None
    return None


# The functions that a rewritten method calls


def add_residual(left: Any, right: Any) -> Any:
    """`left + right`, of which one may be a `DeferredOp` with a bias and dropout."""
    branch, residual = (left, right) if type(left) is DeferredOp else (right, left)
    if type(branch) is DeferredOp and is_row_major(residual) and residual.shape == branch.x.shape:
        count_fusion("residual")
        return torchact.bias_dropout_add(branch.x, branch.bias, residual, branch.p)
    if type(branch) is DeferredOp:
        guards.count_unsupported("residual", [residual], _MISMATCH_REASON)
    return materialize(left) + materialize(right)


def add_and_normalize(child: Any, left: Any, right: Any) -> tuple[Any, Any]:
    """`h = add_residual(left, right)`, and `child(h)` unless `child` is None."""
    x, residual = (left, right) if type(left) is DeferredOp else (right, left)
    x, bias, p = (x.x, x.bias, x.p) if type(x) is DeferredOp else (x, None, 0.0)
    norm = get_skippable_norm(child, x)
    if norm and (results := norm.run_with_residual(child, x, bias, p, residual)):
        count_fusion("residual")
        count_fusion("norm")
        return results[1], results[0]
    if norm and type(left) is not DeferredOp and type(right) is not DeferredOp:
        guards.count_unsupported("residual", [left, right], _MISMATCH_REASON)
    h = add_residual(left, right)
    return h, None if child is None else child(h)


def call_branch(
    child: Any, returns_tuple: bool, is_enabled: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """`child(*args, **kwargs)`, through its `Branch` if it has one and `is_enabled`."""
    x = guards.find_first_tensor(args, kwargs) if is_enabled else None
    fusion = None if x is None else guards.get_skippable_fusion(child, x, returns_tuple)
    branch = None if fusion is None else fusion.matches.get("residual")
    if branch is None or branch.returns_tuple != returns_tuple:
        return child(*args, **kwargs)
    result = branch.forward(child, *args, **kwargs)
    if returns_tuple:
        guards.call_recorders(child, args, result)
    return result
