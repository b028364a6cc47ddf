"""Jagged tensors: a call runs on their values, which merge the batch and ragged axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shared_kernels.base.family import FAMILIES, Arrays, Call
from torchact._core.compat import tensor_types


def is_jagged(value: Any) -> bool:
    """Whether `value` is a nested tensor of the jagged layout."""
    return isinstance(value, Tensor) and value.layout == torch.jagged


def is_strided_nested(value: Any) -> bool:
    """Whether `value` is a nested tensor of the older layout, as `nn.TransformerEncoder` makes."""
    return isinstance(value, Tensor) and value.is_nested and value.layout == torch.strided


def apply_to_values(
    dense: Callable[[Call, Arrays, Any], Sequence[Tensor]], call: Call, inputs: Arrays, key: Any
) -> list[Tensor]:
    """Apply `dense` to the values of `inputs`. The results get the first input's offsets."""
    family, main = FAMILIES[call.family], next(iter(inputs))
    axes, labels, like = family.axes(call.options), family.labels(call.options), inputs[main]
    label, ragged = labels.get(main, main), tensor_types.ragged_axis(like)

    def get_row_rank(name: str) -> int | None:
        first, *others = axes.by_array[name].split()
        return inputs[name].ndim - len(others) if first == "rows" else None

    rank = get_row_rank(main)
    if rank is None:
        raise TypeError(f"{label} must be a dense tensor, got a jagged one; pass its values()")
    dense_names = [name for name, t in inputs.items() if isinstance(t, Tensor) and not is_jagged(t)]
    if ragged >= rank and (dense_names or axes.unsharded or axes.by_array[main] != "rows cols"):
        raise ValueError(
            f"{label} has shape {tuple(like.shape)}; this call needs rows of one width"
        )
    if dense_names and like.lengths() is not None:
        raise ValueError(f"{label} has holes, which gradients would count; call contiguous() on it")

    def get_values(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or (value.is_nested and not is_jagged(value)):
            return value  # `check_tensor` rejects it
        ndim = get_row_rank(name)
        if is_jagged(value):
            if ndim == rank and value.shape[ragged] == like.shape[ragged]:
                return value.values()
        elif ndim is None:
            return value
        elif all(i < 0 or value.shape[i] == 1 for i in (ndim - rank, ndim - rank + ragged)):
            return value[0] if ndim == rank else value
        needs = "be dense" if ndim is None else f"share the offsets of {label}, {tuple(like.shape)}"
        shape = tuple(value.shape)
        raise ValueError(f"{labels.get(name, name)} has shape {shape}; it must {needs}")

    flat = {name: get_values(name, value) for name, value in inputs.items()}
    call = call.replace(broadcast_dims=_without_batch(call.broadcast_dims, rank + 1, ragged))
    results = dense(call, flat, key)
    return [_DetachFromBase.apply(tensor_types.jagged_like(like, result)) for result in results]


class _DetachFromBase(torch.autograd.Function):
    """The identity. Its result shares the input's memory and version counter, but is not a view."""

    @staticmethod
    def forward(ctx: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _without_batch(broadcast_dims: Iterable[int], rank: int, ragged: int) -> tuple[int, ...]:
    for axis in broadcast_dims:
        if axis in (0, -rank, ragged, ragged - rank):
            raise ValueError(
                f"broadcast_dims has axis {axis}; the mask of a jagged tensor cannot repeat along "
                "its batch or its ragged axis"
            )
    return tuple([axis - 1 if axis > 0 else axis for axis in broadcast_dims])
