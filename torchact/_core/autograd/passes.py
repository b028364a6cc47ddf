"""Running one pass on real tensors, outside autograd: by the kernels, or on the portable path."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from shared_kernels.base.family import Arrays, Call
from shared_kernels.base.geometry import get_geometry
from shared_kernels.execution import launch, portable
from shared_kernels.execution.composite import is_composite, run_composite
from shared_kernels.random import dropout
from shared_kernels.random.keys import KeyWords
from torchact._core.compat import dispatcher, dynamo, tracing
from torchact._core.compat.tensor_types import PLAIN
from torchact._core.cuda import launch_cache
from torchact._core.cuda.launcher import BoundPlan
from torchact._core.portable import blocks, traceable
from torchact._core.runtime import device
from torchact._core.runtime.arrays import empty_results, get_view


@dynamo.skip_compile
def run_pass(
    call: Call, names: tuple[str, ...], tensors: Sequence[Tensor], key_words: KeyWords
) -> Sequence[Tensor]:
    """Run a checked `call` on `tensors`, which have the given `names`, and return new tensors.

    `key_words` is the dropout key if it is on the host, and otherwise empty.
    """
    plan: BoundPlan | None = launch_cache.get((call, names), tensors)
    if plan is None and are_materialized(tensors):
        plan = _cache_plan(call, names, tensors)
    if plan is not None:
        return plan(tensors, key_words)
    with dispatcher.below_autograd():
        return _run_without_plan(call, dict(zip(names, tensors, strict=True)), key_words)


def _cache_plan(call: Call, names: tuple[str, ...], tensors: Sequence[Tensor]) -> BoundPlan | None:
    """Return the result of `bind_plan`, and store it in the launch cache unless it is None."""
    if (plan := bind_plan(call, dict(zip(names, tensors, strict=True)))) is not None:
        launch_cache.put((call, names), tensors, plan)
    return plan


def plan_if_eager(call: Call, names: tuple[str, ...], tensors: Sequence[Any]) -> BoundPlan | None:
    """Build and cache the plan of `call`. Return None if the call must go through the operator."""
    is_plain = tracing.is_eager() and are_materialized(tensors)
    return _cache_plan(call, names, tensors) if is_plain else None


def bind_plan(call: Call, arrays: Arrays) -> BoundPlan | None:
    """Return the plan of a checked `call` on materialized `arrays`.

    Return None if the pass does not run as kernels, or if they still need `row_ids`.
    """
    if not _uses_kernels(call, arrays) or _needs_row_ids(call, arrays):
        return None
    launch.require_triton("torch")
    views = {name: get_view(tensor) for name, tensor in arrays.items()}
    index = next(iter(arrays.values())).get_device()
    gpu = launch.GpuInfo(device.get_capability(index), device.get_sm_count(index))
    return BoundPlan(launch.build_plan(call, views, gpu), arrays, list(dict(call.results)))


def are_materialized(tensors: Iterable[Any]) -> bool:
    """Whether each of `tensors` is a plain tensor whose storage contains its values.

    That is false for a subclass, for a `torch.func` wrapper, for `z.conj().imag`, whose storage has
    the opposite sign, and for the gradient of `sgn`, which has no storage.
    """
    try:
        return all(type(t) in PLAIN and t.data_ptr() and not t.is_neg() for t in tensors)
    except RuntimeError:  # a tensor has no data pointer
        return False


def _uses_kernels(call: Call, arrays: Arrays) -> bool:
    is_on_gpu = device.has_kernels(next(iter(arrays.values())))
    return is_on_gpu and not (is_composite(call) or portable.is_required(call, arrays))


def _needs_row_ids(call: Call, arrays: Arrays) -> bool:
    """Whether the mask of `call` is broadcast, and `arrays` lacks the `row_ids` that index it."""
    return bool(call.p and call.broadcast_dims) and "row_ids" not in arrays


def run_by_name(key_words: KeyWords, call: Call, arrays: Arrays) -> Arrays:
    """`run_pass` on arrays by name, for the inner passes of a composite."""
    results = run_pass(call, tuple(arrays), tuple(arrays.values()), key_words)
    return dict(zip(dict(call.results), results, strict=True))


def _run_without_plan(call: Call, arrays: Arrays, key_words: KeyWords) -> Sequence[Tensor]:
    like = next(iter(arrays.values()))
    if is_composite(call):
        run_inner = functools.partial(run_by_name, key_words)
        outputs = run_composite(run_inner, call, {name: t.detach() for name, t in arrays.items()})
        return [result.contiguous().detach() for result in outputs.values()]
    if _uses_kernels(call, arrays):
        if not are_materialized(arrays.values()):
            raise TypeError(f"the kernels cannot read the memory of these tensors: {list(arrays)}")
        rows = dropout.row_positions(call, get_geometry(call, arrays).mask_shape(), like)
        return run_pass(call, (*arrays, "row_ids"), (*arrays.values(), rows), key_words)
    # Under `portable()`, a tracer must see the portable operations, not the CPU blocks.
    is_intercepted = call.portable and tracing.is_intercepted()
    is_plain = like.is_cpu and not is_intercepted and are_materialized(arrays.values())
    if is_plain and blocks.is_supported(call, arrays):
        return blocks.run_pass(call, arrays, key_words)
    results = traceable.run_pass(call, arrays, key_words).values()
    if all(tensor.is_contiguous() for tensor in arrays.values()):
        return [result.contiguous().detach() for result in results]
    pairs = zip(empty_results(call, arrays), results, strict=True)  # with the kernels' strides
    return [empty.copy_(result) for empty, result in pairs]
