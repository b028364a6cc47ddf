"""Rotary embedding in float64, written from its definition."""

import numpy as np

from tests.support.norm_reference import f64


def _make_rotation_matrix(rotary_dim, pairs):
    """The matrix that takes each pair (a, b) of a row to (-b, a)."""
    matrix = np.zeros((rotary_dim, rotary_dim))
    for i in range(rotary_dim // 2):
        a, b = (i, i + rotary_dim // 2) if pairs == "halves" else (2 * i, 2 * i + 1)
        matrix[b, a], matrix[a, b] = -1, 1
    return matrix


def _sum_to(array, shape):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def rope(x, cos, sin, dy, pairs):
    """y, and the gradients of x, cos and sin."""
    x, cos, sin, dy = map(f64, (x, cos, sin, dy))
    rotary_dim = cos.shape[-1]
    rotation = _make_rotation_matrix(rotary_dim, pairs)
    x_rotary, dy_rotary = x[..., :rotary_dim], dy[..., :rotary_dim]
    y, dx = x.copy(), dy.copy()
    y[..., :rotary_dim] = x_rotary * cos + x_rotary @ rotation * sin
    dx[..., :rotary_dim] = dy_rotary * cos + (dy_rotary * sin) @ rotation.T
    d_cos, d_sin = dy_rotary * x_rotary, x_rotary @ rotation * dy_rotary
    return y, dx, _sum_to(d_cos, cos.shape), _sum_to(d_sin, sin.shape)
