"""What the modules with a learnable activation share, in PyTorch, Linen and NNX."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from shared_kernels.arguments import formula
from shared_kernels.arguments.activation import Activation, resolve_spec, to_activation
from shared_kernels.arguments.activation_spec import bind_params
from shared_kernels.base.scalars import check_number, check_size
from shared_kernels.formulas.built_in import softplus, xielu


def _stored_xielu(x: Any, alpha_p: Any, alpha_n: Any, beta: Any, eps: Any) -> Any:
    """xIELU as checkpoints store it, with `softplus(alpha_p)` and `beta + softplus(alpha_n)`."""
    return xielu(x, softplus(alpha_p), beta + softplus(alpha_n), beta, eps)


XIELU = formula.activation(_stored_xielu)


def bind_xielu(beta: Any, eps: Any) -> Activation:
    """Return `XIELU` with numbers bound to `beta` and `eps`, which are not learned."""
    beta, eps = check_number("beta", beta), check_number("eps", eps)
    return to_activation(functools.partial(XIELU, beta=beta, eps=eps))


def xielu_initial_values(alpha_p_init: Any, alpha_n_init: Any, beta: Any) -> dict[str, float]:
    """Return the stored `alpha_p` and `alpha_n` that `XIELU` maps to the two initial values."""

    def inverse_softplus(name: str, value: Any, minimum: float) -> float:
        excess = check_number(name, value) - minimum
        if excess <= 0:
            raise ValueError(f"{name} must be above {minimum}, got {value}")
        return excess + math.log(-math.expm1(-excess))

    return {
        "alpha_p": inverse_softplus("alpha_p_init", alpha_p_init, 0),
        "alpha_n": inverse_softplus("alpha_n_init", alpha_n_init, check_number("beta", beta)),
    }


def check_learnable(
    activation: Any, initial: Any, features: Any
) -> tuple[Activation, dict[str, float], tuple[int]]:
    """Check a `Learnable`'s arguments. Return its activation, initial values and their shape."""
    if not isinstance(initial, Mapping) or not initial:
        raise TypeError(f"initial must map parameter names to initial values, got {initial!r}")
    numbers = {name: check_number(name, value) for name, value in initial.items()}
    bind_params(resolve_spec(activation), numbers)
    shape = (1 if features is None else check_size("features", features),)
    return to_activation(activation), numbers, shape
