"""The launch plans of `softmax` and `token_loss`."""

import math
from typing import Any, NamedTuple

from shared_kernels.execution.launch import Launch, Plan, Problem, make_flags
from shared_kernels.families.cross_entropy import kernels, token_kernels, tuning
from shared_kernels.families.cross_entropy.options import STATISTICS, Options
from shared_kernels.tiling import column_sum
from shared_kernels.tiling.heuristics import Tiling, ceil_div


class SoftmaxOutputs(NamedTuple):
    """Which of the optional statistics, which cost extra work, the forward kernel writes."""

    logit_sum: bool
    entropy: bool
    argmax: bool


class SoftmaxInputs(NamedTuple):
    """Which optional inputs `softmax` has. An absent gradient counts as 0."""

    beta: bool
    d_log_sum: bool
    d_picked: bool
    d_logit_sum: bool
    d_entropy: bool


class LossInputs(NamedTuple):
    """Which inputs `token_loss` has, besides the labels. An absent one counts as 1."""

    token_weights: bool
    largest: bool
    logit_sum: bool


class LossGradients(NamedTuple):
    """Which gradients `token_loss` writes."""

    d_token_weights: bool
    d_log_sum: bool
    d_picked: bool
    d_logit_sum: bool


def plan_softmax(problem: Problem) -> Plan:
    """Plan the one launch of either `softmax` pass. Batch elements are flattened into the rows."""
    call, geometry, options = problem.call, problem.geometry, problem.call.options
    rows, width = problem.numel((*geometry.batch, *geometry.rows)), geometry.sizes["classes"]
    strided, classes = problem.row_strides(logits=1), width - options.padding
    stride = strided.get("logits", width)
    tiling = _with_alignment(tuning.get_tiling(classes, call.backward), width, stride)

    spec = Options(options.ignore_index, options.scale, options.softcap, options.temperature)
    scalars, programs = {"rows": rows, "stride": stride}, ceil_div(rows, tiling.rows)
    constants: dict[str, Any] = {"SPEC": spec, "CLASSES": classes, "T": tiling}
    constants["PICKS"] = geometry.sizes.get("picks", 1)
    constants["HAS"] = make_flags(SoftmaxInputs, problem.inputs)
    reads = {} if options.gathers else {"indices": "labels"}
    if not call.backward:
        constants["OUT"] = make_flags(SoftmaxOutputs, problem.results)
        kernel, writes = kernels.twinact_softmax_forward, problem.map_outputs(*STATISTICS)
        launch = Launch(kernel, (programs, 1, 1), tiling.warps, scalars, writes, constants, reads)
        return Plan([launch], {}, strided)

    in_place = call.donates and problem.inputs["logits"].strides is None
    constants["SPEC"] = spec._replace(entropy="d_entropy" in problem.inputs)
    constants |= {"IN_PLACE": in_place, "WIDTH": width}
    grid = programs * ceil_div(width + tiling.skew - 1, tiling.cols), 1, 1
    kernel, writes = kernels.twinact_softmax_backward, problem.map_outputs("d_logits")
    launch = Launch(kernel, grid, tiling.warps, scalars, writes, constants, reads, in_place)
    return Plan([launch], {}, strided)


def _with_alignment(tiling: Tiling, width: int, stride: int) -> Tiling:
    """Return `tiling` with the alignment of rows of `width` elements that are `stride` apart.

    Misaligned rows are shifted (`skew`) if they are long enough to amortize their edge steps.
    """
    if width % 8 and (stride - width) % 8 == 0 and width >= 3 * tiling.cols:
        return tiling._replace(skew=8, align=8)
    return tiling._replace(align=math.gcd(8, width, stride))


def plan_token_loss(problem: Problem) -> Plan:
    """Plan the launch of either `token_loss` pass, and the column sum if the loss is totalled."""
    call, geometry, tiling = problem.call, problem.geometry, tuning.TOKENS
    batch, rows = problem.numel(geometry.batch), problem.numel(geometry.rows)
    chunks = ceil_div(rows, tiling.cols)
    shape = (batch * chunks, 1, 1), tiling.warps, {"rows": rows, "chunks": chunks}
    spec = call.options._replace(scale=1.0, softcap=None, chunk_bytes=0)
    constants = {"SPEC": spec, "HAS": make_flags(LossInputs, problem.inputs), "T": tiling}
    if call.backward:
        constants["OUT"] = make_flags(LossGradients, problem.results)
        kernel = token_kernels.twinact_token_loss_backward
        writes = problem.map_outputs(*LossGradients._fields)
        return Plan([Launch(kernel, *shape, writes, constants)], {})
    outputs = {"loss": None if spec.totals else "loss"}
    outputs["partial_sums"] = "sums" if spec.totals else None
    launch = Launch(token_kernels.twinact_token_loss_forward, *shape, outputs, constants)
    return column_sum.plan_after(launch, ["loss"] if spec.totals else [], batch, chunks, 1)
