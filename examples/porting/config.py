"""The decoder that both frameworks build."""

from __future__ import annotations

import numpy as np

VOCABULARY = 64
WIDTH = 64
HIDDEN = 128
HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
LAYERS = 2
DROPOUT = 0.1
EPS = 1e-6


def tables(length: int) -> tuple[np.ndarray, np.ndarray]:
    """`cos` and `sin`, of shape `(length, 1, HEAD_WIDTH)`. From NumPy, both sides get one value."""
    frequencies = 1e4 ** -np.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False)
    angles = np.arange(length)[:, None, None] * np.tile(frequencies, 2)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
