"""Validate a public function's arguments and run its differentiable pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxact._core import autodiff, compat, sharding, state
from jaxact._core.arrays import as_array, is_weak
from jaxact._core.keys import key_words
from jaxact._core.reduced import defer_gradient_sums
from shared_kernels.base.arrays import FLOATS
from shared_kernels.base.family import FAMILIES, Arrays, Call


def apply(call: Call, inputs: Arrays, key: Any = None) -> list[Array]:
    """Validate `call` and `inputs`, run the pass with dropout `key`, and return its results.

    The first entry of `inputs` is the main array. Any other entry may be None.
    """
    main = next(iter(inputs))
    if any(map(is_weak, inputs.values())):
        inputs = _promote_weak(call, inputs)
    call, arrays = prepare_call(call, inputs, key)
    results: list[Array] = run_jitted(call, main, arrays) if call.results else [arrays[main]]
    if is_weak(inputs[main]):
        return [compat.weakly_typed(y) if y.dtype == arrays[main].dtype else y for y in results]
    return results


def _promote_weak(call: Call, inputs: Arrays) -> Arrays:
    """Return `inputs`, with each weakly typed one cast to the dtype of its strongly typed peers.

    The peers are the inputs that have the same named axes as the first.
    """
    axes, main = FAMILIES[call.family].axes(call.options).by_array, next(iter(inputs))
    peers = {name: value for name, value in inputs.items() if axes.get(name) == axes[main]}
    weak = [name for name, value in peers.items() if is_weak(value)]
    dtypes = [getattr(value, "dtype", None) for name, value in peers.items() if name not in weak]
    strong = [dtype for dtype in dtypes if str(dtype) in FLOATS]
    if not strong:
        return inputs
    return inputs | {name: jnp.asarray(inputs[name], jnp.result_type(*strong)) for name in weak}


def prepare_call(call: Call, inputs: Arrays, key: Any) -> tuple[Call, Arrays]:
    """Validate `inputs`. Return `call` with `results` and `portable` set, and the arrays by name.

    The arrays omit optional inputs that are None, and include `key` if the call has dropout.
    """
    family, main = FAMILIES[call.family], next(iter(inputs))
    labels = family.labels(call.options)
    arrays = {
        name: as_array(labels.get(name, name), value)
        for name, value in inputs.items()
        if value is not None or name == main
    }
    results = tuple(family.check(call, arrays).items())
    if call.p:
        if key is None:
            raise ValueError(
                "key is None, but dropout needs one: pass key=jax.random.key(seed) or an integer, "
                "or turn dropout off with training=False"
            )
        arrays["key"] = key_words(key)
    return call.replace(results=results, portable=state.portable.value), arrays


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_jitted(call: Call, main: str, arrays: Arrays) -> Any:
    """Return the results of a checked `call` on `arrays`, of which `main` names the first input.

    The `jit` makes an eager call a single dispatch, and lets equal layers share one trace, one
    derivative and one function in the lowered program.
    """
    if arrays[main].ndim == 0:
        vectors = {name: array if array.ndim else array[None] for name, array in arrays.items()}
        return [result[0] for result in run_jitted(call, main, vectors)]
    results = defer_gradient_sums(run_checked, call, arrays)
    return [results[name] for name, _ in call.results]


def run_checked(call: Call, arrays: Arrays) -> Arrays:
    """Run a checked `call` on `arrays` differentiably, on any mesh. Return the results by name."""
    # Reshard outside the `custom_vjp`, so that each gradient gets the sharding of its input.
    resharded = sharding.unify_shardings(call, arrays)
    if call.portable:
        results = sharding.run_portably(call, sharding.with_positions(call, resharded))
    else:
        results = autodiff.run_differentiable(call, resharded)
    results = sharding.shard_like_inputs(call, arrays, results)
    return {name: results[name] for name, _ in call.results}
