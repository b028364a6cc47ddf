"""Functions that compile inside a Triton kernel and also run on framework arrays.

This is the only module that reaches into Triton's internals. Where Triton cannot be imported the
decorators leave plain Python functions, which is all that the portable path needs.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from shared_kernels.base.versions import guard_private_api

TRITON_ERROR: ImportError | None = None
try:
    # `triton` comes first, so that `TRITON_ERROR` names it. When Python 3.15 formats an error
    # that names a submodule, it imports the parent, which would fail again.
    import triton  # noqa: F401
    import triton.language as tl

    with guard_private_api("triton"):
        from triton.runtime.jit import JITFunction, constexpr_function
except ImportError as error:
    TRITON_ERROR = error
    if not TYPE_CHECKING:
        tl, JITFunction = None, object

__all__ = ["tl"]


class _DeviceFunction(JITFunction):  # type: ignore[misc]
    """Triton compiles `body`. A call from Python runs `host`, if there is one, or else `body`."""

    def __init__(self, body: Callable[..., Any], host: Callable[..., Any] | None) -> None:
        super().__init__(body)
        self._host = host

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Python code sees Triton tensors only under Triton's interpreter.
        if self._host is None or isinstance(args[0], tl.tensor):
            return self.fn(*args, **kwargs)
        return self._host(*args, **kwargs)

    def parse(self) -> ast.Module:
        """Hide the type annotations, which Triton would try to evaluate as kernel code."""
        tree: Any = super().parse()
        function = tree.body[0]
        function.returns = None
        for argument in function.args.args:
            argument.annotation = None
        return cast(ast.Module, tree)


def device_fn[F: Callable[..., Any]](body: F) -> F:
    """Mark a function built from operators, primitives and other device functions."""
    return body if TRITON_ERROR else cast(F, _DeviceFunction(body, None))


def primitive[F: Callable[..., Any]](host: Callable[..., Any]) -> Callable[[F], F]:
    """Pair the decorated Triton body with `host`, its implementation for framework arrays."""

    def decorate_body(body: F) -> F:
        return cast(F, host if TRITON_ERROR else _DeviceFunction(body, host))

    return decorate_body


def compile_time[F: Callable[..., Any]](body: F) -> F:
    """Mark a plain Python function that a kernel calls on constants while it is compiled."""
    return body if TRITON_ERROR else cast(F, constexpr_function(body))


def kernel(scalars: str) -> Callable[[Callable[..., None]], Any]:
    """Mark a kernel. `scalars` names its run-time integers, on which Triton must not specialize."""
    names = scalars.split()
    return lambda body: body if TRITON_ERROR else JITFunction(body, do_not_specialize=names)


def kernel_parameters(kernel: Any) -> tuple[str, ...]:
    """Return the parameter names of `kernel`, in order."""
    return tuple(kernel.arg_names)


def source_hash(function: Any) -> str:
    """Return a hash of the source of the device `function` and of everything that it calls."""
    return str(function.__qualname__ if TRITON_ERROR else function.cache_key)
