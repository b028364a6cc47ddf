"""Reading and writing tiles, inside the kernels.

Every array is a matrix with unit column stride. Sizes and strides are run-time values, so one
compiled kernel serves every shape that has the same `Tiling`. A tile's corner is a 64-bit offset,
and offsets within the tile are 32-bit unless `Tiling.int64_offsets` says that they cannot be.
"""

from typing import NamedTuple

from shared_kernels.base.arrays import Array
from shared_kernels.math.jit import device_fn, tl
from shared_kernels.math.primitives import upcast
from shared_kernels.tiling.heuristics import Tiling


class Tile(NamedTuple):
    """A tile's first row and column, and how many of its rows and columns lie inside the array."""

    row: Array
    col: Array
    rows: Array
    cols: Array
    skew: Array = 1
    """How far apart its rows are."""
    align: Array = 1
    """A divisor of its first element's offset, for where the compiler cannot infer one."""


@device_fn
def as_aligned(size: Array, T: Tiling) -> Array:
    """Restate that `size` is a multiple of `T.align`, in a form that the compiler can see.

    jax-triton passes integers with no divisibility hint and `tl.multiple_of` does not restore one.
    Without it, 128-bit accesses fall apart into 16-bit ones, which take three times as long.
    Under a skew it is no multiple, and each tile restates its own alignment instead.
    """
    unit: tl.constexpr = T.align if T.skew == 1 else 1
    exact = tl.cast(size, tl.uint64) // unit * unit
    return exact.to(tl.int64 if T.int64_offsets else tl.int32)


@device_fn
def tile_pointers(array: Array, stride: Array, tile: Tile, R: int, C: int) -> tuple[Array, Array]:
    """Return the pointers to R × C elements of `array` at `tile`, and their in-bounds mask."""
    r, c = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    corner = array + (tl.cast(tile.row, tl.int64) * stride + tile.col) // tile.align * tile.align
    return corner + r * (stride * tile.skew) + c, (r < tile.rows) & (c < tile.cols)


@device_fn
def load_tile(
    array: Array, stride: Array, tile: Tile, R: int, C: int, T: Tiling, LAST: bool = False
) -> Array:
    """Load R × C elements of `array` at `tile` as float32. Those out of bounds are undefined.

    LAST tells the cache that nothing will read them again.
    """
    pointers, in_bounds = tile_pointers(array, stride, tile, R, C)
    values = tl.load(pointers, in_bounds, eviction_policy="evict_first" if LAST else "")
    return upcast(values, T.align > 1)


@device_fn
def store_tile(array: Array, stride: Array, tile: Tile, values: Array, KEEP: bool = False) -> None:
    """Round `values` to the dtype of `array` and store those in bounds. KEEP holds them in L2."""
    pointers, in_bounds = tile_pointers(array, stride, tile, values.shape[0], values.shape[1])
    rounded = values.to(array.dtype.element_ty)
    tl.store(pointers, rounded, in_bounds, eviction_policy="evict_last" if KEEP else "")
