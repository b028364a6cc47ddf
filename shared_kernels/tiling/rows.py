"""Full rows inside a kernel, and their sums in a fixed order.

A row is a tuple of subtiles, in each of which a thread holds one vector. Three subtiles of 256
columns fit a width of 768, where one tile would have 1024 and leave a quarter of its threads idle.
"""

from shared_kernels.base.arrays import Array
from shared_kernels.math.jit import compile_time, device_fn, tl
from shared_kernels.math.primitives import upcast
from shared_kernels.tiling.heuristics import Tiling
from shared_kernels.tiling.tiles import Tile, tile_pointers

MAX_WIDTH = 65536


def check_width(width: int) -> None:
    """Check that `width` is at most `MAX_WIDTH`, the widest row that the kernels support."""
    if width > MAX_WIDTH:
        raise ValueError(
            f"x has rows of {width} elements, and the kernels take at most {MAX_WIDTH}; "
            "make the call inside `with portable():`"
        )


@device_fn
def get_chunk(
    chunks: Array, BATCHED: bool, PROGRAMS_PER_ROW: int = 1
) -> tuple[Array, Array, Array]:
    """Return this program's index, batch element and chunk. As in `col_blocks`, last rows first.

    PROGRAMS_PER_ROW neighbouring programs get the same ones.
    """
    program = (tl.num_programs(0) - 1 - tl.program_id(0)) // PROGRAMS_PER_ROW
    batch = program // chunks if BATCHED else program * 0
    return program, batch, program - batch * chunks


@device_fn
def count_tiles(chunk: Array, chunks: Array, rows: Array, T: Tiling) -> Array:
    """How many tiles a program has, if it takes every `chunks`th one from the `chunk`th on.

    From 2³¹ on jax-triton passes `rows` as unsigned, and just below that `tl.cdiv` would overflow.
    """
    last = tl.cast((rows - 1) // T.rows, tl.int32)
    return (last - chunk) // chunks + 1


@device_fn
def get_subtile(row: Array, rows: Array, i: Array, WIDTH: int, T: Tiling) -> Tile:
    """Return subtile `i` of the tile that starts at `row` and has `rows` rows in bounds."""
    return Tile(row, i * T.cols, rows, WIDTH - i * T.cols)


@device_fn
def load_subtile(array: Array, stride: Array, tile: Tile, T: Tiling) -> Array:
    """Load `tile` of `array` in the array's dtype, with zeros out of bounds."""
    pointers, in_bounds = tile_pointers(array, stride, tile, T.rows, T.cols)
    return tl.load(pointers, in_bounds, 0.0)


@device_fn
def load_vector(array: Array, batch: Array, i: Array, WIDTH: int, T: Tiling) -> Array:
    """Load subtile `i` of the weight or bias `array`, broadcast to every row of a tile."""
    return load_subtile(
        array + batch.to(tl.int64) * WIDTH, 0, get_subtile(0, T.rows, i, WIDTH, T), T
    )


@device_fn
def to_fp32(values: Array, T: Tiling) -> Array:
    """Upcast the subtile `values` to float32."""
    return upcast(values, T.align > 1)


@device_fn
def mask_columns(values: Array, tile: Tile, T: Tiling) -> Array:
    """Zero the out-of-bounds columns of `values`. It costs nothing if `tile` has none."""
    return tl.where(tl.arange(0, T.cols)[None, :] < tile.cols, values, 0.0)


@compile_time
def _reduction_shape(rows: int, cols: int, count: int) -> list[int]:
    """Return a tile's shape as (rows, warps, 2, ..., 2, count), for `count` values per element."""
    warps = max(cols // 256, 1)
    return [rows, warps, *[2] * ((cols // warps).bit_length() - 1), count]


@compile_time
def _warp_pair_shape(warps: int) -> list[int]:
    """Return the shape of a (warp, pair of warps) index that broadcasts to `_reduction_shape`."""
    levels = (warps // 2).bit_length() - 1
    return [1, warps, *[2] * levels, *[1] * (8 - levels), 1]


@device_fn
def _add_halves(values: Array, AXIS: int) -> Array:
    """Add up the axes of size 2, from AXIS back to the first after the warps."""
    if AXIS == 1:
        return values
    elif values.shape[AXIS] == 1:
        return _add_halves(values, AXIS - 1)
    else:
        return _add_halves(tl.sum(values, AXIS, keep_dims=True), AXIS - 1)


@device_fn
def _tree_sum(values: Array, COUNT: int, T: Tiling) -> Array:
    """Put the sum of each row in all of its elements: neighbours first, then pairs, and so on.

    The order of `tl.sum` follows the register layout, which changes with a pointer's alignment. A
    sum of two terms has only one result, and within a warp takes one addition or shuffle. Zeros
    change no sum, so all pairs of warps share one trip through shared memory, each in its own lane.

    Only whole tiles are reshaped. From a smaller one, Triton derives a layout that it then spreads
    to everything downstream, with a whole row in each thread.
    """
    reshaped = tl.reshape(values, _reduction_shape(T.rows, T.cols, COUNT))
    LAST: tl.constexpr = len(reshaped.shape) - 2
    WARPS: tl.constexpr = reshaped.shape[1]
    sums = _add_halves(reshaped, LAST)
    if WARPS > 2:
        index = tl.reshape(tl.arange(0, WARPS * WARPS // 2), _warp_pair_shape(WARPS))
        sums = tl.where(index // WARPS == index % (WARPS // 2), sums, 0.0)
    if WARPS > 1:
        sums = _add_halves(tl.sum(sums, 1, keep_dims=True), LAST)
    return tl.reshape(tl.broadcast_to(sums, reshaped.shape), values.shape)


@device_fn
def row_sum(values: Array, T: Tiling) -> Array:
    """The sum of each row of a tile, in every column."""
    return _tree_sum(values, 1, T)


@device_fn
def two_row_sums(first: Array, second: Array, T: Tiling) -> tuple[Array, Array]:
    """Return `row_sum` of `first` and of `second`, with one exchange between warps."""
    first, second = tl.split(_tree_sum(tl.join(first, second), 2, T))
    return first, second


@device_fn
def four_row_sums(a: Array, b: Array, c: Array, d: Array, T: Tiling) -> tuple[Array, ...]:
    """Return `row_sum` of `a`, `b`, `c` and `d`, with one exchange between warps."""
    ab, cd = tl.split(_tree_sum(tl.join(tl.join(a, b), tl.join(c, d)), 4, T))
    a, b = tl.split(ab)
    c, d = tl.split(cd)
    return a, b, c, d
