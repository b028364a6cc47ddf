"""Both passes in array operations, following the kernels stage by stage."""

from __future__ import annotations

from typing import Any

from shared_kernels.base.arrays import Array, find_native_op, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution.portable import Dropout, maybe_add
from shared_kernels.families.act import parameters
from shared_kernels.families.act.options import Options, is_linear
from shared_kernels.families.act.pointwise import act_and_gate, get_grad_fn, get_spec, get_value_fn


def run_forward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    y, up = _get_gate_up(call.options, arrays, drop)
    if not is_linear(call.options):
        params = _mask_params(arrays, drop)
        y = get_namespace(y).custom_jvp(_get_value, _value_and_tangent)(call.options, y, up, params)
    y = drop.apply_mask(drop.apply_scale(y))
    return {"y": arrays["residual"] + y if "residual" in arrays else y}


def run_backward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    options = call.options
    d_x, d_up = drop.apply_scale(drop.apply_mask(arrays["d_y"])), None
    results, requested = {}, dict(call.results)
    if not is_linear(options):
        params = _mask_params(arrays, drop)
        act = get_grad_fn(options, arrays, requested, True)
        act = _prefer_native(options, d_x, act, value=options.layout is not None, deriv=True)
        gate, up = _get_gate_up(options, arrays, drop)
        ordered, spec = tuple(params.values()), get_spec(options)
        _, gate_deriv, up_deriv, derivs = act_and_gate(gate, up, ordered, act, spec)
        for name, deriv in zip(params, derivs, strict=True):
            if f"d_{name}" in requested:
                terms, is_scalar = drop.apply_mask(d_x * deriv), arrays[name].shape[-1] == 1
                results[f"d_{name}"] = terms.sum(-1)[..., None] if is_scalar else terms
        d_up = None if options.layout is None else drop.apply_mask(d_x * up_deriv)
        d_x, d_up = _pack_gate_up(options, drop.apply_mask(d_x * gate_deriv), d_up)
    results |= {"d_x": d_x, "d_bias": d_x, "d_up": d_up, "d_up_bias": d_up}
    return {**results, **run_forward(call, arrays, drop)} if "y" in requested else results


def _get_gate_up(options: Options, arrays: Arrays, drop: Dropout) -> tuple[Array, Array]:
    x = maybe_add(arrays["x"], arrays.get("bias"))
    up = maybe_add(arrays.get("up"), arrays.get("up_bias"))
    gate, up = _unpack_gate_up(options, x, up)
    gate = drop.apply_mask(gate)
    return gate, gate if options.layout is None else drop.apply_mask(up)


def _mask_params(arrays: Arrays, drop: Dropout) -> Arrays:
    return {name: drop.apply_mask(arrays[name]) for name in parameters.get_names(arrays)}


def _get_value(options: Options, gate: Array, up: Array, params: Arrays) -> Array:
    ordered = tuple([params[name] for name in parameters.get_names(params)])
    act = _prefer_native(options, gate, get_value_fn(options), value=True, deriv=False)
    return act_and_gate(gate, up, ordered, act, get_spec(options))[0]


def _prefer_native(options: Options, example: Array, act: Any, value: bool, deriv: bool) -> Any:
    """Return the framework's native op for a built-in activation on `example`, or else `act`.

    The native op computes only what the flags `value` and `deriv` request.
    """
    native_op = find_native_op("activation", example)
    if native_op is None or isinstance(options.parameter, tuple):
        return act

    def run_native(x: Array, *_: float) -> tuple[Array, Array]:
        values, derivs = native_op(options.activation, options.parameter, x, value, deriv)
        return values if value else derivs, derivs if deriv else values

    return run_native


def _value_and_tangent(
    options: Options, gate: Array, up: Array, params: Arrays, *tangents: Any
) -> tuple[Array, Array]:
    """The JVP rule of `_get_value`, which keeps the derivatives accurate in the tails.

    `tangents` are those of `gate`, `up` and `params`. Returns the value and its tangent.
    """
    d_gate, d_up, d_params = tangents
    names = parameters.get_names(params)
    act = get_grad_fn(options, names, [f"d_{name}" for name in names], True)
    ordered = tuple([params[name] for name in names])
    y, gate_deriv, up_deriv, derivs = act_and_gate(gate, up, ordered, act, get_spec(options))
    tangent = gate_deriv * d_gate
    for name, deriv in zip(names, derivs, strict=True):
        tangent = tangent + deriv * d_params[name]
    return y, tangent if options.layout is None else tangent + up_deriv * d_up


def _unpack_gate_up(options: Options, x: Array, up: Array) -> tuple[Array, Array]:
    half = x.shape[-1] // 2
    match options.layout:
        case "gate_first":
            return x[..., :half], x[..., half:]
        case "gate_last":
            return x[..., half:], x[..., :half]
        case "interleaved":
            pairs = x.reshape((*x.shape[:-1], half, 2))
            return pairs[..., 0], pairs[..., 1]
        case "stacked":
            return x[..., 0, :], x[..., 1, :]
    return x, x if up is None else up


def _pack_gate_up(options: Options, gate: Array, up: Array) -> tuple[Array, Array]:
    if options.layout in (None, "pair"):
        return gate, up
    halves = (up, gate) if options.layout == "gate_last" else (gate, up)
    packed = get_namespace(gate).stack(halves, -1 if options.layout == "interleaved" else -2)
    if options.layout != "stacked":
        packed = packed.reshape((*gate.shape[:-1], 2 * gate.shape[-1]))
    return packed, None
