"""The launch plans: the kernels of a pass, and their grids, scalars and constants."""

from typing import NamedTuple

from shared_kernels.base.geometry import get_geometry
from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan, Problem, grid_3d, join_plans
from shared_kernels.families.experts import plan as experts
from shared_kernels.families.experts.calls import DISPATCH
from shared_kernels.families.grouped_matmul import kernels, tuning
from shared_kernels.families.grouped_matmul.options import STACKS
from shared_kernels.math.indexing import check_row_count
from shared_kernels.tiling import groups
from shared_kernels.tiling.heuristics import ceil_div

_WARP = 32


class MatmulSpec(NamedTuple):
    """The compile-time shape of a matmul of rows of `inner` elements by `inner` × `cols`."""

    inner: int
    cols: int
    transposed: bool
    """Whether the matrices are stored as `cols` × `inner`."""
    choices: int
    """How many choices a token has, or 0 if the rows are not gathered from tokens."""
    tf32: bool
    inner_parts: int = 1
    col_parts: int = 1
    """How many stacks lie side by side along either axis, each of `inner` × `cols` matrices."""


def plan_forward(problem: Problem) -> Plan:
    """Plan the forward pass: the tile schedule, and the matmul of `x` into `y`."""
    return _plan_matmul(problem, _get_spec(problem), "x", "y")


def plan_backward(problem: Problem) -> Plan:
    """Plan the backward pass, for the gradients that `problem` requests."""
    spec, parts = _get_spec(problem), []
    dgrad_spec = MatmulSpec(
        spec.cols, spec.inner, not spec.transposed, 0, spec.tf32, spec.col_parts
    )
    if "d_x" in problem.results and spec.choices:
        parts += [_plan_matmul(problem, dgrad_spec, "d_y", "d_rows"), _plan_token_sum(problem)]
    elif "d_x" in problem.results:
        parts.append(_plan_matmul(problem, dgrad_spec, "d_y", "d_x"))
    for part, name in enumerate(STACKS[-spec.col_parts :]):
        if f"d_{name}" in problem.results:
            parts.append(_plan_wgrad(problem, spec, part, f"d_{name}"))
    return join_plans(*parts)


def _get_spec(problem: Problem) -> MatmulSpec:
    sizes, options = problem.geometry.sizes, problem.call.options
    choices = sizes["choices"] if options.gathers else 0
    tf32 = options.tf32 and not 0 < problem.gpu.capability < 80  # TF32 needs sm_80
    return MatmulSpec(
        sizes["inner"], sizes["cols"], options.transposed, choices, tf32, 1, 1 + options.gated
    )


def _get_counts(problem: Problem, spec: MatmulSpec) -> dict[str, int]:
    """Return the scalars "batches", "tokens" (rows of the left operand) and "rows" (of `y`)."""
    sizes = problem.geometry.sizes
    check_row_count(sizes["places"])
    tokens = sizes["tokens" if spec.choices else "places"]
    batches = problem.numel(problem.geometry.batch)
    return {"batches": batches, "tokens": tokens, "rows": sizes["places"]}


def _plan_matmul(problem: Problem, spec: MatmulSpec, operand: str, result: str) -> Plan:
    counts, count = _get_counts(problem, spec), problem.geometry.sizes["groups"]
    batch, rows = counts["batches"], counts["rows"]
    dtype = problem.inputs[operand].dtype
    output = problem.results.get(result, View((batch * rows, spec.cols), dtype))
    tiles = tuning.matmul_tiles(spec.inner, spec.cols, dtype, output.dtype, problem.gpu)
    # Each group that has a row may end in a short tile.
    row_tiles = rows // tiles.rows + min(count, rows)
    programs = row_tiles * spec.col_parts * ceil_div(spec.cols, tiles.cols)
    if tiles.persistent and problem.gpu.sm_count:
        programs = min(programs, problem.gpu.sm_count)

    constants = {"G": groups.make_spec(count, apart=True), "T": tiles}
    scalars = {"batches": batch, "rows": rows, "entries": 1 + row_tiles}
    grid, warps = grid_3d(row_tiles, batch), 1 if count <= 256 else 4
    writes = {"schedule": "schedule"}
    scheduler = Launch(kernels.twinact_schedule_tiles, grid, warps, scalars, writes, constants)

    shape = grid_3d(programs, batch), tiles.warps, counts | scalars
    constants, reads = {"P": spec, **constants}, {"x": operand}
    matmul = Launch(kernels.twinact_grouped_matmul, *shape, {"y": result}, constants, reads)
    schedule = View((batch * (1 + row_tiles), 3), "int32")
    return Plan([scheduler, matmul], {"schedule": schedule, result: output})


def _plan_token_sum(problem: Problem) -> Plan:
    """Plan the sum of "d_rows" into each token's "d_x", which is the VJP of `dispatch`."""
    d_y, call = problem.inputs["d_y"], problem.call
    inputs = {name: problem.inputs[name] for name in ("experts", "places", "sources")}
    inputs["d_y"] = View((*d_y.shape[:-1], problem.geometry.sizes["inner"]), d_y.dtype)
    dispatch = DISPATCH.replace(backward=True, batch_dims=call.batch_dims)
    gather = problem._replace(call=dispatch, inputs=inputs, geometry=get_geometry(dispatch, inputs))
    return experts.plan_gather(gather, "d_rows", "d_x")


def _plan_wgrad(problem: Problem, spec: MatmulSpec, part: int, result: str) -> Plan:
    """Plan `result`, the gradient of the stack that gave `part` of the columns of `y`."""
    counts = _get_counts(problem, spec)
    count, height, width = problem.results[result].shape[-3:]
    tiles = tuning.wgrad_tiles(height, width, problem.inputs["x"].dtype, problem.gpu)
    programs = ceil_div(height, tiles.rows) * ceil_div(width, tiles.cols)
    if tiles.persistent and problem.gpu.sm_count:
        programs = min(ceil_div(programs, tuning.TILES_PER_PROGRAM), problem.gpu.sm_count)
    # A reduction over a full warp is known to be the same in every thread. The kernel's loop then
    # counts in uniform registers, which takes a quarter of the instructions out of each step.
    group_spec = groups.make_spec(count, apart=True)
    group_spec = group_spec._replace(bins=max(group_spec.bins, _WARP))
    grid, writes = grid_3d(count * programs, counts["batches"]), {"d_matrices": result}
    constants = {"P": spec, "PART": part, "G": group_spec, "T": tiles}
    launch = Launch(kernels.twinact_grouped_wgrad, grid, tiles.warps, counts, writes, constants)
    return Plan([launch], {})
