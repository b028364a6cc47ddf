"""Linear layers whose three matmuls run on float8 e4m3 operands.

    y = x · wᵀ + bias        summed along the inputs
    d_x = d_y · w            summed along the outputs
    d_w = d_yᵀ · x           summed along the tokens

Each operand is cast with one scale for each of its vectors along that sum, so `x`, `w` and `d_y`
are all cast twice: by row and by column. The scales are computed from the current values, and
nothing is carried from one step to the next.

Sibling projections, such as those to queries, keys and values, are one call and share the casts of
`x`. Their arrays are `weight`, `bias` and `y`, then `weight1`, `bias1` and `y1`, and so on.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shared_kernels.base.arrays import Array, dtype_of, get_namespace
from shared_kernels.base.family import Arrays, Axes, Call, Dtypes, Run, register_op
from shared_kernels.execution.composite import Composite
from shared_kernels.families.fp8_cast.declaration import FP8_CAST
from shared_kernels.families.fp8_cast.options import E4M3, SCALES
from shared_kernels.families.fp8_cast.options import Options as CastOptions

_DTYPES = ("bfloat16", "float16", "float32")
_WEIGHT_CASTS = (("by_col", "by_row"), ("by_row", "by_col"))
"""For each `input_axis`, the cast of a weight in the forward pass and in the backward pass."""


class Options(NamedTuple):
    input_axis: int = 1
    """The axis of the weights that is contracted with `x`: 1 in PyTorch's layout, and 0 in
    Flax's."""
    multiple: int = 1
    """The framework's fp8 matmul needs the contracted size to be a multiple of this."""
    suffixes: tuple[str, ...] = ("",)
    """For each sibling projection, what follows "weight", "bias" and "y" in its arrays' names."""


def cast_to_fp8(
    run: Run, call: Call, matrix: Array, casts: Sequence[str], scales: Arrays | None = None
) -> Arrays:
    """Return these `casts` of `matrix`, with its row and column scales unless `scales` is given.

    In JAX, the rows may have several axes.
    """
    options = CastOptions(call.options.multiple, matrix.ndim - call.batch_dims - 1)
    cast_call = Call(FP8_CAST, options, batch_dims=call.batch_dims, portable=call.portable)
    if scales is None:
        results = (("row_scales", "float32"), ("col_scales", "float32"))
        scales = run(cast_call.replace(results=results), {"x": matrix})
    inputs = {"x": matrix, **{SCALES[name]: scales[SCALES[name]] for name in casts}}
    return {**scales, **run(cast_call.replace(results=tuple([(n, E4M3) for n in casts])), inputs)}


def _cast_operands(run: Run, call: Call, inputs: Arrays, needs_grad: Dtypes) -> Arrays:
    """The residuals: the casts of `x` under their own names, and the forward cast of each weight.

    Of a weight's backward cast only the scales are made, since it would take a byte per parameter.
    """
    suffixes = call.options.suffixes
    x_casts = ["by_col"] if any(f"d_weight{s}" in needs_grad for s in suffixes) else []
    if call.backward:
        return cast_to_fp8(run, call, inputs["x"], x_casts) if x_casts else {}
    residuals = cast_to_fp8(run, call, inputs["x"], ["by_row", *x_casts])
    forward_cast, backward_cast = _WEIGHT_CASTS[call.options.input_axis]
    for s in suffixes:
        weight = cast_to_fp8(run, call, inputs[f"weight{s}"], [forward_cast])
        residuals[f"weight{s}.fp8"] = weight[forward_cast]
        residuals[f"weight{s}.forward_scales"] = weight[SCALES[forward_cast]]
        residuals[f"weight{s}.backward_scales"] = weight[SCALES[backward_cast]]
    return residuals


def _list_saved(call: Call) -> list[str]:
    """Name the saved arrays: the weights, their backward scales, and the column cast of `x`."""
    names = [f"weight{s}{part}" for s in call.options.suffixes for part in ("", ".backward_scales")]
    return [*names, "col_scales", "by_col"]


