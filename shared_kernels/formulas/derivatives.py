"""Symbolic forward-mode derivatives of a traced value, as further traced values.

`where` selects a tangent as it selects a value, so a NaN in the other branch is discarded. A
tangent that is 0 by a condition stays 0 through every later factor, so `sqrt(relu(x))` has a
derivative of 0 left of the kink, and not ∞·0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from shared_kernels.formulas.expression import (
    CONDITIONS,
    Operand,
    Value,
    apply_op,
    is_exactly,
    topological_sort,
)
from shared_kernels.formulas.functions import cos, exp, log, rsqrt, sin, where

PRIME = "'"
"""The suffix of the operation that gives a handwritten derivative, as `gelu'` does for `gelu`."""

_PARTIALS: dict[str, Callable[..., Sequence[Any]]] = {
    # Maps an operation's result and operands to its partial derivative for each operand.
    "mul": lambda y, a, b: (b, a),
    "pow": lambda y, a, b: (
        where(b == 0, 0.0, b * apply_op("pow", a, b - 1)),
        where(a == 0, 0.0, y * log(a)),
    ),
    "abs": lambda y, a: (where(a < 0, -1.0, where(a > 0, 1.0, 0.0)),),
    "exp": lambda y, a: (y,),
    "expm1": lambda y, a: (exp(a),),
    "log": lambda y, a: (apply_op("reciprocal", a),),
    "log1p": lambda y, a: (1 / (1 + a),),
    "sqrt": lambda y, a: (0.5 * rsqrt(a),),
    "rsqrt": lambda y, a: (-0.5 * y * y * y,),
    "sin": lambda y, a: (cos(a),),
    "cos": lambda y, a: (-sin(a),),
    "erf": lambda y, a: (exp(-(a * a)) * (2 / math.sqrt(math.pi)),),
    "normal_cdf": lambda y, a: (apply_op("normal_density", a),),
}

_UNBOUNDED = ("reciprocal", "pow", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt")


def derivative_of(result: Operand, variable: Value) -> Operand:
    """Return the derivative of `result` with respect to the input `variable`."""
    tangents: dict[int, Operand] = {variable.index: 1.0}

    def look_up(operand: Operand) -> Operand:
        return tangents.get(operand.index, 0.0) if isinstance(operand, Value) else 0.0

    for value in topological_sort([result]):
        operand_tangents = [look_up(operand) for operand in value.operands]
        if value.op not in CONDITIONS and not all(is_exactly(d, 0) for d in operand_tangents):
            tangents[value.index] = _chain_rule(value, *operand_tangents)
    return look_up(result)


def _chain_rule(y: Value, *tangents: Operand) -> Any:
    """Return the tangent of `y`, given the `tangents` of its operands."""
    a, b = y.operands[0], y.operands[-1]
    match y.op:
        case "where":
            return where(a, *tangents[1:])
        case "minimum":
            return where(b < a, tangents[1], tangents[0])
        case "maximum":
            return where(a < b, tangents[1], tangents[0])
        case "add":
            return _add_masked(*tangents)
        case "sub":
            return _add_masked(tangents[0], _multiply_masked(tangents[1], -1.0))
        case "reciprocal":  # y·y could leave the range of float32
            return _multiply_masked(_multiply_masked(tangents[0], y), -y)
        case "mul" if a is b:
            return _multiply_masked(tangents[0], 2 * a)
    factors = _PARTIALS[y.op](y, *y.operands) if y.op in _PARTIALS else [apply_op(y.op + PRIME, a)]
    terms = [_multiply_masked(*pair) for pair in zip(tangents, factors, strict=True)]
    return _add_masked(*terms) if len(terms) == 2 else terms[0]


def _is_masked(tangent: Operand) -> bool:
    """Whether `tangent` is a `where` with a branch that is exactly 0."""
    is_where = isinstance(tangent, Value) and tangent.op == "where"
    return is_where and any(is_exactly(branch, 0) for branch in tangent.operands[1:])  # type: ignore[union-attr]


def _zero_condition(tangent: Operand) -> Any:
    """Return the condition under which the `where` and `add` nodes of `tangent` give only zeros."""
    conditions: dict[int, Any] = {}

    def get_terms(value: Value) -> Sequence[Operand]:
        return value.operands[-2:] if value.op in ("where", "add") else ()

    def look_up(operand: Operand) -> Any:
        return conditions.get(operand.index, False) if isinstance(operand, Value) else operand == 0

    for value in filter(get_terms, topological_sort([tangent], get_terms)):
        first, second = map(look_up, get_terms(value))
        if value.op == "add":
            conditions[value.index] = first & second
        else:
            condition: Any = value.operands[0]
            conditions[value.index] = (condition & first) | (~condition & second)
    return look_up(tangent)


def _multiply_masked(tangent: Any, factor: Any) -> Any:
    """Return `tangent * factor`, which is 0 wherever `tangent` is masked, whatever `factor` is."""
    if is_exactly(tangent, 0):
        return 0.0
    if _is_masked(tangent):
        condition, *branches = tangent.operands
        return where(condition, *[_multiply_masked(branch, factor) for branch in branches])
    return where(_zero_condition(tangent), 0.0, apply_op("mul", tangent, factor))


def _add_masked(a: Any, b: Any) -> Any:
    """Return `a + b`, as one `where` if both are masked by the same condition."""
    if _is_masked(a) and _is_masked(b) and a.operands[0] is b.operands[0]:
        return where(a.operands[0], *map(_add_masked, a.operands[1:], b.operands[1:]))
    return apply_op("add", a, b)


def guard_branches(results: Sequence[Operand]) -> list[Operand]:
    """Return values equal to `results` that a framework can differentiate without NaNs.

    Reverse mode sends 0 down the branch that `where` did not take, and gets 0·∞ back. So an
    operation that only one branch uses reads its operands through a `where` on that branch's
    condition, which masks the NaN in the backward pass.
    """
    order = topological_sort(results)
    if not any(value.op in _UNBOUNDED for value in order):
        return list(results)

    # For each value, the conditions, with their outcomes, that hold wherever it is used.
    # Values are not hashable, so the keys are their indices.
    Guards = frozenset[tuple[int, bool]]
    by_index = {value.index: value for value in order}
    guards: dict[int, Guards] = {r.index: frozenset() for r in results if isinstance(r, Value)}
    for value in reversed(order):
        condition: Any = value.operands[0]
        for i, operand in enumerate(value.operands):
            if isinstance(operand, Value) and operand.op != "input":
                branch = {(condition.index, i == 1)} if value.op == "where" and i else set()
                active = guards[value.index] | branch
                guards[operand.index] = guards.get(operand.index, active) & active

    def get_dependencies(value: Value) -> list[Operand]:
        return [*value.operands, *[by_index[index] for index, _ in sorted(guards[value.index])]]

    def read_guarded(operand: Operand, consumer: Value) -> Operand:
        if not isinstance(operand, Value):
            return operand
        guarded = rebuilt.get(operand.index, operand)
        if consumer.op not in CONDITIONS and operand.op not in CONDITIONS:
            missing = guards[consumer.index] - guards.get(operand.index, frozenset())
            for index, outcome in sorted(missing):
                guarded = where(rebuilt[index], *((guarded, 1.0) if outcome else (1.0, guarded)))
        return guarded

    rebuilt: dict[int, Operand] = {}
    for value in topological_sort(results, get_dependencies):
        operands = [read_guarded(operand, value) for operand in value.operands]
        rebuilt[value.index] = apply_op(value.op, *operands)
    return [rebuilt.get(r.index, r) if isinstance(r, Value) else r for r in results]
