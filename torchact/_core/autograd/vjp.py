"""The VJP of one pass, in terms of autograd's lists of tensors. It does not depend on shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shared_kernels.base.arrays import dtype_of
from shared_kernels.base.family import Arrays, Call, Run
from shared_kernels.execution import gradients
from torchact._core.runtime.arrays import make_getter

Gradients = Sequence[Tensor | None]


class BackwardPass(NamedTuple):
    """The backward pass for one set of incoming gradients and one set of requested gradients."""

    call: Call
    names: tuple[str, ...]
    """The names of its inputs: the saved tensors, then the incoming gradients that are not None."""
    order_grads: Callable[[Sequence[Any]], Gradients]
    """Maps `(*results, *incoming, None)` to the tuple that the Function's `backward` returns."""


def get_vjp(call: Call, arrays: Arrays, all_need_grad: bool = False) -> Vjp:
    """Return the cached `Vjp` of a checked `call`, for the dtypes and `requires_grad` of `arrays`.

    With `all_need_grad`, every input counts as requiring a gradient.
    """
    inputs = [(n, dtype_of(t), all_need_grad or t.requires_grad) for n, t in arrays.items()]
    return _cached_vjp(call, tuple(inputs))


class Vjp:
    """Which tensors the pass `call` saves, and how its gradients are computed from them.

    `inputs` has the name, the dtype and `requires_grad` of each input.
    """

    def __init__(self, call: Call, inputs: Sequence[tuple[str, str, bool]]) -> None:
        self.call = call
        self.inputs = {name: dtype for name, dtype, _ in inputs}
        self.results = [name for name, _ in call.results]
        names, grad_names = [*self.inputs, *self.results], [n for n, _, needs in inputs if needs]
        self.requires_grad = bool(grad_names)
        self.saved_names = (
            list(self.inputs) if call.backward else gradients.saved_names(call, names, grad_names)
        )
        self.select_saved = make_getter([names.index(name) for name in self.saved_names])
        """Maps `(*inputs, *results)` to the tensors to save for the backward pass."""
        self.single_pass = functools.cache(self._single_pass)

    def compute_gradients(
        self, run: Run, saved: Sequence[Tensor], grads: Gradients, needs_grad: Sequence[bool]
    ) -> Gradients:
        """Return each input's gradient, or None where `needs_grad` is false.

        `grads` are the gradients of the results, and `run` runs each backward pass.
        """
        saved_arrays = dict(zip(self.saved_names, saved, strict=True))
        d_outputs = {n: g for n, g in zip(self.results, grads, strict=True) if g is not None}
        if not d_outputs:
            return [None] * len(self.inputs)
        if self.call.backward:
            names = [name for name, need in zip(self.inputs, needs_grad, strict=True) if need]
            d_inputs = self._double_backward(run, saved_arrays, d_outputs, names)
            return [d_inputs.get(name) for name in self.inputs]
        arrays = {**saved_arrays, **{f"d_{name}": gradient for name, gradient in d_outputs.items()}}
        d_inputs = gradients.compute_vjp(run, self.call, arrays, self._grad_dtypes(needs_grad))
        return [d_inputs.get(f"d_{name}") for name in self.inputs]

    def _grad_dtypes(self, needs_grad: Sequence[bool]) -> dict[str, str]:
        pairs = zip(self.inputs.items(), needs_grad, strict=True)
        return {f"d_{name}": dtype for (name, dtype), need in pairs if need}

    def _double_backward(self, run: Run, arrays: Arrays, grads: Arrays, names: list[str]) -> Arrays:
        """Return the VJP of a backward pass at `arrays`, for `grads`, by input in `names`.

        `run` must use PyTorch's own operations, so that `torch.func` can differentiate it.
        """
        gradients.check_smooth(self.call)

        def backward_pass(perturbed: Arrays) -> Arrays:
            results = run(self.call, {**arrays, **perturbed})
            return {name: results[name] for name in grads}

        run_vjp = torch.func.vjp(backward_pass, {name: arrays[name] for name in names})[1]
        return dict(run_vjp(grads)[0])

    def _single_pass(self, needs_grad: tuple[bool, ...], *grad_types: type) -> BackwardPass | None:
        """Return the backward pass if `compute_gradients` is one pass of kernels, or else None.

        Args:
            needs_grad: The Function's `needs_input_grad`. Its first item is not for a tensor.
            grad_types: The type of each result's gradient, which is `NoneType` if it has none.
        """
        pairs = zip(self.results, grad_types, strict=True)
        incoming = [f"d_{name}" for name, cls in pairs if cls is not type(None)]
        if self.call.backward or not incoming:
            return None
        names, grad_dtypes = (*self.saved_names, *incoming), self._grad_dtypes(needs_grad[1:])
        calls, sources = gradients.plan_backward(self.call, names, grad_dtypes)
        if len(calls) != 1 or calls[0].portable:
            return None
        # Autograd itself casts a gradient that is passed through in another dtype.
        available = [*dict(calls[0].results), *(f"d_{name}" for name in self.results), None]
        indices = [available.index(sources.get(f"d_{name}")) for name in self.inputs]
        return BackwardPass(calls[0], names, make_getter([len(available) - 1, *indices]))


_cached_vjp = functools.lru_cache(maxsize=1024)(Vjp)
