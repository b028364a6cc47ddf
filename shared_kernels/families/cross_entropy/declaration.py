"""The declarations of `softmax` and `token_loss`."""

from collections.abc import Collection

from shared_kernels.base.family import Axes, Call, Collective, Dtypes, Family, Pass, register_op
from shared_kernels.families.cross_entropy import checks, plan, portable, vocab_parallel
from shared_kernels.families.cross_entropy.options import (
    DIFFERENTIABLE,
    SOFTMAX,
    STATISTICS,
    TOKEN_LOSS,
    Options,
)

PER_TOKEN = dict.fromkeys(("labels", "token_weights", *STATISTICS), "rows")
"""The axes of the arrays that have one entry for each token."""

SAVED_PER_TOKEN = ("labels", "indices", "beta", "largest", "log_sum", "entropy")
"""What the backward pass of `softmax` reads, apart from the logits."""


def get_token_axes(options: Options) -> dict[str, str]:
    """Return the axes of every array of `softmax` but the logits.

    `beta` is each token's inverse temperature, which multiplies z.
    """
    picked = "rows picks" if options.gathers else "rows"
    return {**PER_TOKEN, "beta": "rows", "indices": picked, "picked": picked}


def find_zero_gradients(call: Call, names: Collection[str], needs_grad: Dtypes) -> dict[str, None]:
    """Map every gradient in `needs_grad` to None (zero) if no cotangent reaches it.

    That is so unless `names`, the backward pass's inputs, has the gradient of a differentiable
    statistic; then the result is empty.
    """
    has_cotangent = any(f"d_{name}" in names for name in DIFFERENTIABLE)
    return {} if has_cotangent else dict.fromkeys(needs_grad)


register_op(
    Family(
        name=SOFTMAX,
        options=Options,
        axes=lambda options: Axes(
            {"logits": "rows classes", **get_token_axes(options)}, ("picks",)
        ),
        check=checks.check_softmax,
        forward=Pass(plan.plan_softmax, portable.softmax_forward),
        backward=Pass(plan.plan_softmax, portable.softmax_backward),
        save_for_backward=lambda call, needs_grad: ("logits", *SAVED_PER_TOKEN),
        aliased_gradients=find_zero_gradients,
        portable_gradients=("d_beta",),
        collectives=(Collective("classes", vocab_parallel.run_on_shard),),
    )
)

register_op(
    Family(
        name=TOKEN_LOSS,
        options=Options,
        axes=lambda options: Axes({**PER_TOKEN, "loss": "" if options.totals else "rows"}),
        check=checks.check_token_loss,
        forward=Pass(plan.plan_token_loss, portable.token_loss_forward),
        backward=Pass(plan.plan_token_loss, portable.token_loss_backward),
        save_for_backward=lambda call, needs_grad: PER_TOKEN,
        aliased_gradients=lambda call, names, needs_grad: {"d_largest": None, "d_unmasked": None},
    )
)
