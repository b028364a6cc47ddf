"""The dropout mask of a tile, inside the kernels."""

from shared_kernels.base.arrays import Array
from shared_kernels.execution.launch import MaskSpec
from shared_kernels.math.jit import device_fn, tl
from shared_kernels.random.dropout import column_draws, group_words
from shared_kernels.tiling.heuristics import Tiling
from shared_kernels.tiling.tiles import Tile


@device_fn
def load_key(
    key: Array, w0: Array, w1: Array, w2: Array, w3: Array, batch: Array, MASK: MaskSpec
) -> tuple[Array, Array, Array, Array]:
    """Return the four key words, loaded from `key` or, where it has none, `w0` to `w3`.

    A key on the host comes with a null pointer and not with a kernel of its own. A CUDA graph then
    runs the kernels that its warm-up has loaded; compiling during a capture can invalidate it.
    """
    in_memory = key.to(tl.int64) != 0
    key += batch.to(tl.int64) * MASK.words
    w0, w1 = tl.load(key, in_memory, w0), tl.load(key + 1, in_memory, w1)
    if MASK.words == 4:
        w2, w3 = tl.load(key + 2), tl.load(key + 3)
    w0, w1 = tl.cast(w0, tl.uint32), tl.cast(w1, tl.uint32)
    return w0, w1, tl.cast(w2, tl.uint32), tl.cast(w3, tl.uint32)


@device_fn
def _unaligned_words(
    key: Array, row: Array, group: Array, offset: Array
) -> tuple[Array, Array, Array, Array]:
    """Like `group_words`, for the eight columns that start `offset` columns into `group`.

    Three rounds of shifts by `n` bits move the draws of two groups by 4, 2 and 1 columns.
    """
    w0, w1, w2, w3 = group_words(key, row, group)
    w4, w5, w6, w7 = group_words(key, row, group + 1)
    n = (offset & 4) * 8
    w0, w1, w2 = _funnel(w0, w2, n), _funnel(w1, w3, n), _funnel(w2, w4, n)
    w3, w4, w5 = _funnel(w3, w5, n), _funnel(w4, w6, n), _funnel(w5, w7, n)
    n = (offset & 2) * 16
    w0, w1, w2 = _funnel(w0, w1, n), _funnel(w1, w2, n), _funnel(w2, w3, n)
    w3, w4 = _funnel(w3, w4, n), _funnel(w4, w5, n)
    n = (offset & 1) * 16
    return _funnel(w0, w1, n), _funnel(w1, w2, n), _funnel(w2, w3, n), _funnel(w3, w4, n)


@device_fn
def _funnel(low: Array, high: Array, bits: Array) -> Array:
    """Funnel shift: the low word of `high:low >> bits`, for 0, 16 or 32. It needs no predicate."""
    return ((high.to(tl.uint64) << 32 | low) >> bits.to(tl.uint64)).to(tl.uint32)


@device_fn
def _high_draws(key: Array, row: Array, col: Array, MASK: MaskSpec, C: int) -> Array:
    """Return words with the draw in their high half, for `row` (R × 1) and C columns from `col`.

    The low half cannot change a comparison with the threshold, so it is not cleared.
    """
    if MASK.columns == "shared":
        return column_draws(key, row, row * 0) << 16
    else:
        groups = (col >> 3).to(tl.uint32) + tl.arange(0, C // 8)[None, :].to(tl.uint32)
        if MASK.columns == "grouped":
            w0, w1, w2, w3 = group_words(key, row, groups)
        else:
            w0, w1, w2, w3 = _unaligned_words(key, row, groups, col & 7)
        # Each join adds a last axis, so the eight draws of a group stay in one thread.
        words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
        return tl.reshape(tl.join(words << 16, words), (row.shape[0], C))


@device_fn
def tile_mask(
    key: Array, threshold: Array, row_ids: Array, col_ids: Array, row: Array, tile: Tile,
    MASK: MaskSpec, T: Tiling,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Return `zero_unless`'s `draw`, `threshold` and `enabled` for `tile`, masking excess rows.

    `row` is the tile's first row within its batch element.
    """
    r = tl.arange(0, T.rows)[:, None]
    if MASK.row_ids:
        ids = tl.load(row_ids + tile.row + r * T.skew, r < tile.rows).to(tl.uint32)
    else:
        ids = row.to(tl.uint32) + r.to(tl.uint32) * T.skew
    col = tile.col + tl.zeros((), tl.int32)  # it may be a constant
    if MASK.col_ids:
        col = col + tl.load(col_ids).to(tl.uint32).to(tl.int64)
    # A threshold of 65536 does not survive the shift, so it is handled as a tile with no rows.
    in_bounds = r < tl.where(threshold < 65536, tile.rows, 0)
    return _high_draws(key, ids, col, MASK, T.cols), threshold << 16, in_bounds.to(tl.int32)
