"""The hooks and per-instance overrides of an `nn.Module`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as registry

from shared_kernels.base.versions import guard_private_api

with guard_private_api("torch"):
    _ = registry._global_forward_hooks  # fail at import if it is missing


def has_override(module: Any, method: str) -> bool:
    """Whether `method` is set on `module` itself. Without the lookup, Dynamo sets no guard."""
    return not callable(getattr(module, method)) or method in module.__dict__


def has_hooks(module: Any, forward: bool = True, pre: bool = True) -> bool:
    """Whether calling `module` would run a hook, either its own or a global one.

    `forward=False` ignores its own forward hooks, and `pre=False` its own forward pre-hooks.
    """
    return bool(
        (forward and module._forward_hooks)
        or (pre and module._forward_pre_hooks)
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules."""
    return bool(
        registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )


def has_only_fsdp_hooks(module: Any) -> bool:
    """Whether `fully_shard` has been applied to `module`, and no other hook would see its call."""
    if type(module).__bases__[0].__name__ != "FSDPModule" or has_hooks(module, False, False):
        return False
    fns = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return all(str(getattr(h, "__module__", "")).startswith("torch.distributed.fsdp") for h in fns)


def is_managed_by_fsdp(module: Any) -> bool:
    """Whether FSDP shards the parameters of `module`, as a unit of its own or in a parent's."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def forward_hooks(module: Any) -> list[Callable[..., Any]]:
    """The module's own forward hooks."""
    return list(module._forward_hooks.values())


def get_own_tensors(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries that hold the parameters and the buffers of `module`, by name."""
    return module._parameters, module._buffers


def is_unhooked(module: Any) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else."""
    return isinstance(module, torch.nn.Module) and not (
        has_override(module, "forward") or has_hooks(module)
    )


def is_compiled(module: Any) -> bool:
    """Whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None
