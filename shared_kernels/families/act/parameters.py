"""An activation's array parameters: their names, their loads, and the sums for their gradients.

The k-th of them is the array `param{k}`: a scalar of shape (1,), or a vector of one per column.
A kernel takes them as one tuple of pointers, and PARAMS describes them.

Each program of a backward pass writes float32 partial sums: a row of them for a vector, and one
number for a scalar. One more launch reduces them, in an order that depends only on the shapes.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any

from shared_kernels.base.arrays import Array
from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan, Problem, grid_3d
from shared_kernels.math.jit import compile_time, device_fn, kernel, tl
from shared_kernels.tiling import column_sum, heuristics
from shared_kernels.tiling.col_blocks import ColBlock, grid_row
from shared_kernels.tiling.column_sum import twinact_column_sum
from shared_kernels.tiling.heuristics import Tiling
from shared_kernels.tiling.row_blocks import fold_rows, repeat_rows, sum_row_block, zero_tile
from shared_kernels.tiling.tiles import Tile, as_aligned, load_tile, store_tile

MAX_ARRAYS = 8
"""The maximum number of array parameters: a kernel has the pointers `p0` to `p7`."""

AXES = {f"param{k}": "cols" for k in range(MAX_ARRAYS)}
"""The axes of each parameter array, in order. A scalar's axis of size 1 broadcasts."""


def get_names(arrays: Collection[str]) -> list[str]:
    """Return the names in `arrays` that are activation parameters, in index order."""
    return [name for name in AXES if name in arrays]


@dataclasses.dataclass(frozen=True, repr=False)
class ParamSpec:
    """For each parameter: whether it is a scalar, and whether it needs a gradient."""

    scalar: tuple[bool, ...]
    needs_grad: tuple[bool, ...]

    def __repr__(self) -> str:
        pairs = zip(self.scalar, self.needs_grad, strict=True)
        return "params_" + "".join(f"{'vs'[scalar]}{grad:d}" for scalar, grad in pairs)


def make_spec(problem: Problem) -> tuple[ParamSpec, dict[str, str | None]]:
    """Return the `ParamSpec` of `problem`, and the `Launch.reads` that bind `p0` to `p7`."""
    names = get_names(problem.inputs)
    scalar = tuple([problem.inputs[name].shape[-1] == 1 for name in names])
    needs_grad = tuple([f"d_{name}" in problem.results for name in names])
    reads = dict(itertools.zip_longest([f"p{k}" for k in range(MAX_ARRAYS)], names))
    return ParamSpec(scalar, needs_grad), reads


@compile_time
def count_params(params: ParamSpec | None) -> int:
    """Return the number of array parameters in `params`, which is 0 for None."""
    return len(params.scalar) if params else 0


@compile_time
def _is_scalar(params: ParamSpec, k: int) -> bool:
    return params.scalar[k]


@compile_time
def _needs_grad(params: ParamSpec, k: int) -> bool:
    return params.needs_grad[k]


@compile_time
def _sum_slot(params: ParamSpec, k: int) -> int:
    """Return the index of parameter `k` among those of its kind (scalar or vector) with sums."""
    return sum(params.needs_grad[i] and params.scalar[i] == params.scalar[k] for i in range(k))


@device_fn
def load_all(
    pointers: tuple[Array, ...], width: Array, block: ColBlock, PARAMS: Any, T: Tiling
) -> Any:
    """Return a tuple with one full tile per parameter in `pointers`, for the columns of `block`.

    Vectors are loaded as `load_biases` loads a bias. PARAMS may be None.
    """
    tiles = pointers[:0]
    for k in tl.static_range(count_params(PARAMS)):
        if _is_scalar(PARAMS, k):
            scalar = tl.load(pointers[k] + block.batch).to(tl.float32)
            tiles += (tl.broadcast_to(scalar, (T.rows, T.cols)),)
        else:
            tile = Tile(block.batch * 0, block.col, T.row_block, block.cols)
            row_block = load_tile(
                pointers[k] + block.batch.to(tl.int64) * width, 0, tile, T.row_block, T.cols, T
            )
            tiles += (repeat_rows(row_block, T.rows),)
    return tiles


@device_fn
def add_terms(sums: Any, terms: Sequence[Array], T: Tiling) -> Any:
    """Return `sums`, one row block per parameter, each plus its tile of `terms`.

    `terms` must be zero in the rows that are out of bounds.
    """
    added = sums[:0]
    for k in tl.static_range(len(sums)):
        added += (sums[k] + fold_rows(terms[k], T.row_block),)
    return added


