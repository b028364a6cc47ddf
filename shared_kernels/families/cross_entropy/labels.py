"""`label_check`, which stops the program if a label is outside the vocabulary.

It is a pass so that transforms, meshes and tracers need no rule of their own for an assertion. The
losses read its result, so no compiler can remove it as dead code.
"""

from shared_kernels.base.arrays import dtype_of, get_namespace
from shared_kernels.base.family import Arrays, Axes, Call, Run, register_op
from shared_kernels.execution.composite import Composite
from shared_kernels.families.cross_entropy.options import Options


def check_labels(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Assert that each label is a class or `ignore_index`, and return a copy of the labels."""
    labels, classes, ignored = arrays["labels"], call.options.classes, call.options.ignore_index
    xp = get_namespace(labels)
    clamped = xp.where(labels == ignored, labels, labels.clip(0, classes - 1))
    message = f"labels must be in [0, {classes}) or equal ignore_index={ignored}"
    assert xp.check_indices is not None
    return {"checked_labels": xp.check_indices(labels, clamped, message)}


LABEL_CHECK = register_op(
    Composite(
        name="label_check",
        options=Options,
        axes=lambda options: Axes({"labels": "rows", "checked_labels": "rows"}),
        check=lambda call, arrays: {"checked_labels": dtype_of(arrays["labels"])},
        forward=check_labels,
        backward=lambda run, call, saved: {},  # integers have no gradient
        supports_batch_dims=True,
    )
)
