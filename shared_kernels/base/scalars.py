"""Checks on the arguments that have to be Python values, such as `p` and `training`."""

import enum
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class _Required(enum.Enum):
    REQUIRED = enum.auto()

    def __repr__(self) -> str:
        return "<required>"


REQUIRED: Any = _Required.REQUIRED
"""The default of a required keyword, so that leaving it out gets a better error than Python's."""


def is_real(value: Any) -> bool:
    """Whether `value` is one of Python's or NumPy's real scalars."""
    return isinstance(value, (float, int, Real))


def check_number(name: str, value: Any) -> float:
    """Check that `value`, the argument `name`, is a number finite in float32. Return a float."""
    if type(value) is float and -3.4e38 <= value <= 3.4e38:
        return value
    if isinstance(value, bool) or not is_real(value):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not -3.4e38 <= float(value) <= 3.4e38:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    """Check that `value`, the argument `name`, is a bool, 0 or 1, and return it as a bool."""
    if isinstance(value, bool):
        return value
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {value!r}")


def check_probability(p: Any, name: str = "p") -> float:
    """Check that the dropout probability `p` is in [0, 1], and return it as a float."""
    value = check_number(name, p)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {p}")
    return value


def check_dropout(p: Any, training: Any, broadcast_dims: Any) -> tuple[float, tuple[int, ...]]:
    """Check the dropout arguments. Return `p`, which is 0 unless `training`, and the axes."""
    is_common = type(p) is float and training is True and type(broadcast_dims) is tuple
    if is_common and 0 <= p <= 1 and not broadcast_dims:  # fast path
        return p, ()
    if not isinstance(broadcast_dims, (tuple, list)) or (
        broadcast_dims and any(type(axis) is not int for axis in broadcast_dims)
    ):
        raise TypeError(f"broadcast_dims must be a tuple of axes, got {broadcast_dims!r}")
    p = check_probability(p)
    return p if check_flag("training", training) else 0.0, tuple(broadcast_dims)


def check_eps(eps: Any) -> float:
    """Check that a norm's `eps` was passed and is not negative, and return it as a float."""
    if eps is REQUIRED or eps is None:
        raise TypeError(
            "eps is required, because the frameworks disagree: Flax's norms use 1e-6, PyTorch's "
            "LayerNorm 1e-5, and its RMSNorm the machine epsilon. Pass the model's own"
        )
    value = check_number("eps", eps)
    if value < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    return value


def check_size(name: str, value: Any, least: int = 0) -> int:
    """Check that `value`, the argument `name`, is an integer of at least `least`, and return it."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be a Python integer, got {type(value).__name__}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def check_broadcast_dims(broadcast_dims: Any) -> tuple[int, ...]:
    """Check that `broadcast_dims` is an iterable of axes, and return it as a tuple."""
    is_iterable = isinstance(broadcast_dims, Iterable) and not isinstance(broadcast_dims, str)
    return check_dropout(0.0, True, tuple(broadcast_dims) if is_iterable else broadcast_dims)[1]
