"""JAX meshes of 8 CPU devices."""

import collections
import re

import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

AXIS_TYPES = {
    "auto": (AxisType.Auto,) * 2,
    "explicit": (AxisType.Explicit,) * 2,
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("a", "b"), AXIS_TYPES[kind], devices=jax.devices("cpu"))


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def run_and_count_collectives(function, *arrays):
    """The results, and how often each collective appears in the compiled program."""
    compiled = jax.jit(function).lower(*arrays).compile()
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return compiled(*arrays), collections.Counter(re.findall(pattern, compiled.as_text()))
