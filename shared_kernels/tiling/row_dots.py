"""Row sums of an array that is split into column blocks, such as a row scale's gradient.

A block is at most a warp wide, so its sums take shuffles and no barrier. Each block writes them as
one row of an array, which `column_sum` then reduces. With only one block, that row is the result.
"""

from shared_kernels.base.arrays import Array
from shared_kernels.base.views import View
from shared_kernels.execution.launch import Plan, Problem
from shared_kernels.math.jit import compile_time, device_fn, tl
from shared_kernels.tiling import column_sum
from shared_kernels.tiling.col_blocks import ColBlock
from shared_kernels.tiling.heuristics import Tiling

MAX_WIDTH = 256


@compile_time
def _binary_shape(rows: int, cols: int) -> list[int]:
    return [rows, *[2] * (cols.bit_length() - 1)]


@device_fn
def _sum_pairwise(values: Array) -> Array:
    """Sum all axes of `values` but the first. Each has size 2, so no layout affects the order."""
    if len(values.shape) == 1:
        return values
    else:
        return _sum_pairwise(tl.sum(values, len(values.shape) - 1))


@device_fn
def store_sums(
    dots: Array, length: Array, block: ColBlock, index: Array, in_bounds: Array, terms: Array,
    T: Tiling,
) -> None:  # fmt: skip
    """Store the row sums of `terms` at `index` in the row of `dots` that belongs to `block`.

    `dots` has rows of `length` elements, and `in_bounds` masks the store.
    """
    terms = tl.where(tl.arange(0, T.cols)[None, :] < block.cols, terms, 0.0)
    sums = _sum_pairwise(tl.reshape(terms, _binary_shape(T.rows, T.cols)))
    row = block.batch.to(tl.int64) * tl.num_programs(0) + block.col // T.cols
    tl.store(dots + row * length + index, sums.to(dots.dtype.element_ty), in_bounds)


def plan_sums(problem: Problem, total: str, blocks: int, length: int) -> tuple[str | None, Plan]:
    """Return the array name to pass as a kernel's `dots`, and the plan that sums it into `total`.

    The name is None if `total` is not a result. `blocks` is the number of column blocks.
    """
    if total not in problem.results or blocks == 1:
        return total if total in problem.results else None, Plan([], {})
    batch = problem.numel(problem.geometry.batch)
    launch = column_sum.make_launch("dots", [total], batch, blocks, length, Tiling(8, 128, 4))
    # `length` counts rows, and a new number of them must compile nothing.
    constants = {**launch.constants, "T": launch.constants["T"]._replace(align=1)}
    partial_sums = View((batch * blocks, length), "float32")
    return "dots", Plan([launch._replace(constants=constants)], {"dots": partial_sums})
