"""Broadcasting a bias over a tile's rows, and summing those rows in a fixed order.

Both go through a row block: the rows that a program's threads span when each holds one vector.
"""

from shared_kernels.base.arrays import Array
from shared_kernels.math.jit import device_fn, tl


@device_fn
def zero_tile(R: int, C: int) -> Array:
    """A tile of -0.0. Unlike 0.0, adding it changes nothing, not even the sign of a zero."""
    return tl.full((R, C), -(2**31), tl.int32).to(tl.float32, bitcast=True)


@device_fn
def repeat_rows(values: Array, R: int) -> Array:
    """Repeat `values` up to R rows. A row block's copies stay in the threads that hold it."""
    copies = tl.broadcast_to(values[None], (R // values.shape[0], values.shape[0], values.shape[1]))
    return tl.reshape(copies, (R, values.shape[1]))


@device_fn
def fold_rows(values: Array, R: int) -> Array:
    """Add the lower half of a tile to the upper half until R rows are left.

    The order of `tl.sum` follows the register layout, which changes with a pointer's alignment. A
    sum of two terms has only one result, so halving leaves the compiler nothing to choose.
    """
    if values.shape[0] == R:
        return values
    else:
        halves = tl.reshape(values, (2, values.shape[0] // 2, values.shape[1]))
        return fold_rows(tl.sum(halves, 0), R)


@device_fn
def _sum_pairwise(values: Array) -> Array:
    if values.shape[1] == 1:
        return values
    else:
        even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        return _sum_pairwise(even + odd)


@device_fn
def sum_row_block(values: Array) -> Array:
    """Sum the rows of the row block `values`, which lie in different threads, in a fixed tree.

    Transposing first takes one trip through shared memory where `fold_rows` takes one a level: 45
    instructions instead of 195 at the end of every program.
    """
    return tl.reshape(_sum_pairwise(tl.trans(values)), (1, values.shape[1]))
