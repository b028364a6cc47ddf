"""The launch plan: how rows are indexed and split, and a pass's grid, scalars and constants."""

from __future__ import annotations

from typing import NamedTuple

from shared_kernels.base.views import View, get_strides, merged_stride
from shared_kernels.execution.launch import Launch, Plan, Problem, make_flags
from shared_kernels.families.rotary import kernels, subtiles, tuning
from shared_kernels.tiling import column_sum, heuristics
from shared_kernels.tiling.heuristics import ceil_div
from shared_kernels.tiling.rows import check_width

type _Level = tuple[str, ...]
"""The named axes that merge into one of the four coordinates of a row."""


class Inputs(NamedTuple):
    """Whether a kernel has a weight, and whether its inputs have several batch elements."""

    weight: bool
    batch: bool


class Outputs(NamedTuple):
    """Which results the backward kernel computes."""

    d_x: bool
    d_weight: bool


def plan_pass(problem: Problem) -> Plan:
    """Plan the main launch of either pass, and the column sum of the weight's gradient."""
    call, inputs, results = problem.call, problem.inputs, problem.results
    batch, rows, width = problem.matrix_shape()
    check_width(width)
    rotated, sums = problem.geometry.sizes["rotated"], "d_weight" in results
    tiling = tuning.get_tiling(width, rotated)
    row = subtiles.split_row(width, rotated, tiling.cols, call.options.interleaved)
    tiles = ceil_div(rows, tiling.rows)
    chunks = min(tiles, tuning.MAX_REDUCTION_CHUNKS) if sums else tiles

    levels = _group_axes(problem)
    scalars = {"rows": rows, "chunks": chunks}
    scalars |= {"middle": problem.numel(levels[2]), "inner": problem.numel(levels[3])}
    out = "d_x" if call.backward else "y"
    strided, lengths = [], [subtiles.col_start(row, i) for i in range(row.subtiles + 1)]
    for prefix in kernels.STRIDED:
        name = out if prefix == "out" else prefix
        view, strides = results.get(name) or inputs.get(name), [0] * 4
        if view is not None:
            actual = _get_strides(problem, name, view, levels) if get_strides(view)[-1] == 1 else []
            strided += [name] if actual else []
            strides = actual or _get_strides(problem, name, view._replace(strides=None), levels)
        scalars |= {f"{prefix}{i}": stride for i, stride in enumerate(strides)}
        lengths += strides

    constants = {
        "SPEC": call.options,
        "HAS": make_flags(Inputs, [*inputs, "batch"] if batch > 1 else inputs),
        "ROW": row,
        "SUBTILES": row.subtiles,
        "ROTATED": row.rotated_subtiles,
        "T": heuristics.with_addressing(tiling, rows, lengths),
    }
    shape = (batch * chunks, 1, 1), tiling.warps
    if not call.backward:
        launch = Launch(kernels.twinact_rope_forward, *shape, scalars, {"y": "y"}, constants)
        return Plan([launch], {}, strided)
    writes = problem.map_outputs("d_x") | {"partial_sums": "sums" if sums else None}
    constants["OUT"] = make_flags(Outputs, results)
    launch = Launch(kernels.twinact_rope_backward, *shape, scalars, writes, constants)
    totals = ["d_weight"] if sums else []
    return column_sum.plan_after(launch, totals, batch, chunks, width)._replace(strided=strided)


def _group_axes(problem: Problem) -> list[_Level]:
    """Return the named axes behind each of a row's coordinates: batch, outer, middle and inner.

    Heads go last, so that the rows of a tile share their table entries and, whether a projection
    has been transposed or not, are adjacent in memory. They are identified by the tables' shapes
    and not by strides, which must not decide the order of a sum.
    """
    geometry = problem.geometry

    def tables_vary(level: _Level) -> tuple[bool, bool]:
        return level[0] in geometry.split_axes("cos"), level[0] in geometry.split_axes("sin")

    levels: list[_Level] = [(axis,) for axis in geometry.rows if geometry.sizes[axis] > 1]
    while len(levels) > 3:
        # `calls.name_arrays` has made sure that there is such a pair.
        kinds = [tables_vary(level) for level in levels]
        i = next(i for i in range(1, len(levels)) if kinds[i - 1] == kinds[i])
        levels[i - 1 : i + 1] = [levels[i - 1] + levels[i]]
    if len(levels) > 1 and tables_vary(levels[-2]) < tables_vary(levels[-1]):
        levels[-2:] = levels[-1], levels[-2]
    return [geometry.batch, *[()] * (3 - len(levels)), *levels]


def _get_strides(problem: Problem, name: str, view: View, levels: list[_Level]) -> list[int]:
    """Return the stride of the array `name` at each of `levels`, or [] if one needs several."""
    named_axes, strides = problem.geometry.split_axes(name), []
    for level in levels:
        axes = [i for i, axis in enumerate(named_axes) if axis in level and view.shape[i] > 1]
        stride = merged_stride(view, axes) if axes else 0
        if stride is None:
            return []
        strides.append(stride)
    return strides
