"""The kernels. Upper-case arguments are constants:

    P   the `MatmulSpec`. Its widths are constants, which tells the compiler how rows are aligned
    G   the `GroupSpec`
    T   the `Tiles`

The grid's first axis runs over tiles, and the others over the batch elements of `vmap`. Sizes and
sources are never trusted: groups end at the last row, and sources at the last token.
"""

from __future__ import annotations

from shared_kernels.math.jit import compile_time, device_fn, kernel, tl
from shared_kernels.tiling.col_blocks import grid_row
from shared_kernels.tiling.groups import group_ends


@compile_time
def _is_divisible(tile: int, size: int) -> bool:
    """Whether `size` is a whole number of tiles, and so needs no mask."""
    return size % tile == 0


@device_fn
def _swizzle_tile(tile, row_tiles, col_tiles, ROW_BLOCK):
    """Return the (row, column) of the linear index `tile`, column-major within ROW_BLOCK rows.

    The programs that run together then cover a block, and share their operands in L2.
    """
    first_row, rest = tile // (ROW_BLOCK * col_tiles) * ROW_BLOCK, tile % (ROW_BLOCK * col_tiles)
    height = tl.minimum(row_tiles - first_row, ROW_BLOCK)
    return first_row + rest % height, rest // height


@device_fn
def _split_index(index, SIZE, PARTS):
    """Return which of up to two PARTS of SIZE has `index`, and the index within that part."""
    part = tl.cast(index >= SIZE, tl.int32) if PARTS > 1 else 0
    return part, index - part * SIZE


@device_fn
def _load_masked(pointers, mask, IS_FULL):
    """Load `pointers`, with zeros where `mask` is false. IS_FULL says that it is all true."""
    return tl.load(pointers) if IS_FULL else tl.load(pointers, mask, 0.0)


@device_fn
def _load_rows(matrix, row, mask, col, WIDTH, STRIDE):
    """Load `matrix[row, col]`, with zeros where `mask` is false or `col` is WIDTH or more."""
    if not _is_divisible(col.numel, WIDTH):
        mask &= col < WIDTH
    return tl.load(matrix + col + row.to(tl.int64) * STRIDE, mask, 0.0)


@device_fn
def _store_rows(matrix, row, end, col, values, WIDTH, STRIDE):
    """Store `values` at `matrix[row, col]` in its dtype, for the rows before `end`."""
    mask = row < end
    if not _is_divisible(values.shape[1], WIDTH):
        mask &= col < WIDTH
    tl.store(matrix + row.to(tl.int64) * STRIDE + col, values.to(matrix.dtype.element_ty), mask)


