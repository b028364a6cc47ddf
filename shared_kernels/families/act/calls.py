"""From the Python-valued arguments of a public function to a `Call`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from shared_kernels.arguments.activation_spec import DEFAULTS, ActSpec, bind_params, traced_call
from shared_kernels.base.family import Arrays, Call
from shared_kernels.base.scalars import check_dropout, check_flag, check_number
from shared_kernels.families.act import parameters
from shared_kernels.families.act.declaration import ACT
from shared_kernels.families.act.options import Options
from shared_kernels.formulas.expression import Value

type Packed = Literal["gate_first", "gate_last", "interleaved", "stacked"]

_PACKED = ("gate_first", "gate_last", "interleaved", "stacked")
_PACKED_HELP = (
    "'gate_first' (gate in the first half of the last axis), 'gate_last' (second half, as in F.glu "
    "and jax.nn.glu), 'interleaved' (gate on even columns) or 'stacked' (shape (..., 2, N), gate "
    "first)"
)

_PLAIN_CALLS = {name: Call(ACT, Options(*spec)) for name, spec in DEFAULTS.items()}


def plain_call(name: str, parameter: Any = None) -> Call:
    """Return the `Call` of the activation `name` with `parameter`, without gating or dropout."""
    return _PLAIN_CALLS[name] if parameter is None else Call(ACT, Options(name, parameter))


def run_built_in[T](apply: Callable[..., Sequence[T]], name: str, x: Any, params: Any = None) -> T:
    """Return the built-in activation `name` of `x`, with the user's `params`.

    It runs through `apply`, a package's dispatcher, unless `x` is a value of a formula that is
    being traced; then it becomes part of that formula.
    """
    if type(x) is Value:
        traced: T = traced_call(DEFAULTS[name], x, params or {})
        return traced
    if params is None:
        return apply(_PLAIN_CALLS[name], {"x": x})[0]
    spec, arrays = with_params(DEFAULTS[name], {"x": x}, params)
    return apply(plain_call(*spec), arrays)[0]


def with_params(spec: ActSpec, arrays: Arrays, params: Any) -> tuple[ActSpec, Arrays]:
    """Return `spec` with the numbers of `params` bound, and `arrays` with its arrays added."""
    spec, param_arrays = bind_params(spec, params)
    if not param_arrays:
        return spec, arrays
    if len(param_arrays) > parameters.MAX_ARRAYS:
        raise ValueError(
            f"params has {len(param_arrays)} arrays; at most {parameters.MAX_ARRAYS} parameters "
            "may be arrays, so give the others as Python numbers"
        )
    merged = dict(arrays)
    for k, array in enumerate(param_arrays):
        merged[f"param{k}"] = array if array.ndim else array.reshape(-1)
    return spec, merged


def dropout_call(spec: ActSpec, p: Any, training: Any, broadcast_dims: Any) -> Call:
    """Return the `Call` of the activation `spec` and dropout of probability `p`, without gating."""
    return Call(ACT, plain_call(*spec).options, *check_dropout(p, training, broadcast_dims))


def check_packed(packed: Any) -> None:
    """Raise ValueError unless `packed` is None or the name of a packed layout."""
    if packed is not None and not (isinstance(packed, str) and packed in _PACKED):
        raise ValueError(f"packed is {packed!r}; it must be {_PACKED_HELP}")


def gated_call(
    spec: ActSpec,
    has_up: bool,
    packed: Any,
    limit: Any,
    limit_after: Any,
    up_offset: Any,
    p: Any,
    training: Any,
    broadcast_dims: Any,
) -> Call:
    """Check the keywords of a gated activation, and return its `Call`.

    `has_up` says whether up is a separate array; otherwise `packed` gives the layout of both.
    """
    check_packed(packed)
    if has_up and packed is not None:
        raise ValueError(f"packed={packed!r} describes one array, but up was given too")
    if not has_up and packed is None:
        raise ValueError(f"pass up as a second array, or set packed to {_PACKED_HELP}")
    if isinstance(limit, float) and limit == math.inf:
        limit = None
    if limit is not None:
        limit = check_number("limit", limit)
        if limit <= 0:
            raise ValueError(f"limit must be positive or None, got {limit}")
    limit_after = check_flag("limit_after", limit_after) and limit is not None
    up_offset = check_number("up_offset", up_offset)
    options = Options(*spec, "pair" if has_up else packed, limit, limit_after, up_offset)
    return Call(ACT, options, *check_dropout(p, training, broadcast_dims))


def projection_call(
    spec: ActSpec,
    has_up: bool,
    packed: Any,
    limit: Any,
    limit_after: Any,
    up_offset: Any,
    *drop: Any,
) -> Call:
    """Return the activation `Call` of `act_linear`: as `gated_call`, with gating optional.

    `drop` is `p`, `training` and `broadcast_dims`.
    """
    if has_up or packed is not None:
        return gated_call(spec, has_up, packed, limit, limit_after, up_offset, *drop)
    if limit is not None or limit_after or up_offset:
        raise ValueError(
            "limit, limit_after and up_offset need gating: pass gate and up, or packed"
        )
    return dropout_call(spec, *drop)


def gated_arrays(gate: Any, up: Any, bias: Any) -> Arrays:
    """Return a gated call's arrays by name. With an `up`, `bias` is `(gate_bias, up_bias)`."""
    is_pair = isinstance(bias, (tuple, list))
    if bias is None or (up is None and not is_pair):
        return {"x": gate, "up": up, "bias": bias}
    if up is None:
        raise TypeError("bias must be one array, laid out like a row of the input; got a sequence")
    if not is_pair or len(bias) != 2:
        actual = f"{len(bias)} items" if is_pair else f"one {type(bias).__name__}"
        raise TypeError(f"bias must be a pair (gate_bias, up_bias) for two arrays, got {actual}")
    gate_bias, up_bias = bias
    return {"x": gate, "up": up, "bias": gate_bias, "up_bias": up_bias}