def _run_forward(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Return the output `y{suffix}` of each sibling projection, from one scaled matmul each."""
    x, x_scales, dtypes, outputs = arrays["by_row"], arrays["row_scales"], dict(call.results), {}
    for s in call.options.suffixes:
        weight, scales = arrays[f"weight{s}.fp8"], arrays[f"weight{s}.forward_scales"]
        outputs[f"y{s}"] = get_namespace(x).scaled_matmul(
            x, weight, x_scales, scales, arrays.get(f"bias{s}"), dtypes[f"y{s}"], call.portable
        )
    return outputs


def _run_backward(run: Run, call: Call, saved: Arrays) -> Arrays:
    """Return the gradients. Siblings add to `d_x` last to first, as separate calls would."""
    gradients: Arrays = {}
    for s in reversed(call.options.suffixes):
        if f"d_y{s}" in saved:
            for name, term in _backward_sibling(run, call, saved, s).items():
                gradients[name] = gradients[name] + term if name in gradients else term
    return gradients


def _backward_sibling(run: Run, call: Call, saved: Arrays, suffix: str) -> Arrays:
    """The gradients that flow from the output `y{suffix}`."""
    d_y, d_weight, d_bias = saved[f"d_y{suffix}"], f"d_weight{suffix}", f"d_bias{suffix}"
    xp, needs_grad, gradients = get_namespace(d_y), dict(call.results), {}

    def run_matmul(a: Arrays, a_cast: str, b: Arrays, b_cast: str, dtype: str) -> Array:
        operands = a[a_cast], b[b_cast], a[SCALES[a_cast]], b[SCALES[b_cast]]
        return xp.scaled_matmul(*operands, None, dtype, call.portable)

    casts = [c for c, name in (("by_row", "d_x"), ("by_col", d_weight)) if name in needs_grad]
    d_y_casts = cast_to_fp8(run, call, d_y, casts) if casts else {}
    if "d_x" in needs_grad:
        _, weight_cast = _WEIGHT_CASTS[call.options.input_axis]
        saved_scales = saved.get(f"weight{suffix}.backward_scales")  # the operator saves none
        scales = None if saved_scales is None else {SCALES[weight_cast]: saved_scales}
        weight = cast_to_fp8(run, call, saved[f"weight{suffix}"], [weight_cast], scales)
        gradients["d_x"] = run_matmul(d_y_casts, "by_row", weight, weight_cast, needs_grad["d_x"])
    if d_weight in needs_grad:
        left, right = (d_y_casts, saved) if call.options.input_axis else (saved, d_y_casts)
        gradients[d_weight] = run_matmul(left, "by_col", right, "by_col", needs_grad[d_weight])
    if d_bias in needs_grad:
        gradients[d_bias] = xp.cast(xp.column_sums(d_y), needs_grad[d_bias])
    return gradients


def _get_axes(options: Options) -> Axes:
    tokens = "tokens" if options.input_axis else "rows"  # only PyTorch flattens `x`
    axes = {"x": f"{tokens} inputs"}
    for s in options.suffixes:
        outputs = f"outputs.{s}" if s else "outputs"
        weight = f"{outputs} inputs" if options.input_axis else f"inputs {outputs}"
        axes.update({f"weight{s}": weight, f"bias{s}": outputs, f"y{s}": f"{tokens} {outputs}"})
    return Axes(axes)


def _check_arrays(call: Call, arrays: Arrays) -> Dtypes:
    """Check `arrays`, and return the output dtypes. PyTorch flattens `x` only after this."""
    x, axis, dtype = arrays["x"], call.options.input_axis, dtype_of(arrays["x"])
    for name, array in arrays.items():
        if dtype_of(array) not in _DTYPES:
            raise TypeError(
                f"{name} has dtype {dtype_of(array)}; it must be bfloat16, "
                "or on the portable path float16 or float32"
            )
    for s in call.options.suffixes:
        weight, bias = arrays[f"weight{s}"], arrays.get(f"bias{s}")
        if dtype_of(weight) != dtype:
            raise TypeError(f"weight{s} has dtype {dtype_of(weight)}; x has {dtype}")
        if not x.ndim or weight.ndim != 2 or weight.shape[axis] != x.shape[-1]:
            raise ValueError(
                f"weight{s} has shape {tuple(weight.shape)}; x of shape (..., K), here "
                f"{tuple(x.shape)}, needs {'(N, K)' if axis else '(K, N)'}"
            )
        if bias is not None and tuple(bias.shape) != (expected := (weight.shape[1 - axis],)):
            raise ValueError(f"bias{s} has shape {tuple(bias.shape)}; weight{s} needs {expected}")
    return {f"y{s}": dtype for s in call.options.suffixes}


def _select_saved(call: Call, needs_grad: Collection[str]) -> list[str]:
    """The operator saves `x` in its own dtype, and only for the gradient of a weight."""
    weights = [f"weight{s}" for s in call.options.suffixes]
    return ["x", *weights] if any(name in needs_grad for name in weights) else weights


FP8_LINEAR = register_op(
    Composite(
        name="fp8_linear",
        options=Options,
        axes=_get_axes,
        check=_check_arrays,
        residuals=_cast_operands,
        forward=_run_forward,
        backward=_run_backward,
        saved=_list_saved,
        optional_residuals=(("by_col", "x"),),
        save_for_backward=_select_saved,
        supports_batch_dims=True,
        is_smooth=False,
    )
)
