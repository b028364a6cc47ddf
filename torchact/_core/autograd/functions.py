"""The three routes to a differentiable pass.

1. Eager: a call on plain tensors runs directly, inside the Function `_Eager`.
2. The operator, for tracers, tensor subclasses and the transforms of `torch.func`. Its autograd
   kernel records the pass for autograd with the same Function.
3. Forward mode takes `_WithTangents`, because its `jvp` uses `torch.func`, which an operator's
   autograd kernel may not call.

Both passes take these routes, so the backward pass is itself differentiable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution.gradients import check_smooth
from shared_kernels.random.keys import KeyWords
from torchact._core.autograd import operator, passes
from torchact._core.autograd.vjp import Vjp, get_vjp
from torchact._core.compat import dispatcher, dynamo, tracing
from torchact._core.cuda import launch_cache
from torchact._core.portable import traceable

_NO_FORWARD_MODE = "torchact has forward mode only outside torch.compile and export"


def run_differentiable(call: Call, arrays: Arrays, key_words: KeyWords = ()) -> Arrays:
    """Run the pass `call` on `arrays` by one of the three routes. Return the results by name.

    `key_words` is the dropout key if it is on the host, and otherwise empty.
    """
    results: Sequence[Tensor]
    if _runs_eagerly(call, arrays):
        results = passes.run_pass(call, tuple(arrays), tuple(arrays.values()), key_words)
        results = _record_pass(call, arrays, key_words, results)
    elif any(tracing.is_batched_gradient(tensor) for tensor in arrays.values()):
        return traceable.run_pass(call, arrays, key_words)
    elif not tracing.is_forward_mode():
        results = operator.call_operator(call, arrays, key_words)
    elif torch.compiler.is_compiling():
        # On an exception the compiler falls back to eager mode, unless `fullgraph` is set.
        raise NotImplementedError(_NO_FORWARD_MODE)
    else:
        results = _with_tangents(_PassInfo(call, list(arrays), key_words), *arrays.values())
    return dict(zip([name for name, _ in call.results], results, strict=True))


def _runs_eagerly(call: Call, arrays: Arrays) -> bool:
    if tracing.is_eager():
        return passes.are_materialized(arrays.values())
    # Under `portable()`, a tracer other than Dynamo gets PyTorch's own operators.
    needs_operator = (
        is_dynamo_compiling() or tracing.is_transformed() or tracing.has_operator_mode()
    )
    return call.portable and not needs_operator


# Route 1


@dynamo.skip_compile
def _run_backward(ctx: Any, *grads: Tensor | None) -> Any:
    vjp, key_words, _ = ctx.pass_state
    saved, needs_grad = ctx.saved_tensors, ctx.needs_input_grad
    is_eager = not (is_dynamo_compiling() or is_grad_enabled() or tracing.has_mode())
    if is_eager and (backward := vjp.single_pass(needs_grad, *map(type, grads))) is not None:
        call, names, order_grads = backward
        tensors = saved + (grads if len(grads) == 1 else (*[g for g in grads if g is not None],))
        plan = launch_cache.get((call, names), tensors)
        if plan := plan or passes.plan_if_eager(call, names, tensors):
            return order_grads((*plan(tensors, key_words), *grads, None))

    # The general case: anything other than one backward pass of kernels.
    run_pass = traceable.run_pass if vjp.call.backward else run_differentiable
    run = functools.partial(run_pass, key_words=key_words)
    return None, *vjp.compute_gradients(run, saved, grads, needs_grad[1:])


class _Eager(dispatcher.BareFunction):
    @staticmethod
    @dynamo.skip_compile
    def forward(ctx: Any, pass_state: tuple[Vjp, KeyWords, Any], *tensors: Tensor) -> Any:
        vjp, key_words, plan = ctx.pass_state = pass_state
        results = plan(tensors, key_words)
        # What `set_materialize_grads` and `save_for_backward` do, without their frames.
        ctx.materialize_grads, ctx.to_save = False, vjp.select_saved(tensors + results)
        return results

    backward = staticmethod(_run_backward)


apply_eager: Callable[..., tuple[Tensor, ...]] = dispatcher.bare_apply(_Eager)
"""`apply_eager((vjp, key_words, plan), *inputs)` runs `plan` and records it for autograd."""


def _record_pass(
    call: Call, arrays: Arrays, key_words: KeyWords, results: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Return `results`, which `call` has computed from `arrays`, attached to the autograd graph."""
    if not (is_grad_enabled() and any(tensor.requires_grad for tensor in arrays.values())):
        return results
    with dispatcher.single_level_autograd():
        # The Function outlives this call, and must not keep a reference to its own results.
        pending = [tuple(results)]
        vjp = get_vjp(call, arrays)
        return apply_eager((vjp, key_words, lambda *_: pending.pop()), *arrays.values())


