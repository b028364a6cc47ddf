"""How a kernel family is declared, and the `Call` that describes one of its passes.

Arrays are passed in dictionaries by name, and an absent one has no entry. The gradient of `x` is
`d_x` and has the axes of `x`. With dropout, `jaxact` and `torchact` add the arrays of `MASK_AXES`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from shared_kernels.base.arrays import Array

type Shape = tuple[int, ...]
type Arrays = dict[str, Array]
type Dtypes = dict[str, str]

MASK_AXES = {"key": "words", "row_ids": "rows", "col_ids": "cols"}
"""The axes of the dropout key, and of the mask indices of rows and columns that are renumbered."""


class Call(NamedTuple):
    """One pass of a family, apart from the arrays. `torchact::run` stores these names."""

    family: str
    options: Any
    p: float = 0.0
    """The dropout probability, for a mask with the axes "rows cols". 0 if nothing is dropped."""
    broadcast_dims: tuple[int, ...] = ()
    results: tuple[tuple[str, str], ...] = ()
    """The name and dtype of each array to compute, as `Operation.check` returns them."""
    backward: bool = False
    batch_dims: int = 0
    """How many leading axes `vmap` has added to every array."""
    ragged: bool = False
    """Whether the arrays are a shard whose columns may start inside a Philox group."""
    portable: bool = False
    """Whether the portable path must run, whatever the device."""
    donates: bool = False
    """Whether the main input is a temporary of the caller's, which a kernel may overwrite."""

    def replace(self, **changes: Any) -> Call:
        """Like `_replace(**changes)`, whose result fails at a graph break in PyTorch 2.11."""
        return Call(*map(changes.get, _FIELDS, self))


_FIELDS = Call._fields


class Axes(NamedTuple):
    """The named axes of a family's arrays, from which shapes and shardings follow."""

    by_array: dict[str, str]
    """For each input and result, as in "rows 2*cols". The main input comes first.

    "rows" stands for any number of axes, which broadcast. A number is an axis of that size.
    "cols.1" has a size of its own, and DTensor splits it whenever it splits "cols".
    """
    unsharded: tuple[str, ...] = ()
    """The axes that a mesh must not split."""
    sharding_sources: tuple[str, ...] = ()
    """The arrays that keep their sharding, even if the arrays with rows must then be gathered."""
    padded: tuple[tuple[str, str, int], ...] = ()
    """`(axis, source, multiple)` makes `axis` as long as `source`, rounded up to `multiple`."""


class Pass(NamedTuple):
    """The two implementations of a forward or backward pass."""

    plan: Callable[..., Any]
    """Maps a `launch.Problem` to its `launch.Plan`."""
    portable: Callable[..., Arrays]
    """Maps a call, its upcast arrays and a `portable.Dropout` to the unrounded results."""


type Run = Callable[[Call, Arrays], Arrays]
"""Run one pass, and return its results in the order of `Call.results`."""


class ShardInfo(NamedTuple):
    """One device's view of an axis that a mesh splits."""

    start: Array
    """The index along the unsharded axis at which this device's shard begins."""
    gather: Callable[[Array], Array]
    """All-gathers an array, with the shards in order along a new last axis."""


class Collective(NamedTuple):
    """How a pass runs when `axis` is sharded: each shard needs its offset, and may communicate."""

    axis: str
    run: Callable[[Run, ShardInfo, Call, Arrays], Arrays]
    """Runs a pass on one shard, given the single-device `Run`."""
    is_partial_sum: bool = False
    """Whether the results of a forward pass have yet to be added up over the shards."""


def _save_all_inputs(call: Call, needs_grad: Collection[str]) -> Collection[str]:
    outputs = dict(call.results)
    return [n for n in FAMILIES[call.family].axes(call.options).by_array if n not in outputs]


@dataclass(frozen=True, kw_only=True)
class Operation:
    """The fields that `Family` and `Composite` share: all but the implementation of the passes."""

    name: str
    options: type[Any]
    """A named tuple of Python values, each with a default."""
    axes: Callable[[Any], Axes] = lambda options: Axes({})
    check: Callable[[Call, Arrays], Dtypes] = lambda call, arrays: dict(call.results)
    """Checks a user's arrays, and returns the results' dtypes: none if the main input is the
    result."""
    save_for_backward: Callable[[Call, Collection[str]], Collection[str]] = _save_all_inputs
    """Names the inputs and results that the backward pass reads, given `needs_grad`."""
    aliased_gradients: Callable[[Call, Collection[str], Dtypes], Mapping[str, str | None]] = (
        lambda call, names, needs_grad: {}
    )
    """Given the available array `names` and `needs_grad`, maps each gradient that needs no pass to
    the array that it equals up to dtype, or to None if no output gradient reaches it."""
    portable_gradients: tuple[str, ...] = ()
    """The gradients that only the portable implementation computes."""
    labels: Callable[[Any], Mapping[str, str]] = lambda options: {}
    """Maps an array's name to its name in error messages, where the two differ."""
    is_exact: Callable[[Call, Collection[str]], bool] = lambda call, names: False
    """Whether a pass on the arrays `names` rounds nothing, so that any dtype computes it
    exactly."""
    collectives: tuple[Collective, ...] = ()
    local_option: Callable[[Any], str | None] = lambda options: None
    """Names an option that is set and applies per shard instead of to the unsharded array."""
    preserves_strides: bool = False
    """Whether results like the main input take its strides, if it is dense but permuted."""
    max_reduced: tuple[str, ...] = ()
    """The results whose parts from several shards combine by their maximum, not by their sum."""
    is_smooth: bool = True
    """Whether autodiff of the portable implementation is valid. It is not for quantization."""

    def is_merged(self, result: str, axis: str | None) -> bool:
        """Whether `result` needs no sum over the shards of `axis`, even if it lacks that axis."""
        merged = [c.axis for c in self.collectives if not c.is_partial_sum]
        return axis in merged and not result.startswith("d_")


@dataclass(frozen=True, kw_only=True)
class Family(Operation):
    """An operation with kernels and a portable implementation for each pass."""

    forward: Pass
    backward: Pass | None = None
    """None for a family that only a composite runs, and never differentiates."""


FAMILIES: dict[str, Operation] = {}
"""Every declared family and composite, by the name in `Call.family`."""


def register_op(operation: Operation) -> str:
    """Add `operation` to `FAMILIES`, and return its name for use as `Call.family`."""
    FAMILIES[operation.name] = operation
    return operation.name


def get_pass(call: Call) -> Pass:
    """Return the forward or backward `Pass` of `call`, which must name a `Family`."""
    family = cast(Family, FAMILIES[call.family])
    return cast(Pass, family.backward if call.backward else family.forward)
