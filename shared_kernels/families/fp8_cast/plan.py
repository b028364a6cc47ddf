"""The launch plans: the kernels of a pass, and their grids, scalars and constants."""

import math
from typing import NamedTuple

from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan, Problem, grid_3d
from shared_kernels.families.fp8_cast import kernels, tuning
from shared_kernels.tiling.heuristics import ceil_div

MIN_FP8_CAPABILITY = 89
"""The first compute capability that has fp8 matmuls."""


class CastSpec(NamedTuple):
    """Which casts to write, and the layout of their rows."""

    by_row: bool
    by_col: bool
    width: int
    """The length of a row of `by_row`."""
    align: int
    """A power of two that divides the length of a row of `by_col`."""


def plan_forward(problem: Problem) -> Plan:
    """Check the dtype and the GPU; plan the scales or the casts, whichever `problem` requests."""
    dtype, capability = problem.inputs["x"].dtype, problem.gpu.capability
    if dtype != "bfloat16":
        raise TypeError(
            f"fp8 matmuls take bfloat16 on a GPU, got {dtype}; give the layer that dtype, or in "
            'PyTorch use torch.autocast("cuda", torch.bfloat16)'
        )
    if 0 < capability < MIN_FP8_CAPABILITY:
        raise RuntimeError(
            f"fp8 matmuls need a GPU of sm_{MIN_FP8_CAPABILITY} or later, and this one is "
            f"sm_{capability}; `with portable():` computes the same casts slowly"
        )
    return _plan_scales(problem) if "row_scales" in problem.results else _plan_casts(problem)


def _get_sizes(problem: Problem) -> tuple[int, int, int]:
    """Return the (batch, rows, width) of `x`, with its batch axes and row axes each flattened."""
    *rows, width = problem.inputs["x"].shape[problem.call.batch_dims :]
    return problem.numel(problem.geometry.batch), math.prod(rows), width


def _plan_scales(problem: Problem) -> Plan:
    (batch, rows, width), tiles, blocks = _get_sizes(problem), tuning.AMAX, tuning.SCALES
    grid_m, grid_n = ceil_div(rows, tiles.rows), ceil_div(width, tiles.cols)
    partial = {"in_rows": (batch * grid_n, rows), "in_cols": (batch * grid_m, width)}
    scalars, writes = {"batches": batch, "rows": rows}, {name: name for name in partial}
    grid, constants = grid_3d(grid_m * grid_n, batch), {"WIDTH": width, "T": tiles}
    amax = Launch(kernels.twinact_fp8_amax, grid, tiles.warps, scalars, writes, constants)

    grid = grid_3d(ceil_div(width, blocks.cols) + ceil_div(rows, blocks.cols), batch)
    scalars = scalars | {"width": width, "grid_n": grid_n, "grid_m": grid_m}
    outputs = problem.map_outputs("row_scales", "col_scales")
    scales = Launch(kernels.twinact_fp8_scales, grid, blocks.warps, scalars, outputs, {"T": blocks})
    return Plan([amax, scales], {name: View(shape, "int32") for name, shape in partial.items()})


def _plan_casts(problem: Problem) -> Plan:
    (batch, rows, width), tiles = _get_sizes(problem), tuning.CAST
    padded = problem.geometry.sizes
    height, padded_width = padded.get("height", rows), padded.get("width", width)
    enabled = "by_row" in problem.results, "by_col" in problem.results
    spec = CastSpec(*enabled, padded_width, 1 if height % 16 else 16)
    grid = grid_3d(ceil_div(rows, tiles.rows) * ceil_div(width, tiles.cols), batch)
    scalars = {"batches": batch, "rows": rows, "height": height}
    writes = problem.map_outputs("by_row", "by_col")
    constants = {"WIDTH": width, "C": spec, "T": tiles}
    launch = Launch(kernels.twinact_fp8_cast, grid, tiles.warps, scalars, writes, constants)
    return Plan([launch], {})
