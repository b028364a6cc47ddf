"""How a composite is declared: kernel passes and a framework's matmuls under one VJP.

    residuals = composite.residuals(run, call, inputs, needs_grad)
    outputs   = composite.forward(run, call, inputs | residuals)
    gradients = composite.backward(run, call, saved | output_gradients)

`run` executes a pass of a family, and `get_namespace` provides the matmuls. Each package wraps
these functions in one `jax.custom_vjp` or `torch.autograd.Function`, which saves the residuals.

Where that wrapper cannot run, as under `torch.func` and `torch.export`, the composite is one
operator whose passes are `run_composite`. It saves only the arrays in `save_for_backward`, and its
backward pass recomputes the residuals. Its shapes, sharding and batching follow from `axes`. A
composite without residuals may always run as that operator, like a family, and save its outputs.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import cast

from shared_kernels.base.arrays import get_namespace
from shared_kernels.base.family import FAMILIES, MASK_AXES, Arrays, Call, Dtypes, Operation, Run
from shared_kernels.base.geometry import get_geometry


@dataclass(frozen=True, kw_only=True)
class Composite(Operation):
    """An operation that has no kernel of its own."""

    residuals: Callable[[Run, Call, Arrays, Dtypes], Arrays] = lambda *arguments: {}
    """The intermediate arrays, from the inputs and `needs_grad`, which maps each requested gradient
    to its dtype. If `call.backward` is set, only those that `backward` reads are needed."""
    forward: Callable[[Run, Call, Arrays], Arrays]
    """The outputs in `call.results`, from the inputs and the residuals. For second derivatives the
    framework differentiates it and `residuals`, unless `is_smooth` is False."""
    backward: Callable[[Run, Call, Arrays], Arrays]
    """The gradients in `call.results`, from the saved arrays and the outputs' gradients. An unused
    output has no gradient, and an input gradient that is then zero may be omitted."""
    saved: Callable[[Call], Collection[str]] | None = None
    """The inputs and residuals that `backward` reads. None means all, which `is_smooth` needs."""
    optional_residuals: tuple[tuple[str, str], ...] = ()
    """`(residual, source)` for each saved residual that only some `needs_grad` produce. JAX saves
    an empty placeholder for it, which `vmap` batches like the input or output `source`."""
    supports_batch_dims: bool = False
    """Whether the functions accept `call.batch_dims`. If not, `run_composite` loops over them."""
    is_inlined: bool = False
    """Whether tracers and DTensor see the inner passes and matmuls instead of one operator. Such a
    composite needs no `axes`."""

    def evaluate(self, run: Run, call: Call, inputs: Arrays) -> Arrays:
        """Compute the outputs, and no residual that only a gradient needs."""
        return self.forward(run, call, {**inputs, **self.residuals(run, call, inputs, {})})

    def prepare_vjp(
        self, run: Run, call: Call, inputs: Arrays, needs_grad: Dtypes
    ) -> tuple[Arrays, Arrays]:
        """Return the arrays for `forward`, and those to save for the gradients in `needs_grad`."""
        arrays = {**inputs, **self.residuals(run, call, inputs, needs_grad)}
        names = (*self.saved(call), *MASK_AXES) if self.saved else arrays
        return arrays, {name: arrays[name] for name in names if name in arrays}

    def run_vjp_backward(self, run: Run, call: Call, arrays: Arrays, needs_grad: Dtypes) -> Arrays:
        """Return the gradients in `needs_grad`, for the forward pass `call`."""
        call = call.replace(results=(*needs_grad.items(),), backward=True)
        return self.backward(run, call, arrays)


def get_composite(call: Call) -> Composite:
    """Return the `Composite` that `call.family` names."""
    return cast(Composite, FAMILIES[call.family])


def is_composite(call: Call) -> bool:
    """Whether `call` names a composite instead of a kernel family."""
    return isinstance(FAMILIES[call.family], Composite)


def run_composite(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Run the forward or backward pass of a composite's operator on one device."""
    composite, dtypes = get_composite(call), dict(call.results)
    if call.batch_dims and not composite.supports_batch_dims:
        results = _loop_over_batch(run, call, arrays)
    elif call.backward:
        residuals = composite.residuals(run, call, arrays, dtypes)
        results = composite.backward(run, call, {**arrays, **residuals})
    else:
        results = composite.evaluate(run, call, arrays)
    for name in [name for name in dtypes if name not in results]:
        like, shape = next(iter(arrays.values())), get_geometry(call, arrays).shapes[name]
        results[name] = get_namespace(like).zeros(shape, dtypes[name], like)
    return {name: results[name] for name in dtypes}


def _loop_over_batch(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Run a pass on each batch element and stack the results. An empty batch gives no results."""
    like, shapes = next(iter(arrays.values())), get_geometry(call, arrays).shapes
    unbatched = call.replace(batch_dims=0)
    elements = [
        run_composite(run, unbatched, {name: array[index] for name, array in arrays.items()})
        for index in itertools.product(*map(range, like.shape[: call.batch_dims]))
    ]
    return {
        name: get_namespace(like).stack([e[name] for e in elements], 0).reshape(shapes[name])
        for name, _ in (call.results if elements else ())
    }
