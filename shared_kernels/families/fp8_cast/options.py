"""What the kernels are compiled for, and the names of the results."""

from typing import NamedTuple

E4M3 = "float8_e4m3fn"

SCALES = {"by_row": "row_scales", "by_col": "col_scales"}
"""Maps the name of each cast to the name of its scales."""


class Options(NamedTuple):
    multiple: int = 1
    """The last axis of a cast is padded with zeros to a multiple of this. It needs one row axis."""
    row_axes: int = 1
    """The number of row axes. They are not flattened, so that a mesh can split each of them."""
