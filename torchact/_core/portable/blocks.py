"""Running a pass on the portable path on the CPU, one block of rows at a time.

The portable code allocates temporaries. Those of a block stay in the CPU cache, and take little
memory. Nothing is cached per shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shared_kernels.base.family import FAMILIES, MASK_AXES, Arrays, Call, Shape, get_pass
from shared_kernels.base.geometry import AxisTerm, Geometry, get_geometry
from shared_kernels.execution import portable
from shared_kernels.random import dropout
from shared_kernels.random.keys import KeyWords
from torchact._core.portable import masks, native
from torchact._core.portable.traceable import add_key_array
from torchact._core.runtime.arrays import DTYPES, empty_results

ELEMENTS = 2**17
"""Per thread, in a float32 block. Fewer add Python overhead, and more overflow the CPU cache."""
MASK_ELEMENTS = 2**18
"""The elements in a block of the mask. Philox runs many operations, on one word per 8 elements."""


def is_supported(call: Call, arrays: Arrays) -> bool:
    """Whether `call` has rows that are independent of each other, and none of `arrays` is empty."""
    axes = FAMILIES[call.family].axes(call.options)
    has_rows = any(spec.startswith("rows") for spec in axes.by_array.values())
    return has_rows and "rows" not in axes.unsharded and all(t.numel() for t in arrays.values())


def run_pass(call: Call, arrays: Arrays, key_words: KeyWords) -> list[Tensor]:
    """Return the results of `call` on `arrays`, for which `is_supported` must be true."""
    geometry, dtype = get_geometry(call, arrays), DTYPES[portable.compute_dtype(call, arrays)]
    if FAMILIES[call.family].is_exact(call, arrays):
        dtype = next(iter(arrays.values())).dtype  # converting would take most of the time
    arrays = {name: tensor.detach() for name, tensor in arrays.items()}
    inputs = {n: portable.pad_rank(geometry, n, t) for n, t in arrays.items() if n not in MASK_AXES}
    if call.p:
        keyed = add_key_array(call, arrays, key_words)
        inputs["keep"] = _get_mask(call, geometry.mask_shape(), keyed)
    results = empty_results(call, arrays, geometry)
    names = [name for name, _ in call.results]
    outputs = [portable.pad_rank(geometry, name, t) for name, t in zip(names, results, strict=True)]

    sizes = [geometry.sizes[axis] for axis in _block_axes(geometry)]
    elements = max(tensor.numel() for tensor in arrays.values())
    budget = ELEMENTS * torch.get_num_threads() * 4 // dtype.itemsize
    steps = _get_steps(sizes, elements, budget)
    # A result that several blocks add to is accumulated in `dtype`, and rounded at the end.
    accumulates = [_is_shared(output, sizes, steps) for output in outputs]
    totals = [
        torch.zeros_like(output, dtype=dtype) if is_added else output
        for output, is_added in zip(outputs, accumulates, strict=True)
    ]

    def run_block(block: Sequence[Tensor]) -> None:
        upcast = {n: native.upcast_block(t, dtype) for n, t in zip(inputs, block, strict=False)}
        block_dropout = portable.Dropout(upcast.pop("keep", None), call.p)
        terms = get_pass(call).portable(call, upcast, block_dropout)
        for name, total, is_added in zip(names, block[len(inputs) :], accumulates, strict=True):
            term = terms[name]
            term = term if term.shape == total.shape else term.sum_to_size(total.shape)
            total.add_(term) if is_added else total.copy_(term)

    with native.enable_ops():
        for block in _split_blocks([*inputs.values(), *totals], sizes, steps):
            run_block(block)
    for output, total in zip(outputs, totals, strict=True):
        if total is not output:
            output.copy_(total)
    return results


def _block_axes(geometry: Geometry) -> tuple[str, ...]:
    """Return the axes that blocks may split: batch, rows, and `cols` if every array ends in it."""
    names = geometry.terms.keys() - MASK_AXES
    ends = {geometry.terms[n][len(geometry.batch) + geometry.row_ranks[n] :] for n in names}
    ends_in_cols = ends == {(AxisTerm(1, ("cols",), "cols"),)}
    is_simple = ends_in_cols and all(geometry.split_axes(name)[-1] for name in names)
    return *geometry.batch, *geometry.rows, *(["cols"] if is_simple else [])


def _get_mask(call: Call, shape: Shape, arrays: Arrays) -> Tensor:
    key = arrays["key"]
    positions = {name: arrays[name] for name in MASK_AXES if name in arrays}
    if "row_ids" not in positions:
        positions["row_ids"] = dropout.row_positions(call, shape, key)
    width = 1 if dropout.shares_columns(call, len(shape)) else shape[-1]
    rows, batch = shape[:-1], call.batch_dims
    keep: Tensor = key.new_empty((*rows, width), dtype=torch.bool)
    index_arrays = [
        t if name == "row_ids" else t.view(*rows[:batch], *[1] * len(rows[batch:]), -1)
        for name, t in positions.items()
    ]
    steps = _get_steps(rows, keep.numel(), MASK_ELEMENTS)
    for block, *indices in _split_blocks([keep, *index_arrays], rows, steps):
        block.copy_(masks.compute_mask(call, shape, dict(zip(positions, indices, strict=True))))
    return keep


def _get_steps(sizes: Sequence[int], elements: int, budget: int) -> list[int]:
    """Return a block's size along each leading axis in `sizes` that has to be split.

    Of `elements` in total, a block then has about `budget`.
    """
    steps = []
    for size in sizes:
        if elements <= budget:
            break
        steps.append(math.ceil(size / math.ceil(elements / budget)))
        if steps[-1] > 1:
            break
        elements //= size
    return steps


def _is_shared(tensor: Tensor, sizes: Sequence[int], steps: list[int]) -> bool:
    """Whether `tensor` broadcasts along an axis that `steps` splits, so that blocks share it."""
    return any(tensor.shape[axis] != sizes[axis] for axis in range(len(steps)))


def _split_blocks(
    tensors: Sequence[Tensor], sizes: Sequence[int], steps: list[int], axis: int = 0
) -> list[Sequence[Tensor]]:
    """Return each block's views of `tensors`. A tensor is not split along an axis of size 1."""
    if axis == len(steps):
        return [tensors]
    count = math.ceil(sizes[axis] / steps[axis])
    parts = [[t] * count if t.shape[axis] == 1 else t.split(steps[axis], axis) for t in tensors]
    slices = zip(*parts, strict=True)
    return [block for views in slices for block in _split_blocks(views, sizes, steps, axis + 1)]
