"""The fp8 recipe in float64, from its definition: no bit tricks, and a table of e4m3's values."""

import numpy as np

_CODES = np.arange(127)
_VALUES = np.where(_CODES < 8, _CODES * 2.0**-9, (8 + _CODES % 8) * 2.0 ** (_CODES // 8 - 10.0))
_POWERS = 2.0 ** np.arange(-126, 128)


def compute_scales(vectors):
    """For each row, the smallest normal power of two that scales it to within ±448."""
    row_max = np.abs(vectors.astype(np.float64)).max(-1, initial=0)
    return _POWERS[np.searchsorted(448 * _POWERS, row_max)]


def cast(vectors):
    """The nearest e4m3 value to each scaled element; a tie rounds to the even code."""
    scaled = vectors.astype(np.float64) / compute_scales(vectors)[:, None]
    magnitude = np.abs(scaled)
    above = np.searchsorted(_VALUES, magnitude)
    below = np.maximum(above - 1, 0)
    up, down = _VALUES[above] - magnitude, magnitude - _VALUES[below]
    takes_above = (up < down) | ((up == down) & (above % 2 == 0))
    return np.copysign(_VALUES[np.where(takes_above, above, below)], scaled)


def matmul(a, b):
    """`a @ b.T` of the cast rows, and the same sum of the terms' magnitudes."""
    a, b = (cast(vectors) * compute_scales(vectors)[:, None] for vectors in (a, b))
    return a @ b.T, np.abs(a) @ np.abs(b).T


def compute_linear_matmuls(x, weight, d_y):
    """The matmuls for y, d_x and d_weight, for a 2-D `x` and a `weight` in PyTorch's layout."""
    return matmul(x, weight), matmul(d_y, weight.T), matmul(d_y.T, x.T)
