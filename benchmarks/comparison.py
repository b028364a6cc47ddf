"""One operation on one set of arrays: jaxact, torchact, the baselines and a device copy."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor

import jaxact
import torchact
from benchmarks import stock
from benchmarks.implementations import Implementation, prepare_jax, prepare_torch, relative_error
from benchmarks.timing import Job, is_out_of_memory, kernel_times

CHECKED_ROWS = 64
PROCESS_BYTES = 3 * 2**29
"""A process's GPU memory besides its arrays: CUDA context, reference copy and L2 flush buffer."""
_KEY = 7


class Arrays(NamedTuple):
    """A function takes `*inputs, *constants, key`, and is differentiated by the inputs."""

    inputs: Sequence[Tensor]
    constants: Sequence[Tensor]
    dy: Tensor | tuple[Tensor, ...]


class Comparison:
    """The implementations of one table row, each compiled and checked as it is added.

    `task` has `run_twinact(package, *arguments)` and `run_stock(ops, *arguments)`. `errors` takes
    an implementation's results and gradients, and returns their relative errors.
    """

    def __init__(self, task: Any, errors: Callable[[list[Tensor]], list[float]]) -> None:
        self._task, self._get_errors = task, errors
        self._implementations: dict[str, Implementation] = {}
        self._failed: dict[str, str] = {}

    def add_pytorch(self, arrays: Arrays) -> None:
        """Add torchact, eager PyTorch and `torch.compile`."""
        eager = functools.partial(self._task.run_stock, stock.TORCH)
        self.add_function("torchact", functools.partial(self._task.run_twinact, torchact), arrays)
        self.add_function("eager", eager, arrays)
        compiled = torch.compile(eager, dynamic=False, fullgraph=True)
        self.add_function("torch.compile", compiled, arrays)

    def add_function(
        self,
        name: str,
        function: Callable[..., Any],
        arrays: Arrays,
        overwrites: Sequence[Tensor] = (),
    ) -> None:
        """Add a PyTorch function, which may write to some of its arrays."""
        inputs, constants, dy = arrays
        self._add_implementation(
            name, lambda: prepare_torch(function, inputs, [*constants, _KEY], dy, overwrites)
        )

    def add_jax(self, arrays: Arrays, drops: bool = False, stored: bool = False) -> None:
        """Add jaxact and XLA; the latter also with rbg if it `drops`, and also `stored`."""

        def add_function(name: str, function: Callable[..., Any], impl: str, stores: bool) -> None:
            constants = [*arrays.constants, jax.random.key(_KEY, impl=impl)]
            self._add_implementation(
                name, lambda: prepare_jax(function, arrays.inputs, constants, arrays.dy, stores)
            )

        torch.cuda.empty_cache()
        add_function(
            "jaxact", functools.partial(self._task.run_twinact, jaxact), "threefry2x32", stored
        )
        xla = functools.partial(self._task.run_stock, stock.JAX)
        for name in ("XLA", "XLA stored")[: 1 + stored]:
            add_function(name, xla, "threefry2x32", name != "XLA")
            if drops:
                add_function(f"{name}, rbg", xla, "rbg", name != "XLA")

        outputs = (self._implementations[name].get_results() for name in ("torchact", "jaxact"))
        # JAX may have been asked for fewer gradients.
        equal = [torch.equal(a, b) for a, b in zip(*outputs, strict=False)]
        if not all(equal):
            raise AssertionError(f"jaxact and torchact differ on {self._task}: {equal}")

    def _add_implementation(self, name: str, build: Callable[[], Implementation]) -> None:
        """A baseline that raises or exceeds the tolerance is recorded as failed, and not timed."""
        try:
            implementation = build()
            errors = self._get_errors(implementation.get_results())
            if not all(error < 0.03 for error in errors):
                raise AssertionError(f"{name} has the relative errors {errors} on {self._task}")
        except Exception as error:
            if name in ("torchact", "jaxact") or is_out_of_memory(error):
                raise
            self._failed[name] = f"{type(error).__name__}: {str(error)[:200]}"
        else:
            self._implementations[name] = implementation

    def measure(self, array_bytes: int, min_arrays: int) -> dict[str, Any]:
        """The times, and the time of a copy of `min_arrays` arrays of `array_bytes` each."""
        source = torch.randn(2**26, device="cuda")
        target = torch.empty_like(source)
        implementations = self._implementations
        jobs = [Job(lambda: target.copy_(source)), *(c.job for c in implementations.values())]
        copy, *times = kernel_times(jobs, 9 if array_bytes < 2**29 else 3)
        return {
            "floor": round(copy * min_arrays * array_bytes / (2 * source.nbytes), 1),
            "time": dict(zip(implementations, times, strict=True)),
            "saved_bytes": {name: c.saved_bytes for name, c in implementations.items()},
            **({"failed": self._failed} if self._failed else {}),
        }


def relative_errors(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    return [relative_error(*pair) for pair in zip(actual, expected, strict=True)]


def dropout_factor(keep_mask: Tensor, p: float) -> Tensor:
    """The factor that dropout with `keep_mask` applies. Checks that it keeps about `1 - p`."""
    keep_rate = keep_mask.double().mean()
    if keep_mask.numel() > 4000 and abs(keep_rate - (1 - p)) > 0.02:
        raise AssertionError(f"dropout with p={p} has a keep rate of {keep_rate:.3f}")
    return keep_mask.double() / (1 - p)


def import_liger_ops(name: str) -> ModuleType | None:
    """A module of Liger-Kernel's operations, if that is installed."""
    if importlib.util.find_spec("liger_kernel") is None:
        return None
    return importlib.import_module(f"liger_kernel.ops.{name}")
