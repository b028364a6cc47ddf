"""The launches of each pass, with their grids, scalars and constants."""

import math
from typing import Any, NamedTuple

from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan, Problem, grid_3d, join_plans
from shared_kernels.families.dropout_matmul import kernels, tuning
from shared_kernels.tiling import column_sum
from shared_kernels.tiling.heuristics import Tiling, ceil_div, next_power_of_2


class AdapterSpec(NamedTuple):
    """`a` holds `adapters` matrices of `rank` × `width`."""

    adapters: int
    rank: int
    width: int
    padded_rank: int
    """The rank as a size of a tile: a power of two, and at least the 16 that `tl.dot` needs."""


def plan_forward(problem: Problem) -> Plan:
    """The partial sums of `h` over chunks of columns, and then their sum."""
    spec, tiling, rows = _describe_problem(problem)
    chunk_size = min(tuning.get_chunk_size(spec.padded_rank), spec.width)
    tiling = tiling._replace(steps=ceil_div(chunk_size, tiling.cols))
    chunks = ceil_div(spec.width, chunk_size)
    programs = spec.adapters * chunks * ceil_div(rows, tiling.rows)
    launch = _make_launch(problem, kernels.twinact_dropout_matmul, programs, tiling, "sums")
    return _append_sum(launch, "h", chunks, spec.adapters * rows, spec.rank)


def plan_backward(problem: Problem) -> Plan:
    """The launches for the gradients among `problem.results`."""
    (spec, tiling, rows), parts = _describe_problem(problem), []
    col_tiles = ceil_div(spec.width, tiling.cols)
    if "d_a" in problem.results:
        chunk_size = tuning.get_chunk_size(spec.padded_rank)
        chunks = ceil_div(rows, chunk_size)
        launch = _make_launch(
            problem, kernels.twinact_dropout_matmul_wgrad, spec.adapters * col_tiles * chunks,
            tiling._replace(steps=chunk_size // tiling.rows), "sums",
        )  # fmt: skip
        parts.append(_append_sum(launch, "d_a", chunks, spec.adapters * spec.rank, spec.width))
    if "d_x" in problem.results:
        programs = col_tiles * ceil_div(rows, tiling.rows)
        launch = _make_launch(
            problem, kernels.twinact_dropout_matmul_dgrad, programs, tiling, "d_x"
        )
        parts.append(Plan([launch], {}))
    return join_plans(*parts)


def _describe_problem(problem: Problem) -> tuple[AdapterSpec, Tiling, int]:
    """The sizes of `a`, the tile of `x`, and the number of rows of `x` in a batch element."""
    x, a = (problem.inputs[name].shape[problem.call.batch_dims :] for name in ("x", "a"))
    *leading, rank, width = a
    spec = AdapterSpec(math.prod(leading), rank, width, max(16, next_power_of_2(rank)))
    return spec, tuning.get_tiling(spec.padded_rank, problem.inputs["x"].dtype), math.prod(x[:-1])


def _make_launch(
    problem: Problem, kernel: Any, programs: int, tiling: Tiling, output: str
) -> Launch:
    spec, _, rows = _describe_problem(problem)
    batches, scale = problem.numel(problem.geometry.batch), problem.call.options.scale
    scalars = problem.dropout_scalars(scale) | {"batches": batches, "rows": rows}
    constants = {"SPEC": spec, "MASK": problem.mask_spec(), "T": tiling}
    grid = grid_3d(programs, batches)
    return Launch(kernel, grid, tiling.warps, scalars, {output: output}, constants)


def _append_sum(launch: Launch, result: str, chunks: int, rows: int, cols: int) -> Plan:
    """`launch`, and then the sum of its `chunks` partial sums for a `result` of `rows` × `cols`."""
    batches, size = launch.scalars["batches"], rows * cols
    total = column_sum.make_launch("sums", [result], batches, chunks, size, tuning.SUM_TILING)
    # The alignment leaves `rows` out, so that a new number of tokens compiles nothing.
    tiling = total.constants["T"]._replace(align=math.gcd(8, cols))
    total = total._replace(constants={**total.constants, "T": tiling})
    return Plan([launch, total], {"sums": View((batches * chunks, size), "float32")})
