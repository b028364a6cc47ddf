"""The launch plan: the tiling of a pass, and its grid, scalars and constants."""

from typing import NamedTuple

from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan, Problem, grid_3d, join_plans, make_flags
from shared_kernels.families.act import parameters
from shared_kernels.families.act.options import row_axes
from shared_kernels.families.act.plan import BIAS_SUMS, map_partial_sums
from shared_kernels.families.act.pointwise import get_grad_fn, get_spec, get_value_fn
from shared_kernels.families.scaled import kernels, tuning
from shared_kernels.tiling import column_sum, groups, heuristics, row_dots


class Inputs(NamedTuple):
    """Which inputs a kernel has, and whether they have several batch elements."""

    bias: bool
    up_bias: bool
    row_scale: bool
    residual: bool
    batch: bool


class Outputs(NamedTuple):
    """Which results the backward kernel computes."""

    d_x: bool
    d_up: bool
    d_bias: bool
    d_up_bias: bool
    d_row_scale: bool


def plan_pass(problem: Problem) -> Plan:
    """Plan the main launch of either pass, and the launches that reduce its partial sums."""
    call, inputs, results = problem.call, problem.inputs, problem.results
    options, (batch, rows, width) = call.options, problem.matrix_shape()
    x_width = width if options.layout in (None, "pair") else 2 * width
    operand = "d_y" if call.backward else "residual"
    strided = problem.row_strides(x=row_axes(options), up=1, **{operand: 1})
    strides = {"x": x_width, "up": width, operand: width} | strided

    # The tiling fixes the order of the sums, so it depends on the inputs, not on the results.
    biased, has_params = "bias" in inputs or "up_bias" in inputs, bool(parameters.get_names(inputs))
    itemsize = 4 if inputs["x"].dtype == "float32" else 2
    tiling = tuning.get_tiling(width, itemsize, call.backward, loops=biased or has_params)
    count = problem.geometry.sizes.get("groups")
    grouping = groups.make_spec(count, apart=biased) if count else None
    chunks = groups.count_segments(rows, grouping, tiling)
    col_blocks = heuristics.count_blocks(width, tiling)
    tiling = heuristics.with_addressing(tiling, batch * rows, (width, x_width, *strides.values()))

    scalars = {"batches": batch, "rows": rows, "width": width, "chunks": chunks}
    scalars |= {f"{name}_stride": stride for name, stride in strides.items()}
    shape = grid_3d(col_blocks, batch * chunks), tiling.warps, scalars | problem.dropout_scalars()
    has = [*inputs, "batch"] if batch > 1 else inputs
    constants = {"SPEC": get_spec(options), "HAS": make_flags(Inputs, has)}
    constants["MASK"] = problem.mask_spec()
    params, reads = parameters.make_spec(problem)
    constants |= {"PARAMS": params if has_params else None, "G": grouping, "T": tiling}
    if not call.backward:
        constants["ACT"] = get_value_fn(options, coarse=results["y"].dtype != "float32")
        launch = Launch(kernels.twinact_scaled_forward, *shape, {"y": "y"}, constants, reads)
        return Plan([launch], {}, strided)

    target, dots_plan = row_dots.plan_sums(problem, "d_row_scale", col_blocks, rows)
    sums = {total: partial for total, partial in BIAS_SUMS.items() if total in results}
    writes = problem.map_outputs("d_x", "d_up") | map_partial_sums(problem) | {"dots": target}
    constants["DERIV"] = get_grad_fn(options, inputs, results)
    constants["OUT"] = make_flags(Outputs, results)
    launches = [Launch(kernels.twinact_scaled_backward, *shape, writes, constants, reads)]
    x_shape, tiles = (batch, rows, x_width), column_sum.get_tiling(width)
    for total, partial in sums.items():
        if grouping:
            launches += [groups.make_sum_launch(partial, total, x_shape, grouping, tiling)]
        else:
            launches += [column_sum.make_launch(partial, [total], batch, chunks, x_width, tiles)]
    main = Plan(launches, dict.fromkeys(sums.values(), View((batch * chunks, x_width), "float32")))
    rest = [parameters.plan_sums(problem, batch, chunks, col_blocks, width)] if has_params else []
    return join_plans(main, *rest, dots_plan, strided=strided)
