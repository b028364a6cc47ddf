"""The launch plan: the tiling of a pass, and its grid, scalars and constants."""

import math
from typing import NamedTuple

from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan, Problem, grid_3d, join_plans, make_flags
from shared_kernels.families.act import kernels, parameters, tuning
from shared_kernels.families.act.options import is_linear, row_axes
from shared_kernels.families.act.packing import Inputs
from shared_kernels.families.act.pointwise import get_grad_fn, get_spec, get_value_fn
from shared_kernels.tiling import column_sum, heuristics
from shared_kernels.tiling.heuristics import Tiling

BIAS_SUMS = {"d_bias": "bias_sums", "d_up_bias": "up_bias_sums"}
"""The buffer of partial sums for each bias gradient."""


class Outputs(NamedTuple):
    """Which results the backward kernel writes."""

    y: bool
    d_x: bool
    d_up: bool
    d_bias: bool
    d_up_bias: bool


def plan_pass(problem: Problem) -> Plan:
    """Plan the main launch of either pass, and the sums for bias and parameter gradients."""
    call, inputs, results = problem.call, problem.inputs, problem.results
    options, (batch, rows, width) = call.options, problem.matrix_shape()
    x_width = width if options.layout in (None, "pair") else 2 * width
    operand = "d_y" if call.backward else "residual"
    strided = problem.row_strides(x=row_axes(options), up=1, **{operand: 1})
    sums = {name: partial for name, partial in BIAS_SUMS.items() if name in results}
    has_params = "param0" in inputs
    has_columns = "bias" in inputs or "up_bias" in inputs or has_params

    if has_columns or sums or call.p or x_width != width or strided:
        has_param_sums = any(f"d_{name}" in results for name in parameters.get_names(inputs))
        tiling = _get_tiling(problem, width, bool(sums) or has_param_sums)
    else:
        width = x_width = math.prod((batch, rows, width))
        batch, rows, tiling = 1, 1, tuning.FLAT
    strides = {"x": x_width, "up": width, operand: width} | strided
    schedule = heuristics.make_schedule(rows, width, tiling)
    tiling = heuristics.with_addressing(tiling, batch * rows, (width, x_width, *strides.values()))

    y = results.get("y")
    constants = {
        "ACT": get_value_fn(options, coarse=not y or y.dtype != "float32"),
        "SPEC": get_spec(options),
        "HAS": make_flags(Inputs, [*inputs, "batch"] if batch > 1 else inputs),
        "MASK": problem.mask_spec(straddles=tiling.skew > 1),
        "T": tiling,
        "EDGE": heuristics.edge_tiling(tiling),
    }
    scalars = {"batches": batch, "rows": rows, "width": width, **schedule._asdict()}
    scalars |= {f"{name}_stride": stride for name, stride in strides.items()}
    scalars |= problem.dropout_scalars()
    chunks, col_blocks = schedule.chunks, heuristics.count_blocks(width, tiling)
    shape = grid_3d(col_blocks, batch * chunks), tiling.warps
    params, reads = parameters.make_spec(problem)
    constants["PARAMS"] = params if has_params else None
    if not call.backward:
        launch = Launch(kernels.twinact_act_forward, *shape, scalars, {"y": "y"}, constants, reads)
        return Plan([launch], {}, strided)

    writes = problem.map_outputs(*Outputs._fields) | map_partial_sums(problem)
    constants["DERIV"] = get_grad_fn(options, inputs, results)
    constants["OUT"] = make_flags(Outputs, results)
    launches = [Launch(kernels.twinact_act_backward, *shape, scalars, writes, constants, reads)]
    if chunks > 1:
        # Chosen by the width of `y`, so that packed and separate biases add in the same order.
        tiles = column_sum.get_tiling(width)
        launches += [
            column_sum.make_launch(partial, [name], batch, chunks, x_width, tiles)
            for name, partial in sums.items()
        ]
    partial_sums = View((batch * chunks if chunks > 1 else 0, x_width), "float32")
    rest = [parameters.plan_sums(problem, batch, chunks, col_blocks, width)] if has_params else []
    main = Plan(launches, dict.fromkeys(sums.values(), partial_sums))
    return join_plans(main, *rest, strided=strided)


def map_partial_sums(problem: Problem) -> dict[str, str | None]:
    """Return the `Launch.writes` of a backward kernel's partial sums; None for an unused one."""
    used = dict.fromkeys(("vector_sums", "scalar_sums"), "param0" in problem.inputs)
    used |= {buffer: gradient in problem.results for gradient, buffer in BIAS_SUMS.items()}
    return {buffer: buffer if is_used else None for buffer, is_used in used.items()}


def _get_tiling(problem: Problem, width: int, sums: bool) -> Tiling:
    """Return the tiling of a pass that cannot be flattened to one row.

    `sums` says whether it computes the gradient of a bias or parameter. The tiling fixes the order
    of that sum, so it depends on the inputs, and not on which other results are requested.
    """
    call, inputs, results = problem.call, problem.inputs, problem.results
    layout = call.options.layout
    operands = [inputs[name] for name in ("x", "up") if name in inputs] or [inputs["d_y"]]
    operands = operands if call.backward else [results["y"]]
    itemsize = 4 if any(view.dtype == "float32" for view in operands) else 2
    is_ungated_act = not (layout or is_linear(call.options))
    alu_bound = call.p and itemsize == 2 and is_ungated_act and not call.backward
    # A skew would make the order of a scalar's sum depend on the element's index in a batch.
    has_scalar_sum = sums and any(inputs[n].shape[-1] == 1 for n in parameters.get_names(inputs))
    if layout is None and tuning.should_skew(width) and not has_scalar_sum:
        return tuning.skewed_tiling(itemsize, bool(sums or alu_bound))
    if sums:
        return tuning.reduction_tiling(width, itemsize, layout is not None, "param0" in inputs)
    if alu_bound and width % 8 == 0:
        return tuning.pipelined_tiling(width)
    return tuning.streaming_tiling(width, itemsize, layout == "interleaved")
