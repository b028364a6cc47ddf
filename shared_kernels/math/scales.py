"""Applying the scales of an fp8 matmul's operands to its result."""

from shared_kernels.base.arrays import Array, get_namespace


def apply_scales(y: Array, row_scales: Array, column_scales: Array) -> Array:
    """`y * row_scales * column_scales`, which overflows only if the exact result does.

    Each element is multiplied by the smaller of its two scales first.
    """
    xp, is_row_smaller = get_namespace(y), row_scales < column_scales
    y = y * xp.where(is_row_smaller, row_scales, column_scales)
    return y * xp.where(is_row_smaller, column_scales, row_scales)