@device_fn
def _sum_all(values: Array) -> Array:
    """Return the sum of the tile `values`, pairwise, so the first levels stay within a thread."""
    if values.numel == 2:
        return tl.sum(tl.reshape(values, (2,)), 0)
    else:
        return _sum_all(tl.sum(tl.reshape(values, (values.numel // 2, 2)), 1))


@device_fn
def store_sums(
    vector_sums: Array, scalar_sums: Array, sums: Sequence[Array], batches: Array, chunks: Array,
    width: Array, block: ColBlock, PARAMS: ParamSpec, T: Tiling,
) -> None:  # fmt: skip
    """Store `sums`, one row block per parameter, as the partial sums that `plan_sums` reduces."""
    for k in tl.static_range(count_params(PARAMS)):
        if _needs_grad(PARAMS, k):
            row = (block.batch.to(tl.int64) + _sum_slot(PARAMS, k) * batches) * chunks + block.chunk
            if _is_scalar(PARAMS, k):
                total = _sum_all(tl.where(tl.arange(0, T.cols)[None, :] < block.cols, sums[k], 0.0))
                tl.store(scalar_sums + row * tl.num_programs(0) + tl.program_id(0), total)
            else:
                dest = Tile(row, block.col, 1, block.cols)
                store_tile(vector_sums, width, dest, sum_row_block(sums[k]), True)


@kernel("batches chunks width col_blocks")
def twinact_parameter_sums(  # type: ignore[no-untyped-def]
    vector_sums, scalar_sums, batches, chunks, width, col_blocks,
    d0, d1, d2, d3, d4, d5, d6, d7,
    PARAMS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """d_param = Σ partial sums, over the chunks. One program sums a scalar's column blocks too."""
    if grid_row() >= batches:
        return
    gradients, terms = (d0, d1, d2, d3, d4, d5, d6, d7), tl.cast(chunks, tl.int64) * col_blocks
    for k in tl.static_range(count_params(PARAMS)):
        if _needs_grad(PARAMS, k):
            d, slot_offset = gradients[k], tl.cast(batches, tl.int64) * _sum_slot(PARAMS, k)
            if not _is_scalar(PARAMS, k):
                partials = vector_sums + slot_offset * chunks * as_aligned(width, T)
                twinact_column_sum(partials, batches, chunks, width, d, d, d, 1, T)
            elif tl.program_id(0) == _sum_slot(PARAMS, k):
                _sum_scalar(scalar_sums + (slot_offset + grid_row()) * terms, terms, d + grid_row())


@device_fn
def _sum_scalar(partial_sums: Array, terms: Array, result: Array) -> None:
    sums, offsets = zero_tile(1, 4096), tl.arange(0, 4096)[None, :]
    for start in tl.range(0, terms, 4096):
        sums += tl.load(partial_sums + start + offsets, offsets < terms - start, 0.0)
    total = _sum_all(fold_rows(tl.reshape(sums, (32, 128)), 1))
    tl.store(result, total.to(result.dtype.element_ty))


def plan_sums(problem: Problem, batch: int, chunks: int, col_blocks: int, width: int) -> Plan:
    """Return the plan that reduces the parameters' partial sums to their gradients.

    It follows a launch of `col_blocks` × `chunks` programs per batch element, which wrote the
    buffers "vector_sums" and "scalar_sums" with `store_sums`.
    """
    params, _ = make_spec(problem)
    names = [f"d_{name}" for name in get_names(problem.inputs)]
    is_scalar = list(itertools.compress(params.scalar, params.needs_grad))
    scalars, vectors = is_scalar.count(True), is_scalar.count(False)
    buffers = {
        "vector_sums": View((vectors * batch * chunks, width), "float32"),
        "scalar_sums": View((scalars * batch * chunks, col_blocks), "float32"),
    }
    tiling = heuristics.with_addressing(column_sum.get_tiling(width), batch * chunks, (width,))
    outputs = [name if name in problem.results else None for name in names]
    grid = grid_3d(max(scalars, heuristics.ceil_div(width, tiling.cols) if vectors else 0), batch)
    sizes = {"batches": batch, "chunks": chunks, "width": width, "col_blocks": col_blocks}
    writes = dict(itertools.zip_longest([f"d{k}" for k in range(MAX_ARRAYS)], outputs))
    constants = {"PARAMS": params, "T": tiling}
    launch = Launch(twinact_parameter_sums, grid, tiling.warps, sizes, writes, constants)
    return Plan([launch] if is_scalar else [], buffers)
