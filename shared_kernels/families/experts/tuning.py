"""Tile shapes, tuned offline on an H100. They depend only on the width."""

from shared_kernels.tiling import row_dots
from shared_kernels.tiling.heuristics import Tiling, next_power_of_2

ROUTE_BLOCK = 128
ROUTE_CHUNKS = 128
"""The maximum number of programs of `route`. Each reads the counts of all."""


def _fit_tiling(width: int, cols: int, warps: int, vectors: int = 1, steps: int = 1) -> Tiling:
    """Return a tiling with `vectors` vectors per thread, at most `cols` wide, for `width`."""
    cols = min(cols, next_power_of_2(width))
    row_block = max(32 * warps * min(cols, 8) // cols, 1)
    return Tiling(row_block * vectors, cols, warps, steps, row_block=row_block)


def unroll_factor(choices: int, reads: bool) -> int:
    """Return how many of a token's `choices` rows are in flight together: a divisor of it.

    The limit is lower unless the kernel `reads` those rows, since stores are best issued early.
    """
    return max(n for n in range(1, 9 if reads else 5) if choices % n == 0)


def gather_tiling(width: int) -> Tiling:
    return _fit_tiling(width, 512, 4)


def scatter_tiling(width: int, with_dots: bool) -> Tiling:
    return _fit_tiling(width, row_dots.MAX_WIDTH, 8) if with_dots else _fit_tiling(width, 256, 4)


def bias_grad_tiling(width: int) -> Tiling:
    return _fit_tiling(width, 256, 4, vectors=4, steps=8)
