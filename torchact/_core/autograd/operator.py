"""The operator `torchact::run`, which represents a pass to tracers, transforms and subclasses.

The compiler treats it as opaque on every device, so compiled calls give the bits of eager ones. A
call is encoded as a string, because the dispatcher spends time on every argument. Exported programs
store that string: JSON of the names of the arrays, and of those fields of the `Call` and its
options that do not have their default. So a field may be added, but none may change its meaning.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from shared_kernels.base.family import FAMILIES, MASK_AXES, Arrays, Call
from shared_kernels.random.keys import KeyWords
from torchact._core.autograd import passes
from torchact._core.compat import dispatcher, dynamo, tracing
from torchact._core.cuda import launch_cache
from torchact._core.portable import onnx as onnx  # registers the translations
from torchact._core.portable import traceable
from torchact._core.runtime.arrays import empty_results

LIBRARY = torch.library.Library("torchact", "FRAGMENT")
LIBRARY.define(
    "run(str call, Tensor[] arrays, SymInt[] key_words=[]) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
)
RUN = torch.ops.torchact.run.default


def call_operator(call: Call, arrays: Arrays, key_words: KeyWords) -> list[Tensor]:
    """Run the pass `call` on `arrays` through `torchact::run`, and return its results."""
    fields: Any = (*call.replace(donates=False),)  # the operator must not overwrite its inputs
    if torch.compiler.is_dynamo_compiling():
        fields = dynamo.specialize_scalars(fields)
    text = encode_call(tuple(arrays), fields)
    key_args = [list(key_words)] if key_words else []
    results: list[Tensor] = RUN(text, list(arrays.values()), *key_args)
    return results


@dynamo.assume_constant
def encode_call(names: Sequence[str], fields: Sequence[Any]) -> str:
    """Return the JSON call string for `Call(*fields)` on arrays with the given `names`."""

    def non_default_fields(value: Any) -> dict[str, Any]:
        defaults = value._field_defaults
        return {k: v for k, v in value._asdict().items() if k not in defaults or v != defaults[k]}

    call = Call(*fields)
    options = non_default_fields(FAMILIES[call.family].options(*call.options))
    encoded = {**non_default_fields(call), "options": options, "arrays": names}
    return json.dumps(encoded, separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def _parse_call(text: str) -> tuple[Call, tuple[str, ...]]:
    def to_hashable(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: to_hashable(item) for name, item in value.items()}
        return tuple(map(to_hashable, value)) if isinstance(value, list) else value

    try:
        fields = to_hashable(json.loads(text))
        names, options = fields.pop("arrays"), fields.pop("options")
        call = Call(options=FAMILIES[fields["family"]].options(**options), **fields)
        declared = {**FAMILIES[call.family].axes(call.options).by_array, **MASK_AXES}
        for name in (*names, *dict(call.results)):
            if name.removeprefix("d_") not in declared:
                raise ValueError(f"the family {call.family} has no array {name!r}")
        return call, names
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"this release of torchact does not know the call {text}; "
            "a program exported by a later release needs that release"
        ) from error


def decode_call(text: str, tensors: Sequence[Tensor]) -> tuple[Call, Arrays]:
    """Return the `Call` that the call string `text` encodes, and `tensors` by name."""
    call, names = _parse_call(text)
    return call, dict(zip(names, tensors, strict=True))


@dynamo.skip_compile
def _run_op(text: str, tensors: Sequence[Tensor], key_words: Sequence[int] = ()) -> list[Tensor]:
    return list(passes.run_pass(*_parse_call(text), tensors, tuple(key_words)))


@dynamo.skip_compile
def _fast_call(dispatch: Any, call: str, arrays: Sequence[Tensor], key_words: Any = ()) -> Any:
    """Handle a Python call of the operator, and fall back to `dispatch` if the plan cannot run.

    A compiled graph's call thus skips the dispatcher, which would double its host time.
    """
    needs_dispatcher = is_grad_enabled() or tracing.has_function_mode() or tracing.has_mode()
    if not needs_dispatcher:
        signature = _parse_call(call)
        if plan := launch_cache.get(signature, arrays) or passes.plan_if_eager(*signature, arrays):
            return list(plan(arrays, key_words))
    if tracing.is_exporting_to_onnx():  # the exporter needs PyTorch's own operators
        return list(traceable.run_pass(*decode_call(call, arrays), tuple(key_words)).values())
    return dispatch(call, arrays, key_words)


def _fake_op(text: str, tensors: Sequence[Tensor], key_words: Sequence[int] = ()) -> list[Tensor]:
    return empty_results(*decode_call(text, tensors))


def batch_call(call: Call, arrays: Arrays, axes: Sequence[Any], size: int) -> tuple[Call, Arrays]:
    """Return `call` and `arrays` with a leading batch axis of `size`, for a single launch.

    `axes` has the `vmap` axis of each array, or None for an array to broadcast.
    """
    moved = {
        name: tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for (name, tensor), axis in zip(arrays.items(), axes, strict=True)
    }
    return call.replace(batch_dims=call.batch_dims + 1), moved


def _vmap_rule(
    info: Any, axes: Any, text: str, tensors: Sequence[Tensor], key_words: Sequence[int] = ()
) -> tuple[list[Tensor], list[int]]:
    call, arrays = batch_call(*decode_call(text, tensors), axes[1], info.batch_size)
    results = call_operator(call, arrays, tuple(key_words))
    return results, [0] * len(results)


dispatcher.intercept_calls(RUN, _fast_call)
LIBRARY.impl("run", _run_op, "CompositeExplicitAutograd")
torch.library.register_fake(RUN, _fake_op, lib=LIBRARY)
torch.library.register_vmap(RUN, _vmap_rule, lib=LIBRARY)
