"""Tile shapes, tuned offline on an H100. They change the speed, and never a result."""

from typing import NamedTuple

from shared_kernels.execution.launch import GpuInfo
from shared_kernels.tiling.heuristics import next_power_of_2


class Tiles(NamedTuple):
    """A program computes `rows` × `cols` results at a time, contracting `depth` terms per step."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    """How many steps' operands are in shared memory together."""
    row_block: int = 8
    """How many rows of tiles are processed together, a column at a time, to stay in L2."""
    persistent: bool = False
    """Whether a program computes several tiles, and loads the next while it stores the last."""


_TUNED = Tiles(128, 256, 64, 8, 3, 8, True)
TILES_PER_PROGRAM = 4
"""The target number of tiles for a persistent program of the weight-gradient kernel."""
_MIN_TILE = 16
"""The minimum tile size of the tensor cores, along any axis."""


def matmul_tiles(inner: int, cols: int, dtype: str, result_dtype: str, gpu: GpuInfo) -> Tiles:
    """Return the tiles for a matmul of rows of `inner` elements by `inner` × `cols` matrices."""
    tiles = _tiles_for_gpu(gpu, dtype, (inner, cols))
    if result_dtype == "float32":  # shared memory cannot hold it beside the next tile's operands
        tiles = tiles._replace(persistent=False)
    return _shrink_tiles(tiles, tiles.rows, cols, inner)


def wgrad_tiles(rows: int, cols: int, dtype: str, gpu: GpuInfo) -> Tiles:
    """Return the tiles for the gradient of matrices of `rows` × `cols`."""
    tiles = _tiles_for_gpu(gpu, dtype, (rows, cols))
    return _shrink_tiles(tiles, rows, cols, tiles.depth)


def _tiles_for_gpu(gpu: GpuInfo, dtype: str, widths: tuple[int, int]) -> Tiles:
    """Return the tuned tiles if `gpu`, `dtype` and `widths` allow, or smaller, untimed ones."""
    # Rows that start off a 16-byte boundary are loaded through registers, and large tiles spill.
    is_aligned = all(width % 8 == 0 for width in widths)
    if dtype == "float32" or 0 < gpu.capability < 80 or not is_aligned:
        return Tiles(64, 64, 32, 4, 3)
    if gpu.shared_bytes < 160 * 1024:
        return Tiles(128, 128, 32, 4, 4)
    # A persistent program holds one tile's result beside the next tile's operands.
    return _TUNED if gpu.shared_bytes >= 227 * 1024 else _TUNED._replace(persistent=False)


def _shrink_tiles(tiles: Tiles, *sizes: int) -> Tiles:
    """Return `tiles`, no larger than a matmul of `sizes` (rows, columns, depth) needs."""
    rows, cols, depth = (
        min(limit, max(next_power_of_2(size), _MIN_TILE))
        for limit, size in zip(tiles, sizes, strict=False)
    )
    warps = tiles.warps if rows * cols > 128 * 128 else 4
    return tiles._replace(rows=rows, cols=cols, depth=depth, warps=warps)
