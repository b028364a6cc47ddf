"""Rotary embedding: `rotary([transpose] [norm] q, [transpose] [norm] k, ...)`.

The function `rotary` is recognized by its arithmetic.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

import torchact
from torchact._core.runtime.modules import CodeSnapshot, get_package
from torchact.hf.analysis import patterns
from torchact.hf.rewrite import guards
from torchact.hf.rewrite.guards import is_plain_tensor
from torchact.hf.rewrite.record import count_fusion
from torchact.hf.rewrite.rewriter import Chain, Rewriter
from torchact.hf.rewrite.transform import Fusion, Transform
from torchact.hf.transforms.norm import Norm, NormArguments, get_norm_operand, get_skippable_norm

type Pairs = Literal["halves", "interleaved"]

_ROTARY_NAME = re.compile("apply.*(rotary|rope)")
_MIDDLE = "{x}.shape[-1] // 2"
_ROTATED: dict[Pairs, str] = {
    "halves": f"torch.cat((-{{x}}[..., {_MIDDLE} :], {{x}}[..., : {_MIDDLE}]), dim=-1)",
    "interleaved": "torch.stack((-{x}[..., 1::2], {x}[..., ::2]), dim=-1).flatten(-2)",
}
_FULL = "{x} * COS + {rotated} * SIN"
_LEADING = "X[..., : COS.shape[-1]]"
_PARTIAL = f"torch.cat(({_FULL}, X[..., COS.shape[-1] :]), dim=-1)"


class RopeTransform(Transform):
    name = "rope"
    flag_help = "do not fuse rotary embedding"

    def match_expression(self, rewriter: Rewriter, node: ast.expr) -> None:
        if not isinstance(node, ast.Call):
            return
        rotary = match_rotary(rewriter.source.resolve_global(node.func))
        count = rotary.operand_count if rotary else 0
        heads = [x for x in node.args[:count] if not isinstance(x, ast.Starred)]
        if rotary is None or len(heads) != count:
            if _ROTARY_NAME.search(name := ast.unparse(node.func).rpartition(".")[2]):
                rewriter.fusion.matches.setdefault(self.name, set()).add(name)
            return

        for x in heads:
            value = rewriter.dataflow.get_single_use_value(x)
            if transposed := patterns.match_exactly("X.transpose(1, 2)", value):
                value = rewriter.dataflow.get_single_use_value(transposed["X"])
            if (operand := get_norm_operand(rewriter, value)) is not None:
                chain = Chain({value: rewriter.redirect_to(defer_norm)}, [operand])
                rewriter.commit(chain, node, self.name)

        def edit_call(old: ast.Call) -> ast.expr:
            arguments = ast.Name("self", ast.Load()), old.func, *old.args
            return rewriter.make_call(rotary.apply_rotary, *arguments, keywords=old.keywords)

        rewriter.commit(Chain({node: edit_call}), node, self.name)

    def explain_mismatch(self, module: nn.Module, fusion: Fusion) -> str | None:
        names = fusion.matches.get(self.name)
        return f"{min(names)} matches no known pattern of rotary embedding" if names else None

    def get_replaced_layers(self, module: nn.Module) -> Iterable[nn.Module]:
        return filter(match_rotary, guards.get_hub_functions(module))


def defer_norm(child: Any, x: Any) -> Any:
    """`child(x)`, for heads that are rotated next."""
    norm = get_skippable_norm(child, x)
    if norm is not None and not norm.centred and is_plain_tensor(x) and x.ndim == 4:
        arguments = norm.get_arguments(norm.get_state(child), x, x.dtype)
        if arguments is not None and arguments[-1] == x.dtype:
            return DeferredNorm(x, norm, arguments)
    return child(x)


class DeferredNorm:
    """The RMS norm of heads `x`, deferred until they are rotated."""

    __slots__ = ("arguments", "norm", "x")

    def __init__(self, x: Tensor, norm: Norm, arguments: NormArguments) -> None:
        self.x, self.norm, self.arguments = x, norm, arguments

    def materialize(self) -> Tensor:
        return self.norm.run_kernel(self.x, self.arguments)

    def transpose(self, first: int, second: int) -> DeferredNorm:
        """`Tensor.transpose`, for axes `first` and `second` that come before the last axis."""
        return DeferredNorm(self.x.transpose(first, second), self.norm, self.arguments)


class Rotation(NamedTuple):
    """Which features of a head a rotary function pairs, and which dtype its result has."""

    pairs: Pairs
    partial: bool
    """Whether the tables may be narrower than the heads."""
    promotes: bool
    """Whether the dtype of the tables takes part in the result's type promotion."""


