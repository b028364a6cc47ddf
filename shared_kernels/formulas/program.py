"""A formula as a list of instructions, which a kernel unrolls and the portable path interprets.

A kernel gets a `Program` as a constant. No source text is generated.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shared_kernels.base.arrays import Array
from shared_kernels.formulas import derivatives, expression
from shared_kernels.formulas.built_in import TRACED
from shared_kernels.formulas.expression import Operand, Value
from shared_kernels.math import elementary, primitives
from shared_kernels.math.activations import HANDWRITTEN
from shared_kernels.math.jit import compile_time, primitive, source_hash, tl
from shared_kernels.math.primitives import full_like

MAX_INSTRUCTIONS = 2048
"""The limit on the operations of a formula together with its derivatives."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": elementary.add,
    "sub": elementary.subtract,
    "mul": elementary.multiply,
    "fma": primitives.fma,
    "reciprocal": primitives.reciprocal,
    "pow": elementary.power,
    "abs": primitives.absolute,
    "where": primitives.select,
    "lt": elementary.less,
    "le": elementary.less_equal,
    "eq": elementary.equal,
    "and": elementary.logical_and,
    "or": elementary.logical_or,
    "not": elementary.logical_not,
    "normal_density": primitives.normal_density,
    "normal_cdf": elementary.normal_cdf,
    **{name: getattr(elementary, name) for name in ("minimum", "maximum", "sin", "cos", "erf")},
    **{n: getattr(elementary, n) for n in ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt")},
}


