"""MLP blocks, matmuls included."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from flax import linen as nn

import jaxact
import torchact
from benchmarks.implementations import prepare_jax, prepare_torch, random_tensor, relative_error
from benchmarks.timing import kernel_times

Measure = Callable[[], dict[str, Any]]


class FlaxMLP(nn.Module):
    """`x + dropout(down(dropout(gelu(up(x)))))`, stock or fused."""

    hidden: int
    fused: bool
    inner_rate: float
    outer_rate: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, use_bias=not self.fused, param_dtype=jnp.bfloat16)
        up, down = dense(self.hidden), dense(x.shape[-1])
        if self.fused:
            block = functools.partial(
                jaxact.linen.BiasActDropout, deterministic=False, param_dtype=jnp.bfloat16
            )
            y = block(jaxact.Activation("gelu", approximate=True), self.inner_rate)(up(x))
            return block(None, self.outer_rate)(down(y), x)
        y = nn.Dropout(self.inner_rate, deterministic=False)(nn.gelu(up(x)))
        return x + nn.Dropout(self.outer_rate, deterministic=False)(down(y))


def _apply_block(block: nn.Module, x: jax.Array, parameters: Any, key: jax.Array) -> Any:
    return block.apply(parameters, x, rngs={"dropout": key})


@dataclasses.dataclass(frozen=True)
class FlaxBlock:
    p: float
    stored: bool
    memory = 6 * 2**30

    def prepare(self) -> Measure:
        x, dy, key = random_tensor(16384, 768), random_tensor(16384, 768), jax.random.key(0)
        implementations = {}
        for name in ("stock", "jaxact"):
            block = FlaxMLP(3072, name == "jaxact", self.p, self.p)
            parameters = jax.jit(block.init)(key, jnp.zeros((1, 768), jnp.bfloat16))
            function = functools.partial(_apply_block, block)
            implementations[name] = prepare_jax(function, [x, parameters], [key], dy, self.stored)
        # The weights are the same. Masks are not, so with dropout only the sizes can be compared.
        stock, fused = (
            [torch.from_dlpack(a).float() for a in c.job.run()[:2]]
            for c in implementations.values()
        )
        for a, b in zip(fused, stock, strict=True):
            if not (relative_error(a.norm(), b.norm()) if self.p else relative_error(a, b)) < 0.02:
                raise AssertionError(f"the fused block differs from the stock one at p={self.p}")

        def measure() -> dict[str, Any]:
            times = kernel_times(
                [implementation.job for implementation in implementations.values()], 15
            )
            return {
                **dataclasses.asdict(self),
                "time": dict(zip(implementations, times, strict=True)),
            }

        return measure


@dataclasses.dataclass(frozen=True)
class Recompute:
    """A whole MLP of model width 4096 on 8192 tokens, with `act_linear` and without."""

    package: str
    gated: bool
    memory = 10 * 2**30

    def _run_mlp(
        self, package: ModuleType, recompute: bool, x: Any, down: Any, *up_weights: Any
    ) -> Any:
        linear = F.linear if package is torchact else jnp.dot
        inputs = [linear(x, weight) for weight in up_weights]
        if recompute:
            return package.act_linear(
                inputs[0], down, *inputs[1:], activation="silu" if self.gated else "gelu"
            )
        return linear(package.swiglu(*inputs) if self.gated else package.gelu(*inputs), down)

    def prepare(self) -> Measure:
        hidden = 14336 if self.gated else 16384
        package = torchact if self.package == "torchact" else jaxact
        build = (
            prepare_torch if package is torchact else functools.partial(prepare_jax, stored=True)
        )
        shape = (hidden, 4096) if package is torchact else (4096, hidden)
        weights = [
            random_tensor(*s, scale=0.015) for s in (shape[::-1], *[shape] * (1 + self.gated))
        ]
        x, dy = random_tensor(8192, 4096), random_tensor(8192, 4096)
        implementations = {
            name: build(
                functools.partial(self._run_mlp, package, name == "act_linear"),
                [x, *weights],
                [],
                dy,
            )
            for name in ("separate", "act_linear")
        }
        if not all(
            relative_error(*pair) < 0.01
            for pair in zip(*(c.get_results() for c in implementations.values()), strict=True)
        ):
            raise AssertionError(f"act_linear differs from a separate projection in {self}")
        input_bytes = sum(tensor.nbytes for tensor in (x, *weights))

        def measure() -> dict[str, Any]:
            times = kernel_times(
                [implementation.job for implementation in implementations.values()], 15
            )
            return {
                **dataclasses.asdict(self),
                "time": dict(zip(implementations, times, strict=True)),
                "wide_bytes": {
                    name: c.saved_bytes - input_bytes for name, c in implementations.items()
                },
            }

        return measure
