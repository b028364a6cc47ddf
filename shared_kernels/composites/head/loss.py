"""`head_loss`: the total cross-entropy of a projection, in three matmuls.

The gradient of a total is a scalar. So the forward pass computes the inputs' gradients while it has
each chunk's logits, and the backward pass only multiplies them by that scalar.
"""

from typing import Any

from shared_kernels.arguments import formula
from shared_kernels.arguments.activation import resolve_spec
from shared_kernels.base.arrays import Array, get_namespace
from shared_kernels.base.family import Arrays, Call, Dtypes, Run, register_op
from shared_kernels.composites.head.statistics import GRADIENTS, HEAD, get_axes
from shared_kernels.execution.composite import Composite
from shared_kernels.execution.gradients import compute_vjp
from shared_kernels.families.act import calls as act
from shared_kernels.families.cross_entropy import checks
from shared_kernels.families.cross_entropy.declaration import PER_TOKEN
from shared_kernels.families.cross_entropy.options import TOKEN_LOSS, Options, statistic_dtypes


def _compute_residuals(run: Run, call: Call, inputs: Arrays, needs_grad: Dtypes) -> Arrays:
    """The statistics, and the gradients in `needs_grad` for a `d_loss` of 1."""
    precision = checks.get_precision(inputs["x"])
    gradients = [(name, precision) for name in GRADIENTS if name in needs_grad]
    if not gradients:
        inputs = {name: array for name, array in inputs.items() if name != "token_weights"}
    results = (*statistic_dtypes(call.options, precision).items(), *gradients)
    return run(call.replace(family=HEAD, results=results), inputs)


def _run_forward(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Return the loss, from the softmax statistics in `arrays`."""
    return run(call.replace(family=TOKEN_LOSS), {n: arrays[n] for n in PER_TOKEN if n in arrays})


def _run_backward(run: Run, call: Call, saved: Arrays) -> Arrays:
    """The saved gradients times `d_loss`, and the gradient of `token_weights`."""
    needs_grad, d_loss = dict(call.results), saved["d_loss"]
    gradients = {
        name: _scale_gradient(run, call, saved[name], d_loss, needs_grad[name])
        for name in GRADIENTS
        if name in needs_grad
    }
    if dtype := needs_grad.get("d_token_weights"):
        token_loss = call.replace(family=TOKEN_LOSS)
        tokens = {name: saved[name] for name in (*PER_TOKEN, "d_loss") if name in saved}
        gradients.update(compute_vjp(run, token_loss, tokens, {"d_token_weights": dtype}))
    return gradients


@formula.activation
def _safe_multiply(x: Any, factor: Any) -> Any:
    return formula.where(x == 0, 0.0, x * factor)


_SAFE_MULTIPLY = resolve_spec(_safe_multiply)


def _scale_gradient(run: Run, call: Call, gradient: Array, d_loss: Array, dtype: str) -> Array:
    """`gradient · d_loss`, rounded to `dtype` in the same kernel.

    Zeros stay zero: `d_loss` is infinite where a sum is divided by a token count of 0.
    """
    xp = get_namespace(gradient)
    if xp.prefers_native_elementwise(gradient):
        return xp.cast(xp.where(gradient == 0, 0.0, gradient * d_loss), dtype)
    spec, arrays = act.with_params(_SAFE_MULTIPLY, {"x": gradient}, {"factor": d_loss})
    scale = act.plain_call(*spec).replace(results=(("y", dtype),), portable=call.portable)
    return run(scale, arrays)["y"]


HEAD_LOSS = register_op(
    Composite(
        name="head_loss",
        options=Options,
        axes=get_axes,
        check=checks.check_token_loss,
        residuals=_compute_residuals,
        forward=_run_forward,
        backward=_run_backward,
        optional_residuals=tuple((name, "loss") for name in GRADIENTS),
        is_inlined=True,
    )
)
