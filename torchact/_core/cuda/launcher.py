"""Compile the kernels of a plan and launch them.

A `Launcher` is a compiled kernel. Row counts, strides and the grid are its arguments, so a new
sequence length reuses it. `BoundPlan` stores those scalars for tensors of one shape, so that each
call only allocates the results and fills in the data pointers.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shared_kernels.base.family import Arrays
from shared_kernels.base.views import contiguous_strides
from shared_kernels.execution.launch import KEY_PARAMETERS, NULLPTR, Launch, Plan
from shared_kernels.math.jit import kernel_parameters
from shared_kernels.random.keys import KeyWords, to_int32
from torchact._core.compat import driver, dynamo
from torchact._core.runtime.arrays import DTYPES, make_getter

data_ptr = Tensor.data_ptr


class Launcher(NamedTuple):
    """A compiled kernel, with `get_arguments` to select its arguments from the values of a call.

    The values are, in order: the data pointers of the inputs and of the new buffers, the key words,
    the stream, the launch's grid and scalars, and `fixed`.
    """

    launch: Callable[..., None]
    get_arguments: Callable[[Sequence[Any]], Sequence[Any]]
    fixed: tuple[Any, ...]
    loaded: driver.LoadedKernel


LAUNCHERS: dict[Hashable, Launcher] = {}
"""Keyed by kernel, constants, device, and argument names and types, but not by row count."""


def compile_kernel(launch: Launch, arguments: Sequence[Any]) -> Any:
    """Compile the kernel of `launch` for example `arguments`. A dtype means an aligned tensor."""
    options = {"num_warps": launch.warps, "enable_fp_fusion": False}
    return launch.kernel.warmup(*arguments, grid=launch.grid, **launch.constants, **options)


def _new_launcher(launch: Launch, examples: Arrays, names: Sequence[str], device: int) -> Launcher:
    """Compile and load `launch` on `device`, for arrays like `examples`.

    `names` lists the arrays that have a data pointer. The other `examples` are null pointers.
    """
    examples = examples | dict.fromkeys(KEY_PARAMETERS if "key" in examples else (), 0)
    parameters = [p for p in kernel_parameters(launch.kernel) if p not in launch.constants]
    arrays = {p: launch.writes.get(p, launch.reads.get(p, p)) for p in parameters}
    # An array that a kernel does not access is None, which Triton compiles out of its parameters.
    arguments = {p: launch.scalars.get(p, examples.get(arrays[p] or "")) for p in parameters}
    with torch.cuda.device(device):
        loaded = driver.load_kernel(compile_kernel(launch, list(arguments.values())))

    grid, leading = [("grid", i) for i in range(3)], range(len(loaded.leading))
    values = [*names, *KEY_PARAMETERS, "stream", *grid, *launch.scalars, *leading, "none", "null"]
    selected = [*grid, "stream", *leading]
    for p in parameters:
        value = p if p in launch.scalars else arrays[p]
        selected.append("none" if arguments[p] is None else value if value in values else "null")
    selected += ["none"] * len(launch.constants)  # compiled in, but still passed by position
    getter = operator.itemgetter(*map(values.index, selected))
    return Launcher(loaded.launch, getter, (*loaded.leading, None, NULLPTR), loaded)


class BoundPlan:
    """The launches of `plan`, bound to the shapes, strides and alignment of `arrays`.

    A call returns the buffers that `results` names.
    """

    def __init__(self, plan: Plan, arrays: Arrays, results: Sequence[str]) -> None:
        self.device = next(iter(arrays.values())).get_device()
        self.copied = [not (n in plan.strided or t.is_contiguous()) for n, t in arrays.items()]
        """Whether the kernels need a contiguous copy of each input."""
        self.copies_any = True in self.copied
        self.buffers, self.final_strides, names = [], {}, list(arrays)
        """`final_strides` are those of each result that the kernels can only write contiguously."""
        examples = dict(arrays)
        for name, is_copied in zip(arrays, self.copied, strict=True):
            if is_copied or not arrays[name].data_ptr() % 16:
                examples[name] = arrays[name].dtype
        self.in_place = plan.launches[0].in_place
        for name, (shape, dtype, strides) in plan.buffers.items():
            examples[name] = DTYPES[dtype]
            if strides and name not in plan.strided:
                self.final_strides[results.index(name)], strides = strides, None
            if 0 not in shape and not self.in_place:
                names.append(name)
                self.buffers.append((shape, strides or contiguous_strides(shape), DTYPES[dtype]))
        self.pick_results = make_getter([0 if self.in_place else names.index(n) for n in results])

        # A tensor is left among the examples only if it is not aligned.
        arg_types = [(e.dtype,) if isinstance(e, Tensor) else e for e in examples.values()]
        signature = self.device, tuple(names), *examples, *arg_types
        self.steps = []
        for launch in plan.launches:
            kernel, grid, warps, scalars, writes, constants, reads, _ = launch
            is_int64 = [not -(2**31) <= value < 2**31 for value in scalars.values()]
            bindings = *scalars, *is_int64, *writes.values(), *reads.values()
            key = kernel.fn, warps, signature, bindings, *constants.values()
            if (launcher := LAUNCHERS.get(key)) is None:
                launcher = LAUNCHERS[key] = _new_launcher(launch, examples, names, self.device)
            bound_values = *grid, *scalars.values(), *launcher.fixed
            self.steps.append((launcher.launch, launcher.get_arguments, bound_values))

    @dynamo.skip_compile
    def __call__(self, tensors: Sequence[Tensor], key_words: KeyWords) -> tuple[Tensor, ...]:
        """Allocate the results, and launch on the tensors' device and its current stream."""
        if driver.current_device() != self.device:
            with torch.cuda.device(self.device):
                return self(tensors, key_words)
        if self.copies_any:
            pairs = zip(tensors, self.copied, strict=True)
            tensors = [t.detach().contiguous() if is_copied else t for t, is_copied in pairs]
        tensors = (*tensors, *itertools.starmap(driver.empty_cuda, self.buffers))
        values = (
            *map(data_ptr, tensors),
            *(_pad_key_words(key_words) if key_words else _NO_KEY),
            driver.current_stream(self.device),
        )
        for launch, get_arguments, bound_values in self.steps:
            launch(*get_arguments(values + bound_values))
        results: tuple[Tensor, ...] = self.pick_results(tensors)
        return self._with_final_strides(results) if self.final_strides else results

    def _with_final_strides(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        restrided = list(results)
        for i, strides in self.final_strides.items():
            result = results[i]
            restrided[i] = driver.empty_cuda(result.shape, strides, result.dtype).copy_(result)
        return tuple(restrided)


_NO_KEY = (0, 0, 0, 0)


def _pad_key_words(key_words: KeyWords) -> tuple[int, ...]:
    return (*map(to_int32, key_words), 0, 0)[:4]
