"""From a call to its kernel launches.

A plan names its arrays and holds none, so both frameworks launch the same source with the same
constants, and PyTorch can cache a plan for the next call. Kernels compile with floating-point
fusion off, which leaves the two frameworks' versions of `ptxas` no rounding to decide.
"""

from __future__ import annotations

import math
import struct
import warnings
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from shared_kernels.base.family import Call, get_pass
from shared_kernels.base.geometry import Geometry, get_geometry
from shared_kernels.base.views import View, result_views, row_stride
from shared_kernels.math.jit import TRITON_ERROR, kernel_parameters
from shared_kernels.random import dropout

NULLPTR = 0
"""A null pointer. JAX passes it for every argument that a kernel ignores, as it cannot pass
None."""

KEY_PARAMETERS = ("w0", "w1", "w2", "w3")
"""The parameters by which a kernel takes a key that is on the host."""

MIN_CAPABILITY = 70
"""The first compute capability for which the kernels assemble."""

_MAX_GRID_SIZE = 65535  # along the second or third axis of a CUDA grid
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


class Launch(NamedTuple):
    """One run of a kernel, whose parameters are inputs and scalars, then outputs, then constants.

    Outputs follow inputs because jax-triton puts them there. Scalars are all integers, because
    jax-triton 0.3 would pass a float as float64.
    """

    kernel: Any
    grid: tuple[int, int, int]
    warps: int
    scalars: Mapping[str, int]
    writes: Mapping[str, str | None]
    """Maps each output parameter to the name of its array, or to None if it is disabled."""
    constants: Mapping[str, Any]
    reads: Mapping[str, str | None] = MappingProxyType({})
    """Like `writes`, for the input parameters whose name differs from their array's."""
    in_place: bool = False
    """Whether the kernel writes its one output over its first parameter, and ignores the last."""

    def get_inputs(self) -> list[str | int | None]:
        """Return the arguments before the outputs: scalar values, and array or key word names."""
        return [
            self.scalars.get(name, self.reads.get(name, name))
            for name in kernel_parameters(self.kernel)
            if name not in self.writes and name not in self.constants
        ]

    def get_outputs(self) -> list[str | None]:
        """The names of the outputs, in the kernel's order."""
        return [self.writes[name] for name in kernel_parameters(self.kernel) if name in self.writes]


class Plan(NamedTuple):
    """The launches of one pass, in order."""

    launches: Sequence[Launch]
    buffers: Mapping[str, View]
    """The arrays that the launches write. A family lists its scratch arrays; an empty one only
    gives a pointer its dtype."""
    strided: Collection[str] = ()
    """The inputs and results that are accessed through their strides. The others are contiguous."""


def join_plans(*plans: Plan, strided: Collection[str] = ()) -> Plan:
    """Return a plan with the launches and buffers of all `plans`, in order."""
    buffers = {name: view for plan in plans for name, view in plan.buffers.items()}
    return Plan([launch for plan in plans for launch in plan.launches], buffers, strided)


