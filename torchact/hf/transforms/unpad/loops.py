"""Leaving the hidden states packed between layers, where a model's loop only passes them on.

    for layer in self.layers:           for layer in self.layers:
        h = layer(h, ...)                   h = call_layer(layer, h, ...)
                                        h = pad_states(h)

The layer's checkpoint then saves packed states too.
"""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchact._core.compat import hooks
from torchact.hf.rewrite.rewriter import Rewriter
from torchact.hf.rewrite.wrapping import Layer, has_wrapper
from torchact.hf.transforms.unpad.layers import ALREADY_PACKED, KEYWORD, ForwardPass, describe_call
from torchact.hf.transforms.unpad.packing import Packing, pad_outputs
from torchact.hf.transforms.unpad.trials import TrialResult


class PackedStates(NamedTuple):
    """A layer's output. It is no tensor, so that no other code could take it for a padded one."""

    tensor: Tensor
    packing: Packing
    padded_like: Tensor
    """An earlier layer's padded input, for its shape and dtype. It is no argument of a layer."""


def match_layer_loop(rewriter: Rewriter, loop: ast.stmt) -> None:
    """Rewrite `loop` if it passes `**kwargs` in a call `h = f(h, ...)`, its only use of `h`."""
    if not isinstance(loop, ast.For):
        return
    calls = {}
    for node in ast.walk(loop):
        match node:
            case ast.Assign(
                [ast.Name(name)],
                ast.Call(args=[ast.Name(argument), *_], keywords=[*_, ast.keyword(None)]) as call,
            ) if name == argument and name not in rewriter.dataflow.untracked_names:
                calls[name] = call
    uses = [node for node in ast.walk(loop) if isinstance(node, ast.Name) and node.id in calls]
    if len(uses) == 2:
        ((name, call),) = calls.items()
        padded = rewriter.make_call(pad_states, ast.Name(name, ast.Load()))
        assignment = ast.Assign([ast.Name(name, ast.Store())], padded)
        rewriter.edits[call] = rewriter.redirect_to(call_layer)
        rewriter.edits[loop] = lambda edited: ast.Try([edited], [], [], [assignment])


def pad_states(x: Any) -> Any:
    return x.packing.pad(x.tensor) if type(x) is PackedStates else x


def call_layer(layer: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`layer(x, *args, **kwargs)`, where both `x` and the result may be `PackedStates`."""
    forward_pass: ForwardPass | None = kwargs.get(KEYWORD)
    padded, packed = (x.padded_like, x.tensor) if type(x) is PackedStates else (x, None)
    is_eager = not torch.compiler.is_compiling()
    if not (is_eager and forward_pass and isinstance(padded, Tensor) and _is_unobserved(layer)):
        return layer(pad_states(x), *args, **kwargs)

    call = describe_call(layer, layer.forward, (padded, *args), kwargs | {KEYWORD: ALREADY_PACKED})
    assert call is not None
    route = forward_pass.get_layer_route(call)
    if not isinstance(route, TrialResult):
        return layer(pad_states(x), *args, **kwargs)
    outputs = forward_pass.run_packed(call._replace(forward=layer), route, packed)
    packing = forward_pass.get_packing()
    has_same_dtype = type(outputs) is Tensor and outputs.dtype == padded.dtype
    if has_same_dtype and outputs.shape == (1, packing.size, *padded.shape[2:]):
        return PackedStates(outputs, packing, padded.detach() if packed is None else padded)
    return pad_outputs(outputs, packing)


def _is_unobserved(layer: Any) -> bool:
    """Whether only transformers' checkpoint runs between a call of `layer` and its wrapper."""
    is_plain = has_wrapper(layer, "unpad") and type(layer).__call__ is Layer.__call__
    return is_plain and hooks.is_unhooked(layer) and not hooks.is_compiled(layer)
