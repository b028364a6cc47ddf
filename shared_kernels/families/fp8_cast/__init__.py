"""Casting a matrix to float8 e4m3, for a matmul that sums along its rows or along its columns.

    by_row[r, c] = round(x[r, c] / row_scales[r])
    by_col[c, r] = round(x[r, c] / col_scales[c])

A scale is the least power of two that brings its row or column within ±448, so dividing by it is
exact. It is at least 2⁻¹²⁶, so that a vector of zeros can be divided by it. For a vector with a NaN
or an infinity it is infinite, which leaves no result of that vector finite. `by_col` is transposed,
because the tensor cores read 8-bit operands only along the contracted axis.

A cast is two passes: one computes both kinds of scale, and one writes either cast or both. A mesh
may split each of them anywhere, since the scale of a vector is the maximum of its shards' scales.
"""
