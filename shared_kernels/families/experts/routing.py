"""The kernels of `route`: a stable counting sort in two launches.

Each program takes `steps` blocks of choices. The first launch counts them by expert. In the second,
a program computes from all the counts the first row of its choices of each expert, and assigns the
rows. Choices without a valid expert are counted in one more bin, which sorts them last.

    COUNT  the number of experts
    BINS   a power of two above it
    BLOCK  how many choices a program takes at a time
"""

from __future__ import annotations

from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.tiling.rows import get_chunk


@device_fn
def _load_bins(x, batch, block, length, COUNT, BLOCK):
    """Return the choice indices of `block`, and their bins: the expert in `x`, or else COUNT.

    Indices past `length` sort last of all, so they displace no other choice.
    """
    choice = block * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(x + batch.to(tl.int64) * length + choice, choice < length, 0).to(tl.int64)
    routed = (choice < length) & (expert >= 0) & (expert < COUNT)
    return choice, tl.where(routed, expert, COUNT).to(tl.int32)


@kernel("length chunks steps")
def twinact_route_count(
    x, length, chunks, steps, counts, COUNT: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr
):
    """counts[p, e] is how many of the choices of program p go to expert e."""
    program, batch, chunk = get_chunk(chunks, True)
    histogram = tl.full((BINS,), 0, tl.int32)
    for step in tl.range(0, tl.cast(steps, tl.int32)):
        _, bins = _load_bins(x, batch, chunk.to(tl.int64) * steps + step, length, COUNT, BLOCK)
        histogram += tl.histogram(bins, BINS)
    tl.store(counts + program.to(tl.int64) * BINS + tl.arange(0, BINS), histogram)


@kernel("length chunks steps capacity")
def twinact_route_assign(
    x, counts, length, chunks, steps, capacity, group_sizes, offsets, experts, places, sources,
    COUNT: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """places[i] = (choices of lower experts) + (earlier choices of the same expert).

    A choice whose row is `capacity` or more is dropped. This writes all the arrays of
    `Routes`, and loads ROWS rows of `counts` at a time.
    """
    _, batch, chunk = get_chunk(chunks, True)
    batch, e = batch.to(tl.int64), tl.arange(0, BINS)
    totals = tl.full((ROWS, BINS), 0, tl.int32)
    earlier = totals
    for first in tl.range(0, tl.cast(chunks, tl.int32), ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        partial = tl.load(counts + (batch * chunks + row) * BINS + e[None, :], row < chunks, 0)
        totals, earlier = totals + partial, earlier + tl.where(row < chunk, partial, 0)
    sizes = tl.sum(totals, 0)
    ends = tl.cumsum(sizes, 0)
    if chunk == 0:
        start, end = tl.minimum(ends - sizes, capacity), tl.minimum(ends, capacity)
        tl.store(group_sizes + batch * COUNT + e, end - start, e < COUNT)
        tl.store(offsets + batch * COUNT + e, end, e < COUNT)

    next_row, i = ends - sizes + tl.sum(earlier, 0), tl.arange(0, BLOCK)
    for step in tl.range(0, tl.cast(steps, tl.int32)):
        block = chunk.to(tl.int64) * steps + step
        choice, bins = _load_bins(x, batch, block, length, COUNT, BLOCK)
        precedes = (bins[:, None] == bins[None, :]) & (i[:, None] < i[None, :])
        row_index = tl.gather(next_row, bins, 0) + tl.sum(precedes.to(tl.int32), 0)
        next_row += tl.histogram(bins, BINS)
        valid, has_row = choice < length, row_index < capacity
        expert = tl.where(has_row & (bins < COUNT), bins, -1)
        tl.store(experts + batch * length + choice, expert, valid)
        tl.store(places + batch * length + choice, tl.where(has_row, row_index, -1), valid)
        tl.store(sources + batch * capacity + row_index, choice.to(tl.int32), valid & has_row)