@device_fn
def _to_tf32(x):
    """Round `x` to 10 fraction bits. The tensor cores would truncate, which shrinks the sums."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@device_fn
def _add_dot(total, a, b, P):
    """total + a · b in float32."""
    if P.tf32:
        return tl.dot(_to_tf32(a), _to_tf32(b), total, "tf32")
    else:
        return tl.dot(a, b, total, "ieee")


@device_fn
def _token_index(source, tokens, P):
    return tl.minimum(source.to(tl.uint32) // P.choices, tl.cast(tokens - 1, tl.uint32))


@kernel("batches rows entries")
def twinact_schedule_tiles(
    group_sizes, batches, rows, entries, schedule, G: tl.constexpr, T: tl.constexpr
):
    """Split each group into tiles of T.rows rows, of which its last may be short.

    Entry 0 of `schedule` has the number of tiles and of rows in them. Entry 1 + t has the group of
    tile t, its first row, and the row at which that group ends.
    """
    batch, tile = grid_row(), tl.program_id(0)
    if batch >= batches:
        return
    g, ends = tl.arange(0, G.bins), group_ends(group_sizes, batch, rows, G)
    starts = tl.where(g > 0, tl.gather(ends, tl.maximum(g - 1, 0), 0), 0)
    counts = tl.cdiv(ends - starts, T.rows)
    is_before = tl.cumsum(counts, 0) <= tile
    group, tiles_before = tl.sum(is_before.to(tl.int32)), tl.sum(tl.where(is_before, counts, 0))

    header = schedule + batch.to(tl.int64) * entries * 3
    entry = header + 3 * (1 + tile)
    tl.store(entry, group)
    tl.store(entry + 1, tl.max(tl.where(is_before, ends, 0)) + (tile - tiles_before) * T.rows)
    tl.store(entry + 2, tl.max(tl.where(g <= group, ends, 0)))
    if tile == 0:
        tl.store(header, tl.sum(counts))
        tl.store(header + 1, tl.max(ends))


@kernel("batches tokens rows entries")
def twinact_grouped_matmul(
    x, gates, matrices, sources, schedule, batches, tokens, rows, entries, y,
    P: tl.constexpr, G: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """y[r] = x[r] · matrices[g] for the rows r of group g, and 0 past the last group.

    With P.choices, row r of `x` is that of the token sources[r] // P.choices. With two parts along
    an axis, `gates` is the first and `matrices` the second. No tile spans both.
    """
    batch = grid_row().to(tl.int64)
    if batch >= batches:
        return
    x_stride: tl.constexpr = P.inner_parts * P.inner
    y_stride: tl.constexpr = P.col_parts * P.cols
    x += batch * tokens * x_stride
    y += batch * rows * y_stride
    schedule += batch * entries * 3
    part_tiles: tl.constexpr = (P.cols + T.cols - 1) // T.cols
    padded: tl.constexpr = (P.inner + T.depth - 1) // T.depth * T.depth
    col_tiles: tl.constexpr = P.col_parts * part_tiles
    inner_stride: tl.constexpr = 1 if P.transposed else P.cols
    col_stride: tl.constexpr = P.inner if P.transposed else 1
    even_k: tl.constexpr = _is_divisible(T.depth, P.inner)
    i, j = tl.arange(0, T.rows)[:, None], tl.arange(0, T.cols)[None, :]
    k = tl.arange(0, T.depth).to(tl.int64)

    row_tiles, programs = tl.load(schedule), tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), row_tiles * col_tiles, programs, flatten=T.persistent):
        tile_row, tile_col = _swizzle_tile(tile, row_tiles, col_tiles, T.row_block)
        col_part, tile_col = _split_index(tile_col, part_tiles, P.col_parts)
        entry = schedule + 3 * (1 + tile_row)
        group, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        # Rows and columns past the end repeat others. That needs no mask, and they are not stored.
        row, col = tl.minimum(first + i, end - 1), (tile_col.to(tl.int64) * T.cols + j) % P.cols
        if P.choices:
            row = _token_index(tl.load(sources + batch * rows + row), tokens, P)
        left = x + row.to(tl.int64) * x_stride + k[None, :]
        offsets = (batch * G.size + group) * P.inner * P.cols
        offsets += k[:, None] * inner_stride + col * col_stride
        second = matrices + offsets
        right = second
        if P.inner_parts * P.col_parts > 1:
            right = tl.where(col_part == 0, gates, matrices) + offsets

        total = tl.full((T.rows, T.cols), 0.0, tl.float32)
        for offset in tl.range(0, P.inner_parts * padded, T.depth, num_stages=T.stages):
            k_mask = k < P.inner - _split_index(offset, padded, P.inner_parts)[1]
            a = _load_masked(left, k_mask[None, :], even_k)
            b = _load_masked(right, k_mask[:, None], even_k)
            total = _add_dot(total, a, b, P)
            left, right = left + T.depth, right + T.depth * inner_stride
            if P.inner_parts > 1:
                ends_part = offset + T.depth == padded
                left += tl.where(ends_part, P.inner - padded, 0)
                right = tl.where(ends_part, second, right)
        # Not `col`: what crosses a flattened loop loses its alignment, and the stores their width.
        _store_rows(
            y + col_part * P.cols, first + i, end, tile_col * T.cols + j, total, P.cols, y_stride
        )

    # These tiles span both parts. `col_tiles` may be one more, and `_store_rows` may have no mask.
    y_tiles: tl.constexpr = (y_stride + T.cols - 1) // T.cols
    padding = tl.load(schedule + 1)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows - padding, T.rows) * y_tiles, programs):
        row, col = padding + tile // y_tiles * T.rows + i, tile % y_tiles * T.cols + j
        _store_rows(
            y, row, rows, col, tl.full((T.rows, T.cols), 0.0, tl.float32), y_stride, y_stride
        )


@kernel("batches tokens rows")
def twinact_grouped_wgrad(
    x, d_y, sources, group_sizes, batches, tokens, rows, d_matrices,
    P: tl.constexpr, PART: tl.constexpr, G: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """d_matrices[g] = Σ x[r]ᵀ · d_y[r] over the rows r of group g, or its transpose.

    It reads part PART of the columns of `d_y`. The programs are shared equally among the groups.
    Each tile adds the rows in their order.
    """
    batch = grid_row().to(tl.int64)
    if batch >= batches:
        return
    height: tl.constexpr = P.cols if P.transposed else P.inner
    width: tl.constexpr = P.inner if P.transposed else P.cols
    row_tiles: tl.constexpr = (height + T.rows - 1) // T.rows
    col_tiles: tl.constexpr = (width + T.cols - 1) // T.cols
    programs = tl.num_programs(0) // G.size
    group, program = tl.program_id(0) // programs, tl.program_id(0) % programs
    g, ends = tl.arange(0, G.bins), group_ends(group_sizes, batch, rows, G)
    first, end = tl.max(tl.where(g < group, ends, 0)), tl.max(tl.where(g <= group, ends, 0))
    x += batch * tokens * P.inner
    d_y_stride: tl.constexpr = P.col_parts * P.cols
    d_y += batch * rows * d_y_stride + PART * P.cols
    d_matrices += (batch * G.size + group) * height * width

    # The left operand is read transposed, with the rows that are summed over along its second axis.
    i, j = tl.arange(0, T.rows)[:, None], tl.arange(0, T.cols)[None, :]
    k_left, k_right = tl.arange(0, T.depth)[None, :], tl.arange(0, T.depth)[:, None]
    x_k, d_y_k = (k_right, k_left) if P.transposed else (k_left, k_right)
    if P.choices:
        sources += batch * rows
        source = tl.load(sources + first + x_k, first + x_k < end, 0)

    for tile in tl.range(program, row_tiles * col_tiles, programs, flatten=T.persistent):
        tile_row, tile_col = _swizzle_tile(tile, row_tiles, col_tiles, T.row_block)
        total = tl.full((T.rows, T.cols), 0.0, tl.float32)
        for start in tl.range(first, end, T.depth, num_stages=T.stages):
            row, col = tile_row * T.rows + i, tile_col * T.cols + j
            x_col, d_y_col = (col, row) if P.transposed else (row, col)
            # Both operands are masked, or a NaN in the next group would enter as 0 × NaN.
            base, count = tl.cast(start, tl.int64), end - start
            if P.choices:
                a = _load_rows(
                    x, _token_index(source, tokens, P), x_k < count, x_col, P.inner, P.inner
                )
                # The sources are read a step ahead, so that no load waits for its address.
                next_row = tl.where(count > T.depth, start + T.depth, first)
                source = tl.load(sources + next_row + x_k, x_k < end - next_row, 0)
            else:
                a = _load_rows(x + base * P.inner, x_k, x_k < count, x_col, P.inner, P.inner)
            b = _load_rows(
                d_y + base * d_y_stride, d_y_k, d_y_k < count, d_y_col, P.cols, d_y_stride
            )
            total = _add_dot(total, b, a, P) if P.transposed else _add_dot(total, a, b, P)
        _store_rows(
            d_matrices, tile_row * T.rows + i, height, tile_col * T.cols + j, total, width, width
        )
