"""Norms: recognizing a hand-written one by its arithmetic, and running it as one kernel."""

from __future__ import annotations

import ast
import inspect
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchact
from shared_kernels.tiling.rows import MAX_WIDTH
from torchact._core.runtime.modules import CodeSnapshot, has_own_forward, snapshot_forwards
from torchact.hf.analysis import patterns
from torchact.hf.analysis.mutation import find_modules_with_overwritten_input
from torchact.hf.rewrite import guards
from torchact.hf.rewrite.guards import is_plain_parameter, is_row_major
from torchact.hf.rewrite.record import count_fusion
from torchact.hf.rewrite.rewriter import Rewriter
from torchact.hf.rewrite.transform import Fusion, Transform
from torchact.nn.norms import autocast_norm_dtype, default_eps

_NORM_NAME = re.compile(r"(RMS|Rms|Layer|L2)Norm")
_OVERWRITTEN_REASON = (
    "its input is overwritten later, and the kernel would save it for the backward pass"
)
_UNSUPPORTED_REASON = (
    f"its weight is sharded, quantized or wider than {MAX_WIDTH}, or a method has been replaced"
)
_CENTRED = "(X - X.mean(-1, keepdim=True))"
_NORMALIZED = {
    False: "(X * torch.rsqrt(X.pow(2).mean(-1, keepdim=True) + EPS))",
    True: f"({_CENTRED} * torch.rsqrt({_CENTRED}.pow(2).mean(-1, keepdim=True) + EPS))",
}
_SCALINGS = (
    "{normalized}",
    "{normalized} * WEIGHT",
    "{normalized} * (OFFSET + WEIGHT)",
    "{normalized} * WEIGHT + BIAS",
    "{normalized} * WEIGHT if WEIGHT_FLAG else {normalized}",
)

type ResultDtype = Literal["input", "weight", "promoted", "autocast"]
_RESULT_DTYPES: dict[frozenset[str], ResultDtype] = {
    frozenset(["input"]): "input",
    frozenset(["weight"]): "weight",
    frozenset(["input", "weight"]): "promoted",
}

type NormState = tuple[Any, Any, Any]
"""A module's weight, bias and epsilon, unchecked."""
type NormArguments = tuple[Tensor | None, Tensor | None, float, torch.dtype]
"""The weight, bias and epsilon of one call, and the dtype of its result."""


