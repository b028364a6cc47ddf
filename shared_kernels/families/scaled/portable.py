"""Both passes in array operations: the act family's, with a bias and a mask for each row."""

from shared_kernels.base.arrays import Array
from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution.portable import Dropout
from shared_kernels.families.act import portable as act
from shared_kernels.math.indexing import arange_int32, group_ends, group_ids, segment_sum, take_rows

_BIASES = ("bias", "up_bias")


def run_forward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    inputs, mask, _ = _group_rows(call, arrays, drop)
    y = drop.apply_scale(_scale_rows(act.run_forward(call, inputs, mask)["y"], arrays, mask))
    return {"y": arrays["residual"] + y if "residual" in arrays else y}


def run_backward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    inputs, mask, groups = _group_rows(call, arrays, drop)
    d_y = drop.apply_scale(mask.apply_mask(arrays["d_y"]))
    requested, batch = dict(call.results), call.batch_dims
    results = act.run_backward(call, {**inputs, "d_y": _scale_rows(d_y, arrays, mask)}, mask)
    if "d_row_scale" in requested:
        results["d_row_scale"] = (d_y * act.run_forward(call, inputs, mask)["y"]).sum(-1)
    for name in _BIASES if groups is not None else ():
        if f"d_{name}" in requested:
            sums = segment_sum(arrays["group_sizes"].shape[-1], groups, results[f"d_{name}"], batch)
            results[f"d_{name}"] = sums.reshape(arrays[name].shape)
    return results


def _scale_rows(values: Array, arrays: Arrays, mask: Dropout) -> Array:
    scale = arrays.get("row_scale")
    return values if scale is None else values * mask.apply_mask(scale[..., None])


def _group_rows(call: Call, arrays: Arrays, drop: Dropout) -> tuple[Arrays, Dropout, Array | None]:
    """Return the act family's inputs, a mask, and each row's group index (None without groups).

    The inputs have one bias per row and no residual. The mask, a `Dropout` that does not scale,
    zeroes dropped elements and padding rows.
    """
    inputs = {name: array for name, array in arrays.items() if name != "residual"}
    if "group_sizes" not in arrays:
        return inputs, Dropout(drop.keep, 0.0), None
    batch = call.batch_dims
    rows = arrays["x"].shape[batch]
    ends = group_ends(arrays["group_sizes"][..., 0, :], rows)
    groups = group_ids(rows, ends, batch)
    for name in _BIASES:
        if name in arrays:
            inputs[name] = take_rows(arrays[name][(slice(None),) * batch + (0,)], groups, batch)
    in_group = (arange_int32(rows, ends)[(None,) * batch] < ends[..., -1:])[..., None]
    return inputs, Dropout(in_group if drop.keep is None else drop.keep & in_group, 0.0), groups
