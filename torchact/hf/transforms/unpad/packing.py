"""Moving tokens between a padded batch and one packed row."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchact._core.compat import dispatcher
from torchact.hf.rewrite.wrapping import map_tensors


class Packing(NamedTuple):
    """The tokens of a batch that are computed, in their order.

    Filler tokens in the packed row, and omitted tokens in the padded batch, are copies of the first
    token, so that either direction is one gather. No gradient flows through those copies.
    """

    padded_indices: Tensor
    """`(1, size)`: the index in the flattened batch of each token of the packed row."""
    packed_indices: Tensor
    """`(batch, length)`: the index in the packed row of each token of the batch."""
    token_count: int
    shape: tuple[int, int]
    """The batch size and the padded length."""
    size: int
    """The length of the packed row. Past `token_count` it has filler tokens."""

    def pack(self, x: Tensor) -> Tensor:
        """`(batch, length, ...)` to `(1, size, ...)`."""
        return _apply_pack(x, self)  # type: ignore[no-any-return]

    def pad(self, x: Tensor) -> Tensor:
        """`(1, size, ...)` to `(batch, length, ...)`."""
        return _apply_pad(x, self)  # type: ignore[no-any-return]


def make_packing(
    indices: NDArray[np.int64], shape: tuple[int, int], size: int, device: torch.device
) -> Packing:
    """Packs the tokens at `indices` of a flattened batch of `shape` into a row of `size`."""
    host_indices = np.zeros(size + shape[0] * shape[1], np.int64)
    host_indices[:size] = np.r_[indices, np.full(size - len(indices), indices[0])]
    host_indices[size + indices] = np.arange(len(indices))
    uploaded = torch.from_numpy(host_indices).to(device, non_blocking=True)
    return Packing(uploaded[None, :size], uploaded[size:].view(shape), len(indices), shape, size)


def _gather_tokens(x: Tensor, indices: Tensor) -> Tensor:
    """The tokens of `x` at the 2D `indices` into its flattened first two axes."""
    rows = x.flatten(0, 1)
    return torch.embedding(rows, indices) if rows.ndim == 2 else rows[indices]


# Neither Function saves a tensor, so a checkpoint need not recompute for them.
class _Pack(dispatcher.BareFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing) -> Tensor:
        ctx.packing = packing
        return _gather_tokens(x, packing.padded_indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        padded_indices, _, count, shape, _ = ctx.packing
        padded = grad.new_zeros(shape[0] * shape[1], grad.shape[2:].numel())
        rows = grad.reshape(grad.shape[1], -1)[:count].contiguous()
        target, is_aligned = padded, not (rows.storage_offset() % 8 or rows.shape[1] % 8)
        if is_aligned and not grad.requires_grad:  # wide elements make `index_copy_` faster
            target, rows = padded.view(torch.complex128), rows.view(torch.complex128)
        target.index_copy_(0, padded_indices[0, :count], rows)
        return padded.view(*shape, *grad.shape[2:]), None


class _Pad(dispatcher.BareFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing) -> Tensor:
        ctx.packing = packing
        return _gather_tokens(x, packing.packed_indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        packing = ctx.packing
        packed = _gather_tokens(grad, packing.padded_indices)
        if packing.token_count < packing.size:
            packed[0, packing.token_count :].zero_()
        return packed, None


_apply_pack, _apply_pad = map(dispatcher.bare_apply, (_Pack, _Pad))


def find_token_axis(x: Tensor, shape: tuple[int, int]) -> int | None:
    """The index of the first two axes of `x` that broadcast to the batch `shape`, or None."""
    batch_size, length = shape
    axes = range(x.ndim - 1)
    return next(
        (i for i in axes if x.shape[i] in (1, batch_size) and x.shape[i + 1] == length), None
    )


def pack_argument(x: Tensor, packing: Packing) -> Tensor:
    """`x` packed, if it has a value for each token, as hidden states and rotary tables do."""
    axis = find_token_axis(x, packing.shape)
    if axis is None:
        return x
    if not axis and len(x) == packing.shape[0]:
        return packing.pack(x)
    x = x.movedim((axis, axis + 1), (0, 1))
    return packing.pack(x.expand(*packing.shape, *x.shape[2:])).movedim((0, 1), (axis, axis + 1))


def pad_outputs(outputs: Any, packing: Packing) -> Any:
    """`outputs` with each packed tensor in it padded."""
    return map_tensors(lambda x: _pad_output(x, packing), outputs)


def _pad_output(x: Tensor, packing: Packing) -> Tensor:
    """`x` padded, if it is packed. Router logits have one axis for the tokens, and stay so."""
    if x.shape[:2] == (1, packing.size):
        return packing.pad(x)
    is_flat = x.shape[:1] == (packing.size,) and x.ndim < 4  # attention weights are never packed
    return packing.pad(x[None]).flatten(0, 1) if is_flat else x
