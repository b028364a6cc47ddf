"""Arrays whose explicit shardings have reduced or unreduced mesh axes.

An unreduced array is a partial sum on each device, and is summed before any pass. A reduced array
is replicated and has an unreduced gradient, so that microbatches can share one all-reduce.
"""

import math
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxact._core.partitioning import run_on_shard
from jaxact._core.sharding import axes_of, explicit_split, make_spec, with_positions
from shared_kernels.base.family import Arrays, Call, Run
from shared_kernels.base.geometry import get_geometry


def unify_shardings(call: Call, arrays: Arrays) -> Arrays:
    """As in `sharding`, but an array stays reduced along the axes where its gradient is partial."""
    geometry = get_geometry(call, arrays)
    mesh, split = explicit_split(geometry, jax.tree.map(jax.typeof, arrays))
    in_use = frozenset(sum(split.values(), ()))
    return {
        name: _reshard(array, mesh, make_spec(split, geometry.split_axes(name)), in_use)
        for name, array in arrays.items()
    }


def _reshard(array: Array, mesh: Any, entries: Any, deferred: frozenset[str]) -> Any:
    """Shard `array` by `entries`. It stays reduced only along `deferred` axes that they lack."""
    reduced = jax.typeof(array).sharding.spec.reduced & deferred.difference(*map(axes_of, entries))
    return jax.reshard(array, NamedSharding(mesh, P(*entries, reduced=reduced)))


def defer_gradient_sums(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Apply the differentiable `run` to `arrays`, so that it sees neither kind of axis.

    If a reduced axis splits the rows, `run` is mapped over the rows' mesh axes, and each device
    keeps its own part of a reduced array's gradient.
    """
    types = jax.tree.map(jax.typeof, arrays)
    specs = {name: array_type.sharding.spec for name, array_type in types.items()}
    if not any(spec.reduced or spec.unreduced for spec in specs.values()):
        return run(call, arrays)
    geometry = get_geometry(call, arrays)
    mesh, split = explicit_split(geometry, types)
    split = {axis: names for axis, names in split.items() if axis in geometry.rows}
    mapped = frozenset(sum(split.values(), ()))
    if not any(spec.reduced & mapped for spec in specs.values()):
        split, mapped = {}, frozenset()

    def get_spec(name: str) -> Any:
        return make_spec(split, geometry.split_axes(name))

    inputs, stacked = {}, {}
    for name, spec in specs.items():
        others = [tuple(n for n in axes_of(entry) if n not in mapped) for entry in spec.partitions]
        entries = [own or other or None for own, other in zip(get_spec(name), others, strict=True)]
        array = _reshard(arrays[name], mesh, entries, mapped)
        reduced = jax.typeof(array).sharding.spec.reduced
        if names := tuple(n for n in mesh.axis_names if n in reduced):
            # `shard_map` refuses a reduced array unless it maps every axis, so stack its replicas.
            shape = math.prod(mesh.shape[n] for n in names), *array.shape
            target, stacked[name] = (
                NamedSharding(mesh, P(names, *entries)),
                P(names, *get_spec(name)),
            )
            array = jax.lax.broadcast_in_dim(
                array, shape, range(1, len(shape)), out_sharding=target
            )
        inputs[name] = array
    if not mapped:
        return run(call, inputs)

    def run_shards(shards: Arrays) -> Arrays:
        shards = {name: array[0] if name in stacked else array for name, array in shards.items()}
        return run_on_shard(run, call, geometry, False, split, shards)

    inputs = with_positions(call, arrays) | inputs
    in_specs = {name: stacked.get(name, get_spec(name)) for name in inputs}
    out_specs = {name: get_spec(name) for name, _ in call.results}
    per_shard = jax.shard_map(
        run_shards, mesh=mesh, in_specs=(in_specs,), out_specs=out_specs, axis_names=mapped
    )
    results: Arrays = per_shard(inputs)
    return results
