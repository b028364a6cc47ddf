"""Sibling projections: calls of several linear layers on one variable, such as q, k and v.

    q = self.q(x)      q = (layers := share_input(..., x, (self.q, self.k), ()))[0](x)
    k = self.k(x)      k = layers[1](x)

`share_input` returns the layers themselves, or callables that return what a transform's
`run_siblings` has computed.
"""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchact.hf.analysis import dataflow
from torchact.hf.rewrite import guards
from torchact.hf.rewrite.rewriter import Rewriter, get_only_argument


def share_input(transforms: Sequence[Any], x: Any, layers: Sequence[Any], intervening: Any) -> Any:
    """A callable for each of `layers`. The `intervening` modules are called between them."""
    if all([type(layer) is nn.Linear for layer in layers]):  # noqa: C419
        return layers
    if not (guards.is_plain_tensor(x) and guards.can_reorder((*layers, *intervening), x)):
        return layers
    outputs: dict[int, Tensor] = {}
    for transform in transforms:
        outputs.update(transform.run_siblings(layers, x))
    return [
        functools.partial(_pop_output, outputs, index) if index in outputs else layer
        for index, layer in enumerate(layers)
    ]


def _pop_output(outputs: dict[int, Tensor], index: int, x: Tensor) -> Tensor:
    return outputs.pop(index)


def match_siblings(rewriter: Rewriter, statements: list[ast.stmt]) -> None:
    """Send each group of siblings that ends in the last of `statements` through `share_input`."""
    candidates: list[Any] = [
        node
        for statement in statements
        for node in dataflow.walk_evaluated(statement)
        if rewriter.get_role(node) in ("projection", "biased")
        and isinstance(x := get_only_argument(node), ast.Name)
        and x not in rewriter.aliases.overwritten
    ]
    candidates.sort(key=dataflow.get_end, reverse=True)
    for last in filter({*dataflow.walk_evaluated(statements[-1])}.__contains__, candidates):
        calls: list[Any] = [last]
        intervening: list[ast.Call] = []
        for call in candidates[candidates.index(last) + 1 :]:
            if call.args[0].id == last.args[0].id:
                if (between := _find_calls_between(rewriter, call, calls[0])) is None:
                    break
                calls, intervening = [call, *calls], intervening + between
        if len(calls) > 1 and last.func not in rewriter.edits:
            _rewrite_calls(rewriter, calls, intervening, statements[-1])


def _find_calls_between(rewriter: Rewriter, first: Any, second: Any) -> list[ast.Call] | None:
    """The child calls between two siblings, or None if their input may change in between."""
    x, calls = first.args[0], []
    buffers = rewriter.aliases.buffers
    for node in rewriter.dataflow.walk_between(first, second):
        if rewriter.get_role(node) and isinstance(node, ast.Call):
            if (operand := get_only_argument(node)) is None or buffers[operand] & buffers[x]:
                return None
            calls.append(node)
        elif (
            isinstance(node, ast.Return)
            or not dataflow.is_read_only(node)
            or (isinstance(node, ast.stmt) and dataflow.is_assigned(node, x.id))
        ):
            return None
    return None if x.id in rewriter.dataflow.untracked_names else calls


def _rewrite_calls(
    rewriter: Rewriter, calls: list[Any], intervening: list[Any], last: ast.stmt
) -> None:
    variable = rewriter.add_temporary("siblings", last)
    # A call in between may be conditional, and its child absent.
    names = [ast.Constant(call.func.attr) for call in intervening]
    children = [
        rewriter.make_call(getattr, ast.Name("self", ast.Load()), n, ast.Constant(None))
        for n in names
    ]
    groups = (ast.Tuple([*x], ast.Load()) for x in ([copy.copy(c.func) for c in calls], children))
    transforms = rewriter.add_constant(rewriter.fusion.transforms, "transforms")
    shared = rewriter.make_call(share_input, transforms, copy.copy(calls[0].args[0]), *groups)
    for index, call in enumerate(calls):
        layers: ast.expr = ast.Name(variable, ast.Load())
        if not index:
            layers = ast.NamedExpr(ast.Name(variable, ast.Store()), shared)
        item = ast.Subscript(layers, ast.Constant(index), ast.Load())
        rewriter.edits[call.func] = lambda _, item=item: item  # type: ignore[misc]
