"""The options that the kernels are compiled for."""

from typing import NamedTuple


class Options(NamedTuple):
    """Which norm it is, and whether a sum comes before it."""

    centred: bool = False
    """True for LayerNorm, which subtracts the mean; False for RMSNorm."""
    adds: bool = False
    eps: float = 0.0
    weight_offset: float = 0.0
    dtype: str | None = None
    """The dtype of `y`, or None for that of `x`."""
