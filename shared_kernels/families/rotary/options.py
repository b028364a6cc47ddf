"""The options that the kernels are compiled for."""

from typing import Literal, NamedTuple

type Pairs = Literal["halves", "interleaved"]


class Options(NamedTuple):
    """Which columns make a pair, and the norm that comes first if there is one."""

    interleaved: bool = False
    normed: bool = False
    eps: float = 0.0
    weight_offset: float = 0.0