@dataclass(frozen=True)
class Rotary:
    """A function that rotates its first argument, or its first two, by the same tables."""

    function: Callable[..., Any]
    code: CodeSnapshot
    """`function`, or the one inside it if it is a module."""
    operand_count: int
    rotation: Rotation
    get_tables: Callable[..., tuple[Any, Any] | None]
    """Maps the arguments of `function` to its cosines and sines, or None if a helper changed."""
    hub_forward: Any
    """Set if `function` is a module that the `kernels` package can point at another kernel."""

    def apply_rotary(self, module: nn.Module, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`function(*args, **kwargs)` in the `forward` of `module`. Heads may be `DeferredNorm`."""
        heads, others = args[: self.operand_count], args[self.operand_count :]
        tensors = [x.x if type(x) is DeferredNorm else x for x in heads]
        tables = None
        if function is self.function and self._is_unchanged(module, tensors[0]):
            tables = self.get_tables(*tensors, *others, **kwargs)
            if tables is not None and self._is_supported(tensors, *tables):
                count_fusion("rope")
                if self.operand_count == 1:
                    return self._rotate_heads(heads[0], *tables)
                return self._rotate_heads(heads[0], *tables), self._rotate_heads(heads[1], *tables)
        replaced = "the rotary function has been replaced, or has hooks or a Hub kernel"
        mismatch = "the shapes or dtypes of its heads and tables are not supported"
        guards.count_unsupported("rope", tensors, replaced if tables is None else mismatch)
        normalized = [x.materialize() if type(x) is DeferredNorm else x for x in heads]
        return function(*normalized, *others, **kwargs)

    def _is_unchanged(self, module: nn.Module, x: Any) -> bool:
        if not isinstance(x, Tensor) or not self.code.matches(self.code.function):
            return False
        forward = self.hub_forward
        return forward is None or guards.can_skip_hub_function(module, self.function, forward, x)

    def _is_supported(self, heads: list[Any], cos: Any, sin: Any) -> bool:
        if not (is_plain_tensor(cos) and is_plain_tensor(sin)):
            return False
        table = cos.shape
        width = table[-1]
        if sin.shape != table or sin.dtype != cos.dtype or width % 2 or not width:
            return False
        for x in heads:
            if not is_plain_tensor(x) or x.dtype != heads[0].dtype or x.ndim < len(table):
                return False
            shape = x.shape
            if width > shape[-1] or (width < shape[-1] and not self.rotation.partial):
                return False
            for axis in range(-len(table), -1):
                if table[axis] != 1 and table[axis] != shape[axis]:
                    return False
        return True

    def _rotate_heads(self, heads: Tensor | DeferredNorm, cos: Tensor, sin: Tensor) -> Tensor:
        x = heads.x if isinstance(heads, DeferredNorm) else heads
        pairs, _, promotes = self.rotation
        if promotes and x.dtype != cos.dtype:
            x = x.to(torch.promote_types(x.dtype, cos.dtype))
        options: dict[str, Any] = {"pairs": pairs, "rotary_dim": cos.shape[-1]}
        if isinstance(heads, DeferredNorm):
            weight, _, eps, _ = heads.arguments
            options |= {"eps": eps, "weight_offset": heads.norm.offset}
            count_fusion("norm")
            return torchact.rms_norm_rope(x, weight, cos, sin, **options)
        return torchact.rope(x, cos, sin, **options)


def match_rotary(function: Any) -> Rotary | None:
    """The rotary embedding that `function` computes, or None if it matches no pattern."""
    inner, hub_forward = function, None
    if isinstance(function, nn.Module) and get_package(type(function).forward) == "kernels":
        hub_forward = type(function).forward
        inner = inspect.getclosurevars(hub_forward).nonlocals.get("func")
    if not inspect.isfunction(inner) or not {"cos", "sin"} <= {*inner.__code__.co_varnames}:
        return None
    if (expression := patterns.inline_function(inner)) is None:
        return None

    match expression.value, expression.parameter_names:
        case ast.Tuple([first, second]), [q, k, *_]:
            heads = [q, k]
            match = _match_rotation(first, q, heads)
            if match != _match_rotation(second, k, heads):
                return None
        case value, [x, *_]:
            heads = [x]
            match = _match_rotation(value, x, heads)
        case _:
            return None
    if match is None:
        return None
    rotation, tables = match

    helpers = expression.helpers
    names = {f"_checked_{name}": CodeSnapshot(helper) for name, helper in helpers.items()}
    guard = " and ".join(f"_checked_{name}.matches({name})" for name in helpers) or "True"
    get_tables = expression.source.compile_expression(f"({tables}) if {guard} else None", names)
    return Rotary(function, CodeSnapshot(inner), len(heads), rotation, get_tables, hub_forward)


def _match_rotation(result: ast.expr, x: str, heads: list[str]) -> tuple[Rotation, str] | None:
    """How `result` rotates the parameter `x`, and the source text of its two tables."""
    for pairs, rotated in _ROTATED.items():
        for partial, pattern, part in ((False, _FULL, "X"), (True, _PARTIAL, _LEADING)):
            pattern = pattern.format(x=part, rotated=rotated.format(x=part))
            for bindings in patterns.find_matches(pattern, result, x):
                tables = ast.Tuple([bindings[name] for name in ("COS", "SIN")], ast.Load())
                if any(isinstance(n, ast.Name) and n.id in heads for n in ast.walk(tables)):
                    continue
                leaves = {"cos": "tables", "sin": "tables", **dict.fromkeys(heads, "heads")}
                dtypes = patterns.infer_dtypes(result, leaves)
                if dtypes in ({"heads"}, {"heads", "tables"}):
                    return Rotation(pairs, partial, "tables" in dtypes), ast.unparse(tables)
    return None
