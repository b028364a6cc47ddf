"""A function's forward and backward pass as a job to time, in either framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor

from benchmarks.timing import Job


class Implementation(NamedTuple):
    job: Job
    """Its `run` returns the results and the gradients."""
    saved_bytes: int

    def get_results(self) -> list[Tensor]:
        self.job.reset()
        return [
            r.detach() if isinstance(r, Tensor) else torch.from_dlpack(r) for r in self.job.run()
        ]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def random_tensor(*shape: int, dtype: str = "bfloat16", scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)).mul_(scale)


def prepare_torch(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dy: Tensor | tuple[Tensor, ...],
    overwrites: Sequence[Tensor] = (),
) -> Implementation:
    """`function(*inputs, *constants)`, differentiated with respect to `inputs`.

    `dy` is a tuple if the result is. The function gets copies of the arrays that it `overwrites`.
    """
    copies = {id(tensor): tensor.clone() for tensor in overwrites}
    leaves = [copies.get(id(t), t).detach().requires_grad_() for t in inputs]
    cotangents = [copies.get(id(t), t) for t in _as_tuple(dy)]
    saved: dict[int, int] = {}

    def record_saved(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        alive.append(tensor)

    def run() -> tuple[Tensor, ...]:
        results = _as_tuple(function(*leaves, *constants))
        return *results, *torch.autograd.grad(results, leaves, cotangents)

    def reset() -> None:
        for original in overwrites:
            copies[id(original)].copy_(original)

    run()
    alive: list[Tensor] = []  # so that no address is used twice
    with torch.autograd.graph.saved_tensors_hooks(record_saved, id):
        function(*leaves, *constants)
    alive.clear()
    return Implementation(Job(run, reset), sum(saved.values()))


def prepare_jax(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    constants: Sequence[Any],
    dy: Any,
    stored: bool,
) -> Implementation:
    """`prepare_torch` for JAX, under `jit`. Tensors are shared with PyTorch, not copied.

    With `stored`, all that autodiff saves goes through memory, as between layers under `scan`.
    Without, XLA may recompute it, as between unrolled layers, and `saved_bytes` is an upper bound.
    """
    torch.cuda.synchronize()
    arguments = jax.tree.map(
        lambda a: jax.dlpack.from_dlpack(a) if isinstance(a, Tensor) else a, (inputs, constants, dy)
    )

    def forward(inputs: Any, constants: Any) -> Any:
        return jax.vjp(lambda *inputs: function(*inputs, *constants), *inputs)

    @jax.jit
    def both_passes(inputs: Any, constants: Any, dy: Any) -> Any:
        y, pullback = forward(inputs, constants)
        # In a model, other layers run in between. Without the barrier XLA fuses the two passes.
        if stored:
            y, pullback, dy = jax.lax.optimization_barrier((y, pullback, dy))
        else:
            y, dy = jax.lax.optimization_barrier((y, dy))
        return *_as_tuple(y), *pullback(dy)

    saved = jax.tree.leaves(jax.eval_shape(forward, *arguments[:2])[1])
    compiled = both_passes.lower(*arguments).compile()
    job = Job(lambda: jax.block_until_ready(compiled(*arguments)))
    return Implementation(job, sum(leaf.size * leaf.dtype.itemsize for leaf in saved))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
