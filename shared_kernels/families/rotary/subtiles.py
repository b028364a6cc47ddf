"""How a row is split into subtiles. The rotated ones come first; with halves there are two."""

from typing import NamedTuple

from shared_kernels.math.jit import compile_time


class RowLayout(NamedTuple):
    """A row of `width` columns, of which `rotated` are rotated, in subtiles of up to `cols`."""

    width: int
    rotated: int
    cols: int
    interleaved: bool
    rotated_subtiles: int
    subtiles: int
    """The number of rotated subtiles, and the total number."""


def split_row(width: int, rotated: int, cols: int, interleaved: bool) -> RowLayout:
    """Return the `RowLayout` of `width` columns, `rotated` of them rotated, in tiles of `cols`."""
    rotated_count = -(-rotated // cols) if interleaved else 2
    total = rotated_count + -(-(width - rotated) // cols)
    return RowLayout(width, rotated, cols, interleaved, rotated_count, total)


@compile_time
def col_start(row: RowLayout, i: int) -> int:
    """Return the first column of subtile `i`, or the row's width if `i` is one past the last."""
    width, rotated, cols, interleaved, rotated_count, _ = row  # Triton drops the names
    if i < rotated_count:
        return i * (cols if interleaved else rotated // 2)
    return min(rotated + (i - rotated_count) * cols, width)
