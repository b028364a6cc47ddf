"""Loads and stores of gate and up, for each memory layout."""

from typing import NamedTuple

from shared_kernels.base.arrays import Array
from shared_kernels.families.act.options import Options
from shared_kernels.math.jit import device_fn, tl
from shared_kernels.tiling.col_blocks import ColBlock
from shared_kernels.tiling.heuristics import Tiling
from shared_kernels.tiling.row_blocks import repeat_rows, zero_tile
from shared_kernels.tiling.tiles import Tile, load_tile, store_tile


class Inputs(NamedTuple):
    """Which inputs a kernel has, and whether they have several batch elements."""

    x: bool
    bias: bool
    up_bias: bool
    residual: bool
    batch: bool


@device_fn
def _load_packed(
    array: Array, stride: Array, width: Array, tile: Tile, R: int, SPEC: Options, T: Tiling
) -> tuple[Array, Array]:
    """Return the (gate, up) tiles of R rows from `array`, whose rows pack 2·`width` elements."""
    C: tl.constexpr = T.cols
    if SPEC.layout == "interleaved":
        pair = load_tile(
            array, stride, Tile(tile.row, 2 * tile.col, tile.rows, 2 * tile.cols), R, 2 * C, T
        )
        gate, up = tl.split(tl.reshape(pair, (R, C, 2)))
    else:
        gate = load_tile(array, stride, tile, R, C, T)
        up = load_tile(array + width, stride, tile, R, C, T)
        if SPEC.layout == "gate_last":
            gate, up = up, gate
    return gate, up


@device_fn
def _store_packed(
    array: Array, width: Array, tile: Tile, gate: Array, up: Array, SPEC: Options, KEEP: bool
) -> None:
    """Store `gate` and `up` at `tile` of `array`, whose contiguous rows pack 2·`width` elements."""
    if SPEC.layout == "interleaved":
        pair = tl.reshape(tl.join(gate, up), (gate.shape[0], 2 * gate.shape[1]))
        store_tile(
            array, 2 * width, Tile(tile.row, 2 * tile.col, tile.rows, 2 * tile.cols), pair, KEEP
        )
    else:
        if SPEC.layout == "gate_last":
            gate, up = up, gate
        store_tile(array, 2 * width, tile, gate, KEEP)
        store_tile(array + width, 2 * width, tile, up, KEEP)


@device_fn
def load_gate_up(
    x: Array, up: Array, x_stride: Array, up_stride: Array, width: Array, tile: Tile, SPEC: Options,
    T: Tiling,
) -> tuple[Array, Array]:  # fmt: skip
    """Return the (gate, up) tiles at `tile`. Without gating, up repeats gate and is never used."""
    if SPEC.layout is None:
        gate = load_tile(x, x_stride, tile, T.rows, T.cols, T)
        return gate, gate
    elif SPEC.layout == "pair":
        return load_tile(x, x_stride, tile, T.rows, T.cols, T), load_tile(
            up, up_stride, tile, T.rows, T.cols, T
        )
    else:
        return _load_packed(x, x_stride, width, tile, T.rows, SPEC, T)


@device_fn
def load_biases(
    bias: Array, up_bias: Array, width: Array, block: ColBlock, SPEC: Options, HAS: Inputs,
    T: Tiling,
) -> tuple[Array, Array]:  # fmt: skip
    """Return the gate and up biases of `block` as full tiles. An absent one compiles to nothing.

    Each thread loads its own columns, as a row block with a row stride of 0. A single row would
    have another thread layout, and converting it would send full tiles through shared memory.
    """
    tile = Tile(block.batch * 0, block.col, T.row_block, block.cols)
    start = block.batch.to(tl.int64) * width
    gates = zero_tile(T.row_block, T.cols)
    ups = gates
    if SPEC.layout is None or SPEC.layout == "pair":
        if HAS.bias:
            gates = load_tile(bias + start, 0, tile, T.row_block, T.cols, T)
        if HAS.up_bias:
            ups = load_tile(up_bias + start, 0, tile, T.row_block, T.cols, T)
    elif HAS.bias:
        gates, ups = _load_packed(bias + 2 * start, 0, width, tile, T.row_block, SPEC, T)
    return repeat_rows(gates, T.rows), repeat_rows(ups, T.rows)


@device_fn
def store_gate_up(
    first: Array, second: Array, width: Array, tile: Tile, values: tuple[Array, Array], FIRST: bool,
    SECOND: bool, SPEC: Options, KEEP: bool = False,
) -> None:  # fmt: skip
    """Store `values`, the gradients of gate and up, at `tile` in the layout of the input.

    FIRST and SECOND enable the outputs `first` and `second`; a packed layout has only `first`. KEEP
    pins the values in L2.
    """
    gate, up = values
    if SPEC.layout is None or SPEC.layout == "pair":
        if FIRST:
            store_tile(first, width, tile, gate, KEEP)
        if SECOND:
            store_tile(second, width, tile, up, KEEP)
    elif FIRST:
        _store_packed(first, width, tile, gate, up, SPEC, KEEP)
