"""Tile shapes and numbers of programs, tuned offline on an H100.

A tile's columns fix the order of a row's sum; its rows and the number of programs fix that of a
parameter's gradient. So they depend only on the width and on whether there is dropout.
"""

import functools
from typing import NamedTuple

from shared_kernels.tiling.heuristics import Tiling, ceil_div, next_power_of_2

_WAVE = 132
"""The number of backward programs in one wave on an H100. More would only add partial sums."""

_MAX_SUM_COLS = 8192
"""The maximum columns of partial sums per backward program; 16384 spill and take twice as long."""


def is_streamed(width: int, backward: bool) -> bool:
    """Whether a pass reads rows of `width` twice, since they would spill a program's registers."""
    return width > (16384 if backward else 32768)


def streaming_tiling(width: int) -> Tiling:
    """Return the tiling of the kernels that loop over a row of `width`, in up to 16 steps."""
    cols = next_power_of_2(width) // 16
    return Tiling(1, cols, cols // 256)


class BackwardConfig(NamedTuple):
    """The shape of a backward launch."""

    tiling: Tiling
    programs_per_row: int
    """How many programs share a row."""
    chunks: int
    """How many programs, at most, share a column."""


def _fit_tiling(width: int, subtiles: int, warps: int) -> Tiling:
    """Return a tiling of one vector per thread, with up to `subtiles` per row if threads allow."""
    min_cols = min(max(next_power_of_2(width), 8), 256)
    cols = min(max(next_power_of_2(ceil_div(width, subtiles)), min_cols), 8192)
    warps = max(warps, cols // 256)
    return Tiling(warps * 256 // cols, cols, warps)


@functools.cache
def forward_tiling(width: int) -> Tiling:
    """Return the forward tiling for rows of `width`: one tile per program.

    Enough programs fit on an SM to hide the latency of the row sums.
    """
    return streaming_tiling(width) if is_streamed(width, False) else _fit_tiling(width, 4, 4)


@functools.cache
def backward_config(width: int, has_dropout: bool) -> BackwardConfig:
    """Return the backward launch shape for rows of `width`: about 8192 elements in flight per SM.

    With half as many, LayerNorm's two rounds of sums are exposed: 1.19 times a copy against 1.02.
    """
    if width > 5 * 2048:
        programs_per_row = ceil_div(width, _MAX_SUM_COLS)
        return BackwardConfig(Tiling(1, 2048, 8), programs_per_row, _WAVE // programs_per_row)
    subtiles = ceil_div(width, _fit_tiling(width, 5, 8).cols)
    # With a dropout mask, four subtiles keep a thread busy, and fewer warps synchronize faster.
    tiling = _fit_tiling(width, 5, 4 if has_dropout and subtiles > 3 else 8)
    return BackwardConfig(tiling, 1, _WAVE * max(4 - subtiles, 1))


def recast_level(config: BackwardConfig, has_dropout: bool, sum_count: int) -> int:
    """Return how much of a row a thread holds in 16 bits and upcasts twice, to save registers.

    Level 1 is the weight and the incoming gradient, and 2 adds `h`. It changes no result.
    `sum_count` is the number of parameter gradients.
    """
    return 2 if has_dropout or sum_count > 2 else int(config.programs_per_row > 1)
