"""Private entry points of the dispatcher and of autograd."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from shared_kernels.base.versions import guard_private_api

with guard_private_api("torch"):
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch.autograd.forward_ad import _set_fwd_grad_enabled
    from torch.autograd.function import _SingleLevelFunction
    from torch.utils._pytree import _register_namedtuple

    below_autograd: Any = torch._C._AutoDispatchBelowAutograd
    """A context in which autograd records nothing. Unlike `no_grad`, outer transforms still do."""
    single_level_autograd: Any = enable_single_level_autograd_function
    """A context in which a `BareFunction` may serve the innermost `torch.func` transform."""
    register_namedtuple: Callable[..., None] = _register_namedtuple
    """Lets `torch.export.save` store a program that returns the given namedtuple type."""
    scaled_mm: Callable[..., Tensor] = torch._scaled_mm
    """The matmul of two fp8 matrices, with a scale for each row and each column of the result."""
    assert_async: Callable[[Tensor, str], None] = torch._assert_async
    """Fails with a message if a one-element tensor is false. On CUDA it is a device-side assert."""
    copy_all: Callable[[list[Tensor], list[Tensor]], Any] = torch._foreach_copy_
    """Copies each source to its target, with a cast. On CUDA, equal dtypes share one launch."""
    _unsafe_view: Callable[..., Tensor] = torch.ops.aten._unsafe_view.default
    _compiled_autograd_key = torch.autograd.Function._compiled_autograd_key
    _AFTER_AUTOGRAD = torch._C._after_autograd_keyset


def redispatch_below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    """Call the next kernel of `operator` below autograd, given the dispatch key set `keys`."""
    with below_autograd():
        return operator.redispatch(keys & _AFTER_AUTOGRAD, *arguments)


class BareFunction(_SingleLevelFunction):
    """An `autograd.Function` without the Python that serves `torch.func`, which costs 7 µs."""

    _compiled_autograd_key = staticmethod(_compiled_autograd_key)


def bare_apply(function: Any) -> Callable[..., Any]:
    """The `apply` of a `BareFunction`, whose `backward` autograd will then call directly."""
    function._backward_cls.apply = function.backward
    apply: Callable[..., Any] = function.apply
    return apply


def intercept_calls(operator: Any, shortcut: Callable[..., Any]) -> None:
    """Send calls from Python to `shortcut(dispatch, *arguments)`, which may skip `dispatch`."""
    operator._op = functools.partial(shortcut, operator._op)


@contextlib.contextmanager
def outer_forward_mode(saved: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Enable forward mode inside a Function's `jvp`, and yield the primals of `saved`.

    PyTorch disables it there even for enclosing `jvp`s, so `jacfwd(jacfwd(f))` would silently be
    zero.
    """
    with _set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(tensor).primal for tensor in saved]


def reshape_result(result: Tensor, shape: Sequence[int]) -> Tensor:
    """`result.view(shape)`, as a tensor that autograd does not track as a view. Nothing is copied.

    An in-place operation on a view drops the view's hooks, on which FSDP2 depends. The returned
    tensor has its own version counter, so `result` must be a temporary that no backward pass saves.
    """
    return _unsafe_view(result, shape)
