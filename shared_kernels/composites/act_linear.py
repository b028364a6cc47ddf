"""out = linear(y, weight, out_bias), where the activation y is recomputed instead of saved.

The options of a call are the checked `Call` of its activation.
"""

from shared_kernels.base.arrays import as_matrix, get_namespace
from shared_kernels.base.family import Arrays, Call, Run, register_op
from shared_kernels.execution.composite import Composite
from shared_kernels.execution.gradients import compute_vjp

_PROJECTION = ("weight", "out_bias", "d_weight", "d_out_bias", "d_out")


def make_call(activation: Call, dtype: str) -> Call:
    """Describe `activation` followed by a projection whose output has `dtype`."""
    return Call(ACT_LINEAR, activation, results=(("out", dtype),), portable=activation.portable)


def _omit_projection(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if name not in _PROJECTION}


def _run_forward(run: Run, call: Call, arrays: Arrays) -> Arrays:
    y = run(call.options, _omit_projection(arrays))["y"]
    return {"out": get_namespace(y).linear(y, arrays["weight"], arrays.get("out_bias"))}


def _run_backward(run: Run, call: Call, saved: Arrays) -> Arrays:
    """The activation's backward kernel writes y beside its gradients, if `d_weight` needs it."""
    activation, needs_grad, weight = call.options, dict(call.results), saved["weight"]
    xp = get_namespace(weight)
    inputs = _omit_projection(saved)
    d_out = saved["d_out"]
    gradients = {}
    if activation_needs_grad := _omit_projection(needs_grad):
        recomputed = dict(activation.results) if "d_weight" in needs_grad else {}
        inputs["d_y"] = xp.linear_vjp_input(d_out, weight)
        gradients = compute_vjp(run, activation, inputs, {**recomputed, **activation_needs_grad})
    elif "d_weight" in needs_grad:
        gradients = run(activation, inputs)
    if "d_weight" in needs_grad:
        gradients["d_weight"] = xp.linear_vjp_weight(d_out, gradients.pop("y"), weight)
    if "d_out_bias" in needs_grad:
        gradients["d_out_bias"] = as_matrix(d_out).sum(0)
    return gradients


ACT_LINEAR = register_op(
    Composite(
        name="act_linear",
        options=Call,
        forward=_run_forward,
        backward=_run_backward,
        is_inlined=True,
    )
)
