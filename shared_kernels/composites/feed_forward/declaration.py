"""The declaration of `feed_forward`, with the checks of its arguments.

Each device routes its own tokens among its own experts, and computes its own slice of their hidden
axis. The outputs of the devices that share a token add up.
"""

from typing import Any

from shared_kernels.arguments import checks
from shared_kernels.base import family
from shared_kernels.base.arrays import dtype_of, get_namespace
from shared_kernels.base.family import Arrays, Axes, Call, Collective, Dtypes, Run, Shape, ShardInfo
from shared_kernels.base.scalars import check_size
from shared_kernels.composites.feed_forward import passes
from shared_kernels.composites.feed_forward.passes import Options, get_act_options
from shared_kernels.execution.composite import Composite
from shared_kernels.families.act import checks as act_checks
from shared_kernels.families.act import parameters
from shared_kernels.families.act.declaration import ACT_FAMILY
from shared_kernels.families.grouped_matmul.checks import check_stack


def make_call(activation: Call, capacity: Any, transposed: tuple[str, ...], tf32: bool) -> Call:
    """Describe `feed_forward`, given the call of its activation."""
    if activation.options.layout == "stacked":
        raise ValueError(
            "packed='stacked' does not fit up, which has the shape (E, D, 2N); reshape "
            "(E, D, 2, N) to that, and pass packed='gate_first'"
        )
    rows = None if capacity is None else check_size("capacity", capacity, 1)
    options = Options((*activation.options,), rows, transposed, tf32)
    return Call(FEED_FORWARD, options, activation.p, activation.broadcast_dims)


def split_bias(bias: Any, has_gate: bool, packed: Any) -> Arrays:
    """Return the public `bias` by array name. With a `gate` it is `(gate_bias, up_bias)`."""
    if has_gate and packed is not None:
        raise ValueError(f"packed={packed!r} says that up holds the gates, but gate was given too")
    if isinstance(bias, tuple) and not has_gate:
        raise TypeError("bias is a tuple, as (gate_bias, up_bias) is, but gate was not given")
    if bias is None or not has_gate:
        return {"bias": bias}
    if not isinstance(bias, (tuple, list)) or len(bias) != 2:
        raise TypeError("with gate, bias must be a pair (gate_bias, up_bias)")
    return {"gate_bias": bias[0], "bias": bias[1]}


def _get_labels(options: Options) -> dict[str, str]:
    """Map array names to the argument names that error messages use."""
    return {**act_checks.get_labels(get_act_options(options)), "x": "x"}


def _check_arrays(call: Call, arrays: Arrays) -> Dtypes:
    """Check the arrays of a public call, and return the dtype of its result."""
    options, dtype = call.options, checks.check_rows(arrays["x"], None, 0.0)
    shape = tuple(arrays["x"].shape)
    _check_routing(arrays, shape)
    up, down = [
        check_stack(name, arrays[name], name in options.transposed, "x", dtype)
        for name in ("up", "down")
    ]
    experts, hidden, width = down[0], down[1], shape[-1]
    if down[2] != width:
        raise ValueError(f"down has shape {down}; x of shape {shape} needs (E, N, {width})")
    is_packed = _is_packed(options)
    expected = (experts, width, 2 * hidden if is_packed else hidden)
    if up != expected:
        hint = ". If it holds gates too, say how with packed=" * (up[2] == 2 * expected[2])
        gates = ", with the gates" * is_packed
        raise ValueError(f"up has shape {up}; down of shape {down} needs {expected}{gates}{hint}")
    if "gate" in arrays:
        gate = check_stack("gate", arrays["gate"], "up" in options.transposed, "x", dtype)
        if gate != up:
            raise ValueError(f"gate has shape {gate}; it must have that of up, {up}")
    biases = {"gate_bias": expected[::2], "bias": expected[::2], "out_bias": (experts, width)}
    for name, bias_shape in biases.items():
        if name in arrays:
            checks.check_float(name, arrays[name])
            if (actual := tuple(arrays[name].shape)) != bias_shape:
                raise ValueError(f"{name} has shape {actual}; it must be {bias_shape}")
    act_checks.check_parameters(get_act_options(options), arrays, (*shape[:-1], hidden))
    checks.check_mask_axes(call, shape)
    return {"y": dtype}


def _check_routing(arrays: Arrays, shape: Shape) -> None:
    """Check that `experts` and `weights` have the shape (..., K), for an `x` of `shape`."""
    checks.check_integer("experts", arrays["experts"])
    checks.check_float("weights", arrays["weights"])
    experts, weights = tuple(arrays["experts"].shape), tuple(arrays["weights"].shape)
    if not experts or experts[:-1] != shape[:-1]:
        expected = ", ".join([*[f"{size}" for size in shape[:-1]], "K"])
        raise ValueError(f"experts has shape {experts}; x of shape {shape} needs ({expected})")
    if weights != experts:
        raise ValueError(f"weights has shape {weights}; it must have that of experts, {experts}")


def _is_packed(options: Options) -> bool:
    return get_act_options(options).layout not in (None, "pair")


def _get_axes(options: Options) -> Axes:
    hidden = "2*cols" if _is_packed(options) else "cols"
    up = f"groups {hidden} width" if "up" in options.transposed else f"groups width {hidden}"
    arrays = {
        **dict.fromkeys(("x", "y"), "rows width"),
        **dict.fromkeys(("experts", "weights"), "rows choices"),
        **dict.fromkeys(("gate", "up"), up),
        "down": "groups width cols" if "down" in options.transposed else "groups cols width",
        **dict.fromkeys(("gate_bias", "bias"), f"groups {hidden}"),
        "out_bias": "groups width",
        **parameters.AXES,
    }
    # The activation says whether its packing lets the hidden axis be split.
    unsharded = ("width", "choices", *ACT_FAMILY.axes(get_act_options(options)).unsharded)
    return Axes(arrays, unsharded, sharding_sources=("up",))


def _run_local_experts(run: Run, shards: ShardInfo, call: Call, arrays: Arrays) -> Arrays:
    """Run `call` with expert indices relative to `shards.start`. Other shards' are out of range."""
    experts = arrays["experts"]
    if dtype_of(experts) != "int64":
        experts = get_namespace(experts).cast(experts, "int32")
    return run(call, {**arrays, "experts": experts - shards.start})


def _run_hidden_slice(run: Run, shards: ShardInfo, call: Call, arrays: Arrays) -> Arrays:
    """Run `call` on a slice of the hidden axis. Only the first slice adds `out_bias`."""

    def mask_bias(values: Arrays, name: str) -> Arrays:
        if name not in values:
            return values
        return {
            **values,
            name: get_namespace(values[name]).where(shards.start == 0, values[name], 0),
        }

    call = call.replace(ragged=True)  # or the inner passes would number their columns from 0
    return mask_bias(run(call, mask_bias(arrays, "out_bias")), "d_out_bias")


FEED_FORWARD = family.register_op(
    Composite(
        name="feed_forward",
        options=Options,
        axes=_get_axes,
        check=_check_arrays,
        residuals=passes.compute_residuals,
        forward=passes.run_forward,
        backward=passes.run_backward,
        supports_batch_dims=True,
        labels=_get_labels,
        collectives=(
            Collective("groups", _run_local_experts, is_partial_sum=True),
            Collective("cols", _run_hidden_slice, is_partial_sum=True),
        ),
        local_option=lambda options: None if options.capacity is None else "capacity",
    )
)
