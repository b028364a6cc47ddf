"""The middle of an MLP: `[dropout] (activation(projection) | activation(a) * b)`.

Each `defer_` function does what the call that it replaces would do, but may return a `DeferredOp`.
It checks its child and its input in every call, and calls the child unless both are plain.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import pytorch_utils

import torchact
import torchact.nn
from torchact._core.runtime.modules import has_own_forward, snapshot_forwards
from torchact.hf.analysis.dataflow import get_child_name
from torchact.hf.analysis.patterns import match_halves
from torchact.hf.rewrite.deferred import DeferredOp, get_input, materialize
from torchact.hf.rewrite.guards import (
    can_skip_call,
    count_unsupported,
    get_plain_parameters,
    is_plain_tensor,
    is_row_major,
)
from torchact.hf.rewrite.record import count_fallback, count_fusion, is_recording
from torchact.hf.rewrite.rewriter import Chain, Rewriter, get_only_argument
from torchact.hf.rewrite.transform import Fusion, Transform
from torchact.hf.transforms.activations import get_skippable_activation, match_activation

LINEAR_CLASSES = (nn.Linear, pytorch_utils.Conv1D)
MLP_NAME = re.compile(r"MLP|Mlp|FeedForward|FFN|Intermediate|ActDense")
LAYER_NAME = re.compile(r"Attention|Layer|Block")
_ACTIVATION_NAME = re.compile(r"(^|_)(act|activation|gelu)(_|$)")
_DROPOUT_CLASSES = (nn.Dropout, torchact.nn.Dropout)
_DROPOUT_FUNCTION = F.dropout

snapshot_forwards(*LINEAR_CLASSES)


class MlpTransform(Transform):
    name = "mlp"
    flag_help = "do not fuse MLPs"

    def get_role(self, child: Any) -> str | None:
        """A "projection" is any linear layer, also LoRA's. A "biased" one is plain, with a bias."""
        if type(child) in LINEAR_CLASSES and child.bias is not None:
            return "biased"
        is_module = isinstance(child, nn.Module)
        if isinstance(child, LINEAR_CLASSES) or (is_module and hasattr(child, "in_features")):
            return "projection"
        if is_module and not has_own_forward(child):
            return None
        if match_activation(child):
            return "activation"
        return "dropout" if _is_dropout(child) else None

    def match_expression(self, rewriter: Rewriter, node: ast.expr) -> None:
        if (x := rewriter.get_operand(node, "projection", "biased")) is not None:
            if chain := _match_recomputed(rewriter, x, node):
                edit = rewriter.redirect_to(defer_bias, ast.Constant(False))
                rewriter.commit(chain.add_edit(node, edit), node, self.name)
        elif chain := _match_hidden(rewriter, node):
            edit = chain.edits[node]
            chain.add_edit(node, lambda old: rewriter.make_call(materialize, edit(old)))
            rewriter.commit(chain, node, self.name)

    def explain_mismatch(self, module: nn.Module, fusion: Fusion) -> str | None:
        is_mlp = fusion.has_class_name(MLP_NAME) and not contains_mlp(module)
        if not (is_mlp or fusion.has_class_name(LAYER_NAME)) or self.name in fusion.kinds:
            return None
        for name, child in () if fusion.unreadable_reason else module.named_children():
            if _ACTIVATION_NAME.search(name) and name not in dict(fusion.roles):
                return f"its activation, {type(child).__name__}, is not one that torchact fuses"
        return fusion.describe_mismatch("an MLP") if is_mlp else None

    def get_replaced_layers(self, module: nn.Module) -> Iterable[nn.Module]:
        return filter(match_activation, module.children())


class RecomputeTransform(Transform):
    """An option of `MlpTransform`, which then includes the down projection in its chains."""

    name = "recompute"
    flag_help = "recompute each MLP's activation in the backward pass, instead of saving it"

    def is_enabled(self, options: Mapping[str, bool]) -> bool:
        if options["recompute"] and not options["mlp"]:
            raise ValueError("recompute=True changes how MLPs are fused, so it needs mlp=True")
        return options["recompute"]

    def explain_mismatch(self, module: nn.Module, fusion: Fusion) -> str | None:
        if "mlp" not in fusion.kinds:
            return None
        for name in sorted(fusion.matches.get(self.name, ())):
            layer = getattr(module, name)
            is_plain = type(layer) in LINEAR_CLASSES and has_own_forward(layer)
            if not (is_plain and get_plain_parameters(layer)):
                return f"recompute needs {name} to be a plain linear layer, without adapters or fp8"
        if self.name not in fusion.matches:
            return "recompute needs the projection to follow the activation directly, in one method"
        return None


def contains_mlp(module: nn.Module) -> bool:
    """Whether the class name of a child of `module` suggests an MLP or experts."""
    names = " ".join(type(child).__name__ for child in module.children())
    return "Experts" in names or MLP_NAME.search(names) is not None


