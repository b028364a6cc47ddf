"""The checks on the shapes and dtypes of a call's arrays."""

from shared_kernels.arguments import checks
from shared_kernels.arguments.activation_spec import parameter_names
from shared_kernels.base.arrays import Array
from shared_kernels.base.family import Arrays, Call, Dtypes, Shape
from shared_kernels.families.act import parameters
from shared_kernels.families.act.options import Options, is_linear, row_axes


def get_labels(options: Options) -> dict[str, str]:
    """Map array names to the public argument names that error messages use."""
    param_labels = {f"param{k}": name for k, name in enumerate(_array_parameters(options))}
    return {"x": "x" if options.layout is None else "gate", "up_bias": "bias", **param_labels}


def _array_parameters(options: Options) -> list[str]:
    """Return the user-facing names of the activation's parameters that are passed as arrays."""
    if not isinstance(options.parameter, tuple):
        return []
    pairs = zip(parameter_names(options.activation), options.parameter, strict=True)
    return [name for name, value in pairs if value is None]


def check_parameters(options: Options, arrays: Arrays, shape: Shape) -> None:
    """Check that each parameter in `arrays` is a scalar or one row of a result of `shape`."""
    names, keys = _array_parameters(options), parameters.get_names(arrays)
    if len(keys) < len(names):
        raise TypeError(f"{names[0]} has no default; pass params={{{names[0]!r}: ...}}")
    for name, key in zip(names, keys, strict=True):
        checks.check_float(name, arrays[key])
        actual, row = tuple(arrays[key].shape), shape[-1:] or (1,)
        if actual != row and actual != (1,):
            raise ValueError(
                f"{name} has shape {actual}; a result of shape {shape} needs (), (1,) or {row}"
            )


def output_shape(options: Options, x: Array) -> Shape:
    """Return the shape of `y` for the input `x`, which is packed as `options.layout` says."""
    shape = tuple(x.shape)
    if options.layout is None or options.layout == "pair":
        return shape
    if options.layout == "stacked":
        return shape[:-2] + shape[-1:]
    return (*shape[:-1], shape[-1] // 2)


def check_arrays(call: Call, arrays: Arrays) -> Dtypes:
    """Check the arrays of a public call, and return the dtype of `y` unless that is `x` itself."""
    options, x = call.options, arrays["x"]
    name = get_labels(options)["x"]
    dtype = checks.check_float(name, x)
    if options.layout is not None and "up" not in arrays:
        _check_packing(options, tuple(x.shape))
    for operand in ("up", "residual"):
        if operand in arrays:
            dtype = checks.promote_dtypes(operand, arrays[operand], name, x)
    for bias in ("bias", "up_bias"):
        if bias in arrays:
            checks.check_vector("bias", arrays[bias], name, x, row_axes(options))
    if isinstance(options.parameter, tuple):
        check_parameters(options, arrays, output_shape(options, x))
    checks.check_mask_axes(call, output_shape(options, x))
    return {} if is_linear(options) and not call.p and len(arrays) == 1 else {"y": dtype}


def _check_packing(options: Options, shape: Shape) -> None:
    if options.layout == "stacked":
        if len(shape) < 2 or shape[-2] != 2:
            raise ValueError(f"gate has shape {shape}; packed='stacked' needs (..., 2, N)")
    elif not shape or shape[-1] % 2:
        raise ValueError(
            f"gate has shape {shape}; packed={options.layout!r} needs an even last axis"
        )


def check_projection(shape: Shape, weight: Array, out_bias: Array, in_axis: int) -> None:
    """Check the shapes and dtypes of `weight` and `out_bias` for a matmul with `y` of `shape`.

    `in_axis` is the axis of `weight` that is contracted. `out_bias` may be None.
    """
    checks.check_float("weight", weight)
    if not shape or weight.ndim != 2 or weight.shape[in_axis] != shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; activations of shape (..., N), here {shape}, "
            f"need {'(M, N)' if in_axis else '(N, M)'}"
        )
    if out_bias is not None:
        checks.check_float("out_bias", out_bias)
        expected = (weight.shape[1 - in_axis],)
        if tuple(out_bias.shape) != expected:
            raise ValueError(f"out_bias has shape {tuple(out_bias.shape)}; weight needs {expected}")
