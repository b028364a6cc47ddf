"""Detection of activation checkpoints and of their recomputation."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import checkpoint

from shared_kernels.base.versions import guard_private_api

with guard_private_api("torch"):
    _graph_task = torch._C._current_graph_task_id
    _saved_tensor_hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks
    _is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
    is_graph_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
    """Whether the running backward pass was called with `retain_graph=True`."""
    _DISABLE_MODES = torch._C._DisableTorchDispatch, torch._C._DisableFuncTorch


def is_in_backward() -> bool:
    """Whether autograd is running a backward pass on this thread."""
    return bool(_graph_task() != -1)


def has_saved_tensor_hooks() -> bool:
    """Whether saved tensors pass through hooks, as in a non-reentrant checkpoint or an offload."""
    return _saved_tensor_hooks(True) is not None


def may_be_checkpointed() -> bool:
    """Whether this could be the forward pass of an activation checkpoint, or its recomputation.

    A non-reentrant checkpoint sets saved-tensor hooks. A reentrant one runs inside a Function,
    where forward mode is off.
    """
    if _saved_tensor_hooks(True) is not None or _graph_task() != -1:
        return True
    return not (_is_forward_mode_enabled() or torch.is_inference_mode_enabled())


def current_checkpoint() -> Any:
    """The record of the non-reentrant checkpoint that is running or being recomputed, or None."""
    hooks = _saved_tensor_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != checkpoint.__name__:
        return None
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    for name, cell in zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True):
        if name == "frame":
            return cell.cell_contents
        if name == "target_frame_ref":
            return cell.cell_contents()
    return None


def find_running_functions() -> list[Any]:
    """The `ctx` of each autograd Function whose `forward` is running, such as a checkpoint."""
    contexts = []
    frame = None if _is_forward_mode_enabled() else sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            contexts.append(frame.f_locals.get(code.co_varnames[0]))
        frame = frame.f_back
    return [ctx for ctx in contexts if isinstance(ctx, torch.autograd.function.BackwardCFunction)]


def is_in_checkpoint() -> bool:
    """Whether a checkpoint of either kind, or any Function's `forward`, is running."""
    return current_checkpoint() is not None or is_in_backward() or bool(find_running_functions())


def intercept_recomputation(checkpoint: Any, callback: Callable[..., None]) -> None:
    """Run `callback` when a `current_checkpoint`, or a Function's `ctx`, starts to recompute."""
    if hasattr(checkpoint, "recompute_fn"):
        checkpoint.recompute_fn = callback
    else:
        checkpoint.register_prehook(callback)


def hash_cpu_rng_state() -> int:
    """Return a hash of the CPU generator's state, read with dispatch modes disabled."""
    with _DISABLE_MODES[0](), _DISABLE_MODES[1]():
        return hash(torch.get_rng_state().numpy().tobytes())
