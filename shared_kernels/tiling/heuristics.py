"""The shape of a launch: its tiles, and how many of them a program takes.

Everything that orders a sum follows from shape and dtype alone, never from the device, the strides,
the packing or a timing, so that both frameworks add in the same order. Tiles do not depend on the
number of rows, or PyTorch would compile again for each sequence length.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Tiling(NamedTuple):
    """The compile-time shape of a launch."""

    rows: int
    cols: int
    warps: int
    steps: int = 1
    """The maximum number of tiles per program."""
    stages: int = 1
    """How many tiles a program has in flight."""
    row_block: int = 1
    """How many rows the program's threads span when each holds one vector."""
    skew: int = 1
    """How far apart a tile's rows are; see `col_blocks`."""
    is_edge: bool = False
    """Whether this is the tiling of a skewed launch's edge blocks."""
    align: int = 1
    """A power of two that divides the offset of every row of every tile."""
    int64_offsets: bool = False
    """Whether a row number or an offset within a tile may need more than 31 bits."""
    taper: int = 3
    """The ratio of the tiles in a full chunk to those in a short chunk; see `Schedule`."""


class Schedule(NamedTuple):
    """How the rows of a batch element are divided into chunks, of which a program takes one.

    The rows are first cut into spans of whole tiles, and usually each span is one chunk. With a
    skew of 8, a span is shared by 8 chunks, each of which takes every eighth row.
    """

    chunks: int
    steps: int
    """How many tiles a chunk has."""
    short: int
    """How many of the first spans are short. They run last, so the programs end close together."""


TARGET_PROGRAMS = 1024
"""About how many programs it takes to fill the GPU."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def edge_tiling(tiling: Tiling) -> Tiling | None:
    """Return the tiling of the edge blocks, which keeps the summation order. None if unskewed."""
    return tiling._replace(cols=8, stages=1, is_edge=True, align=1) if tiling.skew > 1 else None


def count_blocks(width: int, tiling: Tiling) -> int:
    """Return the number of column blocks, edge blocks included, that cover `width` columns."""
    if tiling.skew > 1:
        return ceil_div(width - width % tiling.skew, tiling.cols) + 2
    return ceil_div(width, tiling.cols)


def make_schedule(rows: int, width: int, tiling: Tiling) -> Schedule:
    """Return the `Schedule` of `rows` × `width` with the longest chunks that still fill the GPU."""
    tiles = ceil_div(rows, tiling.skew * tiling.rows)
    programs_per_span = tiling.skew * count_blocks(width, tiling)
    if tiles <= tiling.steps and tiling.skew == 1:
        return Schedule(1, tiles, 0)  # a single chunk needs no column sum, which saves a launch
    steps = min(tiling.steps, ceil_div(tiles * programs_per_span, TARGET_PROGRAMS))
    short_steps = ceil_div(steps, tiling.taper)
    short = min(ceil_div(TARGET_PROGRAMS, programs_per_span), tiles // (2 * short_steps))
    spans = short + ceil_div(tiles - short * short_steps, steps)
    return Schedule(min(spans * tiling.skew, rows), steps, short)


def with_addressing(tiling: Tiling, rows: int, lengths: Sequence[int]) -> Tiling:
    """Return `tiling` with `align` and `int64_offsets` set for an array of `rows` rows.

    `lengths` holds the widths and row strides that the kernel uses, the width first.
    """
    max_offset = max(2 * rows, tiling.skew * tiling.rows * max(lengths) + 4 * tiling.cols)
    # Skewed tiles start on aligned columns at any width, so only a stride's excess over it counts.
    base = lengths[0] if tiling.skew > 1 else 0
    align = math.gcd(8, *(length - base for length in lengths))
    return tiling._replace(int64_offsets=max_offset >= 2**31, align=align)
