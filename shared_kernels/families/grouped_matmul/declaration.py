"""The declaration of the family."""

from collections.abc import Collection

from shared_kernels.base.family import Axes, Call, Family, Pass, register_op
from shared_kernels.families.grouped_matmul import checks, plan, portable
from shared_kernels.families.grouped_matmul.options import STACKS, Options

ROUTES = {
    "group_sizes": "groups",
    "experts": "tokens choices",
    "places": "tokens choices",
    "sources": "places",
}
"""The integer arrays that a matmul reads, with their axes. All but the first serve a gather."""


def _get_axes(options: Options) -> Axes:
    stack = "groups cols inner" if options.transposed else "groups inner cols"
    arrays = {
        "x": "tokens inner" if options.gathers else "places inner",
        "matrices": stack,
        "gates": stack,
        "y": "places 2*cols" if options.gated else "places cols",
    }
    # Any row may belong to any group, so a mesh can split only the matrices' own axes.
    unsharded = ("tokens", "choices", "places", "groups", *(["cols"] if options.gated else []))
    return Axes({**arrays, **ROUTES}, unsharded)


def _select_saved(call: Call, needs_grad: Collection[str]) -> Collection[str]:
    """Return the arrays that the backward pass reads: `x` only if a stack needs a gradient."""
    return (*(["x"] if {*STACKS} & {*needs_grad} else []), *STACKS, *ROUTES)


GROUPED_MATMUL = register_op(
    Family(
        name="grouped_matmul",
        options=Options,
        axes=_get_axes,
        check=checks.check_arrays,
        forward=Pass(plan.plan_forward, portable.run_forward),
        backward=Pass(plan.plan_backward, portable.run_backward),
        save_for_backward=_select_saved,
        labels=lambda options: checks.LABELS,
    )
)
