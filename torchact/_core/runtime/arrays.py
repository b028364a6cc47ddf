"""PyTorch tensors, as the shared device functions and the portable path see them.

A 32-bit word is held as an int32, since PyTorch has almost no arithmetic on uint32.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shared_kernels.base.arrays import FLOATS, ArrayNamespace, add_namespace, as_matrix, dtype_of
from shared_kernels.base.family import Arrays, Call
from shared_kernels.base.geometry import Geometry, get_geometry
from shared_kernels.base.views import View, result_views
from shared_kernels.random.keys import KeyWords, to_int32
from torchact._core.compat import dispatcher, driver, tensor_types, tracing
from torchact._core.runtime import matmul

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in (*FLOATS, "int32", "int64", "float8_e4m3fn")
}


def get_view(tensor: Tensor) -> View:
    """How `tensor` lies in memory."""
    strides = None if tensor.is_contiguous() else tensor.stride()
    return View(tuple(tensor.shape), dtype_of(tensor), strides)


def allocate_view(view: View, like: Tensor) -> Tensor:
    """A new tensor on the device of `like`."""
    if view.strides:
        return like.new_empty_strided(view.shape, view.strides, dtype=DTYPES[view.dtype])
    return like.new_empty(view.shape, dtype=DTYPES[view.dtype])


def words_to_tensor(device: torch.device, words: KeyWords) -> Tensor:
    """Put words on a device by kernel arguments. A copy would sync, and break a CUDA graph."""
    filled = [torch.full((), to_int32(word), dtype=torch.int32, device=device) for word in words]
    return torch.stack(filled)


def _multiply_wide(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    product = (word.long() & 0xFFFFFFFF) * factor  # it may wrap, which keeps all 64 bits
    return (product >> 32).int(), product.int()


def _check_indices(indices: Tensor, clamped: Tensor, message: str) -> Tensor:
    """Raise `IndexError` unless `indices` equals `clamped`. On a GPU, assert it without a sync."""
    if tracing.is_exporting_to_onnx():  # ONNX has no assertion
        return indices
    if indices.is_cuda or indices.is_meta or not tracing.has_readable_values(indices):
        dispatcher.assert_async((indices == clamped).all(), message)
    elif not torch.equal(indices, clamped):
        raise IndexError(f"{message}, got {indices[indices != clamped][0].item()}")
    return clamped


def _concatenate_and_cast(groups: Sequence[Sequence[Tensor]], dtype: str) -> list[Tensor]:
    """Two launches serve all the matrices. One `_foreach_copy_` takes three times as long."""
    matrices = [matrix for group in groups for matrix in group]
    if all(matrix.dtype == DTYPES[dtype] for matrix in matrices):
        return [torch.cat([*group]) if len(group) > 1 else group[0] for group in groups]
    shapes = [(sum([m.shape[0] for m in group]), group[0].shape[1]) for group in groups]
    elements = torch.cat([matrix.flatten() for matrix in matrices]).to(DTYPES[dtype])
    parts = elements.split_with_sizes([rows * cols for rows, cols in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _find_nonzero(mask: Tensor) -> Tensor | None:
    """It waits for the GPU, which costs less than the matmuls of a few ignored tokens."""
    is_captured = mask.is_cuda and driver.is_capturing()
    is_readable = tracing.is_eager() and type(mask) is Tensor and not mask.is_meta
    return mask.nonzero()[:, 0] if is_readable and not is_captured else None


NAMESPACE = ArrayNamespace(
    types=(Tensor,),
    where=torch.where,
    exp=torch.exp,
    expm1=torch.expm1,
    erfc=torch.erfc,
    stack=lambda tensors, axis: torch.stack(list(tensors), axis),
    concatenate=lambda tensors, axis: torch.cat(list(tensors), axis),
    broadcast_to=torch.broadcast_to,
    cast=lambda tensor, dtype: tensor.to(DTYPES[dtype]),
    custom_jvp=lambda function, rule: function,
    arange=lambda n, like: torch.arange(n, device=like.device).int(),
    segment_sum=lambda n, index, terms: terms.new_zeros(n, *terms.shape[1:]).index_add(
        0, index, terms
    ),
    take_columns=lambda tensor, index: tensor.gather(-1, index.long()),
    add_to_columns=lambda tensor, index, terms: tensor.scatter_add(-1, index.long(), terms),
    multiply_wide=_multiply_wide,
    zeros=lambda shape, dtype, like: torch.zeros(shape, dtype=DTYPES[dtype], device=like.device),
    amax=lambda tensor: tensor.amax(-1),
    stop_gradient=lambda tensor: tensor.detach(),
    column_sums=lambda a: a.sum(-2, dtype=torch.promote_types(a.dtype, torch.float32)),
    matmul=matmul.matmul,
    matmul_transposed=matmul.matmul_transposed,
    scaled_matmul=matmul.scaled_matmul,
    linear=torch.nn.functional.linear,
    linear_vjp_input=torch.matmul,
    linear_vjp_weight=lambda d_y, x, weight: as_matrix(d_y).t() @ as_matrix(x),
    add_matmul=matmul.add_matmul,
    sum_outer_products=matmul.sum_outer_products,
    concatenate_and_cast=_concatenate_and_cast,
    # The compiler fuses plain operations, and a kernel would all-reduce a partial DTensor.
    prefers_native_elementwise=lambda t: (
        torch.compiler.is_compiling() or tensor_types.is_dtensor(t)
    ),
    nonzero=_find_nonzero,
    elementary=torch,
    check_indices=_check_indices,
)
add_namespace(NAMESPACE, first=True)  # Dynamo refuses to ask whether a tensor is a `jax.Array`


def empty_results(call: Call, arrays: Arrays, found: Geometry | None = None) -> list[Tensor]:
    """Tensors with the shapes, dtypes and strides of a pass's results."""
    like, views = next(iter(arrays.values())), {name: get_view(t) for name, t in arrays.items()}
    results = result_views(call, views, found or get_geometry(call, arrays))
    return [allocate_view(view, like) for view in results.values()]


def make_getter(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """`operator.itemgetter`, but giving a sequence for one place or none as well."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
