"""A family's `jax.custom_vjp`, which saves and computes only what the requested gradients need.

JAX caches the forward rule's jaxpr for each set of perturbed inputs. But it stores the structure of
the residuals, including which are inputs or batched, only for the set that it traced last. If the
structure depended on the set, JAX would use the wrong one and silently lose a gradient. So the
structure is constant here, and the set is encoded in the residuals' shapes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxact._core.primitive import bind_pass
from shared_kernels.base.arrays import FLOATS, dtype_of
from shared_kernels.base.family import Arrays, Call, Dtypes
from shared_kernels.execution import gradients


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NeedsGrad:
    """Which inputs of a `custom_vjp` need a gradient, as a pytree that can be a residual."""

    flags: Array
    """An empty array. Axis `i + 1` has size 2 if input `i` needs a gradient, and otherwise 1."""
    dtypes: tuple[tuple[str, str], ...] = dataclasses.field(metadata={"static": True})

    def input_dtypes(self) -> Dtypes:
        """Return the dtype of each input that needs a gradient, by the input's name."""
        pairs = zip(self.dtypes, self.flags.shape[1:], strict=True)
        return {name: dtype for (name, dtype), size in pairs if size == 2}

    def grad_dtypes(self) -> Dtypes:
        """Return the dtype of each gradient that is needed, by its name `d_<input>`."""
        return {f"d_{name}": dtype for name, dtype in self.input_dtypes().items()}

    def by_input(self, grads: Arrays) -> Arrays:
        """Return `grads`, whose keys are `d_<input>`, by input name; None where one is absent."""
        return {name: grads.get(f"d_{name}") for name, _ in self.dtypes}


def unwrap_primals(primals: Arrays) -> tuple[Arrays, NeedsGrad]:
    """Return the values of `primals`, which `symbolic_zeros` wraps, and which need a gradient."""
    flags = jnp.zeros((0, *(1 + primal.perturbed for primal in primals.values())), bool)
    dtypes = tuple((name, dtype_of(primal.value)) for name, primal in primals.items())
    return {name: primal.value for name, primal in primals.items()}, NeedsGrad(flags, dtypes)


def save_if(is_needed: bool, array: Array) -> Array:
    """Return a residual: the values of `array` if `is_needed`, and otherwise an empty array.

    Both are new values with a dependency on `array`, so `vmap` batches them alike.
    """
    return array[None][0] if is_needed else array[None][:0]


def _vjp_forward(call: Call, primals: Arrays) -> tuple[Arrays, tuple[Arrays, NeedsGrad]]:
    arrays, needs_grad = unwrap_primals(primals)
    results = bind_pass(call, arrays)
    values, floats = {**arrays, **results}, [n for n, dtype in needs_grad.dtypes if dtype in FLOATS]
    saved_per_input = [gradients.saved_names(call, values, [name]) for name in floats]
    required = gradients.saved_names(call, values, needs_grad.input_dtypes())
    saved = {name: values[name] for name in gradients.saved_names(call, values, floats)}
    for name in saved:
        if not all(name in names for names in saved_per_input):
            saved[name] = save_if(name in required, saved[name])
    return results, (saved, needs_grad)


def _vjp_backward(call: Call, residuals: Any, cotangents: Arrays) -> tuple[Arrays]:
    saved, needs_grad = residuals
    saved = {n: saved[n] for n in gradients.saved_names(call, saved, needs_grad.input_dtypes())}
    d_outputs = {f"d_{n}": c for n, c in cotangents.items() if not isinstance(c, SymbolicZero)}
    dtypes = needs_grad.grad_dtypes()
    grads = d_outputs and gradients.compute_vjp(bind_pass, call, saved | d_outputs, dtypes)
    return (needs_grad.by_input(grads),)


run_differentiable: Any = jax.custom_vjp(bind_pass, nondiff_argnums=(0,))
"""`bind_pass` for a forward pass, with the backward pass as its derivative."""
run_differentiable.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)
