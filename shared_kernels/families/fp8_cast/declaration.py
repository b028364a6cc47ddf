"""The declaration of the family. Only `composites/fp8_linear` runs it, and never backwards."""

from shared_kernels.base.family import Axes, Family, Pass, register_op
from shared_kernels.families.fp8_cast import plan, portable
from shared_kernels.families.fp8_cast.options import Options


def _get_axes(options: Options) -> Axes:
    rows = " ".join([f"row{i}" for i in range(options.row_axes)])
    arrays = {"x": f"{rows} cols", "row_scales": rows, "col_scales": "cols"}
    if options.multiple == 1:
        return Axes({**arrays, "by_row": f"{rows} cols", "by_col": f"cols {rows}"})
    padded = (("width", "cols", options.multiple), ("height", rows, options.multiple))
    return Axes({**arrays, "by_row": f"{rows} width", "by_col": "cols height"}, padded=padded)


FP8_CAST = register_op(
    Family(
        name="fp8_cast",
        options=Options,
        axes=_get_axes,
        forward=Pass(plan.plan_forward, portable.run_forward),
        max_reduced=("row_scales", "col_scales"),
        is_smooth=False,
    )
)
