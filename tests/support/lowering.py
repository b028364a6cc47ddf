"""Lowering for CPU devices with the lowering rule of CUDA, which runs a pass per shard."""

import jax
from jax.interpreters import mlir

from jaxact._core import primitive
from shared_kernels.execution import portable

_shard_runner = jax.make_user_context(None)


def _lower_primitive(*args, **params):
    if _shard_runner.value is None:
        return primitive._lower_portably(*args, **params)
    return primitive._lower_pass(_shard_runner.value, *args, **params)


for _primitive in (primitive.twinact_p, primitive.meshless_p):
    mlir.register_lowering(_primitive, _lower_primitive, platform="cpu")


def lower_per_shard(run=portable.run_portable):
    """A context in which `run` replaces the kernels. It is part of `jit`'s cache key."""
    return _shard_runner(run)
