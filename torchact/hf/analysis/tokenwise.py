"""Verifying that code treats each token on its own, by watching the operators that it runs.

The code runs on a prime number of tokens, so a tensor's token axis is the one whose size is a
multiple of that prime. An operator passes only if it is known to act on other axes, whatever the
values are. So a convolution over tokens fails even while its weights are zero, and so does a table
of positions that the code builds itself.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchact._core.compat.tracing import OperatorMode

_ELEMENTWISE = {
    *("_to_copy", "clone", "copy", "detach", "alias", "masked_fill", "fill", "zero", "where"),
    *("native_dropout", "bernoulli", "uniform", "normal", "gelu", "softplus", "_prelu_kernel"),
    *("log_sigmoid_forward", "hardswish", "floor_divide", "complex", "polar", "rsub", "_conj"),
}
"""Besides the operators that PyTorch tags as pointwise."""
_AXIS_MOVES = {
    *("t", "transpose", "permute", "squeeze", "unsqueeze", "expand", "stack", "repeat"),
    *("view_as_real", "view_as_complex"),
}
_MATMULS = {"mm", "addmm", "bmm", "baddbmm"}
"""One that sums over tokens, or pairs them, has a result with no token axis or with two."""
_ALONG_DIM = {
    *("slice", "select", "cat", "split", "split_with_sizes", "unbind", "flip", "roll", "glu"),
    *("sum", "mean", "var", "var_mean", "amax", "amin", "max", "min", "argmax", "any", "all"),
    *("linalg_vector_norm", "logsumexp", "_softmax", "_log_softmax", "cumsum", "topk", "sort"),
    *("gather", "scatter", "scatter_add", "index_select"),
}
_CONSTANTS = {
    *("zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "expand"),
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
}
_DRAWS = {"rand", "randn", "rand_like", "randn_like", "bernoulli_", "uniform_", "normal_"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class TokenMixingError(Exception):
    """An operator may let a token depend on other tokens or on its position."""


def choose_token_counts(tensors: Iterable[Tensor]) -> list[int]:
    """Two small primes that divide no size of `tensors`."""
    sizes = {size for tensor in tensors for size in tensor.shape if size}
    primes = (n for n in itertools.count(61) if all(n % k for k in range(2, n)))
    return [*itertools.islice((n for n in primes if all(size % n for size in sizes)), 2)]


class TokenwiseVerifier(OperatorMode):
    """Raises `TokenMixingError` at the first operator that is not known to be tokenwise."""

    def __init__(self, token_count: int) -> None:
        super().__init__()
        self.token_count, self._is_paused = token_count, False
        self.scalars: list[float] = []
        """The Python numbers that pointwise operators have taken. None may depend on the count."""
        self._uninitialized: list[torch.UntypedStorage] = []
        """Allocations that no operator has written. A kernel outside the dispatcher may have."""

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Let the block run any operator."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def get_token_axes(self, tensor: Tensor) -> list[int]:
        """The axes of `tensor` that run over tokens."""
        return [i for i, size in enumerate(tensor.shape) if size and size % self.token_count == 0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_paused:
            return result
        name = func.overloadpacket.__name__
        inputs, outputs = (
            [tensor for tensor in _find_tensors(values) if self.get_token_axes(tensor)]
            for values in ([args, [*(kwargs or {}).values()]], result)
        )
        if name in _ALLOCATIONS:
            self._uninitialized += [tensor.untyped_storage() for tensor in outputs]
            return result
        if name.endswith("_"):
            written = args[0].untyped_storage()
            self._uninitialized = [s for s in self._uninitialized if s is not written]
        if not func.is_view and any(
            x.untyped_storage() is s for x in inputs for s in self._uninitialized
        ):
            raise TokenMixingError("a kernel outside PyTorch's dispatcher")
        if name in _DRAWS and not outputs:
            raise TokenMixingError("a random draw for each sequence")
        if torch.Tag.pointwise in func.tags:
            self.scalars += [value for value in args if isinstance(value, (int, float))]
        if inputs or outputs:
            arguments = {a.name: a.default_value for a in func._schema.arguments}
            arguments |= dict(zip(arguments, args, strict=False)) | (kwargs or {})
            has_one_axis = outputs and all(len(self.get_token_axes(y)) == 1 for y in outputs)
            if not (has_one_axis and self._is_tokenwise(func, arguments, inputs, outputs[0])):
                raise TokenMixingError(f"{func.namespace}.{name}")
        return result

    def _is_tokenwise(
        self, func: Any, arguments: dict[str, Any], inputs: list[Tensor], output: Tensor
    ) -> bool:
        """Whether `func` maps each token of `inputs` to the same token of `output`."""
        name = func.overloadpacket.__name__.removesuffix("_")
        if func.namespace != "aten" or not inputs:
            return func.namespace == "torchact" or name in _CONSTANTS
        x, (output_axis,) = inputs[0], self.get_token_axes(output)
        axis = self.get_token_axes(x)[0]
        if name in ("view", "_unsafe_view"):  # tokens stay the slowest index of a merged axis
            return math.prod(x.shape[:axis]) == math.prod(output.shape[:output_axis])
        if x.shape[axis] != output.shape[output_axis] and name not in _CONSTANTS:
            return False
        if name in ("native_layer_norm", "_fused_rms_norm"):
            return axis < x.ndim - len(arguments["normalized_shape"])
        if name == "embedding":
            return x is arguments["indices"]
        if name == "slice" and not arguments["start"] and (arguments["end"] or 0) >= 2**62:
            return True  # `x[:]`
        if name in _ALONG_DIM and torch.Tag.pointwise not in func.tags:
            dims: Any = arguments.get("dim", arguments.get("dims"))
            dims = [dims] if isinstance(dims, int) else dims
            return bool(dims) and not any(self._spans_tokens(t, d) for t in inputs for d in dims)
        return torch.Tag.pointwise in func.tags or any(
            name in names for names in (_ELEMENTWISE, _AXIS_MOVES, _MATMULS, _CONSTANTS)
        )

    def _spans_tokens(self, tensor: Tensor, dim: int) -> bool:
        """Whether `dim` is the token axis of `tensor`, or the batch axis, which has one row."""
        dim %= tensor.ndim
        return dim in self.get_token_axes(tensor) or (dim == 0 and len(tensor) == 1)


def _find_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _find_tensors(item)
