"""DTensor: run a pass on each rank's shard, with the dropout mask of the global tensor.

The mask's row and column positions are sharded like the data, so masks do not depend on the mesh.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shared_kernels.base.family import FAMILIES, Arrays, Call, Run, ShardInfo
from shared_kernels.base.geometry import Geometry, SplitAxes, get_geometry, parse_axes
from shared_kernels.base.views import contiguous_strides
from shared_kernels.random import dropout
from torchact._core.compat import dynamo

Split = Sequence[str | None]
"""For each mesh axis, the named axis that it splits, or None."""

dynamo.bypass_lru_cache(parse_axes)


class _ZerosForNone(torch.autograd.Function):
    """The identity, whose backward pass turns a None gradient into zeros.

    An unused result leaves some inputs without a gradient, which `redistribute` does not accept.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def run_by_shard(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Apply the differentiable `run` to the local shards of `arrays`, and return DTensors by name.

    All `arrays` are DTensors except `key`, a plain tensor that is equal on all ranks.
    """
    dtensors = {name: tensor for name, tensor in arrays.items() if name != "key"}
    mesh, geometry = _common_mesh(dtensors), get_geometry(call, arrays)
    family = FAMILIES[call.family]
    split = _choose_split(mesh, geometry, dtensors, [c.axis for c in family.collectives])

    # If an input lacks a sharded axis, each rank computes a partial sum of its gradient.
    def to_local(name: str, tensor: DTensor) -> Any:
        axes = geometry.split_axes(name)
        placements, grad = _to_placements(split, axes), _to_placements(split, axes, partial=True)
        local = tensor.redistribute(mesh, placements).to_local(grad_placements=grad)
        return _ZerosForNone.apply(local) if local.requires_grad else local

    def from_local(name: str, tensor: Tensor) -> DTensor:
        partial = [None if family.is_merged(name, a) else a for a in split]
        placements = _to_placements(partial, geometry.split_axes(name), partial=True)
        shape, stride = torch.Size(geometry.shapes[name]), contiguous_strides(geometry.shapes[name])
        return DTensor.from_local(tensor.contiguous(), mesh, placements, shape=shape, stride=stride)

    local = {**arrays, **{name: to_local(name, tensor) for name, tensor in dtensors.items()}}
    if call.p:
        like, width = next(iter(local.values())), geometry.sizes["cols"]
        positions = {
            "row_ids": dropout.row_positions(call, geometry.mask_shape(), like).contiguous(),
            "col_ids": torch.arange(width, dtype=torch.int32, device=like.device),
        }
        for name, ids in positions.items():
            local[name] = to_local(name, DTensor.from_local(ids, mesh))
        shards = _count_shards(mesh, split, "cols")
        call = call.replace(ragged=bool(shards > 1 and width % (dropout.GROUP_SIZE * shards)))
    for collective in family.collectives:
        if collective.axis in split:
            shards_of_axis = _shard_context(mesh, split, collective.axis, geometry, local)
            run = functools.partial(collective.run, run, shards_of_axis)
    results = {name: from_local(name, tensor) for name, tensor in run(call, local).items()}
    return results if call.backward else _shard_like_inputs(call, mesh, dtensors, results)


def _shard_context(
    mesh: DeviceMesh, split: Split, axis: str, geometry: Geometry, local: Arrays
) -> ShardInfo:
    """Return this rank's start index along `axis`, and an all-gather over that axis's shards."""

    def shard_along(dim: int) -> list[Placement]:
        return [Shard(dim) if name == axis else Replicate() for name in split]

    def all_gather(tensor: Tensor) -> Tensor:
        return DTensor.from_local(tensor[..., None], mesh, shard_along(tensor.ndim)).full_tensor()

    device = next(iter(local.values())).device
    indices = torch.arange(geometry.sizes[axis], dtype=torch.int32, device=device)
    start = DTensor.from_local(indices, mesh).redistribute(mesh, shard_along(0)).to_local()[0]
    return ShardInfo(start, all_gather)


def _shard_like_inputs(call: Call, mesh: DeviceMesh, inputs: Arrays, results: Arrays) -> Arrays:
    """Redistribute `results` like `inputs` along each axis that the kernels had gathered."""
    geometry = get_geometry(call, inputs, splits_all=True)
    split = _choose_split(mesh, geometry, inputs)
    resharded = dict(results)
    for name, result in results.items():
        if not name.startswith("d_"):
            placements = _to_placements(split, geometry.split_axes(name))
            resharded[name] = result.redistribute(mesh, placements)
    return resharded


def _common_mesh(arrays: Arrays) -> DeviceMesh:
    for name, tensor in arrays.items():
        if not isinstance(tensor, DTensor):
            raise TypeError(
                f"{name} is a plain tensor among DTensors; distribute it over their mesh"
            )
    main = next(iter(arrays))
    mesh: DeviceMesh = arrays[main].device_mesh
    for name, tensor in arrays.items():
        if tensor.device_mesh != mesh:
            raise ValueError(
                f"{name} is on {tensor.device_mesh}; it must be on {mesh}, like {main}"
            )
    return mesh


def _count_shards(mesh: DeviceMesh, split: Split, axis: str) -> int:
    return math.prod([mesh.size(i) for i, name in enumerate(split) if name == axis])


def _choose_split(
    mesh: DeviceMesh, geometry: Geometry, arrays: Arrays, collective_axes: Sequence[str] = ()
) -> Split:
    """Return the `Split` that the placements of `geometry.sharding_sources` in `arrays` give.

    A `Partial` placement is reduced.
    """
    split: list[str | None] = [None] * mesh.ndim
    for name in reversed(geometry.sharding_sources):
        for i, placement in enumerate(arrays[name].placements):
            if type(placement) is Shard:
                split[i] = geometry.split_axes(name)[placement.dim] or split[i]
    # Uneven shards would separate the elements that belong to one index of an axis.
    multiples = []
    for name in geometry.terms:
        for i, axis in enumerate(geometry.split_axes(name)):
            if axis and geometry.is_multiple(name, i):
                multiples.append(axis)
    uneven = [axis for axis in multiples if geometry.sizes[axis] % _count_shards(mesh, split, axis)]
    # A collective needs each shard's start index, which is read from its first element.
    uneven += [a for a in collective_axes if _has_empty_shard(mesh, split, a, geometry.sizes[a])]
    return [None if axis in uneven else axis for axis in split]


def _has_empty_shard(mesh: DeviceMesh, split: Split, axis: str, size: int) -> bool:
    """Whether `split` leaves some rank with none of the `size` elements of `axis`.

    Each mesh axis divides the shards of the previous one as `torch.chunk` does.
    """
    sizes = [size]
    for count in [mesh.size(i) for i, name in enumerate(split) if name == axis]:
        lengths = [(n, (n + count - 1) // count) for n in sizes]
        sizes = [min(chunk, n - i * chunk) for n, chunk in lengths for i in range(count)]
    return min(sizes) <= 0


def _to_placements(split: Split, axes: SplitAxes, partial: bool = False) -> list[Placement]:
    """Return the placements under `split` of an array with the named `axes`.

    Along a sharded axis that the array lacks, it is `Partial` if `partial`, and else replicated.
    """
    missing = Partial() if partial else Replicate()
    return [(Shard(axes.index(a)) if a in axes else missing) if a else Replicate() for a in split]
