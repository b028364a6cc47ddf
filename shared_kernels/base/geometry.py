"""What follows from a family's named axes: the shapes of results, and how a call may be split.

Choose which axes a mesh splits, and everything else follows. An array is split along the axes that
it has, and a result that lacks a split axis is a partial sum. The same logic serves Shardy,
`shard_map` and DTensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from string import digits
from typing import Any, NamedTuple

from shared_kernels.base.family import FAMILIES, MASK_AXES, Call, Shape

type SplitAxes = tuple[str | None, ...]
"""For each axis of an array, the named axis that it is split along, or None if it is unsharded."""


class AxisTerm(NamedTuple):
    """One axis of an array. Its size is `multiple` times the sizes of the named `factors`."""

    multiple: int
    factors: tuple[str, ...]
    split: str | None
    """The named axis that it may be split along."""


class Geometry(NamedTuple):
    """A call's axes, once the shapes of its arrays are known."""

    batch: tuple[str, ...]
    """The axes that `vmap` has added."""
    rows: tuple[str, ...]
    """The axes that "rows" stands for."""
    terms: dict[str, tuple[AxisTerm, ...]]
    """Like `row_ranks` and `shapes`, it covers the inputs, the results and the mask indices."""
    row_ranks: dict[str, int]
    """How many of the axes in `rows` an array has: the last ones."""
    sharding_sources: tuple[str, ...]
    """The arrays whose sharding the call follows, in order of precedence."""
    sizes: dict[str, int]
    shapes: dict[str, Shape]

    def split_axes(self, name: str) -> SplitAxes:
        """Return the `SplitAxes` of the array `name`. An axis that broadcasts is unsharded."""
        axes = []
        for (_, factors, axis), size in zip(self.terms[name], self.shapes[name], strict=True):
            broadcasts = axis and _is_one(size) and not _is_one(self.sizes[factors[-1]])
            axes.append(None if broadcasts else axis)
        return tuple(axes)

    def mask_shape(self) -> Shape:
        """The shape of the array that dropout applies to."""
        return tuple([self.sizes[axis] for axis in (*self.batch, *self.rows, "cols")])

    def is_multiple(self, name: str, i: int) -> bool:
        """Whether axis `i` of `name` is split and a multiple of its named axis, as in "2*cols"."""
        is_split, factors = self.split_axes(name)[i] is not None, self.terms[name][i].factors
        return is_split and self.shapes[name][i] != self.sizes[factors[-1]]


def get_geometry(call: Call, arrays: Mapping[str, Any], splits_all: bool = False) -> Geometry:
    """Return the `Geometry` of a checked `call` from the shapes of `arrays`, possibly symbolic.

    With `splits_all`, even the axes in `Axes.unsharded` count as split. That tells how to reshard
    the results afterwards, so that they match the inputs.
    """
    shapes = {name: tuple(array.shape) for name, array in arrays.items()}
    ranks = tuple([(name, len(shape)) for name, shape in shapes.items()])
    batch, rows, terms, row_ranks, sources, padded = parse_axes(call, ranks, splits_all)

    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        for (multiple, factors, _), size in zip(terms[name], shape, strict=True):
            if len(factors) == 1 and (factors[0] not in sizes or _is_one(sizes[factors[0]])):
                sizes[factors[0]] = size if multiple == 1 else size // multiple
    for axis, unpadded, multiple in padded:
        sizes[axis] = (sizes[unpadded] + multiple - 1) // multiple * multiple
    for name, axes in terms.items():
        if name not in shapes:
            shapes[name] = shapes.get(name.removeprefix("d_")) or tuple(
                [term.multiple * math.prod([sizes[f] for f in term.factors]) for term in axes]
            )
    return Geometry(batch, rows, terms, row_ranks, sources, sizes, shapes)


@functools.lru_cache(maxsize=1024)
def parse_axes(call: Call, ranks: tuple[tuple[str, int], ...], splits_all: bool) -> Any:
    """Return the size-independent fields of a `Geometry`, and `Axes.padded`.

    `ranks` has the name and rank of each input, so a new sequence length still hits the cache.
    """
    axes, input_ranks = FAMILIES[call.family].axes(call.options), dict(ranks)
    declared = {**axes.by_array, **MASK_AXES}
    unsharded = ("words", *(() if splits_all else axes.unsharded))
    names = [*input_ranks, *dict(call.results), *(["row_ids", "col_ids"] if call.p else [])]
    tokens = {name: declared[name.removeprefix("d_")].split() for name in names}

    def get_row_rank(name: str) -> int | None:
        """Return how many axes "rows" spans in `name` or its primal, if either is an input."""
        rank = input_ranks.get(name, input_ranks.get(name.removeprefix("d_")))
        return None if rank is None else rank - call.batch_dims - len(tokens[name]) + 1

    def parse_term(token: str) -> AxisTerm:
        factors = tuple([factor for factor in token.split("*") if not factor.isdigit()])
        multiple = math.prod([int(factor) for factor in token.split("*") if factor.isdigit()])
        axis = factors[-1].split(".")[0] if factors else None
        can_split = axis and axis.rstrip(digits) not in unsharded
        return AxisTerm(multiple, factors, axis if can_split else None)

    with_rows = {name: get_row_rank(name) for name in names if "rows" in tokens[name]}
    batch = tuple([f"batch{i}" for i in range(call.batch_dims)])
    rows = tuple([f"rows{i}" for i in range(max([0, *[d or 0 for d in with_rows.values()]]))])
    row_ranks, terms = dict.fromkeys(names, 0), {}
    for name, array_axes in tokens.items():
        if name in with_rows:
            row_rank = with_rows[name]
            row_ranks[name] = len(rows) if row_rank is None else row_rank
            array_axes = [*rows[len(rows) - row_ranks[name] :], *array_axes[1:]]
        terms[name] = tuple([parse_term(token) for token in (*batch, *array_axes)])
    sources = [n for name in axes.by_array for n in (name, f"d_{name}") if n in input_ranks]
    sources = [name for name in sources if name in with_rows] or sources
    preferred = () if splits_all else axes.sharding_sources
    return batch, rows, terms, row_ranks, (*preferred, *sources), axes.padded


def _is_one(size: Any) -> bool:
    """Whether `size` is the Python integer 1. Comparing a symbolic size would add a guard."""
    return type(size) is int and size == 1