# Matchers. Each returns the chain that makes `node` evaluate to a `DeferredOp`.


def match_projection(
    rewriter: Rewriter, node: ast.expr, is_enabled: ast.expr | None = None
) -> Chain:
    """Defer the bias of `node` if it is a biased projection, in calls where `is_enabled` holds."""
    value = rewriter.dataflow.get_single_use_value(node)
    if (x := rewriter.get_operand(value, "biased")) is not None:
        edit = rewriter.redirect_to(defer_bias, is_enabled or ast.Constant(True))
        return (_match_recomputed(rewriter, x, value) or Chain()).add_edit(value, edit)
    return Chain(inputs=[] if rewriter.get_operand(value, "projection") else [node])


def get_dropout_operand(rewriter: Rewriter, node: ast.expr) -> ast.expr | None:
    """`x`, if `node` calls a dropout child on `x`, or is `F.dropout(x, p, training)`."""
    match node:
        case ast.Call(function, [x, *others], keywords) if node not in rewriter.edits:
            if rewriter.source.resolve_global(function) is _DROPOUT_FUNCTION and len(others) <= 2:
                is_starred = any(isinstance(argument, ast.Starred) for argument in node.args)
                return None if is_starred or {k.arg for k in keywords} - {"p", "training"} else x
    return rewriter.get_operand(node, "dropout")


def append_dropout(rewriter: Rewriter, chain: Chain, node: ast.expr) -> Chain:
    """Extend `chain` by the dropout call `node`."""
    chain.has_dropout = True
    function = defer_dropout if get_child_name(node) else defer_dropout_function
    return chain.add_edit(node, rewriter.redirect_to(function))


def _match_recomputed(rewriter: Rewriter, x: ast.expr, projection: ast.expr) -> Chain | None:
    """Defer `x`, the input of `projection`, so that the backward pass recomputes it."""
    if "recompute" not in rewriter.fusion.switches:
        return None
    chain = _match_hidden(rewriter, rewriter.dataflow.get_single_use_value(x))
    if chain is None or not rewriter.is_safe(chain, projection):
        return None
    rewriter.fusion.matches.setdefault("recompute", set()).add(get_child_name(projection))
    return Chain(chain.edits, kinds={"mlp"})


def _match_hidden(rewriter: Rewriter, node: ast.expr) -> Chain | None:
    """An activation or a gated activation, with optional dropout."""
    if (x := get_dropout_operand(rewriter, node)) is None:
        return _match_activated(rewriter, node)
    chain = _match_activated(rewriter, rewriter.dataflow.get_single_use_value(x))
    return chain and append_dropout(rewriter, chain, node)


def _match_activated(rewriter: Rewriter, node: ast.expr) -> Chain | None:
    """`activation(projection)`, or `activation(a) * b` where `a` or `b` is a projection."""
    activate = rewriter.redirect_to(defer_activation)
    if (x := _get_activation_operand(rewriter, node)) is not None:
        is_projected = _is_projected(rewriter, x)
        return match_projection(rewriter, x).add_edit(node, activate) if is_projected else None
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Mult):
        return None
    for factor, up in ((node.left, node.right), (node.right, node.left)):
        activation = rewriter.dataflow.get_single_use_value(factor)
        gate = _get_activation_operand(rewriter, activation)
        if gate and (_is_projected(rewriter, gate) or _is_projected(rewriter, up)):
            chain = _match_packed(rewriter, gate, up)
            chain = chain or match_projection(rewriter, gate).merge(match_projection(rewriter, up))
            chain.add_edit(activation, activate)
            return chain.add_edit(node, rewriter.redirect_to(defer_gate))
    return None


def _match_packed(rewriter: Rewriter, gate: ast.expr, up: ast.expr) -> Chain | None:
    """`gate` and `up` as the only uses of the two halves of one tensor."""
    first, second = map(rewriter.dataflow.get_origin, (gate, up))
    are_halves = first.value is second.value and {first.tuple_index, second.tuple_index} == {0, 1}
    packed = match_halves(first.value)
    if packed is None or not (are_halves and first.is_single_use and second.is_single_use):
        return None
    chain = match_projection(rewriter, packed)
    return chain.add_edit(first.value, lambda n: rewriter.make_call(defer_halves, match_halves(n)))


def _get_activation_operand(rewriter: Rewriter, node: ast.expr) -> ast.expr | None:
    """`x`, if `node` is `activation(x)` and no later code overwrites `x`, which kernels save."""
    x = rewriter.get_operand(node, "activation")
    if isinstance(node, ast.Call) and node not in rewriter.edits:
        function = rewriter.source.resolve_global(node.func)
        x = get_only_argument(node) if match_activation(function) else x
    return None if x in rewriter.aliases.overwritten else x


