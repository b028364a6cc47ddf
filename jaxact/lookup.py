"""From a configuration string to a function."""

from __future__ import annotations

import enum
from collections.abc import Callable

from jax import Array

from jaxact import activations, gating
from shared_kernels.families.act.calls import Packed
from shared_kernels.lookup import look_up


def get_activation(name: str | enum.Enum, packed: Packed | None = None) -> Callable[..., Array]:
    """The function for an activation's name, such as "gelu_new" or "swiglu".

    A gated one comes with `packed` bound, and takes two arrays if that is None. The others ignore
    `packed`, so a model can pass its layout whatever the name.
    """
    return look_up(name, packed, activations, gating)
