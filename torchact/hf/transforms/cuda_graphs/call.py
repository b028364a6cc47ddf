"""A layer's call with its tensors taken out, so that it can be run again on other ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchact._core.runtime.matmul import autocast_dtype
from torchact._core.runtime.state import state
from torchact.hf.rewrite.wrapping import UnsupportedError, map_tensors, swap_tensors


def split_tensors(value: Any) -> tuple[Any, list[Tensor]]:
    """`value` with a description in place of each tensor, and those tensors."""
    tensors: list[Tensor] = []

    def describe_tensor(x: Tensor) -> Hashable:
        if type(x) is not Tensor or x.is_nested:
            raise UnsupportedError(f"takes or returns a {type(x).__name__} that is not plain")
        tensors.append(x)
        return Tensor, x.shape, x.stride(), x.dtype, x.device, x.requires_grad

    return map_tensors(describe_tensor, value), tensors


def replace_tensors(value: Any, tensors: Sequence[Any]) -> Any:
    """`value` with its tensors replaced by `tensors`, in the order of `split_tensors`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


class LayerCall:
    """`forward(layer, *args, **kwargs)`, inside an activation checkpoint if `is_checkpointed`."""

    def __init__(
        self, forward: Callable[..., Any], layer: nn.Module, args: tuple[Any, ...],
        kwargs: dict[str, Any], is_checkpointed: bool,
    ) -> None:  # fmt: skip
        self.layer, self._forward, self._is_checkpointed = layer, forward, is_checkpointed
        # transformers passes the loss's token count to every layer, and it varies.
        self._arguments = args, tuple([i for i in kwargs.items() if i[0] != "num_items_in_batch"])
        signature, self.inputs = split_tensors(self._arguments)
        self.key: Hashable = signature, is_checkpointed, _get_settings(self.inputs[0])
        """All that a graph of this call depends on, besides the layer's own state."""

    def run(self, inputs: Sequence[Tensor]) -> Any:
        """Run the call on other `inputs`."""
        args, items = replace_tensors(self._arguments, inputs)
        function = functools.partial(self._forward, self.layer, *args, **dict(items))
        if not self._is_checkpointed:
            return function()
        # A capture cannot read the generator. The replay of the backward pass restores it instead.
        return checkpoint(
            _call_function, function, inputs[0], use_reentrant=False, preserve_rng_state=False
        )

    @contextlib.contextmanager
    def detach_parameters(self) -> Iterator[dict[Tensor, Tensor]]:
        """Inside the block, each trainable parameter is an alias without hooks."""
        aliases: dict[Tensor, Tensor] = {
            p: nn.Parameter(p.detach()) for p in self.layer.parameters() if p.requires_grad
        }
        with swap_tensors(self.layer, aliases):
            yield aliases


def _call_function(function: Callable[[], Any], like: Tensor) -> Any:
    """`like` tells the checkpoint on which device to restore autocast."""
    return function()


def _get_settings(like: Tensor) -> Hashable:
    """The global settings that select kernels."""
    cuda = torch.backends.cuda
    return (
        autocast_dtype(like), state.portable, torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision, cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(),
    )  # fmt: skip
