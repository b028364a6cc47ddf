"""Gathers and scatters for the portable path. `batch` counts the leading axes that `vmap` added."""

import math

from shared_kernels.base.arrays import Array, dtype_of, find_native_op, get_namespace


def check_row_count(rows: int) -> None:
    """Check that int32 can index `rows` rows, with room for a tile that extends past them."""
    if type(rows) is int and rows >= 2**31 - 2**16:
        raise ValueError(f"there are {rows} rows, and experts take fewer than 2**31 - 2**16")


def arange_int32(n: int, like: Array) -> Array:
    """Return 0, 1, ..., n - 1 as int32, on the device of `like`."""
    check_row_count(n)
    xp = get_namespace(like)
    return xp.cast(xp.arange(n, like), "int32")


def take_rows(array: Array, index: Array, batch: int) -> Array:
    """Return the rows of `array` at `index`. An out-of-range index is clamped."""
    count = array.shape[batch]
    return _merge_axes(array, batch + 1)[_flatten_index(index, count, batch)]


def segment_sum(count: int, index: Array, terms: Array, batch: int) -> Array:
    """`count` rows, of which row i is the sum of the rows of `terms` whose `index` is i."""
    leading = tuple(index.shape[:batch])
    flat = _merge_axes(_flatten_index(index, count, batch), index.ndim)
    flat_terms = _merge_axes(terms, index.ndim)
    sums = get_namespace(terms).segment_sum(math.prod(leading) * count, flat, flat_terms)
    return sums.reshape((*leading, count, *terms.shape[index.ndim :]))


def group_ends(sizes: Array, rows: int) -> Array:
    """Return the int32 cumulative sum of `sizes`, at most `rows`. A negative size counts as 0."""
    xp = get_namespace(sizes)
    if dtype_of(sizes) == "uint32":  # from 2^31 on it wraps, and PyTorch cannot clip it before
        sizes = xp.where((wrapped := xp.cast(sizes, "int32")) < 0, rows, wrapped)
    sizes = sizes if sizes.itemsize == 8 else xp.cast(sizes, "int32")
    return xp.cast(sizes.clip(0, rows).cumsum(-1).clip(0, rows), "int32")


def group_ids(rows: int, ends: Array, batch: int) -> Array:
    """Return the group of each of `rows` rows, given the group `ends`. Padding gets the count."""
    ids = segment_sum(rows + 1, ends, ends * 0 + 1, batch).cumsum(-1)
    return get_namespace(ends).cast(ids, "int32")[..., :rows]


def stable_argsort(values: Array) -> Array:
    """Return the indices that sort the last axis of `values`, keeping ties in order."""
    argsort = find_native_op("stable_argsort", values)
    return argsort(values) if argsort else values.argsort(stable=True)


def _merge_axes(array: Array, axes: int) -> Array:
    return array.reshape((math.prod(array.shape[:axes]), *array.shape[axes:]))


def _flatten_index(index: Array, count: int, batch: int) -> Array:
    """Clamp `index` to `count` rows, and offset it into the rows of all batch elements."""
    clip = find_native_op("clip_index", index)
    index = clip(index, count - 1) if clip else index.clip(0, count - 1)
    if not batch:
        return index
    leading = tuple(index.shape[:batch])
    starts = arange_int32(math.prod(leading), index) * count
    return index + starts.reshape(leading + (1,) * (index.ndim - batch))
