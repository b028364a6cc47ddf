"""The shardings in the types of a pass's arrays and results, resolved at trace time.

The dropout mask's row and column indices are passed as the arrays `row_ids` and `col_ids`. They are
sharded like the data, so the mask does not depend on the mesh.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from shared_kernels.base.family import FAMILIES, Arrays, Call
from shared_kernels.base.geometry import Geometry, SplitAxes, get_geometry
from shared_kernels.execution import portable
from shared_kernels.random import dropout

Split = dict[str, tuple[str, ...]]
"""For each named axis that is split, the mesh axes that split it."""


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def collect_axes(entries: Iterable[Any]) -> set[str]:
    """The mesh axes in any of the `entries` of a `PartitionSpec`."""
    return {name for entry in entries for name in axes_of(entry)}


def mesh_axes(mesh: Any, kind: AxisType) -> list[str]:
    """Return the names of the axes of `mesh` that have type `kind` and more than one device."""
    pairs = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return [name for name, axis_type in pairs if axis_type == kind and mesh.shape[name] > 1]


def is_mixed(mesh: Any) -> bool:
    """Whether `mesh` has automatic axes beside explicit or manual ones.

    `custom_partitioning` cannot be used on such a mesh.
    """
    others = mesh_axes(mesh, AxisType.Explicit) or mesh.manual_axes
    return bool(others and mesh_axes(mesh, AxisType.Auto))


def choose_split(geometry: Geometry, shardings: Mapping[str, Any], mesh: Any) -> Split:
    """Return the `Split` that the `shardings` of `geometry.sharding_sources` give on `mesh`.

    An axis that does not divide evenly stays unsharded, since its padding would enter a sum.
    """
    split: Split = {}
    for name in geometry.sharding_sources:
        entries = getattr(shardings[name], "spec", PartitionSpec()).partitions
        for axis, names in zip(geometry.split_axes(name), map(axes_of, entries), strict=False):
            if axis is None or not names or axis in split:
                continue
            is_even = geometry.sizes[axis] % math.prod(mesh.shape[a] for a in names) == 0
            if is_even and not set(names) & set(sum(split.values(), ())):
                split[axis] = names
    return split


def get_mesh(types: Iterable[Any]) -> Any:
    """Return the largest mesh among `types`. It may be empty even in a multi-device program."""
    return max((array_type.sharding.mesh for array_type in types), key=lambda mesh: mesh.size)


def explicit_split(geometry: Geometry, types: Mapping[str, Any]) -> tuple[Any, Split]:
    """Return the mesh of the array `types`, and the `Split` along its explicit axes."""
    shardings = {name: array_type.sharding for name, array_type in types.items()}
    mesh = get_mesh(types.values())
    return mesh, choose_split(geometry, shardings, mesh)


def make_spec(split: Split, axes: SplitAxes) -> PartitionSpec:
    """Return the `PartitionSpec` under `split` of an array with the named `axes`."""
    return PartitionSpec(*(axis and split.get(axis) for axis in axes))


def make_sharding(mesh: Any, split: Split, axes: SplitAxes) -> NamedSharding:
    """Return the sharding on `mesh` under `split` of an array with the named `axes`."""
    return NamedSharding(mesh, make_spec(split, axes))


def unify_varying[Tree](arrays: Tree) -> Tree:
    """Inside `shard_map`, mark every array as varying along each axis that any of them does.

    A reduced axis counts as varying, and an unreduced array is summed first.
    """
    types = [jax.typeof(array).manual_axis_type for array in jax.tree.leaves(arrays)]
    varying = frozenset[str]().union(*(own.varying | own.reduced for own in types))

    def mark_varying(array: Array) -> Any:
        if unreduced := jax.typeof(array).manual_axis_type.unreduced:
            array = jax.lax.psum(array, tuple(sorted(unreduced, key=str)))
        own = jax.typeof(array).manual_axis_type
        for names in filter(None, (own.reduced, varying - own.varying - own.reduced)):
            array = jax.lax.pcast(array, tuple(sorted(names, key=str)), to="varying")
        return array

    varied: Tree = jax.tree.map(mark_varying, arrays)
    return varied


def unify_shardings(call: Call, arrays: Arrays) -> Arrays:
    """Return the `arrays` of `call` with consistent explicit shardings and varying axes."""
    return unify_varying(_reshard_all(get_geometry(call, arrays), arrays, arrays))


def shard_like_inputs(call: Call, inputs: Arrays, results: Arrays) -> Arrays:
    """Reshard `results` like `inputs` along each explicit axis that the kernels had gathered."""
    return _reshard_all(get_geometry(call, inputs, splits_all=True), inputs, results)


def _reshard_all(geometry: Geometry, inputs: Arrays, arrays: Arrays) -> Arrays:
    """Return `arrays`, resharded by the `Split` that `explicit_split` chooses for `inputs`."""
    mesh, split = explicit_split(geometry, jax.tree.map(jax.typeof, inputs))

    def reshard_array(array: Array, axes: SplitAxes) -> Any:
        target = make_sharding(mesh, split, axes)
        matches = jax.typeof(array).sharding == target
        return array if matches else jax.sharding.reshard(array, target)

    if not mesh.explicit_axes:
        return arrays
    return {name: reshard_array(array, geometry.split_axes(name)) for name, array in arrays.items()}


def shard_like(reference: Array, array: Array) -> Any:
    """Return `array` with the explicit sharding that a gradient of `reference` has.

    That is the sharding of `reference`, with its reduced and unreduced mesh axes exchanged.
    """
    target = jax.typeof(reference).to_ct_aval().sharding
    if not jax.typeof(array).sharding.mesh.explicit_axes or jax.typeof(array).sharding == target:
        return array
    return jax.sharding.reshard(array, target.update(mesh=jax.typeof(array).sharding.mesh))


def matmul_sharding(y: Array, weight: Array, summed: int = 1) -> NamedSharding | None:
    """Return the explicit sharding of `y @ weight`, or None if the mesh has no explicit axes.

    JAX does not infer it if a contracted axis is sharded. The last `summed` axes of `y` are
    contracted with the first `summed` axes of `weight`.
    """
    left, right = jax.typeof(y).sharding, jax.typeof(weight).sharding
    mesh = get_mesh(map(jax.typeof, (y, weight)))
    if not mesh.explicit_axes:
        return None
    rows = left.spec.partitions[: y.ndim - summed]
    used = collect_axes(rows)
    columns = [
        tuple(n for n in axes_of(entry) if n not in used)
        for entry in right.spec.partitions[summed:]
    ]
    return NamedSharding(mesh, PartitionSpec(*rows, *(names or None for names in columns)))


def restrict_reduced_axes(x: Array, weight: Array) -> Any:
    """`weight`, reduced along all axes that split the rows of `x`, or else along none.

    The gradient of `dot` allows nothing else.
    """
    own, rows = jax.typeof(weight).sharding, jax.typeof(x).sharding.spec.partitions[: x.ndim - 1]
    summed = collect_axes(rows)
    reduced = summed if summed <= own.spec.reduced else set()
    target = own.update(spec=own.spec.update(reduced=reduced))
    return weight if target == own else jax.sharding.reshard(weight, target)


def shard_as_row(array: Array, vector: Array) -> Any:
    """`vector` as a row that broadcasts against `array`, and is split like its last axis."""
    like, row = jax.typeof(array).sharding, jax.lax.broadcast_to_rank(vector, array.ndim)
    spec = PartitionSpec(*[None] * (array.ndim - 1), like.spec.partitions[-1])
    return jax.sharding.reshard(row, like.update(spec=spec)) if like.mesh.explicit_axes else row


def shard_like_rows(x: Array, array: Array) -> Any:
    """`array` sharded like the leading axes of `x`, if it has them, and unsharded along the rest.

    It is neither reduced nor unreduced, so it combines with any array that has the rows of `x`.
    """
    mesh = get_mesh(map(jax.typeof, (x, array)))
    spec = PartitionSpec(*jax.typeof(x).sharding.spec.partitions[: min(x.ndim - 1, array.ndim)])
    return jax.sharding.reshard(array, NamedSharding(mesh, spec)) if mesh.explicit_axes else array


def merge_axes(array: Array, *counts: int) -> Array:
    """Reshape `array` so that axis `i` merges the next `counts[i]` axes, with their sharding."""
    sharding = jax.typeof(array).sharding
    runs = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]
    merged = [sum(map(axes_of, sharding.spec.partitions[run]), ()) or None for run in runs]
    spec = sharding.spec.update(partitions=merged)
    target = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
    return jax.lax.reshape(array, [math.prod(array.shape[r]) for r in runs], out_sharding=target)


def with_positions(call: Call, arrays: Arrays) -> Arrays:
    """Return `arrays` with the mask's `row_ids` and `col_ids`, if `call` has dropout.

    Existing ones are preserved.
    """
    if not call.p:
        return arrays
    shape = get_geometry(call, arrays).mask_shape()
    if (rows := arrays.get("row_ids")) is None:
        rows = dropout.row_positions(call, shape, arrays["key"])
    if (columns := arrays.get("col_ids")) is None:
        columns = jax.lax.iota(np.uint32, shape[-1])
    return unify_shardings(call, {**arrays, "row_ids": rows, "col_ids": columns})


def run_portably(call: Call, arrays: Arrays, differentiable: bool = True) -> Arrays:
    """Run `call` on the portable path on global `arrays`, and leave their partitioning to XLA.

    Inside `shard_map`, a `differentiable` run gathers the arrays along the other explicit axes.
    """
    # With `col_ids` the mask takes eight times the work, so pass them only if they are sharded.
    if call.p and not call.ragged and not any(jax.typeof(arrays["col_ids"]).sharding.spec):
        arrays = {name: array for name, array in arrays.items() if name != "col_ids"}
    family, types = FAMILIES[call.family], jax.tree.map(jax.typeof, arrays)
    mesh = get_mesh(types.values())
    if (option := family.local_option(call.options)) and (auto := mesh_axes(mesh, AxisType.Auto)):
        raise ValueError(
            f"{option} holds for each device, but XLA alone splits the automatic axes {auto} on "
            "the portable path, on mixed meshes and in second derivatives. Make those axes "
            f"explicit, or leave {option} out"
        )
    run = functools.partial(portable.run_portable, call)
    if not mesh.explicit_axes:
        return run(arrays)
    # Explicit axes would reject some intermediates, such as a matmul over a sharded axis.
    pairs = zip(dict(call.results), result_types(call, types), strict=True)
    shardings = {name: aval.sharding.spec for name, aval in pairs}
    with jax.sharding.use_abstract_mesh(mesh):
        if differentiable and mesh.manual_axes:  # JAX cannot transpose `auto_axes` there
            return dict(jax.reshard(run(jax.reshard(arrays, PartitionSpec())), shardings))
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
        return dict(run(arrays))


def result_types(call: Call, types: Mapping[str, Any]) -> list[Any]:
    """Return the abstract results of `call`, for input `types` that have unified shardings."""
    geometry = get_geometry(call, types)
    mesh, split = explicit_split(geometry, types)
    return [
        types[geometry.sharding_sources[0]].update(
            shape=geometry.shapes[name],
            dtype=np.dtype(dtype),
            sharding=make_sharding(mesh, split, geometry.split_axes(name)),
            weak_type=False,
        )
        for name, dtype in call.results
    ]