def _is_projected(rewriter: Rewriter, node: ast.expr) -> bool:
    """Whether `node` is the result of a projection, or one half of a tensor."""
    value = rewriter.dataflow.get_origin(node.value if isinstance(node, ast.Subscript) else node)[0]
    return rewriter.get_role(value) in ("projection", "biased") or match_halves(value) is not None


# The functions that a rewritten method calls


def defer_bias(layer: Any, x: Any, is_enabled: bool) -> Any:
    """`layer(x)`, with its bias deferred if `is_enabled`. A deferred `x` is not saved."""
    recomputes = type(x) is DeferredOp
    if recomputes and (x.half is not None or not torch.is_grad_enabled()):
        x, recomputes = materialize(x), False
    cls = type(layer)
    is_useful = recomputes or (is_enabled and is_plain_tensor(x))
    is_skipped = is_useful and cls in LINEAR_CLASSES and can_skip_call(layer, get_input(x))
    if is_skipped and (parameters := get_plain_parameters(layer)):
        weight, bias = parameters
        if recomputes:
            count_fusion("mlp")
            count_fusion("recompute")
            y = torchact.act_linear(
                x.x, weight if cls is nn.Linear else weight.t(), activation=x.activation, p=x.p,
                bias=x.bias, params=x.params, out_bias=None if is_enabled else bias,
                **(x.gating or {}),
            )  # fmt: skip
        else:
            y = F.linear(x, weight) if cls is nn.Linear else torch.matmul(x, weight)
        return DeferredOp(y, bias) if is_enabled and bias is not None else y
    if recomputes:
        count_unsupported("recompute", (), "the down projection is not a plain linear layer")
    return layer(materialize(x))


def defer_halves(value: Any) -> Any:
    """`value.chunk(2, -1)`, such that `defer_gate` can read both halves from the packed tensor."""
    x, bias = (value.x, value.bias) if type(value) is DeferredOp else (value, None)
    if is_row_major(x) and x.shape[-1] % 2 == 0:
        return DeferredOp(x, bias, 0), DeferredOp(x, bias, 1)
    return materialize(value).chunk(2, -1)


def defer_activation(child: Any, value: Any) -> Any:
    """`child(value)`, for an activation's module or function."""
    is_supported = type(value) is DeferredOp or is_row_major(value)
    if is_supported and (spec := get_skippable_activation(child, get_input(value))) is not None:
        value = value if type(value) is DeferredOp else DeferredOp(value)
        value.activation, value.params = spec
        return value
    if not is_supported:
        count_unsupported("mlp", [value], "its input is not in row-major layout")
    elif is_recording() and not match_activation(child):
        count_fallback(f"mlp: its activation, {type(child).__name__}, is not one that is fused")
    return child(materialize(value))


def defer_gate(left: Any, right: Any) -> Any:
    """`left * right`, of which one is a result of `defer_activation`."""
    is_gate_left = type(left) is DeferredOp and left.activation is not None
    gate, up = (left, right) if is_gate_left else (right, left)
    if type(gate) is DeferredOp and gate.activation is not None:
        x, bias, half = (up.x, up.bias, up.half) if type(up) is DeferredOp else (up, None, None)
        if gate.half is not None and half is not None:
            gate.gating = {"packed": "gate_last" if gate.half else "gate_first"}
            gate.half = None
            return gate
        if gate.half is None and is_row_major(x) and x.shape == gate.x.shape:
            gate.gating = {"up": x}
            gate.bias = None if gate.bias is None and bias is None else (gate.bias, bias)
            return gate
        count_unsupported("mlp", [x], "its gate and up projections differ in shape or layout")
    return materialize(left) * materialize(right)


def defer_dropout(child: Any, value: Any) -> Any:
    """`child(value)`, for a dropout module."""
    x = get_input(value)
    if _is_dropout(child) and isinstance(x, Tensor) and can_skip_call(child, x):
        return defer_dropout_function(_DROPOUT_FUNCTION, value, child.p, child.training)
    return child(materialize(value))


def defer_dropout_function(function: Any, value: Any, p: Any = 0.5, training: Any = True) -> Any:
    """`function(value, p, training)`, for `torch.nn.functional.dropout`."""
    if function is _DROPOUT_FUNCTION and isinstance(p, (float, int)) and 0 <= p <= 1:
        if not training or not p:
            return value
        if type(value) is not DeferredOp or value.p:
            value = materialize(value)
            value = DeferredOp(value) if is_row_major(value) else value
        if type(value) is DeferredOp:
            value.p = p
            return value
    return function(materialize(value), p=p, training=training)


def _is_dropout(child: Any) -> bool:
    """Whether `child` is a module that drops single elements, out of place."""
    is_dropout = type(child) in _DROPOUT_CLASSES
    return is_dropout and not child.inplace and not child.__dict__.get("broadcast_dims")