class GpuInfo(NamedTuple):
    """What a plan may know of the device. It changes no result, except where TF32 is missing."""

    capability: int
    """The compute capability, such as 90."""
    sm_count: int
    """How many multiprocessors it has, or 0 if that is not known."""

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a program may have."""
        return _SHARED_KIB.get(self.capability, 99) * 1024


class Problem(NamedTuple):
    """The argument of `Pass.plan`: a call on non-empty arrays, with their layouts and the GPU."""

    call: Call
    inputs: Mapping[str, View]
    results: Mapping[str, View]
    geometry: Geometry
    gpu: GpuInfo

    def numel(self, axes: Sequence[str]) -> int:
        """Return the product of the sizes of the named `axes`."""
        return math.prod(map(self.geometry.sizes.__getitem__, axes))

    def matrix_shape(self) -> tuple[int, int, int]:
        """The number of batch elements, of rows in each, and of columns."""
        geometry = self.geometry
        return self.numel(geometry.batch), self.numel(geometry.rows), geometry.sizes["cols"]

    def row_strides(self, **trailing: int) -> dict[str, int]:
        """Return the row stride of each named input that is non-contiguous but needs no copy.

        Each keyword names an input, and gives the number of its trailing axes that form a row.
        """
        strides = {}
        for name, view in self.inputs.items():
            stride = row_stride(view, trailing[name]) if view.strides and name in trailing else None
            if stride is not None:
                strides[name] = stride
        return strides

    def map_outputs(self, *names: str) -> dict[str, str | None]:
        """Return `Launch.writes` for the outputs `names`, disabling those not in `results`."""
        return {name: name if name in self.results else None for name in names}

    def mask_spec(self, straddles: bool = False) -> MaskSpec | None:
        """Return the kernel's dropout constant, or None without dropout.

        `straddles` says that a tile may start inside a Philox group.
        """
        call, key = self.call, self.inputs.get("key")
        if not call.p:
            return None
        if "row_ids" not in self.inputs:
            dropout.check_row_count(self.numel(self.geometry.rows))
        columns = "ragged" if call.ragged or straddles else "grouped"
        if dropout.shares_columns(call, len(self.geometry.mask_shape())):
            columns = "shared"
        words = key.shape[-1] if key else 2
        return MaskSpec(words, columns, "row_ids" in self.inputs, "col_ids" in self.inputs)

    def dropout_scalars(self, factor: float = 1.0) -> dict[str, int]:
        """Return the dropout threshold and scale as integers, encoded so that neither is 1.

        jax-triton turns an argument equal to 1 into a constant, and a new `p` must compile nothing.
        """
        if not (p := self.call.p):
            return {}
        (scale_bits,) = struct.unpack("i", struct.pack("f", factor * dropout.keep_scale(p)))
        return {"minus_threshold": -dropout.keep_threshold(p), "scale_bits": scale_bits}


def build_plan(call: Call, inputs: Mapping[str, View], gpu: GpuInfo) -> Plan:
    """Return the `Plan` of `call` for `inputs` on `gpu`, with its results among the buffers."""
    geometry = get_geometry(call, inputs)
    results = result_views(call, inputs, geometry)
    plan: Plan = get_pass(call).plan(Problem(call, inputs, results, geometry, gpu))
    null_key = {"key": View((0,), "int32")} if call.p and "key" not in inputs else {}
    return Plan(plan.launches, {**results, **plan.buffers, **null_key}, plan.strided)


def make_flags(tuple_type: Any, present: Collection[str]) -> Any:
    """Return a `tuple_type` named tuple of bools, True for the fields named in `present`."""
    return tuple_type._make([name in present for name in tuple_type._fields])


def grid_3d(size_x: int, size_yz: int) -> tuple[int, int, int]:
    """Return a grid `(size_x, y, z)` within CUDA's limits, with `y * z >= size_yz`."""
    size_z = -(-size_yz // _MAX_GRID_SIZE)
    return size_x, -(-size_yz // size_z), size_z


def warn_if_unsupported(capability: int) -> bool:
    """Warn and return True if the compute `capability` is too old for the kernels."""
    if is_unsupported := 0 < capability < MIN_CAPABILITY:
        warnings.warn(
            f"twinact takes the slower portable path, since this GPU is sm_{capability} and the "
            f"kernels need sm_{MIN_CAPABILITY} or later",
            stacklevel=1,
        )
    return is_unsupported


def require_triton(extra: str) -> None:
    """Raise an ImportError naming `extra` if Triton is missing. CUDA never falls back silently."""
    if TRITON_ERROR:
        raise ImportError(
            f"CUDA arrays need Triton, which failed to import ({TRITON_ERROR}). Install twinact "
            f"with its [{extra}] extra on Linux, or run inside `with portable():`."
        ) from TRITON_ERROR


class MaskSpec(NamedTuple):
    """What a kernel knows of the dropout mask at compile time."""

    words: int
    """How many words a key in device memory has, and 2 for one that is passed by value."""
    columns: str
    """One of "grouped", "ragged" (a tile may start mid-group) and "shared" (one draw a row)."""
    row_ids: bool
    col_ids: bool
    """Whether mask indices are loaded from these arrays, instead of being the arrays' own
    indices."""
