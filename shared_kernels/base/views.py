"""The memory layout of arrays. JAX's are always contiguous; PyTorch's may have any strides."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shared_kernels.base.family import FAMILIES, Call, Shape
from shared_kernels.base.geometry import Geometry


class View(NamedTuple):
    """The shape, dtype and strides of an array."""

    shape: Shape
    dtype: str
    strides: Shape | None = None
    """In elements, or None if it is contiguous."""

    @property
    def ndim(self) -> int:
        return len(self.shape)


def contiguous_strides(shape: Shape) -> Shape:
    """Return the strides, in elements, of a row-major array of `shape`."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def get_strides(view: View) -> Shape:
    """Return the strides of `view`, computing them if it is contiguous."""
    return view.strides or contiguous_strides(view.shape)


def merged_stride(view: View, axes: Sequence[int]) -> int | None:
    """Return the stride of `axes` of `view` flattened into one, or None if that needs a copy."""
    strides = get_strides(view)
    long_axes = [axis for axis in axes if view.shape[axis] > 1]
    for outer, inner in itertools.pairwise(long_axes):
        if strides[outer] != strides[inner] * view.shape[inner]:
            return None
    return strides[long_axes[-1]] if long_axes else 1


def row_stride(view: View, trailing: int = 1) -> int | None:
    """Return the row stride of `view`, where a row is its last `trailing` axes.

    It is None unless the rows are dense and evenly spaced, and for a contiguous array too: either
    way the kernel gets a contiguous array.
    """
    rank = len(view.shape)
    if view.strides is None or merged_stride(view, range(rank - trailing, rank)) != 1:
        return None
    return merged_stride(view, range(rank - trailing))


def result_views(call: Call, views: Mapping[str, View], geometry: Geometry) -> dict[str, View]:
    """Return the `View` of each result of a checked `call`, given the `views` of its inputs."""
    family, main = FAMILIES[call.family], geometry.sharding_sources[0]
    results = {name: View(geometry.shapes[name], dtype) for name, dtype in call.results}
    if family.preserves_strides and _is_permuted(views[main]):
        axes = family.axes(call.options).by_array
        for name, view in results.items():
            if axes[name.removeprefix("d_")] == axes[main.removeprefix("d_")]:
                results[name] = view._replace(strides=views[main].strides)
    return results


def _is_permuted(view: View) -> bool:
    """Whether `view` would be contiguous if its leading axes were reordered."""
    if view.strides is None or view.strides[-1] != 1:
        return False
    remaining = [axis for axis, size in enumerate(view.shape[:-1]) if size != 1]
    stride = view.shape[-1]
    while matches := [axis for axis in remaining if view.strides[axis] == stride]:
        remaining.remove(matches[0])
        stride *= view.shape[matches[0]]
    return not remaining
