"""The declaration of the family, and its portable form."""

from typing import NamedTuple

from shared_kernels.base.arrays import get_namespace
from shared_kernels.base.family import Arrays, Axes, Call, Family, Pass, register_op
from shared_kernels.execution.portable import Dropout
from shared_kernels.families.dropout_matmul import plan


class Options(NamedTuple):
    scale: float = 1.0


def _run_forward(call: Call, arrays: Arrays, dropout: Dropout) -> Arrays:
    x, a = dropout.apply_mask(arrays["x"]), arrays["a"][..., 0, :, :]
    return {"h": dropout.apply_scale(get_namespace(x).matmul(x, a.mT, None)) * call.options.scale}


def _run_backward(call: Call, arrays: Arrays, dropout: Dropout) -> Arrays:
    d_h, needs_grad = dropout.apply_scale(arrays["d_h"]) * call.options.scale, dict(call.results)
    matmul, gradients = get_namespace(d_h).matmul, {}
    if "d_x" in needs_grad:
        gradients["d_x"] = dropout.apply_mask(matmul(d_h, arrays["a"][..., 0, :, :], None))
    if "d_a" in needs_grad:
        gradients["d_a"] = matmul(d_h.mT, dropout.apply_mask(arrays["x"]), None)[..., None, :, :]
    return gradients


_AXES = Axes({"x": "rows cols", "a": "rows rank cols", "h": "rows rank"}, unsharded=("rank",))
"""`a` has as many row axes as `h`, and all but the first have size 1."""

DROPOUT_MATMUL = register_op(
    Family(
        name="dropout_matmul",
        options=Options,
        axes=lambda options: _AXES,
        forward=Pass(plan.plan_forward, _run_forward),
        backward=Pass(plan.plan_backward, _run_backward),
    )
)
