"""The launch plans: the kernels of a pass, and their grids, scalars and constants."""

from typing import Any, NamedTuple

from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan, Problem, grid_3d, join_plans, make_flags
from shared_kernels.families.experts import kernels, routing, tuning
from shared_kernels.families.experts.checks import ROUTES
from shared_kernels.math.indexing import check_row_count
from shared_kernels.tiling import groups, heuristics, row_dots
from shared_kernels.tiling.heuristics import Tiling, ceil_div, next_power_of_2


class Inputs(NamedTuple):
    """Which inputs a kernel has, and whether they have several batch elements."""

    weights: bool
    bias: bool
    batch: bool


class Outputs(NamedTuple):
    """Which results the scatter kernel writes."""

    copies: bool
    dots: bool


def plan_forward(problem: Problem) -> Plan:
    """Plan the forward pass: the sort for "route", a gather for "combine", or else a scatter."""
    step = problem.call.options.step
    if step == "route":
        return _plan_route(problem)
    return plan_gather(problem, "x", "y") if step == "combine" else _plan_scatter(problem, "x", "y")


def plan_backward(problem: Problem) -> Plan:
    """Plan the backward pass: a scatter and the bias gradient for "combine", or else a gather."""
    if problem.call.options.step != "combine":
        return plan_gather(problem, "d_y", "d_x")
    parts = [_plan_bias_grad(problem)] if "d_bias" in problem.results else []
    if "d_x" in problem.results or "d_weights" in problem.results:
        parts.append(_plan_scatter(problem, "d_y", "d_x"))
    return join_plans(*parts, strided=_row_strides(problem))


def _plan_route(problem: Problem) -> Plan:
    count, (batch, tokens, choices, _) = problem.call.options.num_experts, _get_sizes(problem)
    groups.check_count(count)
    check_row_count(tokens * choices)
    bins = max(next_power_of_2(count + 1), 32)
    blocks = ceil_div(tokens * choices, tuning.ROUTE_BLOCK)
    steps = ceil_div(blocks, tuning.ROUTE_CHUNKS)
    chunks = ceil_div(blocks, steps)
    programs = (batch * chunks, 1, 1)
    scalars = {"length": tokens * choices, "chunks": chunks, "steps": steps}
    constants = {"COUNT": count, "BINS": bins, "BLOCK": tuning.ROUTE_BLOCK}
    assign_consts = {**constants, "ROWS": max(4096 // bins, 1)}
    sizes = scalars | {"capacity": problem.results["sources"].shape[-1]}
    outputs = problem.map_outputs(*ROUTES)
    launches = [
        Launch(routing.twinact_route_count, programs, 4, scalars, {"counts": "counts"}, constants),
        Launch(routing.twinact_route_assign, programs, 4, sizes, outputs, assign_consts),
    ]
    return Plan(launches, {"counts": View((batch * chunks, bins), "int32")})


def plan_gather(problem: Problem, rows: str, sums: str) -> Plan:
    """Plan the launch that sums each token's rows of the array named `rows` into that of `sums`."""
    _, _, choices, width = _get_sizes(problem)
    shape, constants = _launch_args(problem, tuning.gather_tiling(width), {"row_stride": rows})
    constants["UNROLL"] = tuning.unroll_factor(choices, reads=True)
    launch = Launch(kernels.twinact_gather, *shape, {"sums": sums}, constants, {"rows": rows})
    return Plan([launch], {}, _row_strides(problem))


def _plan_scatter(problem: Problem, per_token: str, copies: str) -> Plan:
    _, tokens, choices, width = _get_sizes(problem)
    outputs = Outputs(copies in problem.results, "d_weights" in problem.results)
    tiling = tuning.scatter_tiling(width, outputs.dots)
    shape, constants = _launch_args(problem, tiling, {"token_stride": per_token, "row_stride": "x"})
    col_blocks = heuristics.count_blocks(width, tiling)
    target, sum_plan = row_dots.plan_sums(problem, "d_weights", col_blocks, tokens * choices)
    writes = {"copies": copies if outputs.copies else None, "dots": target}
    reads = {"per_token": per_token, "rows": "x" if outputs.dots else None}
    constants |= {"UNROLL": tuning.unroll_factor(choices, reads=outputs.dots), "OUT": outputs}
    launch = Launch(kernels.twinact_scatter, *shape, writes, constants, reads)
    return join_plans(Plan([launch], {}), sum_plan, strided=_row_strides(problem))


def _plan_bias_grad(problem: Problem) -> Plan:
    batch, _, _, width = _get_sizes(problem)
    rows, tiling = problem.geometry.sizes["places"], tuning.bias_grad_tiling(width)
    experts = groups.make_spec(problem.geometry.sizes["groups"], apart=True)
    segments = groups.count_segments(rows, experts, tiling)
    shape, common = _launch_args(problem, tiling, {"token_stride": "d_y"}, segments)
    constants = {"G": experts, **{name: common[name] for name in ("K", "HAS", "T")}}
    launches = [
        Launch(kernels.twinact_bias_terms, *shape, {"partial_sums": "sums"}, constants),
        groups.make_sum_launch("sums", "d_bias", (batch, rows, width), experts, tiling),
    ]
    return Plan(launches, {"sums": View((batch * segments, width), "float32")})


def _get_sizes(problem: Problem) -> tuple[int, int, int, int]:
    """Return (batch, tokens, choices, width). Without columns, each choice counts as a token."""
    sizes, batch = problem.geometry.sizes, problem.numel(problem.geometry.batch)
    if "cols" in sizes:
        return batch, sizes["tokens"], sizes["choices"], sizes["cols"]
    return batch, sizes["tokens"] * sizes["choices"], 1, 1


def _row_strides(problem: Problem) -> dict[str, int]:
    return problem.row_strides(x=1, d_y=1) if "cols" in problem.geometry.sizes else {}


def _launch_args(
    problem: Problem, tiling: Tiling, strides: dict[str, str], chunks: int | None = None
) -> tuple[tuple[tuple[int, int, int], int, dict[str, int]], dict[str, Any]]:
    """Return the (grid, warps, scalars) of a launch with `tiling`, and its constants.

    `strides` maps each stride parameter to its array's name. `chunks` defaults to one per tile of
    tokens.
    """
    (batch, tokens, choices, width), strided = _get_sizes(problem), _row_strides(problem)
    chunks = chunks or ceil_div(tokens, tiling.rows)
    scalars = {stride: strided.get(name, width) for stride, name in strides.items()}
    lengths = width, *scalars.values()
    constants = {
        "K": choices,
        "COUNT": problem.geometry.sizes.get("groups", 0),
        "HAS": make_flags(Inputs, [*problem.inputs, "batch"] if batch > 1 else problem.inputs),
        "T": heuristics.with_addressing(tiling, batch * tokens * choices, lengths),
    }
    scalars |= {"batches": batch, "tokens": tokens, "width": width, "chunks": chunks}
    scalars["row_count"] = problem.geometry.sizes["places"]
    grid = grid_3d(heuristics.count_blocks(width, tiling), batch * chunks)
    return (grid, tiling.warps, scalars), constants
