"""From a configuration string to a function of either package."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shared_kernels.arguments.activation_spec import GATED, canonical_name
from shared_kernels.families.act.calls import check_packed


def find_by_name(
    name: Any, packed: Any, plain: ModuleType, gating: ModuleType
) -> Callable[..., Any]:
    """Implement `get_activation`: return the function for `name`, with `packed` bound if gated.

    `plain` and `gating` are a package's modules of plain and of gated activations.
    """
    check_packed(packed)
    name = canonical_name(name)
    function: Callable[..., Any] = getattr(gating if name in GATED else plain, name)
    return functools.partial(function, packed=packed) if packed and name in GATED else function
