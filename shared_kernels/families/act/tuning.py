"""Tile shapes and loop lengths, tuned offline on an H100."""

import math

from shared_kernels.tiling.heuristics import Tiling

FLAT = Tiling(1, 1024, 4)
"""The tiling of contiguous arrays that can be flattened to one long row."""


def fit_tiling(
    width: int, itemsize: int, rows: int, cols: int, warps: int, steps: int = 1, stages: int = 1
) -> Tiling:
    """Return a tiling of `rows` × `cols`, or a narrower one of equal area if `width` is small."""
    while cols > 8 and cols >= 2 * width:
        rows, cols = 2 * rows, cols // 2
    row_block = 32 * warps * math.gcd(16 // itemsize, width) // cols
    return Tiling(rows, cols, warps, steps, stages, min(max(row_block, 1), rows))


def streaming_tiling(width: int, itemsize: int, interleaved: bool) -> Tiling:
    """Return the tiling of a pass without a bias gradient: one tile per program."""
    if width % 8:
        return fit_tiling(width, itemsize, 4, 256, 2)
    if interleaved:
        # A thread holds half a Philox group here, and one warp swaps the halves without a barrier.
        return fit_tiling(width, itemsize, 4, 256, 1)
    return fit_tiling(width, itemsize, 16, 128, 4)


def pipelined_tiling(width: int) -> Tiling:
    """Return the tiling of the instruction-bound pass: forward, 16-bit, activation and dropout.

    With a tile per program, bias + gelu + dropout took 1.02 or 1.06 times a copy, depending on how
    `ptxas` happened to order the loads. Prefetching the next tile removes that dependence.
    """
    return fit_tiling(width, 2, 8, 256, 4, steps=3, stages=3)


def reduction_tiling(width: int, itemsize: int, gated: bool, has_params: bool) -> Tiling:
    """Return the tiling of a backward pass that sums the gradient of a bias or of parameters.

    Narrow column blocks let a program cover many rows and still finish soon. Few rows would mean
    many partial sums, and long programs leave the GPU half idle while the last ones finish.
    """
    if width % 8:
        return fit_tiling(width, itemsize, 8, 128, 4, steps=16)
    if gated:  # 16 rows can take 177 registers, which leaves room for only two programs on an SM
        return fit_tiling(width, itemsize, 8, 128, 4, steps=12, stages=3)
    if has_params:  # more setup and epilogue: xIELU took 1.06 times a copy, against 1.20 as below
        return fit_tiling(width, itemsize, 8, 128, 4, steps=24, stages=4)
    return fit_tiling(width, itemsize, 16, 128, 4, steps=6, stages=3)


def should_skew(width: int) -> bool:
    """Whether rows of `width` are misaligned, and long enough to amortize their two edge blocks."""
    return width % 8 > 0 and width > 128


def skewed_tiling(itemsize: int, loops: bool) -> Tiling:
    """Return a tiling whose tiles take every eighth row; with `loops`, several per program.

    A vector straddles two Philox groups, so a looping thread has registers for only one vector.
    """
    rows, steps, stages = (8, 12, 3) if loops else (16, 1, 1)
    return Tiling(rows, 128, 4, steps, stages, row_block=16 // itemsize, skew=8)
