"""The declaration of the family."""

from collections.abc import Collection

from shared_kernels.base.family import Axes, Call, Family, Pass, register_op
from shared_kernels.families.experts import checks, plan, portable
from shared_kernels.families.experts.options import Options

_PER_CHOICE = "tokens choices"
_STEP_AXES = {
    "dispatch": {"x": "tokens cols", "y": "places cols"},
    "sort": {"x": _PER_CHOICE, "y": "places"},
    "combine": {"x": "places cols", "y": "tokens cols"},
}


def _get_axes(options: Options) -> Axes:
    arrays = dict.fromkeys(("experts", "places", "weights"), _PER_CHOICE)
    if options.step == "route":
        per_expert = dict.fromkeys(("group_sizes", "offsets"), str(options.num_experts))
        rows = str(options.capacity or "tokens*choices")
        arrays = {"x": _PER_CHOICE, **arrays, **per_expert, "sources": rows}
    else:
        per_expert = {"group_sizes": "groups", "bias": "groups cols"}
        arrays = {**_STEP_AXES[options.step], **arrays, **per_expert, "sources": "places"}
    # A token may go to any row, so only the columns can be split.
    return Axes(arrays, unsharded=("tokens", "choices", "places", "groups"))


def _select_saved(call: Call, needs_grad: Collection[str]) -> Collection[str]:
    terms = ("x", "bias") if "weights" in needs_grad else ()
    factors = ("weights",) if "x" in needs_grad or "bias" in needs_grad else ()
    return (*checks.ROUTES, *terms, *factors)


EXPERTS = register_op(
    Family(
        name="experts",
        options=Options,
        axes=_get_axes,
        check=checks.check_arrays,
        forward=Pass(plan.plan_forward, portable.run_forward),
        backward=Pass(plan.plan_backward, portable.run_backward),
        save_for_backward=_select_saved,
        labels=checks.get_labels,
    )
)
