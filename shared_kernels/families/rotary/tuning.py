"""Tile shapes and numbers of programs, tuned offline on an H100."""

from shared_kernels.tiling.heuristics import Tiling, next_power_of_2

MAX_REDUCTION_CHUNKS = 528
"""How many programs, at most, write a partial sum of the weight's gradient."""


def get_tiling(width: int, rotated: int) -> Tiling:
    """Return a tiling of one vector per thread, half of `rotated` or a quarter of `width` wide.

    A program has at least four warps. An H200 cannot start programs of one warp fast enough to use
    its memory bandwidth.
    """
    cols = max(next_power_of_2(rotated // 2), next_power_of_2(width) // 4, 8)
    warps = min(max(4, cols // 256), 32)
    return Tiling(max(warps * 256 // cols, 1), cols, warps)
