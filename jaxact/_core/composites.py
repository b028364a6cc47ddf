"""Any composite as one `jax.custom_vjp`.

Its inner passes and matmuls are sharded one by one, unless it has `collectives`. Then each device
runs the whole composite on its shards.
"""

import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AxisType

from jaxact._core import autodiff, dispatch, primitive, reduced, sharding
from jaxact._core.partitioning import run_partitioned
from shared_kernels.base.family import Arrays, Call, Run
from shared_kernels.execution.composite import get_composite


@functools.partial(jax.jit, static_argnums=0)
def apply(call: Call, inputs: Arrays) -> Any:
    """Return the outputs of a checked call, in the order of `call.results`."""
    composite, mesh = get_composite(call), sharding.get_mesh(map(jax.typeof, inputs.values()))
    # The split of an automatic axis is unknown while tracing, and so are the residuals' shapes. And
    # JAX cannot lower the residuals of a `shard_map` inside another.
    is_nested = mesh.manual_axes and mesh.explicit_axes
    if composite.collectives and (is_nested or sharding.mesh_axes(mesh, AxisType.Auto)):
        outputs = reduced.defer_gradient_sums(dispatch.run_checked, call, inputs)
    elif composite.collectives and mesh.explicit_axes:
        conformed = sharding.with_positions(call, inputs) | reduced.unify_shardings(call, inputs)
        outputs = run_partitioned(_run_differentiable, call, conformed, differentiable=True)
        outputs = sharding.shard_like_inputs(call, inputs, outputs)
    elif composite.axes(call.options).by_array:
        outputs = reduced.defer_gradient_sums(_run_differentiable, call, inputs)
    else:
        outputs = _run_differentiable(call, inputs)
    return [outputs[name] for name, _ in call.results]


def _run_differentiable(call: Call, inputs: Arrays) -> Any:
    if call.portable and get_composite(call).is_smooth:  # a `custom_vjp` has no forward mode
        return _run_primal(dispatch.run_checked, call, inputs)
    return _with_custom_vjp(call, sharding.unify_varying(inputs))


def _run_primal(run: Run, call: Call, inputs: Arrays) -> Arrays:
    composite = get_composite(call)
    return run(call, inputs) if composite.collectives else composite.evaluate(run, call, inputs)


def _vjp_forward(call: Call, primals: Arrays) -> tuple[Arrays, Any]:
    composite, (inputs, needs_grad) = get_composite(call), autodiff.unwrap_primals(primals)
    arrays, saved = composite.prepare_vjp(
        primitive.bind_pass, call, inputs, needs_grad.grad_dtypes()
    )
    outputs = composite.forward(primitive.bind_pass, call, arrays)
    # The structure of the residuals may not depend on `needs_grad`; see `autodiff`.
    for name, source in composite.optional_residuals:
        if name not in saved:
            saved[name] = autodiff.save_if(False, (inputs | outputs)[source])
    unsaved = {name: autodiff.save_if(False, a) for name, a in inputs.items() if name not in saved}
    return outputs, (saved, unsaved, needs_grad)


def _vjp_backward(call: Call, residuals: Any, cotangents: Arrays) -> tuple[Arrays]:
    (saved, unsaved, needs_grad), composite, gradients = residuals, get_composite(call), {}
    if d_outputs := {f"d_{n}": c for n, c in cotangents.items() if not isinstance(c, SymbolicZero)}:
        arrays = saved | d_outputs
        gradients = composite.run_vjp_backward(
            primitive.bind_pass, call, arrays, needs_grad.grad_dtypes()
        )
    # The placeholder of an unsaved input has a leading axis of size 0. Its sum has the sharding.
    inputs = saved | {name: placeholder.sum(0) for name, placeholder in unsaved.items()}
    pairs = needs_grad.by_input(gradients).items()
    return ({n: g if g is None else sharding.shard_like(inputs[n], g) for n, g in pairs},)


_with_custom_vjp: Any = jax.custom_vjp(
    lambda call, inputs: _run_primal(primitive.bind_pass, call, inputs), nondiff_argnums=(0,)
)
_with_custom_vjp.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)
