"""The elementwise arithmetic between the bias and the dropout: activation, clamps and gating."""

from collections.abc import Collection
from typing import Any

from shared_kernels.base.arrays import Array
from shared_kernels.families.act.options import Options
from shared_kernels.families.act.parameters import get_names
from shared_kernels.formulas.program import Program, build_program, run_program
from shared_kernels.math.activations import HANDWRITTEN, LOW_PRECISION, ValueAndDerivative
from shared_kernels.math.jit import device_fn
from shared_kernels.math.primitives import absolute, clamp, clamp_max, select


def get_value_fn(options: Options, coarse: bool = False) -> ValueAndDerivative | Program:
    """Return the `act` argument of `act_and_gate` for a caller that needs no derivative.

    `coarse` allows an approximation that is accurate enough for a 16-bit result.
    """
    if isinstance(options.parameter, tuple):
        return build_program(options.activation, options.parameter)
    exact = HANDWRITTEN[options.activation]
    return LOW_PRECISION.get(options.activation, exact) if coarse else exact


def get_grad_fn(
    options: Options, inputs: Collection[str], results: Collection[str], portable: bool = False
) -> ValueAndDerivative | Program:
    """Return the `act` argument of `act_and_gate` for a backward pass.

    A formula is differentiated with respect to x, and to each parameter in `inputs` whose gradient
    is in `results`. `portable` says that the portable path runs it.
    """
    if not isinstance(options.parameter, tuple):
        return HANDWRITTEN[options.activation]
    grad_indices = [k for k, name in enumerate(get_names(inputs), 1) if f"d_{name}" in results]
    return build_program(options.activation, options.parameter, (0, *grad_indices), portable)


def get_spec(options: Options) -> Options:
    """Return the `spec` argument of `act_and_gate`: `options`, without a traced activation.

    The `Program` that is passed as `act` holds all that is known of such an activation.
    """
    is_traced = isinstance(options.parameter, tuple)
    return options._replace(activation="program", parameter=None) if is_traced else options


@device_fn
def act_and_gate(
    gate: Array, up: Array, params: tuple[Array, ...], act: Any, spec: Options
) -> tuple[Array, Array, Array, Any]:
    """Return the gated value and its derivatives with respect to `gate`, `up` and `params`.

    The last is a sequence with one entry per differentiated parameter. Without gating, `up` and its
    derivative are unused. At its limit, a clamp has derivative 1.
    """
    z = gate
    if spec.limit is not None and not spec.limit_after:
        z = clamp_max(gate, spec.limit)
    if spec.activation == "program":
        results = run_program(z, params, act)
    else:
        results = act(z) if spec.parameter is None else act(z, spec.parameter)
    value, deriv, derivs = results[0], results[1], results[2:]

    up_deriv = value
    if spec.layout is not None:
        if spec.limit is not None:
            if spec.limit_after:
                deriv = select(value > spec.limit, 0.0, deriv)
                derivs = [select(value > spec.limit, 0.0, d) for d in derivs]
                value = clamp_max(value, spec.limit)
            else:
                deriv = select(gate > spec.limit, 0.0, deriv)
            up_deriv = select(absolute(up) > spec.limit, 0.0, value)
            up = clamp(up, -spec.limit, spec.limit)
        if spec.up_offset != 0:
            up = up + spec.up_offset
        value, deriv = value * up, deriv * up
        derivs = [d * up for d in derivs]
    return value, deriv, up_deriv, derivs