@dataclass(frozen=True, eq=False)
class Norm:
    """What a class of norms computes. Each string names an attribute that every call reads."""

    centred: bool
    result_dtype: ResultDtype
    """The source of the result's dtype. "autocast" is the input, unless autocast upcasts it."""
    eps: str
    weight: str | None = None
    bias: str | None = None
    weight_flag: str | None = None
    """A boolean attribute that says whether the weight is applied."""
    offset: float = 0.0
    helpers: tuple[tuple[str, CodeSnapshot], ...] = ()
    """The other methods that the expression was read from."""

    def get_state(self, module: nn.Module) -> NormState | None:
        """The attributes of `module`, or None if it no longer computes this norm."""
        if self is LAYER_NORM or self is RMS_NORM:
            eps = default_eps(torch.float32) if module.eps is None else module.eps
            if module.weight is None:  # then nothing would check the width
                return None
            return module.weight, module.bias if self.centred else None, eps
        for name, snapshot in self.helpers:
            if not guards.is_method_unchanged(module, name, snapshot):
                return None
        weight = bias = None
        if self.weight and (self.weight_flag is None or getattr(module, self.weight_flag)):
            if (weight := getattr(module, self.weight)) is None:
                return None
            bias = None if self.bias is None else getattr(module, self.bias)
        return weight, bias, getattr(module, self.eps)

    def get_arguments(
        self, state: NormState | None, x: Tensor, dtype: torch.dtype
    ) -> NormArguments | None:
        """The arguments for an input of `dtype` shaped like `x`, or None if unsupported."""
        if state is None:
            return None
        shape, (weight, bias, eps) = (x.shape[-1],), state
        if not isinstance(eps, (float, int)) or eps < 0 or not 0 < shape[0] <= MAX_WIDTH:
            return None
        if weight is not None:
            if not is_plain_parameter(weight) or weight.shape != shape:
                return None
            if bias is not None and not (
                is_plain_parameter(bias) and bias.shape == shape and bias.dtype == weight.dtype
            ):
                return None
            if self.result_dtype == "promoted":
                dtype = torch.promote_types(dtype, weight.dtype)
            elif self.result_dtype == "weight":
                dtype = weight.dtype
        if self.result_dtype == "autocast" and not x.is_cpu:
            if not x.is_cuda:
                return None
            if torch.is_autocast_enabled("cuda"):
                dtype = torch.float32 if self.centred else autocast_norm_dtype(F.rms_norm, dtype, x)
        return weight, bias, eps, dtype

    def run_kernel(self, x: Tensor, arguments: NormArguments) -> Tensor:
        """The norm of `x`, for `arguments` from `get_arguments`."""
        weight, bias, eps, dtype = arguments
        offset = self.offset
        count_fusion("norm")
        if self.centred:
            return torchact.layer_norm(x, weight, bias, eps=eps, weight_offset=offset, dtype=dtype)
        return torchact.rms_norm(x, weight, eps=eps, weight_offset=offset, dtype=dtype)

    def run_with_residual(
        self, module: nn.Module, x: Any, x_bias: Tensor | None, p: float, residual: Any
    ) -> Sequence[Tensor] | None:
        """`module(h)` and `h = residual + dropout(x + x_bias, p)`, or None if unsupported."""
        if not (is_row_major(x) and is_row_major(residual) and x.shape == residual.shape):
            return None
        dtype = torch.promote_types(x.dtype, residual.dtype)
        if (arguments := self.get_arguments(self.get_state(module), x, dtype)) is None:
            return None
        weight, bias, eps, dtype = arguments
        options: dict[str, Any] = {"eps": eps, "weight_offset": self.offset, "dtype": dtype}
        if self.centred:
            return torchact.add_layer_norm(x, residual, weight, bias, x_bias=x_bias, p=p, **options)
        return torchact.add_rms_norm(x, residual, weight, x_bias=x_bias, p=p, **options)

    def forward(self, module: nn.Module, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        """`module(x)`, with stock's strides, or `NotImplemented` if no kernel supports it."""
        reason = "its input is not in row-major layout"
        if args or kwargs:
            reason = "it is called with keywords or with several arguments"
        elif is_row_major(x):
            if (arguments := self.get_arguments(self.get_state(module), x, x.dtype)) is not None:
                return self.run_kernel(x, arguments)
            reason = _UNSUPPORTED_REASON
        elif type(x) is Tensor and x.ndim == 4 and not x.is_nested:
            by_token = x.transpose(1, 2)  # (batch, heads, tokens, width) is a view of this layout
            if is_row_major(by_token):
                y = self.forward(module, by_token)
                return y if y is NotImplemented else y.transpose(1, 2)
        guards.count_unsupported("norm", [x], reason)
        return NotImplemented


LAYER_NORM = Norm(True, "autocast", "eps", "weight", "bias")
RMS_NORM = Norm(False, "autocast", "eps", "weight")
"""What PyTorch's own modules compute when they normalize one axis."""

snapshot_forwards(nn.LayerNorm, nn.RMSNorm)


class NormTransform(Transform):
    """Fuses hand-written norms, and lets the residual and rope transforms fuse any norm."""

    name = "norm"
    flag_help = "do not fuse norms"

    def exclude_modules(self, model: nn.Module) -> Mapping[nn.Module, str]:
        """The norms whose input is overwritten after their call, as by `h += ...`.

        A stock norm may save a float32 copy of its input, but the kernel saves the input itself.
        """
        modules = find_modules_with_overwritten_input(model)
        return {m: _OVERWRITTEN_REASON for m in modules if self.get_role(m) or _match_norm(type(m))}

    def get_role(self, child: Any) -> str | None:
        is_builtin = type(child) in (nn.LayerNorm, nn.RMSNorm) and has_own_forward(child)
        return "norm" if is_builtin and getattr(child.weight, "ndim", None) == 1 else None

    def match_class(self, fusion: Fusion) -> None:
        if norm := _match_norm(fusion.stock):
            fusion.matches[self.name], fusion.role = norm, "norm"
            function = "layer_norm" if norm.centred else "rms_norm"
            comment = f"Its forward is one call of torchact.{function}, unless its parent fuses it."
            fusion.replace_forward(self.name, norm.forward, comment)

    def explain_mismatch(self, module: nn.Module, fusion: Fusion) -> str | None:
        is_norm = fusion.has_class_name(_NORM_NAME) and not [*module.children()]
        return fusion.describe_mismatch("a norm") if is_norm and not fusion.role else None

    def get_replaced_layers(self, module: nn.Module) -> Iterable[nn.Module]:
        return [module]


def get_norm_operand(rewriter: Rewriter, node: ast.expr) -> ast.expr | None:
    """`x`, if `node` is a call `self.norm(x)` that other transforms may fuse."""
    return rewriter.get_operand(node, "norm") if "norm" in rewriter.fusion.switches else None


def get_skippable_norm(child: Any, x: Any) -> Norm | None:
    """The norm that `child` computes, if the call `child(x)` may be skipped."""
    cls = type(child)
    if not isinstance(x, Tensor):
        return None
    if cls is nn.LayerNorm or cls is nn.RMSNorm:
        norm = LAYER_NORM if cls is nn.LayerNorm else RMS_NORM
        return norm if guards.can_skip_call(child, x) else None
    fusion = guards.get_skippable_fusion(child, x)
    return None if fusion is None else fusion.matches.get("norm")


def _match_norm(stock: type[nn.Module]) -> Norm | None:
    """The norm that the `forward` of `stock` computes, or None if it matches no pattern."""
    expression = patterns.inline_function(inspect.getattr_static(stock, "forward"), stock)
    if expression is None or expression.parameter_names[:-1] != ["self"]:
        return None
    if expression.source.tree.args.vararg or expression.source.tree.args.kwonlyargs:
        return None
    x, value = expression.parameter_names[1], expression.value
    helpers = tuple((name, CodeSnapshot(method)) for name, method in expression.helpers.items())
    for (centred, normalized), scaling in itertools.product(_NORMALIZED.items(), _SCALINGS):
        for bindings in patterns.find_matches(scaling.format(normalized=normalized), value, x):
            fields = _get_norm_fields(bindings)
            if fields is None or ("bias" in fields and not centred):
                continue
            leaves = {f"self.{fields[n]}": "weight" for n in ("weight", "bias") if n in fields}
            if result_dtype := _infer_result_dtype(value, {x: "input", **leaves}):
                return Norm(centred, result_dtype, helpers=helpers, **fields)
    return None


def _get_norm_fields(bindings: patterns.Bindings) -> dict[str, Any] | None:
    """`bindings` as fields of `Norm`, if the offset is a number and all else is an attribute."""
    fields: dict[str, Any] = {}
    for name, node in bindings.items():
        match name, patterns.strip_casts(node):
            case "X", _:
                pass
            case "OFFSET", ast.Constant(float(value) | int(value)):
                fields["offset"] = float(value)
            case _, ast.Attribute(ast.Name("self"), attribute) if name != "OFFSET":
                fields[name.lower()] = attribute
            case _:
                return None
    return fields


def _infer_result_dtype(value: ast.expr, leaves: dict[str, str]) -> ResultDtype | None:
    # Means that are not taken in float32 make the result's dtype depend on autocast.
    means = (n.value for n in ast.walk(value) if isinstance(n, ast.Attribute) and n.attr == "mean")
    if any(patterns.infer_dtypes(averaged, leaves) != {"float32"} for averaged in means):
        return None
    return _RESULT_DTYPES.get(patterns.infer_dtypes(value, leaves))