class Instruction(NamedTuple):
    """One function call. `operands` index the list of x, arrays, numbers and earlier results."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    output: int | None
    """For a `HANDWRITTEN` activation, 0 selects its value and 1 its derivative."""


@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    """Computes, from x and the array parameters, the value and its derivative for each of them."""

    numbers: tuple[float, ...] = dataclasses.field(compare=False)
    steps: tuple[Instruction, ...] = dataclasses.field(compare=False)
    results: tuple[int, ...] = dataclasses.field(compare=False)
    digest: str
    """A hash of the other fields and the functions' source. It is the key in Triton's caches."""

    def __repr__(self) -> str:
        return f"program_{self.digest}"


@functools.lru_cache(maxsize=1024)
def build_program(
    activation: str,
    values: tuple[float | None, ...],
    argnums: tuple[int, ...] = (),
    differentiable: bool = False,
) -> Program:
    """Return the `Program` that computes an activation and its derivatives.

    Args:
        activation: A built-in's name, or a formula's text.
        values: For each parameter, the number to compile in, or None for an array.
        argnums: The derivatives to compute, where 0 is x and the arrays count from 1. The other
            derivative results are placeholders. No result's bits depend on it.
        differentiable: Whether a framework may differentiate the steps.
    """
    text = TRACED[activation].text if activation in TRACED else activation
    with expression.new_graph(1 + values.count(None)) as inputs:
        arrays = iter(inputs[1:])
        parameters = [next(arrays) if value is None else value for value in values]
        y = expression.replay_formula(text, [inputs[0], *parameters])
        results = [y]
        for i, argument in enumerate(inputs):
            results.append(derivatives.derivative_of(y, argument) if i in argnums else y)
        if len(expression.topological_sort(results)) > MAX_INSTRUCTIONS:
            raise ValueError(
                f"with its derivatives, this formula has more than {MAX_INSTRUCTIONS} operations, "
                "the limit for a kernel; shorten it, or give more of its parameters as numbers"
            )
        results = derivatives.guard_branches(results) if differentiable else results
        return _assemble_program(inputs, results)


def _fuse_fma(value: Value) -> tuple[str, Sequence[Operand]]:
    """Return the op and operands of `value`, with a·b + c as "fma" even if a·b has other uses."""
    if value.op == "add":
        for product, other in (value.operands, value.operands[::-1]):
            if isinstance(product, Value) and product.op == "mul":
                return "fma", (*product.operands, other)
    return value.op, value.operands


def _assemble_program(inputs: Sequence[Value], results: Sequence[Operand]) -> Program:
    order = expression.topological_sort(results, lambda value: _fuse_fma(value)[1])
    calls = [_fuse_fma(value) for value in order]
    used = [*[a for _, operands in calls for a in operands], *results]
    numbers = {repr(a): a for a in used if not isinstance(a, Value)}  # 0.0 is not -0.0
    keys = [*(value.index for value in inputs), *numbers, *(value.index for value in order)]
    slots = {key: i for i, key in enumerate(keys)}

    def to_slots(operands: Sequence[Operand]) -> tuple[int, ...]:
        return tuple([slots[a.index if isinstance(a, Value) else repr(a)] for a in operands])

    def make_instruction(op: str, operands: Sequence[Operand]) -> Instruction:
        if op in _FUNCTIONS:
            return Instruction(_FUNCTIONS[op], to_slots(operands), None)
        name = op.removesuffix(derivatives.PRIME)
        return Instruction(HANDWRITTEN[name], to_slots(operands), int(name != op))

    steps = tuple([make_instruction(*call) for call in calls])
    hashes = [(source_hash(function), *rest) for function, *rest in steps]
    digest = hashlib.sha256(repr((len(inputs), [*numbers], hashes, to_slots(results))).encode())
    return Program(tuple(numbers.values()), steps, to_slots(results), digest.hexdigest()[:32])


def _evaluate_on_arrays(x: Array, arrays: Sequence[Array], program: Program) -> list[Array]:
    values = [x, *arrays, *program.numbers]
    inputs, first_step = 1 + len(arrays), len(values)
    last_use = {a: i for i, step in enumerate(program.steps) for a in step.operands}
    for i, (function, slots, output) in enumerate(program.steps):
        operands = [values[slot] for slot in slots]
        # A number takes its dtype from an array beside it, and a condition has none to give.
        if all(isinstance(a, float) for a in operands[function is primitives.select :]):
            operands[-1] = full_like(x, operands[-1])
        result = function(*operands)
        values.append(result if output is None else result[output])
        for slot in slots:
            if slot >= first_step and last_use[slot] == i and slot not in program.results:
                values[slot] = None

    def new_array_like_x(slot: int) -> Array:
        is_ready = slot >= inputs and getattr(values[slot], "shape", None) == x.shape
        return values[slot] if is_ready else full_like(x, values[slot])

    results = {slot: new_array_like_x(slot) for slot in dict.fromkeys(program.results)}
    return [results[slot] for slot in program.results]


@compile_time
def _field_length(program: Program, field: str) -> int:
    return len(getattr(program, field))


@compile_time
def _field_item(program: Program, field: str, i: int) -> Any:
    return getattr(program, field)[i]


@compile_time
def _step_field(program: Program, i: int, field: str) -> Any:
    return getattr(program.steps[i], field)


@compile_time
def _operand_index(program: Program, i: int, n: int) -> Any:
    """Return the index of operand `n` of instruction `i`, or None if it has fewer operands."""
    operands = program.steps[i].operands
    return operands[n] if n < len(operands) else None


@primitive(host=_evaluate_on_arrays)
def run_program(x: Array, arrays: tuple[Array, ...], P: Program) -> Any:
    """Return the results of the program `P` for `x` and `arrays`, each in the shape of `x`."""
    values = (x,) + arrays  # noqa: RUF005
    for i in tl.static_range(_field_length(P, "numbers")):
        values += (full_like(x, _field_item(P, "numbers", i)),)
    for i in tl.static_range(_field_length(P, "steps")):
        a = values[_operand_index(P, i, 0)]
        if _step_field(P, i, "output") is not None:
            result = _step_field(P, i, "function")(a)[_step_field(P, i, "output")]
        elif _operand_index(P, i, 1) is None:
            result = _step_field(P, i, "function")(a)
        elif _operand_index(P, i, 2) is None:
            result = _step_field(P, i, "function")(a, values[_operand_index(P, i, 1)])
        else:
            b, c = values[_operand_index(P, i, 1)], values[_operand_index(P, i, 2)]
            result = _step_field(P, i, "function")(a, b, c)
        values += (result,)
    results = values[:0]
    for i in tl.static_range(_field_length(P, "results")):
        results += (values[_field_item(P, "results", i)],)
    return results
