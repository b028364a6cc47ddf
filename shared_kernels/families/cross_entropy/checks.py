"""The checks on the shapes and dtypes of a call's arrays."""

from shared_kernels.arguments.checks import check_dtype, check_float, check_integer
from shared_kernels.base.arrays import FLOATS, Array, dtype_of
from shared_kernels.base.family import Arrays, Call, Dtypes
from shared_kernels.families.cross_entropy.options import statistic_dtypes


def check_softmax(call: Call, arrays: Arrays) -> Dtypes:
    """Check logits and labels, and return the dtypes of the statistics."""
    logits = arrays["logits"]
    check_float("logits", logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(
            f"logits has shape {tuple(logits.shape)}; it must be (..., V), with at least one class"
        )
    check_tokens(arrays, "logits")
    return statistic_dtypes(call.options, get_precision(logits))


def check_token_loss(call: Call, arrays: Arrays) -> Dtypes:
    """Return the dtype of the loss. `arrays` have all been checked with the logits."""
    return {"loss": get_precision(*arrays.values())}


def check_tokens(arrays: Arrays, main: str, allows_several: bool = False) -> None:
    """Check that `labels` and `token_weights` have one entry for each row of the array `main`.

    With `allows_several`, the labels may have one more axis.
    """
    shape = tuple(arrays[main].shape)
    check_integer("labels", arrays["labels"])
    if "token_weights" in arrays:
        check_dtype("token_weights", arrays["token_weights"], ("bool", *FLOATS))
    for name in [name for name in ("labels", "token_weights") if name in arrays]:
        actual = tuple(arrays[name].shape)
        if actual != shape[:-1] and not (allows_several and actual and actual[:-1] == shape[:-1]):
            raise ValueError(
                f"{name} has shape {actual}; {main} of shape {shape} needs {shape[:-1]}, with one "
                "entry for each token" + ", or a last axis of several" * allows_several
            )


def get_precision(*arrays: Array) -> str:
    """Return the dtype of the statistics and the loss: float64 if any of `arrays` is."""
    return "float64" if "float64" in [dtype_of(array) for array in arrays] else "float32"
