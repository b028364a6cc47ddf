"""Lowering a pass shard by shard, on explicit, automatic and manual mesh axes.

A device whose arrays are unsharded never reads `row_ids` and `col_ids`, so XLA removes them.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType

from jaxact._core.sharding import (
    Split,
    choose_split,
    explicit_split,
    is_mixed,
    make_sharding,
    make_spec,
    mesh_axes,
    run_portably,
    unify_varying,
)
from shared_kernels.base.family import FAMILIES, Arrays, Call, Run, ShardInfo
from shared_kernels.base.geometry import Geometry, get_geometry
from shared_kernels.random import dropout


def run_partitioned(
    run: Run, call: Call, arrays: Arrays, single_device: bool = False, differentiable: bool = False
) -> Arrays:
    """Apply the single-device `run` to each shard of `arrays`, and return the global results.

    `arrays` must have passed through `unify_shardings`. `single_device` says that the program is
    for one device. With `differentiable`, JAX tracks which values vary between devices
    (`check_vma`), and sums no other gradient.
    """
    geometry = get_geometry(call, arrays)
    mesh, split = explicit_split(geometry, jax.tree.map(jax.typeof, arrays))
    on_shard = functools.partial(run_on_shard, run, call, geometry, bool(mesh.manual_axes))
    if is_mixed(mesh):
        warnings.warn(
            f"jaxact takes the slower portable path, since the mesh has the automatic axes "
            f"{mesh_axes(mesh, AxisType.Auto)} beside explicit or manual ones, where JAX cannot "
            "partition a kernel. Give shard_map all axes, or make the others explicit; or call "
            "inside `with jaxact.portable():` to choose this path.",
            stacklevel=1,
        )
        return run_portably(call, arrays, differentiable)
    outputs = [name for name, _ in call.results]
    if mesh.explicit_axes and not mesh_axes(mesh, AxisType.Auto):
        per_shard = jax.shard_map(
            functools.partial(on_shard, split),
            mesh=mesh,
            in_specs=({name: jax.typeof(array).sharding.spec for name, array in arrays.items()},),
            out_specs={name: make_spec(split, geometry.split_axes(name)) for name in outputs},
            axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
            check_vma=differentiable,
        )
    elif single_device or mesh.manual_axes:
        per_shard = functools.partial(on_shard, {})
    else:
        per_shard = _auto_shard(on_shard, geometry, list(arrays), outputs)
    results: Arrays = per_shard(arrays)
    return results


def run_on_shard(
    run: Run, call: Call, geometry: Geometry, is_nested: bool, split: Split, arrays: Arrays
) -> Arrays:
    """Apply `run` to one device's shard `arrays`, and all-reduce the results that are partial.

    `geometry` describes the unsharded arrays, and `split` how they are sharded. It drops mask
    indices that the shard does not need, and applies the family's `collectives`. Partial results
    are reduced in at least float32: by their sum, or their maximum if they are in `max_reduced`.
    `is_nested` says that the arrays are themselves the shards of an enclosing `shard_map`.
    """
    arrays = unify_varying(arrays)
    if call.p:
        sizes = get_geometry(call, arrays).sizes
        has_all_rows = not is_nested and all(sizes[a] == geometry.sizes[a] for a in geometry.rows)
        if has_all_rows and not call.broadcast_dims:
            del arrays["row_ids"]
        if not call.ragged and sizes["cols"] == geometry.sizes["cols"]:
            del arrays["col_ids"]
        elif sizes["cols"] % dropout.GROUP_SIZE:
            call = call.replace(ragged=True)

    family = FAMILIES[call.family]
    for collective in family.collectives:
        if names := split.get(collective.axis):
            start = jax.lax.axis_index(names) * get_geometry(call, arrays).sizes[collective.axis]
            gather = functools.partial(_gather_last, names)
            run = functools.partial(collective.run, run, ShardInfo(start, gather))

    def is_partial(name: str, axis: str) -> bool:
        return axis not in geometry.split_axes(name) and not family.is_merged(name, axis)

    dtypes, max_reduced = dict(call.results), family.max_reduced
    reduce_axes = {
        name: sum((names for axis, names in split.items() if is_partial(name, axis)), ())
        for name in dtypes
    }
    upcast = {name: "float32" for name in dtypes if reduce_axes[name] and dtypes[name] != "float64"}
    results = run(call.replace(results=tuple((dtypes | upcast).items())), arrays)
    for names in dict.fromkeys(filter(None, reduce_axes.values())):
        partials = {name: results[name] for name in dtypes if reduce_axes[name] == names}
        results |= jax.lax.psum({n: a for n, a in partials.items() if n not in max_reduced}, names)
        results |= jax.lax.pmax({n: a for n, a in partials.items() if n in max_reduced}, names)
    return {name: results[name].astype(dtype) for name, dtype in dtypes.items()}


def _gather_last(names: tuple[str, ...], array: jax.Array) -> Any:
    return jax.lax.all_gather(array, names, axis=array.ndim)


def _auto_shard(on_shard: Any, geometry: Geometry, inputs: list[str], outputs: list[str]) -> Any:
    """Wrap `on_shard(split, arrays)` in a `custom_partitioning`, for automatic mesh axes.

    `inputs` and `outputs` are the names of its arrays, and `geometry` has their global shapes.
    """

    def partition_rule(mesh: Any, arguments: Sequence[Arrays], _: Any) -> tuple[Any, ...]:
        (types,) = arguments
        split = choose_split(geometry, {name: t.sharding for name, t in types.items()}, mesh)
        in_shardings, out_shardings = (
            {name: make_sharding(mesh, split, geometry.split_axes(name)) for name in side}
            for side in (inputs, outputs)
        )
        return mesh, functools.partial(on_shard, split), out_shardings, (in_shardings,)

    multiples: dict[str, int] = {}

    def format_factors(name: str) -> str:
        """Return the factors of array `name` in Shardy's einsum-like sharding rule."""
        # A result is split again like the input that was gathered for it. A weight, which lacks the
        # rows, passes the split of a gathered axis only to its own gradient.
        is_weight = geometry.rows and not geometry.row_ranks[name]
        owner, terms = name.removeprefix("d_") if is_weight else "whole", []
        pairs = zip(geometry.split_axes(name), geometry.shapes[name], strict=True)
        for i, (axis, size) in enumerate(pairs):
            if axis and geometry.is_multiple(name, i):
                count = size // geometry.sizes[axis]
                multiples[f"times{count}"], axis = count, f"({axis} times{count})"
            terms.append(axis or f"{owner}_{i}_{size}")
        return " ".join(terms)

    # JAX flattens a dictionary in the order of its keys.
    sides = [", ".join(map(format_factors, sorted(side))) for side in (inputs, outputs)]
    function: Any = custom_partitioning(lambda arrays: on_shard({}, arrays))
    function.def_partition(partition_rule, sharding_rule=" -> ".join(sides), **multiples)
    return function
