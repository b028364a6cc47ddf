"""One JAX primitive for every pass, with the rules that `triton_call` lacks.

The primitive can be batched, differentiated and partitioned, and chooses its implementation by
platform only when it is lowered. Calling `triton_call` no earlier than that also avoids the rule
of jax-triton 0.4.1 that fails under `jit` in JAX 0.12.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxact._core import compat, sharding
from jaxact._core.launcher import run_on_cuda
from jaxact._core.partitioning import run_partitioned
from shared_kernels.base.family import Arrays, Call, Run
from shared_kernels.execution import gradients, portable
from shared_kernels.execution.composite import is_composite

Names = tuple[str, ...]

twinact_p, meshless_p = Primitive("twinact"), Primitive("twinact_meshless")
"""`meshless_p` is for arrays whose types name no mesh, so its lowering requests the devices."""
compat.require_devices(meshless_p)


def bind_pass(call: Call, arrays: Arrays) -> Arrays:
    """Bind the primitive for the pass `call` on `arrays`, and return its results by name."""
    results = _bind_conformed(call, sharding.with_positions(call, arrays))
    return {name: result for (name, _), result in zip(call.results, results, strict=True)}


def _bind_conformed(call: Call, arrays: Arrays) -> Any:
    arrays = sharding.unify_shardings(call, arrays)
    mesh = sharding.get_mesh(map(jax.typeof, arrays.values()))
    primitive = meshless_p if mesh.empty else twinact_p
    return primitive.bind(*arrays.values(), call=call, names=tuple(arrays))


def _to_dict(names: Names, values: Sequence[Any]) -> Arrays:
    return dict(zip(names, values, strict=True))


def _to_list(call: Call, results: Arrays) -> list[Array]:
    return [results[name] for name, _ in call.results]


def _result_types(*types: Any, call: Call, names: Names) -> list[Any]:
    return sharding.result_types(call, _to_dict(names, types))


def _batching_rule(
    axis_data: Any, arrays: Sequence[Array], axes: Sequence[int | None], *, call: Call, names: Names
) -> tuple[list[Array], list[int | None]]:
    """Give every array a leading batch axis, so that one launch covers the whole batch."""
    batched = any(axis is not None for axis in axes)
    if batched:
        arrays = [compat.batch_first(*pair, axis_data) for pair in zip(arrays, axes, strict=True)]
        call = call.replace(batch_dims=call.batch_dims + 1)
    results = _bind_conformed(call, _to_dict(names, arrays))
    return results, [0 if batched else None] * len(results)


def _jvp_rule(
    values: Sequence[Array], tangents: Sequence[Any], *, call: Call, names: Names
) -> tuple[list[Array], list[Array]]:
    """Second derivatives: return primals from the primitive, tangents from the portable path."""
    gradients.check_smooth(call)
    arrays = _to_dict(names, values)
    nonzero = {n: t for n, t in _to_dict(names, tangents).items() if not isinstance(t, ad.Zero)}

    def portable_pass(perturbed: Arrays) -> list[Array]:
        return _to_list(call, sharding.run_portably(call, arrays | perturbed))

    _, out_tangents = jax.jvp(portable_pass, [{name: arrays[name] for name in nonzero}], [nonzero])
    return _bind_conformed(call, arrays), out_tangents


def _lower_pass(on_device: Run, context: Any, *values: Any, call: Call, names: Names) -> Any:
    """Lower `call` so that each device applies `on_device` to its shards of `values`."""
    single = compat.is_single_device(context)

    def run_shards(*arrays: Array) -> list[Array]:
        return _to_list(call, run_partitioned(on_device, call, _to_dict(names, arrays), single))

    context = compat.with_devices(context, sharding.get_mesh(context.avals_in))
    return mlir.lower_fun(run_shards)(context, *values)


def _lower_portably(context: Any, *values: Any, call: Call, names: Names) -> Any:
    """Lower `call` to plain JAX operations, which XLA can fuse, partition, cache and export."""

    def run_unsharded(*arrays: Array) -> list[Array]:
        results = sharding.run_portably(call, _to_dict(names, arrays), differentiable=False)
        return _to_list(call, results)

    if is_composite(call) and not sharding.is_mixed(sharding.get_mesh(context.avals_in)):
        # XLA would slice the chunks from the global array, and send them between the devices.
        return _lower_pass(portable.run_portable, context, *values, call=call, names=names)
    return mlir.lower_fun(run_unsharded)(context, *values)


for _primitive in (twinact_p, meshless_p):
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(_result_types)
    batching.fancy_primitive_batchers[_primitive] = _batching_rule
    ad.primitive_jvps[_primitive] = _jvp_rule
    mlir.register_lowering(_primitive, _lower_portably)
    mlir.register_lowering(_primitive, functools.partial(_lower_pass, run_on_cuda), platform="cuda")
