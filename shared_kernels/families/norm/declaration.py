"""The declaration of the family."""

from collections.abc import Collection

from shared_kernels.arguments import checks
from shared_kernels.base.family import Arrays, Axes, Call, Dtypes, Family, Pass, register_op
from shared_kernels.families.norm import plan, portable
from shared_kernels.families.norm.options import Options

_MATRICES = dict.fromkeys(("x", "residual", "y", "h"), "rows cols")
_VECTORS = dict.fromkeys(("weight", "bias", "x_bias"), "cols")
_AXES = Axes(_MATRICES | _VECTORS, unsharded=("cols",))


def _check_arrays(call: Call, arrays: Arrays) -> Dtypes:
    options, x = call.options, arrays["x"]
    dtype = h_dtype = checks.check_rows(x, arrays.get("weight"), options.weight_offset)
    if "residual" in arrays:
        h_dtype = checks.promote_dtypes("residual", arrays["residual"], "x", x)
    for name in ("bias", "x_bias"):
        if name in arrays:
            checks.check_vector(name, arrays[name], "x", x)
    checks.check_mask_axes(call, tuple(x.shape))
    y = {"y": options.dtype or dtype}
    return {**y, "h": h_dtype} if options.adds else y


def _select_saved(call: Call, needs_grad: Collection[str]) -> Collection[str]:
    return ("h" if call.options.adds else "x", "weight")


def _aliased_gradients(call: Call, names: Collection[str], dtypes: Dtypes) -> dict[str, str | None]:
    """Map each gradient in `dtypes` that needs no kernel to its source, or to None if it is 0."""
    if "d_y" not in names:
        aliases = ("d_residual",) if call.p else ("d_residual", "d_x")
        return {"d_weight": None, "d_bias": None, **dict.fromkeys(aliases, "d_h")}
    is_same = not call.p and "d_x" in dtypes and dtypes["d_x"] == dtypes.get("d_residual")
    return {"d_residual": "d_x"} if is_same else {}


NORM = register_op(
    Family(
        name="norm",
        options=Options,
        axes=lambda options: _AXES,
        check=_check_arrays,
        forward=Pass(plan.plan_forward, portable.run_forward),
        backward=Pass(plan.plan_backward, portable.run_backward),
        save_for_backward=_select_saved,
        aliased_gradients=_aliased_gradients,
    )
)
