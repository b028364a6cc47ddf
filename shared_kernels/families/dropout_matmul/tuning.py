"""Tile shapes. They order the partial sums, so they follow from the rank and the dtype alone."""

from shared_kernels.tiling.heuristics import Tiling

SUM_TILING = Tiling(4, 512, 4)
"""For the column sum over a few long lines of partial sums."""


def get_tiling(padded_rank: int, dtype: str) -> Tiling:
    """The tile of `x`. A larger rank or dtype leaves it fewer registers and less shared memory."""
    if dtype == "float32":
        return Tiling(32, 32, 4)
    return Tiling(64, 64, 4, stages=3 if padded_rank <= 32 else 2)


def get_chunk_size(padded_rank: int) -> int:
    """The rows or columns of `x` in a chunk. Partial sums then add at most 1/8 to its reads."""
    return max(512, 16 * padded_rank)
