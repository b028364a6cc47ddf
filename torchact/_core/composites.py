"""Any composite as one `torch.autograd.Function`, or as the operator where no Function can run."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from shared_kernels.base.arrays import dtype_of
from shared_kernels.base.family import Arrays, Call, Dtypes, Run
from shared_kernels.execution.composite import get_composite
from shared_kernels.execution.gradients import check_smooth
from shared_kernels.random.keys import KeyWords
from torchact._core import dispatch
from torchact._core.autograd import passes
from torchact._core.compat import checkpoints, dynamo, tensor_types, tracing


def apply(call: Call, inputs: Arrays, key_words: KeyWords = ()) -> Sequence[Tensor]:
    """Return the outputs of a checked call, in the order of `call.results`.

    `key_words` is a key on the host. On DTensors, each rank runs the composite on its shards.
    """
    run = functools.partial(_run_differentiable, key_words)
    if not get_composite(call).is_inlined and any(map(tensor_types.is_dtensor, inputs.values())):
        run = functools.partial(dispatch.run_on_shards, run)
    outputs = run(call, inputs)
    return [outputs[name] for name, _ in call.results]


@dynamo.skip_compile
def _run_differentiable(key_words: KeyWords, call: Call, inputs: Arrays) -> Arrays:
    can_use_function = not (tracing.is_transformed() or tracing.is_exporting())
    needs_grad = {f"d_{name}": dtype_of(t) for name, t in inputs.items() if t.requires_grad}
    if can_use_function and needs_grad and is_grad_enabled():
        outputs = _Composite.apply((call, tuple(inputs), needs_grad), key_words, *inputs.values())
        return dict(zip(dict(call.results), outputs, strict=True))
    # A compiled graph launches inlined passes with less host time than the operator's Python.
    if get_composite(call).is_inlined or (can_use_function and is_dynamo_compiling()):
        return get_composite(call).evaluate(_select_run(key_words, inputs.values()), call, inputs)
    return dispatch.run_checked(call, inputs, key_words)


def _select_run(key_words: KeyWords, tensors: Iterable[Tensor]) -> Run:
    """The `Run` for inner passes. In eager mode it skips their dispatch, and records no graph."""
    if tracing.is_eager() and passes.are_materialized(tensors):
        return functools.partial(passes.run_by_name, key_words)
    return functools.partial(dispatch.run_checked, key_words=key_words)


class _SaveEarly(torch.autograd.Function):
    """Saves tensors for `_Composite`, whose own would be saved only after its `forward` returns.

    A checkpoint's recomputation stops once it has the last saved tensor. So if a composite ends the
    checkpoint, as a down projection does, its outputs are not computed again. `dummy_input` only
    gives the result a `grad_fn`, which is outside the graph and so needs no `backward`.
    """

    @staticmethod
    def forward(ctx: Any, dummy_input: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return dummy_input.clone()


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: tuple[Call, tuple[str, ...], Dtypes], key_words: KeyWords, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        call, names, needs_grad = spec
        run, inputs = _select_run(key_words, tensors), dict(zip(names, tensors, strict=True))
        arrays, saved = get_composite(call).prepare_vjp(run, call, inputs, needs_grad)
        ctx.spec, ctx.key_words, ctx.saved_names = spec, key_words, tuple(saved)
        ctx.saver = None
        if is_dynamo_compiling() or checkpoints.current_checkpoint() is None:
            ctx.save_for_backward(*saved.values())
        else:
            with torch.enable_grad():
                ctx.saver = _SaveEarly.apply(torch.empty(0, requires_grad=True), *saved.values())
        outputs = get_composite(call).forward(run, call, arrays)
        if not is_dynamo_compiling():  # a compiled graph passes zeros for an unused output
            ctx.set_materialize_grads(False)
        # Autograd forbids in-place changes to a view that a Function returns, as these may be.
        return tuple([outputs[name].detach() for name, _ in call.results])

    @staticmethod
    @dynamo.skip_compile
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, names, needs_grad = ctx.spec
        tensors = ctx.saved_tensors if ctx.saver is None else ctx.saver.grad_fn.saved_tensors
        saved = dict(zip(ctx.saved_names, tensors, strict=True))
        if ctx.saver is not None and not checkpoints.is_graph_retained():
            ctx.saver = None  # the engine never visits that node, and so would not free it
        pairs = zip(call.results, grads, strict=True)
        d_outputs = {f"d_{name}": grad for (name, _), grad in pairs if grad is not None}
        gradients: Arrays = {}
        if d_outputs and is_grad_enabled():  # `create_graph=True`, and the residuals have no graph
            check_smooth(call)
            inputs = {name: saved[name].view_as(saved[name]) for name in names}
            run: Run = functools.partial(dispatch.run_checked, key_words=ctx.key_words)
            outputs = get_composite(call).evaluate(run, call, inputs)
            ys = [outputs[name.removeprefix("d_")] for name in d_outputs]
            xs = [inputs[name.removeprefix("d_")] for name in needs_grad]
            d_ys = list(d_outputs.values())
            results = torch.autograd.grad(ys, xs, d_ys, create_graph=True, allow_unused=True)
            gradients = dict(zip(needs_grad, results, strict=True))
        elif d_outputs:
            arrays = {**saved, **d_outputs}
            run = _select_run(ctx.key_words, arrays.values())
            gradients = get_composite(call).run_vjp_backward(run, call, arrays, needs_grad)
        return None, None, *[gradients.get(f"d_{name}") for name in names]
