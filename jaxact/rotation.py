"""Rotary position embedding, alone or after the norm of each head."""

from __future__ import annotations

from jax import Array
from jax.typing import ArrayLike

from jaxact._core.arrays import as_array
from jaxact._core.dispatch import apply
from shared_kernels.families.rotary import calls
from shared_kernels.families.rotary.options import Pairs
from shared_kernels.scalars import REQUIRED


def rope(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    pairs: Pairs = REQUIRED,
    rotary_dim: int | None = None,
) -> Array:
    """`x * cos + rotate_pairs(x) * sin`, where rotating takes each pair `(a, b)` to `(-b, a)`.

    Args:
        x: Shape `(..., D)`.
        cos, sin: Tables whose leading axes broadcast against those of `x`. Their last axis is D;
            or with `rotary_dim`, it is R for one entry a column, or R/2 for one entry a pair.
        pairs: "halves" pairs column `i` with `i + R/2`, and "interleaved" `2i` with `2i + 1`.
            Models disagree, so it is required.
        rotary_dim: R, the number of leading columns to rotate. The others pass through.

    Returns:
        The shape and dtype of `x`.
    """
    call = calls.alone(pairs)
    cos, sin = as_array("cos", cos), as_array("sin", sin)
    return apply(call, calls.arrays(call, x, cos, sin, rotary_dim))[0]


def rms_norm_rope(
    x: ArrayLike,
    weight: ArrayLike | None,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    eps: float = REQUIRED,
    pairs: Pairs = REQUIRED,
    weight_offset: float = 0.0,
    rotary_dim: int | None = None,
) -> Array:
    """`rope(rms_norm(x, weight), cos, sin)` in one pass, with no rounding between the two."""
    call = calls.after_norm(pairs, eps, weight_offset)
    cos, sin = as_array("cos", cos), as_array("sin", sin)
    return apply(call, calls.arrays(call, x, cos, sin, rotary_dim, weight))[0]