# Route 2


@dynamo.skip_compile
def _autograd_kernel(
    keys: Any, text: str, tensors: Sequence[Tensor], key_words: Sequence[int] = ()
) -> Sequence[Tensor]:
    """The autograd kernel of `torchact::run`. Each level of `torch.func` calls it once."""
    if tracing.is_forward_mode() and any(map(_has_tangent, tensors)):
        raise NotImplementedError(_NO_FORWARD_MODE)
    results = dispatcher.redispatch_below_autograd(operator.RUN, keys, text, tensors, key_words)
    return list(_record_pass(*operator.decode_call(text, tensors), tuple(key_words), results))


operator.LIBRARY.impl("run", _autograd_kernel, "Autograd", with_keyset=True)


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


# Route 3


class _PassInfo:
    """The non-tensor arguments of a pass. It is a class because `torch.func` flattens tuples."""

    def __init__(self, call: Call, names: list[str], key_words: KeyWords) -> None:
        self.call, self.names, self.key_words = call, names, key_words

    def to_arrays(self, tensors: Sequence[Tensor]) -> Arrays:
        return dict(zip(self.names, tensors, strict=True))


class _WithTangents(torch.autograd.Function):
    @staticmethod
    def forward(spec: _PassInfo, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(operator.call_operator(spec.call, spec.to_arrays(tensors), spec.key_words))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        spec, *tensors = inputs
        vjp = get_vjp(spec.call, spec.to_arrays(tensors), all_need_grad=True)
        ctx.pass_state, saved = (vjp, spec.key_words, None), vjp.select_saved((*tensors, *output))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.results = [(result.shape, result.dtype, result.device) for result in output]

    backward = staticmethod(_run_backward)

    @staticmethod
    def jvp(ctx: Any, no_tangent: None, *tangents: Tensor | None) -> Any:
        """Return the output tangents for `tangents`, by transposing the VJP, which is linear."""
        needs_grad = [tangent is not None for tangent in tangents]
        vjp, key_words, _ = ctx.pass_state
        check_smooth(vjp.call)
        run = functools.partial(traceable.run_pass, key_words=key_words)

        def run_vjp(grads: dict[int, Tensor]) -> dict[int, Tensor]:
            d_outputs = [grads.get(i) for i in range(len(ctx.results))]
            d_inputs = enumerate(vjp.compute_gradients(run, saved, d_outputs, needs_grad))
            return {i: gradient for i, gradient in d_inputs if gradient is not None}

        zeros = {
            i: torch.zeros(shape, dtype=dtype, device=device)
            for i, (shape, dtype, device) in enumerate(ctx.results)
            if dtype.is_floating_point
        }
        with dispatcher.outer_forward_mode(ctx.saved_tensors) as saved:
            gradients, transpose = torch.func.vjp(run_vjp, zeros)[:2]
            (out_tangents,) = transpose({i: tangents[i] for i in gradients})
        return tuple(out_tangents.get(i) for i in range(len(ctx.results)))

    @staticmethod
    def vmap(info: Any, axes: Any, spec: _PassInfo, *tensors: Tensor) -> tuple[Any, int]:
        arrays = spec.to_arrays(tensors)
        call, arrays = operator.batch_call(spec.call, arrays, axes[1:], info.batch_size)
        return tuple(run_differentiable(call, arrays, spec.key_words).values()), 0


@dynamo.skip_compile
def _with_tangents(*arguments: Any) -> Any:
    return _WithTangents.apply(*arguments)
