"""Validate a public function's arguments and run its differentiable pass."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from shared_kernels.base.family import FAMILIES, Arrays, Call, Run
from shared_kernels.random.keys import KeyWords
from torchact._core.autograd import functions, passes
from torchact._core.autograd.vjp import get_vjp
from torchact._core.compat import dispatcher, tensor_types, tracing
from torchact._core.cuda import launch_cache
from torchact._core.interop import fx, jagged
from torchact._core.runtime import device, keys
from torchact._core.runtime.matmul import autocast_dtype
from torchact._core.runtime.state import state


def apply(call: Call, given: Arrays, key: Any = None) -> Sequence[Tensor]:
    """Validate `call` and the inputs `given`, run the pass with dropout `key`, return its results.

    The first entry of `given` is the main tensor. Any other entry may be None. Stored `torch.fx`
    graphs call this function, so its name and its parameters may not change.
    """
    if is_dynamo_compiling() or state.portable or tracing.has_mode():
        return _check_and_run(call, given, key)
    arrays = {name: t for name, t in given.items() if t is not None} if len(given) > 1 else given
    signature, tensors = (call, *arrays), (*arrays.values(),)
    if (cached := launch_cache.get(signature, tensors)) is None:
        if (cached := _prepare_eager(call, given)) is None:
            return _check_and_run(call, given, key)
        launch_cache.put(signature, tensors, cached)

    vjp, plan = cached
    key_words = keys.resolve_key(key, tensors[0], True) if call.p else ()
    if type(key_words) is not tuple:
        return (*functions.run_differentiable(vjp.call, {**arrays, "key": key_words}).values(),)
    if vjp.requires_grad and is_grad_enabled():
        return functions.apply_eager((vjp, key_words, plan), *tensors)
    results: Sequence[Tensor] = plan(tensors, key_words)
    return results


def _prepare_eager(call: Call, inputs: Arrays) -> Any:
    """Return `(vjp, plan)` if `call` on `inputs` can launch its kernels directly, or else None."""
    main = next(iter(inputs.values()))
    if not (tracing.is_eager() and passes.are_materialized([main]) and device.has_kernels(main)):
        return None
    call, arrays = prepare_call(call, inputs)
    if not (call.results and main.ndim and passes.are_materialized(arrays.values())):
        return None
    plan = passes.bind_plan(call, arrays)
    return plan and (get_vjp(call, arrays), plan)


def _check_and_run(call: Call, inputs: Arrays, key: Any) -> Sequence[Tensor]:
    if fx.has_proxy(*inputs.values(), key):  # a stored graph is traced again when it is loaded
        return fx.record_call(apply, {"call": call, "given": inputs, "key": key})
    if jagged.is_jagged(next(iter(inputs.values()))):
        return jagged.apply_to_values(apply, call, inputs, key)
    call, arrays = prepare_call(call, inputs)
    main = next(iter(arrays.values()))
    if not call.results:
        return [main]
    if main.ndim == 0:
        vectors = {name: t if t.ndim else t[None] for name, t in arrays.items()}
        return [dispatcher.reshape_result(result, ()) for result in apply(call, vectors, key)]
    return list(run_checked(call, *with_key(call, arrays, key)).values())


def prepare_call(call: Call, inputs: Arrays) -> tuple[Call, Arrays]:
    """Validate `inputs`. Return `call` with `results` and `portable` set, and the tensors by name.

    The tensors omit optional inputs that are None.
    """
    family, main = FAMILIES[call.family], next(iter(inputs))
    labels = family.labels(call.options)
    arrays = {name: value for name, value in inputs.items() if value is not None or name == main}
    for name, value in arrays.items():
        check_tensor(labels.get(name, name), value, inputs[main])
    results = tuple(family.check(call, arrays).items())
    return call.replace(results=results, portable=state.portable), arrays


def check_tensor(name: str, value: Any, main: Tensor) -> None:
    """Check that `value` is a dense tensor on the device of `main`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout == torch.jagged:
        raise TypeError(f"{name} is a jagged tensor; it must be dense, like the input")
    if value.is_nested:
        raise TypeError(f"{name} is a strided nested tensor; it must have layout=torch.jagged")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {value.layout} one")
    if value is not main and value.device != main.device:
        raise ValueError(
            f"{name} is on {value.device}; it must be on {main.device}, like the input"
        )


def autocast_operands(**operands: Tensor) -> Arrays:
    """Return the validated matmul `operands` by name, in the autocast dtype if that is enabled."""
    main = next(iter(operands.values()))
    for name, tensor in operands.items():
        check_tensor(name, tensor, main)
    dtype = autocast_dtype(main)
    castable = () if dtype is None else (torch.float16, torch.bfloat16, torch.float32)
    return {name: t.to(dtype) if t.dtype in castable else t for name, t in operands.items()}


def with_key(call: Call, arrays: Arrays, key: Any) -> tuple[Arrays, KeyWords]:
    """Resolve `key`, drawing one if it is None, and return `(arrays, key_words)` for `call`.

    A host key is returned as `key_words`, and a tensor key is added to `arrays`. Without dropout
    there is neither.
    """
    if not call.p:
        return arrays, ()
    key_words = keys.resolve_key(key, next(iter(arrays.values())))
    if isinstance(key_words, tuple):
        return arrays, key_words
    return {**arrays, "key": key_words}, ()


def run_checked(call: Call, arrays: Arrays, key_words: KeyWords = ()) -> Arrays:
    """Run a checked `call` differentiably on tensors or DTensors. Return the results by name."""
    if any(tensor_types.is_dtensor(tensor) for tensor in arrays.values()):
        run = functools.partial(functions.run_differentiable, key_words=key_words)
        return run_on_shards(run, call, arrays)
    return functions.run_differentiable(call, arrays, key_words)


def run_on_shards(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Apply `run` to this rank's shards of the DTensors `arrays`, and return DTensors by name."""
    from torchact._core.interop import dtensor  # importing DTensor takes a second

    return dtensor.run_by_shard(run, call, arrays)
