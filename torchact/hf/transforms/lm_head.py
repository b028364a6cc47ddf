"""Rewriting a model's `forward`, so that the logits between its head and its loss are never stored.

    logits = self.lm_head(h)            logits = defer_head(self, self.lm_head, h, has_loss)
    logits = torch.tanh(logits / cap)   logits = (logits / cap).tanh()
    if labels is not None:              if labels is not None:
        loss = self.loss_function(...)      loss = self.loss_function(...)
    return Output(logits=logits)        return hide_logits(Output(logits=logits))

`defer_head` returns `DeferredLogits`, which record each factor and the cap that the model applies.
A `forward` that does anything else with its logits stays as it is.
"""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.utils import ModelOutput

from torchact._core.runtime.recomputation import replay_decision
from torchact.hf.analysis import dataflow
from torchact.hf.analysis.source import Source, UnreadableError
from torchact.hf.rewrite.guards import (
    can_run_fused,
    count_unsupported,
    get_head_skip_reason,
    is_plain_tensor,
)
from torchact.hf.rewrite.rewriter import get_only_argument
from torchact.hf.rewrite.transform import Fusion, Transform
from torchact.hf.transforms import loss
from torchact.hf.transforms.logits import DeferredLogits

SKIP_LOGITS = "skip_logits"
"""The keyword with which a call asks for the loss alone. `Trainer` and Liger-Kernel use it too."""


class HeadTransform(Transform):
    name = "logits"
    flag_help = "fuse the head into the loss, so that the logits are never stored"

    def is_enabled(self, options: Mapping[str, bool]) -> bool:
        if not (options["logits"] or options["loss"]):
            raise ValueError("logits=False fuses the head into the loss, so it needs loss=True")
        return not options["logits"]

    def select_modules(self, model: nn.Module) -> Iterable[nn.Module]:
        return filter(loss.has_fused_loss, model.modules())

    def match_class(self, fusion: Fusion) -> None:
        source = fusion.parse_method()
        forward, fusion.matches[self.name] = rewrite_forward(source)
        fusion.replace_forward(self.name, forward, source.tree)

    def get_skip_reason(self, module: nn.Module, fusion: Fusion) -> str | None:
        return get_head_skip_reason(getattr(module, fusion.matches[self.name]))

    def explain_mismatch(self, module: nn.Module, fusion: Fusion) -> str | None:
        return None if fusion.kinds else fusion.describe_mismatch("a head")


def accepts_skip_logits(model: nn.Module) -> bool:
    """Whether `model` is patched with `logits=False`, and its `forward` takes any keyword."""
    fusion = getattr(model, "_fusion", None)
    is_patched = fusion is not None and HeadTransform.name in fusion.kinds
    return is_patched and bool(
        inspect.unwrap(type(model).forward).__code__.co_flags & inspect.CO_VARKEYWORDS
    )


def defer_head(model: Any, head: Any, x: Any, has_loss: bool, kwargs: Any = None) -> Any:
    """`head(x)`, deferred if the fused loss of `model` is certain to consume it.

    `kwargs` holds the extra keywords of the model's call, of which `SKIP_LOGITS` is read.
    """
    skips_logits = kwargs.get(SKIP_LOGITS) if kwargs else None
    if has_loss and (model.training if skips_logits is None else skips_logits):
        reason = get_head_skip_reason(head)
        is_skippable = reason is None and loss.is_loss_fused(model)
        if is_plain_tensor(x) and can_run_fused(x) and replay_decision(id(head), is_skippable, x):
            return DeferredLogits(head, x)
        count_unsupported("logits", [x], reason or "its loss_function has been replaced")
    return head(x)


def hide_logits(value: Any) -> Any:
    """`value`, which is the logits or a model's output, with None in place of `DeferredLogits`.

    An output that is built with None has no such key, which would shift the indices of later keys.
    """
    if isinstance(value, dict) and type(value["logits"]) is DeferredLogits:
        value["logits"] = None
    return None if type(value) is DeferredLogits else value


