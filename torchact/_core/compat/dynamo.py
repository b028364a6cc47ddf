"""Markers that tell Dynamo how to treat a function, and the compiler's settings."""

from collections.abc import Callable
from typing import Any

from torch.fx import traceback

from shared_kernels.base.versions import guard_private_api

with guard_private_api("torch"):
    from torch._C._dynamo import eval_frame
    from torch._functorch import config as compiler_settings

    _SKIP = eval_frame._FrameExecStrategy(*[eval_frame._FrameAction.SKIP] * 2)
    _set_strategy = eval_frame.set_code_exec_strategy


def skip_compile[F: Callable[..., Any]](function: F) -> F:
    """Keep Dynamo from compiling `function`, or what it calls, as a frame of its own.

    Dynamo would treat the shared device functions as Triton kernels, and trace the wrong body.
    Unlike `torch.compiler.disable`, this costs nothing per call and does not import Dynamo.
    """
    _set_strategy(function.__code__, _SKIP)
    return function


def bypass_lru_cache(cached: Any) -> None:
    """Have Dynamo trace the function behind an `lru_cache`, as it would anyway, but not warn."""
    cached._torchdynamo_inline = cached.__wrapped__


def assume_constant[F: Callable[..., Any]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def specialize_scalars(value: Any) -> Any:
    """Return `value`, a scalar or nested tuple, with symbolic numbers made concrete and guarded."""
    if isinstance(value, tuple):
        return tuple([specialize_scalars(item) for item in value])
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # which imports SymPy

        return guard_scalar(value)
    return value


@assume_constant
def _may_have_region_budget() -> bool:
    if not getattr(compiler_settings, "activation_memory_budget_require_full_coverage", True):
        return True  # then a region elsewhere in the graph sets the budget for all of it
    annotations = traceback.get_current_meta().get("custom", {})
    return bool(annotations.get(getattr(traceback, "MEMORY_BUDGET_ANNOTATION_KEY", ""), 1) < 1)


def has_memory_budget() -> bool:
    """Whether `torch.compile` has been told to save memory by recomputing more than it would."""
    return compiler_settings.activation_memory_budget < 1 or _may_have_region_budget()
