"""The declarations: with groups, a bias has one more axis and the rows cannot be sharded."""

from collections.abc import Collection
from dataclasses import replace

from shared_kernels.arguments import checks
from shared_kernels.base.arrays import dtype_of
from shared_kernels.base.family import Arrays, Axes, Call, Dtypes, Pass, register_op
from shared_kernels.families.act import checks as act_checks
from shared_kernels.families.act.declaration import ACT_FAMILY
from shared_kernels.families.act.options import Options, row_axes
from shared_kernels.families.scaled import plan, portable

_BIASES = ("bias", "up_bias")


def _get_axes(options: Options) -> Axes:
    axes = ACT_FAMILY.axes(options)
    return Axes({**axes.by_array, "row_scale": "rows"}, axes.unsharded)


def _grouped_axes(options: Options) -> Axes:
    arrays, unsharded, *_ = _get_axes(options)
    biases = {name: f"groups {arrays[name]}" for name in _BIASES}
    return Axes({**arrays, **biases, "group_sizes": "groups"}, (*unsharded, "rows", "groups"))


def _check_arrays(call: Call, arrays: Arrays) -> Dtypes:
    x, name = arrays["x"], act_checks.get_labels(call.options)["x"]
    extra = ("row_scale", "group_sizes", *(_BIASES if "group_sizes" in arrays else ()))
    results = ACT_FAMILY.check(call, {key: a for key, a in arrays.items() if key not in extra})
    shape = act_checks.output_shape(call.options, x)
    if "group_sizes" in arrays:
        _check_groups(call.options, arrays, name)
    if "row_scale" in arrays:
        checks.check_float("row_scale", arrays["row_scale"])
        if not shape or tuple(arrays["row_scale"].shape) != shape[:-1]:
            raise ValueError(
                f"row_scale has shape {tuple(arrays['row_scale'].shape)}; it must have that of "
                f"the result, {shape}, without its last axis"
            )
    return results or {"y": dtype_of(x)}


def _check_groups(options: Options, arrays: Arrays, name: str) -> None:
    sizes, shape = arrays["group_sizes"], tuple(arrays["x"].shape)
    checks.check_integer("group_sizes", sizes)
    if sizes.ndim != 1 or sizes.shape[0] == 0:
        raise ValueError(f"group_sizes has shape {tuple(sizes.shape)}; it must be (E,), with E > 0")
    if len(shape) != (rank := 1 + row_axes(options)):
        raise ValueError(f"{name} has shape {shape}; with group_sizes it must have rank {rank}")
    for bias in [arrays[key] for key in _BIASES if key in arrays]:
        checks.check_float("bias", bias)
        if tuple(bias.shape) != (expected := (sizes.shape[0], *shape[1:])):
            raise ValueError(
                f"bias has shape {tuple(bias.shape)}; {sizes.shape[0]} groups of {name} of shape "
                f"{shape} need {expected}"
            )


def _select_saved(call: Call, needs_grad: Collection[str]) -> Collection[str]:
    if all(name == "residual" for name in needs_grad):
        return ()
    return [name for name in _grouped_axes(call.options).by_array if name not in ("y", "residual")]


_SHARED = replace(
    ACT_FAMILY,
    check=_check_arrays,
    forward=Pass(plan.plan_pass, portable.run_forward),
    backward=Pass(plan.plan_pass, portable.run_backward),
    save_for_backward=_select_saved,
    aliased_gradients=lambda call, names, needs_grad: {"d_residual": "d_y"},
)
ROW_SCALED = register_op(replace(_SHARED, name="row_scaled", axes=_get_axes))
GROUPED = register_op(replace(_SHARED, name="grouped", axes=_grouped_axes))
