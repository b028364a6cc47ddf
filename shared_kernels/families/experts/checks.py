"""The checks on the shapes and dtypes of a call's arrays."""

from shared_kernels.arguments.checks import check_float, check_integer
from shared_kernels.base.arrays import Array, dtype_of
from shared_kernels.base.family import Arrays, Call, Dtypes, Shape
from shared_kernels.families.experts.options import Options

ROUTES = ("group_sizes", "offsets", "experts", "places", "sources")

_MAIN = {"route": "experts", "dispatch": "x", "sort": "weights", "combine": "rows"}


def get_labels(options: Options) -> dict[str, str]:
    """Map array names to the public argument names that error messages use."""
    return {"x": _MAIN[options.step], **{name: f"routes.{name}" for name in ROUTES}}


def check_arrays(call: Call, arrays: Arrays) -> Dtypes:
    """Check the arrays of a public call, and return the dtypes of its results."""
    step, x = call.options.step, arrays["x"]
    name, shape = _MAIN[step], tuple(x.shape)
    if step == "route":
        check_integer(name, x)
        if len(shape) != 2:
            raise ValueError(f"experts has shape {shape}; it must be (tokens, choices)")
        return dict.fromkeys(ROUTES, "int32")

    dtype, (tokens, choices) = check_float(name, x), _check_routes(arrays)
    rows = arrays["sources"].shape[0] if step == "combine" else tokens
    if step == "sort":
        _check_shape(name, x, (tokens, choices))
    elif len(shape) != 2 or shape[0] != rows:
        raise ValueError(
            f"{name} has shape {shape}; routes of {tokens} tokens with {choices} choices each "
            f"need ({rows}, D)"
        )
    if "weights" in arrays:
        _check_shape("weights", arrays["weights"], (tokens, choices))
    if "bias" in arrays:
        _check_shape("bias", arrays["bias"], (arrays["group_sizes"].shape[0], shape[1]))
    return {"y": dtype}


def _check_shape(name: str, array: Array, expected: Shape) -> None:
    check_float(name, array)
    if tuple(array.shape) != expected:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; these routes need {expected}")


def _check_routes(arrays: Arrays) -> Shape:
    """Check the shapes and dtypes of the `Routes` in `arrays`, and return (tokens, choices).

    A user can build or slice a `Routes`. Its values need no check: the kernels check bounds.
    """
    routes = {name: arrays[name] for name in ROUTES if name in arrays}
    shapes = {name: tuple(array.shape) for name, array in routes.items()}
    shape = shapes.get("places", ())
    is_valid = (
        len(shape) == 2
        and shapes.get("experts") == shape
        and len(sources := shapes.get("sources", ())) == 1
        and sources[0] <= shape[0] * shape[1]
        and (sources[0] > 0 or shape[0] * shape[1] == 0)
        and ("bias" not in arrays or len(shapes.get("group_sizes", ())) == 1)
    )
    if not is_valid or any(dtype_of(array) != "int32" for array in routes.values()):
        raise ValueError(f"routes must be as moe.route returned it; its arrays are {shapes}")
    return shape
