"""Both passes in array operations."""

from shared_kernels.base.arrays import Array, NativeOp, dtype_of, find_native_op, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution.portable import Dropout, maybe_add
from shared_kernels.families.norm.options import Options


def run_forward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    h = arrays["x"]
    if call.options.adds:
        h = drop.apply_scale(drop.apply_mask(maybe_add(h, arrays.get("x_bias"))))
        h = arrays["residual"] + h if "residual" in arrays else h
        cast = get_namespace(h).cast
        h = cast(cast(h, dict(call.results)["h"]), dtype_of(h))
    if (native := _find_native("layer_norm", call, h)) is not None:
        factor = _offset_weight(call.options, arrays)
        return {"y": native(h, factor, arrays.get("bias"), call.options.eps), "h": h}
    x_hat, _ = normalize_rows(call.options, h)
    return {"y": maybe_add(apply_weight(call.options, x_hat, arrays), arrays.get("bias")), "h": h}


def run_backward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    options = call.options
    terms, d_h = {}, arrays.get("d_h")
    if "d_y" in arrays:
        h, d_y = arrays["h" if options.adds else "x"], arrays["d_y"]
        if (native := _find_native("layer_norm_backward", call, h)) is not None:
            d_norm, d_weight, d_bias = native(h, _offset_weight(options, arrays), d_y, options.eps)
        else:
            x_hat, scale = normalize_rows(options, h)
            d_norm = normalize_vjp(options, x_hat, scale, apply_weight(options, d_y, arrays))
            d_weight, d_bias = d_y * x_hat, d_y
        terms = {"d_weight": d_weight, "d_bias": d_bias}
        d_h = d_norm if d_h is None else d_norm + d_h
    d_x = drop.apply_scale(drop.apply_mask(d_h))
    return {"d_x": d_x, "d_x_bias": d_x, "d_residual": d_h, **terms}


def normalize_rows(options: Options, h: Array) -> tuple[Array, Array]:
    """Return `h` with each row normalized, and the scale 1 / √(variance + eps) of each row."""
    if options.centred:
        h = h - _row_mean(h)
        h = h - _row_mean(h)  # removes the first mean's rounding error
    scale = (_row_mean(h * h) + options.eps) ** -0.5
    return h * scale, scale


def normalize_vjp(options: Options, x_hat: Array, scale: Array, d_x_hat: Array) -> Array:
    """Return the input gradient of `normalize_rows`, from its results and `d_x_hat`."""
    if options.centred:
        d_x_hat = d_x_hat - _row_mean(d_x_hat)
    return (d_x_hat - x_hat * _row_mean(d_x_hat * x_hat)) * scale


def apply_weight(options: Options, values: Array, arrays: Arrays) -> Array:
    """Return `values` times (`arrays["weight"]` + its offset), or `values` if there is none."""
    factor = _offset_weight(options, arrays)
    return values if factor is None else values * factor


def _offset_weight(options: Options, arrays: Arrays) -> Array | None:
    offset = options.weight_offset
    return arrays["weight"] + offset if offset else arrays.get("weight")


def _find_native(name: str, call: Call, h: Array) -> NativeOp | None:
    """Return the framework's LayerNorm op `name` for `h`, or None if it does not apply.

    It cannot take the several weights of `vmap`. Short rows are excluded because their gradient is
    nearly 0, and so would be all rounding error.
    """
    native = find_native_op(name, h)
    is_supported = native and call.options.centred and not call.batch_dims
    return native if is_supported and h.shape[-1] >= 16 else None


def _row_mean(values: Array) -> Array:
    return values.mean(-1)[..., None]
