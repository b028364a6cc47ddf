"""The declaration of the family."""

from collections.abc import Collection

from shared_kernels.base.family import Axes, Call, Dtypes, Family, Pass, register_op
from shared_kernels.families.act import checks, parameters, plan, portable
from shared_kernels.families.act.options import Options, is_linear

_SAVED = frozenset(["x", "up", "bias", "up_bias", *parameters.AXES])


def _get_axes(options: Options) -> Axes:
    row = {None: "cols", "pair": "cols", "stacked": "2 cols"}.get(options.layout, "2*cols")
    arrays = {"x": f"rows {row}", "y": "rows cols", "up": "rows cols", "residual": "rows cols"}
    # A shard of an axis packed in halves would hold gates without their ups.
    unsharded = ("cols",) if options.layout in ("gate_first", "gate_last") else ()
    param_axes = parameters.AXES if isinstance(options.parameter, tuple) else {}
    return Axes({**arrays, "bias": row, "up_bias": row, **param_axes}, unsharded)


def _select_saved(call: Call, needs_grad: Collection[str]) -> Collection[str]:
    saves_nothing = is_linear(call.options) or all(name == "residual" for name in needs_grad)
    return () if saves_nothing else _SAVED


def _aliased_gradients(call: Call, names: Collection[str], needs_grad: Dtypes) -> dict[str, str]:
    passes_through = is_linear(call.options) and not call.p
    return {"d_residual": "d_y", "d_x": "d_y"} if passes_through else {"d_residual": "d_y"}


def _is_exact(call: Call, names: Collection[str]) -> bool:
    is_plain = not call.p and call.options.layout is None and {*names} <= {"x", "d_y"}
    return bool(is_plain and call.options.activation == "relu")


ACT_FAMILY = Family(
    name="act",
    options=Options,
    axes=_get_axes,
    check=checks.check_arrays,
    forward=Pass(plan.plan_pass, portable.run_forward),
    backward=Pass(plan.plan_pass, portable.run_backward),
    save_for_backward=_select_saved,
    aliased_gradients=_aliased_gradients,
    labels=checks.get_labels,
    is_exact=_is_exact,
)
ACT = register_op(ACT_FAMILY)
