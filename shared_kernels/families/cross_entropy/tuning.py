"""Tile shapes, tuned offline on an H100. They fix the order of a sum, so depend only on width."""

from shared_kernels.tiling.heuristics import Tiling, next_power_of_2

TOKENS = Tiling(1, 1024, 4)
"""The tiling of `token_loss`, which treats the tokens as one long row."""


def get_tiling(width: int, backward: bool) -> Tiling:
    """Return the tiling of a `softmax` pass over rows of `width` classes.

    A backward program processes one tile. A forward program loops and prefetches two tiles, without
    which it takes a tenth longer.
    """
    cols = min(max(next_power_of_2(width), 8), 2048)
    return Tiling(2048 // cols, cols, 4, stages=1 if backward else 3)
