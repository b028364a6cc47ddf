"""The forward and the backward kernel.

Rows are numbered along three axes, and each array has a stride for each of them and for the batch,
so a transposed projection is read in place and a table is broadcast by a stride of 0. Upper-case
arguments are constants:

    SPEC    the call's `Options`
    HAS     which inputs are present; the others are placeholders
    OUT     which results to write; the others are placeholders
    ROW     the `RowLayout`: SUBTILES tiles of the `Tiling` T, of which the first ROTATED rotate
"""

from __future__ import annotations

from shared_kernels.families.rotary.subtiles import col_start
from shared_kernels.math.jit import device_fn, kernel, tl
from shared_kernels.math.primitives import upcast
from shared_kernels.tiling.row_blocks import sum_row_block, zero_tile
from shared_kernels.tiling.rows import count_tiles, get_chunk, row_sum, two_row_sums
from shared_kernels.tiling.tiles import Tile, as_aligned, store_tile

STRIDED = ("x", "cos", "sin", "d_y", "out")
_SCALARS = "rows chunks middle inner " + " ".join(f"{a}{i}" for a in STRIDED for i in range(4))


@device_fn
def _row_coords(batch, tile, rows, middle, inner, T):
    """Return the (batch, outer, middle, inner) coordinates of `tile`'s rows, and their row mask."""
    uint: tl.constexpr = tl.uint64 if T.int64_offsets else tl.uint32
    row = tile.to(uint) * T.rows + tl.arange(0, T.rows)[:, None].to(uint)
    major = row // tl.cast(inner, uint)
    outer = major // tl.cast(middle, uint)
    pos = batch, outer, major - outer * tl.cast(middle, uint), row - major * tl.cast(inner, uint)
    return pos, row < tl.cast(rows, uint)


@device_fn
def _row_ptrs(array, pos, strides, T):
    """Return pointers to the rows of `array` at the coordinates `pos`, given its `strides`."""
    for i in tl.static_range(4):
        array += pos[i].to(tl.int64) * as_aligned(strides[i], T).to(tl.int64)
    return array


@device_fn
def _load_row(starts, is_row, ROW, COUNT, T):
    """Load the first COUNT subtiles of the rows at `starts` as float32, zero-padded."""
    cols, subtiles = tl.arange(0, T.cols)[None, :], ()
    for i in tl.static_range(COUNT):
        in_bounds = is_row & (cols < col_start(ROW, i + 1) - col_start(ROW, i))
        values = tl.load(starts + col_start(ROW, i) + cols, in_bounds, 0.0)
        subtiles += (upcast(values, T.align > 1),)
    return subtiles


@device_fn
def _store_row(starts, is_row, values, i, ROW, T):
    cols = tl.arange(0, T.cols)[None, :]
    in_bounds = is_row & (cols < col_start(ROW, i + 1) - col_start(ROW, i))
    tl.store(starts + col_start(ROW, i) + cols, values.to(starts.dtype.element_ty), in_bounds)


@device_fn
def _load_weights(weight, batch, SPEC, HAS, ROW, SUBTILES, T):
    """Return the subtiles of `weight` + offset, repeated in each row of a tile.

    Without a weight they are ones, which compile to nothing.
    """
    gains = ()
    if HAS.weight:
        zeros = tl.full((T.rows, 1), 0, tl.int32)
        subtiles = _load_row(
            weight + batch.to(tl.int64) * ROW.width + zeros, zeros == 0, ROW, SUBTILES, T
        )
    for i in tl.static_range(SUBTILES):
        gain = subtiles[i] if HAS.weight else tl.full((T.rows, T.cols), 1.0, tl.float32)
        gains += (gain if SPEC.weight_offset == 0 else gain + SPEC.weight_offset,)
    return gains


