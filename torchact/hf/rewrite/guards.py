"""What must hold at call time for fused code to replace a stock call. Otherwise stock's code runs.

A tensor must be one that the kernels take: no DTensor, jagged tensor or tracer's proxy. A module's
call is skipped only if no hook and no replaced method could observe it. While an activation
checkpoint is recomputed, each guard on a module returns its result from the forward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchact._core.compat import hooks, tensor_types
from torchact._core.runtime import modules
from torchact._core.runtime.device import has_kernels
from torchact._core.runtime.modules import CodeSnapshot, has_own_forward, is_unmodified
from torchact._core.runtime.recomputation import replay_decision, runs_fused
from torchact._core.runtime.state import state
from torchact.hf.rewrite.record import count_fallback, is_recording
from torchact.hf.rewrite.recorders import get_recorder_settings
from torchact.hf.rewrite.transform import Fusion

_DTYPES = (torch.bfloat16, torch.float32, torch.float16)


def is_plain_tensor(x: Any) -> bool:
    """Whether `x` is an ordinary tensor with at least one axis, of a dtype that kernels take."""
    return type(x) is Tensor and x.dtype in _DTYPES and not x.is_nested and x.ndim > 0


def is_row_major(x: Any) -> bool:
    """Whether `x` is a plain tensor for which stock returns contiguous results, as kernels do."""
    if type(x) is not Tensor or x.dtype not in _DTYPES or x.is_nested or not x.ndim:
        return False
    if x.is_contiguous():
        return True
    strides = x.stride()
    return all(strides[i] >= strides[i + 1] > 0 for i in range(x.ndim - 1))


def is_plain_parameter(weight: Any) -> bool:
    """Whether `weight` is neither quantized nor sharded, and of a dtype that kernels take."""
    return type(weight) in tensor_types.PARAMETER_TYPES and weight.dtype in _DTYPES


def get_plain_parameters(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias of a linear `layer`, or None unless both are plain."""
    weight, bias = layer.weight, layer.bias
    are_plain = is_plain_parameter(weight) and (bias is None or is_plain_parameter(bias))
    return (weight, bias) if are_plain else None


