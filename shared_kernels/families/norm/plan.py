"""The launch plans: the tiling of a pass, and its grid, scalars and constants."""

from typing import Any, NamedTuple

from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan, Problem, join_plans, make_flags
from shared_kernels.families.norm import kernels, streaming, tuning
from shared_kernels.tiling import column_sum, heuristics
from shared_kernels.tiling.heuristics import Tiling, ceil_div
from shared_kernels.tiling.rows import check_width

_SUMS = ("d_weight", "d_bias", "d_x_bias")


class Inputs(NamedTuple):
    """Which inputs a kernel has, and whether they have several batch elements."""

    residual: bool
    weight: bool
    bias: bool
    x_bias: bool
    d_y: bool
    d_h: bool
    statistics: bool
    batch: bool


class Outputs(NamedTuple):
    """Which results the backward kernel computes."""

    d_x: bool
    d_residual: bool
    d_weight: bool
    d_bias: bool
    d_x_bias: bool


def plan_forward(problem: Problem) -> Plan:
    """Plan the one launch of the forward pass."""
    batch, rows, width = problem.matrix_shape()
    check_width(width)
    tiling, strided = tuning.forward_tiling(width), problem.row_strides(x=1, residual=1)
    kernel = kernels.twinact_norm_forward
    if tuning.is_streamed(width, False):
        kernel = streaming.twinact_norm_streaming_forward
        tiling = _with_stages(problem, tiling, dict.fromkeys(problem.inputs, 1))
    strides = {"x": width, "residual": width} | strided
    chunks = ceil_div(rows, tiling.rows)
    scalars, constants = _launch_args(problem, tiling, chunks, strides)
    constants["SUBTILES"] = ceil_div(width, tiling.cols)
    grid, writes = (batch * chunks, 1, 1), problem.map_outputs("y", "h")
    launch = Launch(kernel, grid, tiling.warps, scalars, writes, constants)
    return Plan([launch], {}, strided)


def plan_backward(problem: Problem) -> Plan:
    """Plan the launch of the backward pass, and one column sum for all parameter gradients."""
    call, (batch, rows, width) = problem.call, problem.matrix_shape()
    saved, sums = "h" if call.options.adds else "x", [n for n in _SUMS if n in problem.results]
    tiling, programs_per_row, max_chunks = config = tuning.backward_config(width, bool(call.p))
    owned = ceil_div(width, tiling.cols * programs_per_row)
    chunks = min(max_chunks, ceil_div(rows, tiling.rows))
    subtiles = owned * programs_per_row
    is_streamed = tuning.is_streamed(width, True)
    loaded = owned if is_streamed else subtiles
    tiling = _with_stages(problem, tiling, {saved: loaded, "d_y": loaded, "d_h": owned})

    strided = problem.row_strides(**{saved: 1}, d_y=1, d_h=1)
    strides = {"h": strided.get(saved, width)} | {n: strided.get(n, width) for n in ("d_y", "d_h")}
    scalars, constants = _launch_args(problem, tiling, chunks, strides)
    constants["OUT"] = make_flags(Outputs, problem.results)
    constants |= {"SUBTILES": subtiles, "OWNED": owned}
    constants["RECAST_LEVEL"] = tuning.recast_level(config, bool(call.p), len(sums))
    writes = problem.map_outputs("d_x", "d_residual") | {"partial_sums": "sums" if sums else None}
    kernel, grid = kernels.twinact_norm_backward, (batch * chunks * programs_per_row, 1, 1)
    launch = Launch(kernel, grid, tiling.warps, scalars, writes, constants, {"h": saved})
    plans = [column_sum.plan_after(launch, sums, batch, chunks, width)]
    if is_streamed and "d_y" in problem.inputs:
        plans.insert(0, _plan_statistics(problem, saved, strides))
    return join_plans(*plans, strided=strided)


def _plan_statistics(problem: Problem, saved: str, strides: dict[str, int]) -> Plan:
    """Plan the row sums of the array `saved` and of `d_y`, into the scratch array "statistics"."""
    batch, rows, width = problem.matrix_shape()
    tiling = _with_stages(
        problem, tuning.streaming_tiling(width), {saved: 1, "d_y": 1, "weight": 1}
    )
    scalars, constants = _launch_args(problem, tiling, rows, strides)
    del constants["MASK"]
    constants["SUBTILES"] = ceil_div(width, tiling.cols)
    shape, writes = ((batch * rows, 1, 1), tiling.warps, scalars), {"statistics": "statistics"}
    launch = Launch(streaming.twinact_norm_statistics, *shape, writes, constants, {"h": saved})
    return Plan([launch], {"statistics": View((batch * rows, 5), "float32")})


def _with_stages(problem: Problem, tiling: Tiling, subtiles: dict[str, int]) -> Tiling:
    """Return `tiling`, set to prefetch two tiles if they fit in shared memory.

    `subtiles` maps each input to how many subtiles of it a step loads. 16 KiB are reserved for
    reductions and layout conversions.
    """
    itemsizes = {name: 4 if view.dtype == "float32" else 2 for name, view in problem.inputs.items()}
    size = sum(count * itemsizes.get(name, 0) for name, count in subtiles.items())
    fits = 2 * size * tiling.rows * tiling.cols + 2**14 <= problem.gpu.shared_bytes
    return tiling._replace(stages=3 if fits else 1)


def _launch_args(
    problem: Problem, tiling: Tiling, chunks: int, strides: dict[str, int]
) -> tuple[dict[str, int], dict[str, Any]]:
    """Return the scalars and the constants common to all kernels. `strides` is by array name."""
    batch, rows, width = problem.matrix_shape()
    scalars = {f"{name}_stride": stride for name, stride in strides.items()}
    derived = {"batch": batch > 1, "statistics": tuning.is_streamed(width, True)}
    constants = {
        "SPEC": problem.call.options._replace(dtype=None),
        "HAS": make_flags(Inputs, problem.inputs)._replace(**derived),
        "MASK": problem.mask_spec(),
        "WIDTH": width,
        "T": heuristics.with_addressing(tiling, 0, (width, *strides.values())),
    }
    return {"rows": rows, **scalars, **problem.dropout_scalars(), "chunks": chunks}, constants
