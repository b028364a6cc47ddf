"""Dropout mask format 1, specified in docs/numerics.md.

Stored keys must reproduce their masks in every release, so no result in this file may change.
"""

import math
import struct
from collections.abc import Callable, Sequence

from shared_kernels.base.arrays import Array, get_namespace
from shared_kernels.base.family import Call, Shape
from shared_kernels.math.jit import device_fn
from shared_kernels.math.primitives import multiply_wide, select

GROUP_SIZE = 8
"""One Philox call yields the 16-bit draws of this many neighbouring columns."""


def keep_threshold(p: float) -> int:
    """Return the smallest 16-bit draw that is kept at the dropout probability `p`."""
    return math.floor(p * 65536 + 0.5)


def keep_scale(p: float) -> float:
    """Return 1 / (1 - p) rounded to float32, or 1 at p = 1, where no element is kept."""
    return float(struct.unpack("f", struct.pack("f", 1 / (1 - p)))[0]) if p < 1 else 1.0


@device_fn
def philox(
    c0: Array, c1: Array, c2: Array, c3: Array, k0: Array, k1: Array, rounds: int
) -> tuple[Array, Array, Array, Array]:
    """Philox4x32 (Salmon et al., 2011) on counter words `c` and key words `k`.

    The words broadcast against each other, so the first rounds cost a row or a column, not a tile.
    """
    if rounds > 0:
        high0, low0 = multiply_wide(c0, 0xD2511F53)
        high2, low2 = multiply_wide(c2, 0xCD9E8D57)
        # The key steps by 0x9E3779B9 and 0xBB67AE85, negated here to fit a signed word.
        next0, next1 = k0 - 0x61C88647, k1 - 0x4498517B
        c0, c1, c2, c3 = philox(
            high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0, next0, next1, rounds - 1
        )
    return c0, c1, c2, c3


@device_fn
def group_words(
    key: Sequence[Array], row: Array, group: Array
) -> tuple[Array, Array, Array, Array]:
    """The four words that hold the draws of columns 8·group to 8·group + 7."""
    return philox(group, row, key[2], key[3], key[0], key[1], 10)


@device_fn
def column_draws(key: Sequence[Array], row: Array, col: Array) -> Array:
    """Return the 16-bit draws at `row` and any `col`. One Philox call each: 8 times the work."""
    # The mask undoes the sign extension of frameworks that hold words as int32.
    w0, w1, w2, w3 = group_words(key, row, (col >> 3) & 0x1FFFFFFF)
    word = select((col & 4) == 0, select((col & 2) == 0, w0, w1), select((col & 2) == 0, w2, w3))
    return (word >> ((col & 1) * 16)) & 0xFFFF


def check_row_count(rows: int) -> None:
    """Check that a 32-bit counter can index `rows` rows. A symbolic count is left unconstrained."""
    if type(rows) is int and rows >= 2**32:
        raise ValueError(f"x has {rows} rows; dropout needs fewer than 2**32")


def _shared_axes(call: Call, rank: int) -> tuple[int, ...]:
    """Return `call.broadcast_dims` as non-negative axes of a mask of `rank`, `vmap`'s included."""
    return tuple(call.batch_dims + axis % (rank - call.batch_dims) for axis in call.broadcast_dims)


def shares_columns(call: Call, rank: int) -> bool:
    """Whether `call.broadcast_dims` has the last of `rank` axes, so that a row shares one draw."""
    return rank - 1 in _shared_axes(call, rank)


def row_positions(call: Call, shape: Shape, like: Array) -> Array:
    """The mask row of every row of an array of `shape`, with the shape of its leading axes.

    Rows repeat along `broadcast_dims` and along the axes that `vmap` has added.
    """
    xp, shared = get_namespace(like), (*range(call.batch_dims), *_shared_axes(call, len(shape)))
    sizes = [1 if axis in shared else size for axis, size in enumerate(shape[:-1])]
    check_row_count(math.prod(sizes))
    return xp.broadcast_to(xp.arange(math.prod(sizes), like).reshape(sizes), shape[:-1])


def compare_draws(words: Sequence[Array], threshold: int) -> Array:
    """Return `draw >= threshold` for the eight 16-bit draws in four `words`, on a new last axis."""
    xp = get_namespace(words[0])
    draws = [half & 0xFFFF for word in words for half in (word, word >> 16)]
    bits: Array = sum([xp.cast(draw >= threshold, "int32") * 2**i for i, draw in enumerate(draws)])
    # The remainder changes nothing, but XLA will not repeat it. Otherwise it would fuse Philox into
    # whatever reads the mask, and run it for each element instead of each group.
    bits = bits % (bits + 1)
    # A power, since PyTorch cannot export a shift by an array to ONNX.
    bit_values = 2 ** xp.cast(xp.arange(GROUP_SIZE, bits), "int32")
    return (bits[..., None] & bit_values[(None,) * bits.ndim]) != 0


def keep_mask(
    key: Array,
    rows: Array,
    cols: Array | None,
    width: int,
    p: float,
    compare: Callable[[Sequence[Array], int], Array] = compare_draws,
) -> Array:
    """Return the dropout keep mask, of shape `(*rows.shape, width)`, in array operations.

    `key` holds its words on the last axis, and `cols` the mask index of each column, or is None
    for 0, 1, 2 and so on. Their other axes, if any, are the leading axes of `rows`.
    """
    xp = get_namespace(key)
    batch = tuple(key.shape[:-1])
    batch_shape = batch + (1,) * (rows.ndim - len(batch))
    words = [key[..., i].reshape((*batch_shape, 1)) for i in range(key.shape[-1])]
    words += [words[0] & 0] * (4 - len(words))
    if cols is not None:
        cols = cols.reshape((*batch_shape, cols.shape[-1]))
        return column_draws(words, rows[..., None], cols) >= keep_threshold(p)
    groups = -(-width // GROUP_SIZE)
    draws = group_words(words, rows[..., None], xp.arange(groups, key)[(None,) * rows.ndim])
    keep = compare(draws, keep_threshold(p))
    return keep.reshape((*rows.shape, groups * GROUP_SIZE))[..., :width]