@device_fn
def _rotate_pairs(subtiles, i, SPEC):
    """Return subtile `i` of `subtiles` after each pair (a, b) has become (-b, a)."""
    if SPEC.interleaved:
        shape: tl.constexpr = subtiles[i].shape
        a, b = tl.split(tl.reshape(subtiles[i], (shape[0], shape[1] // 2, 2)))
        return tl.reshape(tl.join(b * -1.0, a), shape)
    elif i == 0:
        return subtiles[1] * -1.0
    else:
        return subtiles[0]


@kernel(_SCALARS)
def twinact_rope_forward(
    x, weight, cos, sin,
    rows, chunks, middle, inner,
    x0, x1, x2, x3, cos0, cos1, cos2, cos3, sin0, sin1, sin2, sin3, out0, out1, out2, out3,
    y,
    SPEC: tl.constexpr, HAS: tl.constexpr,
    ROW: tl.constexpr, SUBTILES: tl.constexpr, ROTATED: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """y = u · cos + rotate_pairs(u) · sin, where u is x or its norm. One tile per program."""
    _, batch, tile = get_chunk(chunks, HAS.batch)
    pos, is_row = _row_coords(batch, tile, rows, middle, inner, T)
    values = _load_row(_row_ptrs(x, pos, (x0, x1, x2, x3), T), is_row, ROW, SUBTILES, T)
    cosines = _load_row(_row_ptrs(cos, pos, (cos0, cos1, cos2, cos3), T), is_row, ROW, ROTATED, T)
    sines = _load_row(_row_ptrs(sin, pos, (sin0, sin1, sin2, sin3), T), is_row, ROW, ROTATED, T)

    if SPEC.normed:
        gains = _load_weights(weight, batch, SPEC, HAS, ROW, SUBTILES, T)
        squares = zero_tile(T.rows, T.cols)
        for i in tl.static_range(SUBTILES):
            squares = tl.fma(values[i], values[i], squares)
        scale = tl.rsqrt(row_sum(squares, T) * (1 / ROW.width) + SPEC.eps)
        normed = ()
        for i in tl.static_range(SUBTILES):
            normed += (values[i] * scale * gains[i],)
        values = normed

    starts = _row_ptrs(y, pos, (out0, out1, out2, out3), T)
    for i in tl.static_range(SUBTILES):
        value = values[i]
        if i < ROTATED:
            value = tl.fma(value, cosines[i], _rotate_pairs(values, i, SPEC) * sines[i])
        _store_row(starts, is_row, value, i, ROW, T)


@kernel(_SCALARS)
def twinact_rope_backward(
    x, weight, cos, sin, d_y,
    rows, chunks, middle, inner,
    x0, x1, x2, x3, cos0, cos1, cos2, cos3, sin0, sin1, sin2, sin3,
    d_y0, d_y1, d_y2, d_y3, out0, out1, out2, out3,
    d_x, partial_sums,
    SPEC: tl.constexpr, HAS: tl.constexpr, OUT: tl.constexpr,
    ROW: tl.constexpr, SUBTILES: tl.constexpr, ROTATED: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """d_u = d_y · cos - rotate_pairs(d_y · sin), and then back through the norm.

    A program takes every `chunks`th tile, and writes one row of partial sums for the weight.
    """
    sum_index, batch, chunk = get_chunk(chunks, HAS.batch)
    gains, sums = _load_weights(weight, batch, SPEC, HAS, ROW, SUBTILES, T), ()
    for _ in tl.static_range(SUBTILES):
        sums += (zero_tile(T.rows, T.cols),)

    count = count_tiles(chunk, chunks, rows, T)
    for step in tl.range(0, tl.cast(count, tl.int32), num_stages=T.stages):
        pos, is_row = _row_coords(
            batch, (count - 1 - step) * chunks + chunk, rows, middle, inner, T
        )
        d_ys = _load_row(_row_ptrs(d_y, pos, (d_y0, d_y1, d_y2, d_y3), T), is_row, ROW, SUBTILES, T)
        if SPEC.normed:
            values = _load_row(_row_ptrs(x, pos, (x0, x1, x2, x3), T), is_row, ROW, SUBTILES, T)
        cosines = _load_row(
            _row_ptrs(cos, pos, (cos0, cos1, cos2, cos3), T), is_row, ROW, ROTATED, T
        )
        sines = _load_row(_row_ptrs(sin, pos, (sin0, sin1, sin2, sin3), T), is_row, ROW, ROTATED, T)

        d_y_sin, grads = (), ()
        for i in tl.static_range(ROTATED):
            d_y_sin += (d_ys[i] * sines[i] * -1.0,)
        for i in tl.static_range(SUBTILES):
            grad = d_ys[i]
            if i < ROTATED:
                grad = tl.fma(grad, cosines[i], _rotate_pairs(d_y_sin, i, SPEC))
            grads += (grad,)

        if SPEC.normed:
            squares, sum_dy_x = zero_tile(T.rows, T.cols), zero_tile(T.rows, T.cols)
            for i in tl.static_range(SUBTILES):
                squares = tl.fma(values[i], values[i], squares)
                sum_dy_x = tl.fma(grads[i] * gains[i], values[i], sum_dy_x)
            squares, sum_dy_x = two_row_sums(squares, sum_dy_x, T)
            # A row past the end is all zeros, and with an eps of 0 would put NaN into the sums.
            scale = tl.where(is_row, tl.rsqrt(squares * (1 / ROW.width) + SPEC.eps), 0.0)
            projection = sum_dy_x * (-1 / ROW.width) * scale
            d_xs, new_sums = (), ()
            for i in tl.static_range(SUBTILES):
                x_hat = values[i] * scale
                new_sums += (tl.fma(grads[i], x_hat, sums[i]),)
                d_xs += (tl.fma(x_hat, projection, grads[i] * gains[i]) * scale,)
            grads, sums = d_xs, new_sums

        if OUT.d_x:
            starts = _row_ptrs(d_x, pos, (out0, out1, out2, out3), T)
            for i in tl.static_range(SUBTILES):
                _store_row(starts, is_row, grads[i], i, ROW, T)

    if OUT.d_weight:
        for i in tl.static_range(SUBTILES):
            dest = Tile(sum_index, col_start(ROW, i), 1, col_start(ROW, i + 1) - col_start(ROW, i))
            store_tile(partial_sums, ROW.width, dest, sum_row_block(sums[i]), True)
