"""Whether a module's call may be skipped: only if nothing could have seen or changed it."""

import inspect
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from torchact._core.compat.hooks import has_hooks, has_override
from torchact._core.runtime.recomputation import replay_decision


def get_package(function: object) -> str:
    """Return the top-level package that defines `function`.

    It reads `__globals__`, because `functools.wraps` overwrites `__module__`.
    """
    name: str = getattr(function, "__globals__", {}).get("__name__", "")
    return name.partition(".")[0]


class CodeSnapshot:
    """A function and those that it wraps, with the code and the defaults that they have now.

    Tools such as IPython's autoreload change those and keep the function.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self._states = []
        while isinstance(function, FunctionType):
            self._states.append((function, function.__code__, function.__defaults__))
            function = getattr(function, "__wrapped__", None)

    def matches(self, function: Any) -> bool:
        """Whether `function` is the one in the snapshot, with the same code and defaults."""
        if function is not self.function:
            return False
        for wrapped, code, defaults in self._states:
            if wrapped.__code__ is not code or wrapped.__defaults__ != defaults:
                return False
        return True


_FORWARDS: dict[type, CodeSnapshot] = {}
_CALL = nn.Module.__call__


def snapshot_forwards(*classes: Any) -> None:
    """Record the original `forward` of each of `classes`, even if it has been wrapped since."""
    for cls in classes:
        package = cls.__module__.partition(".")[0]
        forward = inspect.unwrap(cls.forward, stop=lambda f: get_package(f) == package)  # noqa: B023
        _FORWARDS[cls] = CodeSnapshot(forward if get_package(forward) == package else None)


def has_own_forward(module: Any, of: type | None = None) -> bool:
    """Whether calling `module` would run the recorded `forward` of its class, or of class `of`."""
    cls = type(module)
    snapshot = _FORWARDS.get(of or cls)  # for `in`, Dynamo would guard every key
    return (
        snapshot is not None
        and snapshot.matches(cls.forward)
        and cls.__call__ is _CALL
        and not has_override(module, "forward")
    )


def is_unmodified(module: Any) -> bool:
    """Whether calling `module` would run its recorded `forward` and nothing else."""
    return has_own_forward(module) and not has_hooks(module)


def can_skip_call(module: Any, x: Tensor, is_unhooked: bool | None = None) -> bool:
    """Whether to skip the call of `module` on `x`, which may be in a checkpoint.

    For a class that `snapshot_forwards` has not recorded, the caller passes `is_unhooked`.
    """
    if is_unhooked is None:
        return replay_decision(id(module), is_unmodified(module), x)
    return replay_decision(id(module), is_unhooked and nn.Module.__call__ is _CALL, x)
