"""Recognizing the gate of an experts module by its arithmetic."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shared_kernels.arguments.activation import Activation
from shared_kernels.families.act.calls import Packed
from torchact.hf.analysis import patterns
from torchact.hf.transforms.activations import get_skippable_activation

_PACKINGS: dict[Packed, tuple[str, str]] = {
    "gate_first": ("X.chunk(2, dim=-1)[0]", "X.chunk(2, dim=-1)[1]"),
    "gate_last": ("X.chunk(2, dim=-1)[1]", "X.chunk(2, dim=-1)[0]"),
    "interleaved": ("X[..., ::2]", "X[..., 1::2]"),
}
_ACTIVATED = ("ACTIVATION({0})", "({0} * torch.sigmoid({0} * BETA))")
_SHIFTED = ("{0}", "({0} + OFFSET)")
_CAP, _CLIP = "{0}.clamp(max=LIMIT)", "{0}.clamp(min=-LIMIT, max=LIMIT)"
_IF_LIMIT_IS_SET = "({} if LIMIT is not None else {{0}})"
_CLAMPS = [  # of the gate, of its activation, and of the other half
    ("{0}", "{0}", "{0}"),
    (_CAP, "{0}", _CLIP),
    ("{0}", _CAP, _CLIP),
    (_IF_LIMIT_IS_SET.format(_CAP), "{0}", _IF_LIMIT_IS_SET.format(_CLIP)),
    ("{0}", _IF_LIMIT_IS_SET.format(_CAP), _IF_LIMIT_IS_SET.format(_CLIP)),
]
_SETTINGS = {"ACTIVATION": None, "BETA": None, "LIMIT": None, "OFFSET": 0.0}


@dataclass(frozen=True)
class Gate:
    """A method that computes `torchact.gated` of a packed array."""

    packed: Packed
    limit_after: bool
    get_settings: Callable[[Any, None], tuple[Any, ...]]
    """Maps the method's arguments to the current value of each name in `_SETTINGS`."""

    def get_options(self, module: Any, x: Tensor) -> dict[str, Any] | None:
        """The keywords of `torchact.gated` for `module`, or None if it does not support them."""
        function, beta, limit, offset = self.get_settings(module, None)
        is_swish = isinstance(beta, (float, int))
        swish = (Activation("swish", beta=beta), None) if is_swish else None
        spec = swish or get_skippable_activation(function, x)
        is_valid_limit = limit is None or (isinstance(limit, (float, int)) and limit > 0)
        if spec is None or not is_valid_limit or not isinstance(offset, (float, int)):
            return None
        return {
            "activation": spec[0],
            "params": spec[1],
            "packed": self.packed,
            "limit": limit,
            "limit_after": self.limit_after,
            "up_offset": offset,
        }


def match_gate(owner: type, method: Any) -> Gate | None:
    """The gate that `method` of the class `owner` computes, or None if it matches no pattern."""
    expression = patterns.inline_function(method, owner)
    if expression is None or len(expression.parameter_names) != 2 or expression.helpers:
        return None
    x, source = expression.parameter_names[1], expression.source
    variants = itertools.product(_PACKINGS.items(), _CLAMPS, _ACTIVATED, _SHIFTED)
    for (packed, (gate, up)), (before, after, clip), activated, shifted in variants:
        left = after.format(activated.format(before.format(gate)))
        pattern = f"{left} * {shifted.format(clip.format(up))}"
        for bindings in patterns.find_matches(pattern, expression.value, x):
            values = [bindings.get(name, ast.Constant(value)) for name, value in _SETTINGS.items()]
            if all(_is_setting(value, x) for value in values):
                get_settings = source.compile_expression(", ".join(map(ast.unparse, values)), {})
                return Gate(packed, "LIMIT" in after, get_settings)
    return None


def _is_setting(node: ast.expr, x: str) -> bool:
    """Whether `node` is a constant, or a dotted name that does not start with `x`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and node.id != x)