def find_first_tensor(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The first tensor among the arguments of a call, which gives the device that it runs on."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            return value
    return None


def can_run_fused(x: Tensor) -> bool:
    """Whether the device of `x` has kernels, or `portable()` asks for fused calls without them."""
    return has_kernels(x) or state.portable


def count_unsupported(kind: str, inputs: Iterable[Any], default: str) -> None:
    """Count a fallback of `kind` for the first unsupported tensor in `inputs`, or for `default`."""
    if is_recording():
        reasons = (_explain_tensor(x) for x in inputs if isinstance(x, Tensor))
        count_fallback(f"{kind}: {next(filter(None, reasons), default)}")


def _explain_tensor(x: Tensor) -> str | None:
    if not can_run_fused(x):
        return _explain_device(x)
    if type(x) is not Tensor or x.is_nested:
        return f"its input is a {type(x).__name__ if not x.is_nested else 'nested tensor'}"
    return None if x.dtype in _DTYPES else f"its input is {x.dtype}, which no kernel takes"


def _explain_device(x: Tensor) -> str:
    return f"the device {x.device} has no kernels; use an NVIDIA GPU or torchact.portable()"


def can_skip_call(module: Any, x: Tensor, is_unhooked: bool | None = None) -> bool:
    """`modules.can_skip_call`, which counts a call that cannot be skipped as a fallback."""
    if modules.can_skip_call(module, x, is_unhooked):
        return True
    if is_recording():
        cause = "has hooks" if hooks.has_hooks(module) else "has a replaced or compiled forward"
        count_fallback(f"{type(module).__name__} {cause}, so its parent cannot fuse its call")
    return False


def guard_method(stock: type[nn.Module], name: str, fused: Callable[..., Any]) -> Any:
    """A method that runs `fused` on devices with kernels, while `stock` has the code that was read.

    It runs the stock method `name` otherwise, and for calls where `fused` returns `NotImplemented`.
    """
    snapshot = CodeSnapshot(getattr(stock, name))

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current, x = getattr(stock, name), find_first_tensor(args, kwargs)
        # A wrapper that took this method from the module may still call it after `unpatch`.
        if x is not None and hasattr(type(self), "_fusion"):
            is_fused = runs_fused(self, snapshot.matches(current) and can_run_fused(x), x)
            if is_fused and (result := fused(self, *args, **kwargs)) is not NotImplemented:
                return result
            if not is_fused and is_recording():
                replaced = f"{stock.__name__}.{name} has been replaced since the patch"
                count_fallback(replaced if can_run_fused(x) else _explain_device(x))
        return current(self, *args, **kwargs)

    # `torch.compile` counts recompilations by code object, so each class needs its own.
    method.__code__ = method.__code__.replace(co_name=name, co_qualname=f"{stock.__name__}.{name}")
    return functools.update_wrapper(method, snapshot.function)


def is_method_unchanged(module: nn.Module, name: str, snapshot: CodeSnapshot) -> bool:
    """Whether the method `name` of `module` is still the function in `snapshot`."""
    return snapshot.matches(getattr(type(module), name)) and not hooks.has_override(module, name)


def get_skippable_fusion(child: Any, x: Tensor, allow_recorders: bool = False) -> Fusion | None:
    """The `Fusion` of a patched `child`, if its parent may run fused code in place of its call.

    With `allow_recorders`, `child` may have the hooks that `call_recorders` serves.
    """
    cls = type(child)
    fusion: Fusion | None = getattr(cls, "_fusion", None)
    if fusion is None:
        return None
    is_unobserved = (
        (hooks.is_unhooked(child) or (allow_recorders and _has_only_recorders(child)))
        and cls.forward is fusion.methods["forward"]
        and fusion.stock_forward.matches(fusion.stock.forward)
        and cls.__call__ is nn.Module.__call__
        and not hooks.is_compiled(child)
    )
    return fusion if can_skip_call(child, x, is_unobserved) else None


def can_reorder(children: Sequence[Any], x: Tensor) -> bool:
    """Whether no hook or replaced `forward` could observe the order of the calls of `children`."""
    are_unhooked = all([hooks.is_unhooked(c) for c in children if isinstance(c, nn.Module)])  # noqa: C419
    return replay_decision((id(children[0]), "reorder"), are_unhooked, x)


def get_hub_functions(module: nn.Module) -> Iterable[nn.Module]:
    """The functions in the `forward` of `module` that can get Hub kernels. Each is a module."""
    functions: dict[str, nn.Module] = getattr(module, "_kernel_funcs", {})
    return functions.values()


def can_skip_hub_function(module: nn.Module, function: Any, forward: Any, x: Tensor) -> bool:
    """Whether `function`, called by `module`, still runs `forward` and has no Hub kernel."""
    is_unchanged = type(function).forward is forward
    for each in (function, *get_hub_functions(module)):
        is_unchanged = is_unchanged and hooks.is_unhooked(each)
    return replay_decision((id(module), "rope"), is_unchanged, x)


def get_head_skip_reason(head: Any) -> str | None:
    """Why a language model's `head` must be called. The hooks of FSDP2 alone are allowed."""
    cls = type(head)
    is_sharded = cls.__bases__[1:] == (nn.Linear,) and hooks.has_only_fsdp_hooks(head)
    if cls is not nn.Linear and not is_sharded:
        name = "layer with an adapter" if hasattr(head, "base_layer") else cls.__name__
        return f"its head is a {name}, not a plain linear layer"
    if not (has_own_forward(head, nn.Linear) if is_sharded else is_unmodified(head)):
        return "its head has hooks, or its forward has been replaced"
    for tensor in (head.weight,) if head.bias is None else (head.weight, head.bias):
        shard = tensor.to_local() if is_sharded and tensor_types.is_dtensor(tensor) else tensor
        if not is_plain_parameter(shard):
            return "its head's weight is quantized or sharded"
    return None


def call_recorders(module: nn.Module, args: Sequence[Any], result: Sequence[Any]) -> None:
    """Pass `result`, without its first item, to the output recorders of a skipped `module`.

    transformers leaves these hooks on attention modules permanently, once a call has asked for any
    outputs. They read only the attention weights, so they need not prevent fusing the first item.
    """
    for hook in filter(_is_recorder, hooks.forward_hooks(module)):
        hook(module, args, (None, *result[1:]))


def _has_only_recorders(module: nn.Module) -> bool:
    return not (
        torch.compiler.is_compiling()
        or hooks.has_override(module, "forward")
        or hooks.has_hooks(module, forward=False)
    ) and all(map(_is_recorder, hooks.forward_hooks(module)))


def _is_recorder(hook: Any) -> bool:
    """Whether `hook` is an output recorder of transformers that ignores a result's first item."""
    settings = get_recorder_settings(hook)
    return settings is not None and settings["index"] > 0
