"""Tile shapes, tuned offline on an H200. They change the speed, and never a result."""

from typing import NamedTuple


class Tiles(NamedTuple):
    rows: int
    cols: int
    warps: int


AMAX = Tiles(128, 64, 4)
SCALES = Tiles(64, 16, 4)
CAST = Tiles(128, 64, 8)