def rewrite_forward(source: Source) -> tuple[FunctionType, str]:
    """The rewritten `forward` and the name of its head. Raises `UnreadableError` if unsupported."""
    body = source.tree.body
    end, condition, logits = _find_loss(body)
    start, call = _find_head(source, body[:end], logits.id)
    name = logits.id
    assignments = [n for n in _walk_nodes(body[start : end + 1]) if _is_assignment_to(n, name)]
    chains = [list(_walk_chain(source, assignment.value)) for assignment in assignments]
    results = {n: at for n, at in _find_results(source, body[end + 1 :]) if _is_name(n, name)}

    allowed = {logits, *results, *(n.targets[0] for n in assignments), *(c[-1] for c in chains)}
    allowed |= {n.value for n in _walk_nodes(body) if getattr(n, "attr", "") in ("shape", "device")}
    if any(_is_name(node, name) and node not in allowed for node in _walk_nodes(body[start:])):
        raise UnreadableError("uses the logits for more than the loss")
    if not all(chain[-1] is call or _is_name(chain[-1], name) for chain in chains):
        raise UnreadableError("changes the logits by more than a factor and a cap")
    links = {node for chain in chains for node in chain}
    between = dataflow.DataFlow(source.tree).walk_between(call, logits)
    labels = ast.unparse(condition.left)
    uses_labels = any(_is_name(node, labels) for node in _walk_nodes(body[start:end]))
    if uses_labels or not all(node in links or _is_harmless(node) for node in between):
        raise UnreadableError("runs other code between its head and its loss")

    kwarg = source.tree.args.kwarg
    extra_keywords = [ast.Name(kwarg.arg, ast.Load())] if kwarg else []

    class Editor(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            self.generic_visit(node)
            if node is call:
                model, has_loss = ast.Name("self", ast.Load()), copy.deepcopy(condition)
                arguments = model, node.func, node.args[0], has_loss, *extra_keywords
                new = _make_call("_torchact_defer_head", *arguments)
            elif node in links and _is_tanh(source, node):
                new = ast.Call(ast.Attribute(node.args[0], "tanh", ast.Load()), [], [])
            elif node in results.values():
                new = _make_call("_torchact_hide_logits", node)
            else:
                return node
            return ast.copy_location(new, node)

    names = {"_torchact_defer_head": defer_head, "_torchact_hide_logits": hide_logits}
    Editor().generic_visit(source.tree)
    return source.compile_body(source.tree.body, names), call.func.attr


def _find_loss(body: list[ast.stmt]) -> tuple[int, ast.Compare, ast.Name]:
    """The `if` that computes the loss: its index, its condition and the variable of the logits."""
    calls = [n for n in _walk_nodes(body) if dataflow.get_child_name(n) == "loss_function"]
    for i, statement in enumerate(body if len(calls) == 1 else []):
        match statement:
            case ast.If(ast.Compare(ast.Name(), [ast.IsNot()], [ast.Constant(None)]) as condition):
                named = [k.value for k in calls[0].keywords if k.arg == "logits"]
                logits = next(iter(calls[0].args + named), None)
                evaluated = (n for inner in statement.body for n in dataflow.walk_evaluated(inner))
                if calls[0] in evaluated and isinstance(logits, ast.Name):
                    return i, condition, logits
    raise UnreadableError("does not pass its logits to one loss whenever it has labels")


def _find_head(source: Source, body: list[Any], logits: str) -> tuple[int, Any]:
    """The index of the last statement that assigns `self.child(x)` to `logits`, and that call."""
    for i, statement in reversed(list(enumerate(body))):
        if _is_assignment_to(statement, logits):
            *_, first = _walk_chain(source, statement.value)
            x = get_only_argument(first) if dataflow.get_child_name(first) else None
            if x and not any(_is_name(node, logits) for node in ast.walk(x)):
                return i, first
    raise UnreadableError("does not take its logits straight from a head")


def _walk_chain(source: Source, node: ast.expr) -> Iterator[ast.expr]:
    """`node`, then its operands for as long as `DeferredLogits` can record each operation."""
    yield node
    match node:
        case ast.BinOp(left, ast.Mult() | ast.Div()):
            yield from _walk_chain(source, left)
        case ast.Call(ast.Attribute(value, "float" | "contiguous" | "tanh"), [], []):
            yield from _walk_chain(source, value)
        case ast.Call(args=[value]) if _is_tanh(source, node):
            yield from _walk_chain(source, value)


def _find_results(source: Source, body: list[ast.stmt]) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each value that `body` returns in an output, with the node to wrap in `hide_logits`."""
    for node in _walk_nodes(body):
        match node:
            case ast.Return(ast.Call(cls) as call) if _is_output(source, cls):
                yield from ((k.value, call) for k in call.keywords if k.arg == "logits")
            case ast.If(ast.UnaryOp(ast.Not(), ast.Name("return_dict")), [*_, ast.Return()]):
                nodes = list(_walk_nodes(node.body))
                if all(_is_name(n.func, "tuple") for n in nodes if isinstance(n, ast.Call)):
                    yield from ((x, x) for n in nodes if isinstance(n, ast.Tuple) for x in n.elts)


def _is_output(source: Source, node: ast.expr) -> bool:
    """Whether calling `node` only stores its arguments."""
    cls = source.resolve_global(node)
    return issubclass(cls, ModelOutput) if isinstance(cls, type) else _is_name(node, "dict")


def _is_harmless(node: ast.expr | ast.stmt) -> bool:
    """Whether `node` can neither mutate a tensor nor return before the loss."""
    match node:
        case ast.Call(ast.Attribute(attr="get_text_config")) | ast.NamedExpr():
            return True
    return dataflow.is_read_only(node) and not isinstance(node, ast.Return)


def _is_tanh(source: Source, node: ast.expr) -> bool:
    is_unary = isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords
    return is_unary and source.resolve_global(node.func) in (torch.tanh, F.tanh)  # type: ignore[attr-defined]


def _is_assignment_to(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Assign) and [_is_name(t, name) for t in node.targets] == [True]


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _walk_nodes(statements: list[ast.stmt]) -> Iterator[Any]:
    return (node for statement in statements for node in ast.walk(statement))


def _make_call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
