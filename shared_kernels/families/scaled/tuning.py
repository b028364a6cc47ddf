"""Tile shapes and segment lengths, tuned offline on an H100.

A program does best with a single tile, unless it has a bias or parameters. Then it `loops`, to
amortize the cost of finding its group, and of a row of partial sums.
"""

from shared_kernels.families.act.tuning import fit_tiling
from shared_kernels.tiling.heuristics import Tiling


def get_tiling(width: int, itemsize: int, backward: bool, loops: bool) -> Tiling:
    """Return the tiling of a pass over rows of `width` elements of `itemsize` bytes."""
    rows, warps, steps = (8, 8, 8) if backward else (4, 4, 4)
    return fit_tiling(width, itemsize, rows, 256, warps, *((steps, 3) if loops else (1, 1)))
