"""Wall-clock time of PyTorch calls, which for small arrays is all host time."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torchact
from benchmarks.comparison import PROCESS_BYTES, relative_errors
from benchmarks.implementations import random_tensor
from benchmarks.timing import wall_times

Measure = Callable[[], dict[str, Any]]

CALLS = 24
ROWS, WIDTH = 64, 256
EPS = 1e-5


class ChainCall(NamedTuple):
    """One call of a chain. Each function takes the dropout rate, the state and the parameters."""

    stock: Callable[..., Any]
    twinact: Callable[..., Any]
    parameters: tuple[tuple[int, ...], ...] = ()
    """The shape of each parameter."""
    streams: int = 1
    """The number of arrays in the state."""
    compiled: bool = False


def _add_layer_norm(p: float, x: Tensor, h: Tensor, weight: Tensor, bias: Tensor) -> Any:
    h = h + F.dropout(x, p)
    return F.layer_norm(h, (WIDTH,), weight, bias, EPS), h


CHAIN_CALLS = {
    "gelu": ChainCall(lambda p, x: F.gelu(x), lambda p, x: torchact.gelu(x)),
    "bias + gelu + dropout": ChainCall(
        lambda p, x, bias: F.dropout(F.gelu(x + bias), p),
        lambda p, x, bias: torchact.bias_act_dropout(x, bias, "gelu", p),
        ((WIDTH,),),
    ),
    "matmul + bias + gelu + dropout, compiled": ChainCall(
        lambda p, x, weight, bias: F.dropout(F.gelu(x @ weight + bias), p),
        lambda p, x, weight, bias: torchact.bias_act_dropout(x @ weight, bias, "gelu", p),
        ((WIDTH, WIDTH), (WIDTH,)),
        compiled=True,
    ),
    "RMSNorm": ChainCall(
        lambda p, x, weight: F.rms_norm(x, (WIDTH,), weight, EPS),
        lambda p, x, weight: torchact.rms_norm(x, weight, eps=EPS),
        ((WIDTH,),),
    ),
    "dropout + add + LayerNorm": ChainCall(
        _add_layer_norm,
        lambda p, x, h, weight, bias: torchact.add_layer_norm(x, h, weight, bias, eps=EPS, p=p),
        ((WIDTH,), (WIDTH,)),
        streams=2,
    ),
}


def _run_chain(
    call: Callable[..., Any], p: float, state: tuple[Tensor, ...], layers: list[list[Tensor]]
) -> tuple[Tensor, ...]:
    for parameters in layers:
        result = call(p, *state, *parameters)
        state = result if isinstance(result, tuple) else (result,)
    return state


@dataclasses.dataclass(frozen=True)
class Chain:
    """Small calls that feed each other, as in a model, and one backward pass through them all.

    That amortizes the cost of starting autograd, which would hide the cost of a single call.
    """

    name: str
    memory = PROCESS_BYTES
    wall_clock = True

    def prepare(self) -> Measure:
        chain_call = CHAIN_CALLS[self.name]

        def make_leaf(*shape: int, scale: float = 1.0) -> Tensor:
            return random_tensor(*shape, scale=scale).requires_grad_()

        state = tuple(make_leaf(ROWS, WIDTH) for _ in range(chain_call.streams))
        dy = tuple(random_tensor(ROWS, WIDTH) for _ in state)
        layers = [
            [
                make_leaf(*shape, scale=WIDTH**-0.5 if len(shape) == 2 else 1)
                for shape in chain_call.parameters
            ]
            for _ in range(CALLS)
        ]

        def both_passes(chain: Any, call: Any, p: float, count: int) -> Callable[[], Any]:
            used = layers[:count]
            leaves = [*state, *(parameter for layer in used for parameter in layer)]

            def run() -> tuple[Tensor, ...]:
                y = chain(call, p, state, used)
                return *y, *torch.autograd.grad(y, leaves, dy)

            return run

        calls = {"stock": chain_call.stock, "torchact": chain_call.twinact}
        stock, actual = (
            [result.detach() for result in both_passes(_run_chain, call, 0.0, 1)()]
            for call in calls.values()
        )
        if not all(error < 0.03 for error in relative_errors(actual, stock)):
            raise AssertionError(f"torchact differs from stock PyTorch in {self}")

        chain = (
            torch.compile(_run_chain, dynamic=False, fullgraph=True)
            if chain_call.compiled
            else _run_chain
        )
        runs = [both_passes(chain, call, 0.1, CALLS) for call in calls.values()]
        wall_times(runs, 2, 1)

        def measure() -> dict[str, Any]:
            times = (round(time / CALLS, 1) for time in wall_times(runs, 4, 101))
            return {"chain": self.name, "time": dict(zip(calls, times, strict=True))}

        return measure


class NewLength:
    """Both passes of one `rms_norm`, at a row count that has been seen and at one that has not."""

    memory = PROCESS_BYTES
    wall_clock = True

    def prepare(self) -> Measure:
        calls, repeats, first = 40, 25, 256
        buffer, weight = random_tensor(first + calls * (repeats + 1) + 1, 1024), random_tensor(1024)
        weight.requires_grad_()
        new_row_counts = itertools.count(first + 1)

        def both_passes(rows: int) -> None:
            x = buffer[:rows].requires_grad_()
            torch.autograd.grad(torchact.rms_norm(x, weight, eps=EPS), (x, weight), buffer[:rows])

        runs = {
            "known": lambda: both_passes(first),
            "new": lambda: both_passes(next(new_row_counts)),
        }
        runs["known"]()
        return lambda: {
            "by_length": dict(
                zip(runs, wall_times(list(runs.values()), calls, repeats), strict=True)
            )
        }


class BySize:
    """One eager call at a time, up to sizes at which kernel time exceeds host time."""

    memory = 4 * 2**30
    wall_clock = True

    def prepare(self) -> Measure:
        bias = random_tensor(1024).requires_grad_()
        calls = {
            "F.gelu": F.gelu,
            "torchact.gelu": torchact.gelu,
            "F.dropout(F.gelu(x + bias))": lambda x: F.dropout(F.gelu(x + bias), 0.1),
            "torchact.bias_act_dropout": lambda x: torchact.bias_act_dropout(x, bias, "gelu", 0.1),
        }

        def both_passes(call: Any, x: Tensor, dy: Tensor) -> None:
            torch.autograd.grad(call(x), (x, bias), dy, allow_unused=True)

        def time_both_passes(rows: int, count: int, repeats: int) -> dict[str, float]:
            x, dy = random_tensor(rows, 1024).requires_grad_(), random_tensor(rows, 1024)
            runs = [functools.partial(both_passes, call, x, dy) for call in calls.values()]
            return dict(zip(calls, wall_times(runs, count, repeats), strict=True))

        def time_forward() -> dict[str, float]:
            x = random_tensor(8, 1024).requires_grad_()
            runs = [functools.partial(call, x) for call in calls.values()]
            return dict(zip(calls, wall_times(runs, 300, 15), strict=True))

        time_both_passes(8, 1, 1)
        return lambda: {
            "forward": time_forward(),
            "both_passes": {
                2**n * 1024: time_both_passes(2**n, 30, 5) for n in (3, *range(12, 18))
            },
        }
