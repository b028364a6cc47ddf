"""Traced values, and the text that a formula is stored as.

Tracing gives a graph in which equal subexpressions are one `Value` and numbers are folded. Its text
names the parameters, and then lists the steps. `$0` is x, and the parameters and steps follow it:

    scale: le $0 0.0; where $2 0.0 $0; mul $1 $3; return $4

Pickles and exported programs store such texts, so no operation may change its name or meaning.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, NoReturn

type Operand = "Value | float"
"""A condition that is known while tracing is a `bool`."""

CONDITIONS = ("lt", "le", "eq", "and", "or", "not")

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "abs")},
    **{n: getattr(math, n) for n in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "erf")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "minimum": min,
    "maximum": max,
    "tanh": math.tanh,
    "reciprocal": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / math.sqrt(a),
}

HELP = (
    "write a formula with arithmetic, comparisons and the functions of the `formula` module, "
    "such as formula.exp(x) or formula.where(x > 0, a, b)"
)


class MisuseError(TypeError):
    """A formula did something that cannot be traced. The message says what to write instead."""


class GraphLimitError(Exception):
    """A graph has reached the `limit` on operations that `new_graph` was given."""


class _Graph:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.values: dict[tuple[str, ...], Value] = {}


_GRAPH: contextvars.ContextVar[_Graph | None] = contextvars.ContextVar("graph", default=None)


@contextlib.contextmanager
def new_graph(inputs: int, limit: float = math.inf) -> Iterator[list[Value]]:
    """Start a graph of at most `limit` operations, and yield its `inputs` input values."""
    graph = _Graph(limit + inputs)
    for i in range(inputs):
        graph.values["input", str(i)] = Value(graph, "input", ())
    token = _GRAPH.set(graph)
    try:
        yield list(graph.values.values())
    finally:
        _GRAPH.reset(token)


class Value:
    """A node of the traced graph: a placeholder for one array element."""

    __slots__ = ("graph", "index", "op", "operands")
    __array_ufunc__ = None  # so that NumPy's scalars leave `2 * x` to `__rmul__`

    def __init__(self, graph: _Graph, op: str, operands: tuple[Operand, ...]) -> None:
        self.graph, self.index, self.op, self.operands = graph, len(graph.values), op, operands

    def __repr__(self) -> str:
        return "<traced value>"

    def __hash__(self) -> NoReturn:
        raise MisuseError(
            "a traced value cannot be looked up in a set or a dictionary, since it is not known "
            "yet. Write (x == 0.0) | (x == 1.0) for `x in {0.0, 1.0}`, and choose by formula.where"
        )

    def __add__(self, other: Operand) -> Any:
        return apply_op("add", self, other)

    def __sub__(self, other: Operand) -> Any:
        return apply_op("sub", self, other)

    def __rsub__(self, other: Operand) -> Any:
        return apply_op("sub", other, self)

    def __mul__(self, other: Operand) -> Any:
        return apply_op("mul", self, other)

    def __truediv__(self, other: Operand) -> Any:
        return apply_op("mul", self, apply_op("reciprocal", other))

    def __rtruediv__(self, other: Operand) -> Any:
        return apply_op("mul", apply_op("reciprocal", self), other)

    def __pow__(self, other: Operand) -> Any:
        return apply_op("pow", self, other)

    def __rpow__(self, other: Operand) -> Any:
        return apply_op("pow", other, self)

    def __neg__(self) -> Any:
        return apply_op("mul", self, -1.0)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return apply_op("abs", self)

    def __lt__(self, other: Operand) -> Any:
        return apply_op("lt", self, other)

    def __le__(self, other: Operand) -> Any:
        return apply_op("le", self, other)

    def __gt__(self, other: Operand) -> Any:
        return apply_op("lt", other, self)

    def __ge__(self, other: Operand) -> Any:
        return apply_op("le", other, self)

    def __eq__(self, other: Any) -> Any:
        return apply_op("eq", self, other)

    def __ne__(self, other: Any) -> Any:
        return apply_op("not", self == other)

    def __and__(self, other: Operand) -> Any:
        return apply_op("and", self, other)

    def __or__(self, other: Operand) -> Any:
        return apply_op("or", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __invert__(self) -> Any:
        return apply_op("not", self)

    def __bool__(self) -> NoReturn:
        raise MisuseError(
            "Python's if, and, or, not, min, max and a < x < b cannot look at x or at a parameter, "
            "which are not known while a formula is traced. Write formula.where(condition, a, b), "
            "combine conditions with &, | and ~, and use formula.minimum and formula.maximum"
        )

    def __float__(self) -> NoReturn:
        raise MisuseError(f"a traced value is no Python number, as `math` would need; {HELP}")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise MisuseError(f"a traced value is one element, and no array for NumPy or JAX; {HELP}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise MisuseError(
            f"PyTorch's {function.__name__} cannot be traced; {HELP}, and pass tensors as params="
        )


def as_number(value: Any) -> Operand:
    """Check `value` and return it as an arithmetic operand. A condition becomes 0 or 1."""
    if isinstance(value, Value):
        if value.graph is not _GRAPH.get():
            raise MisuseError("a traced value is used outside the formula that it belongs to")
        return apply_op("where", value, 1.0, 0.0) if value.op in CONDITIONS else value
    if not isinstance(value, Real):
        raise MisuseError(
            f"a formula is made of x, its parameters and Python numbers, got {type(value).__name__}"
            ". To use an array, give the formula a parameter and pass the array in params="
        )
    if not _fits_float32(float(value)):
        raise ValueError(f"a number in a formula must fit float32 and not be NaN, got {value}")
    return float(value)


def _as_condition(value: Any) -> Operand:
    if isinstance(value, bool) or (isinstance(value, Value) and value.op in CONDITIONS):
        return value
    raise MisuseError("where, &, | and ~ need a condition; write a comparison, such as (x > 0)")


def _fits_float32(number: float) -> bool:
    return abs(number) <= 3.4028234e38 or math.isinf(number)


def is_exactly(operand: Operand | None, number: float) -> bool:
    """Whether `operand` is known to be `number`. `==` would trace a comparison."""
    return isinstance(operand, float) and operand == number


def _untraced_error(op: str) -> MisuseError:
    return MisuseError(f"{op} is traced, and works only inside a @formula.activation")


def apply_op(op: str, *args: Any) -> Any:
    """Return `op` applied to `args`: a number if it can be constant-folded, else a `Value`."""
    if _GRAPH.get() is None and not all(isinstance(a, (Value, Real)) for a in args):
        raise _untraced_error(op)
    conditions = {"where": 1, "and": 2, "or": 2, "not": 1}.get(op, 0)
    operands = (*map(_as_condition, args[:conditions]), *map(as_number, args[conditions:]))
    if op in _FOLDS and not any(isinstance(operand, Value) for operand in operands):
        with contextlib.suppress(ArithmeticError, ValueError):  # then it is left to IEEE 754
            if _fits_float32(folded := _FOLDS[op](*operands)):
                return folded
    if (simplified := _simplify_op(op, *operands)) is not None:
        return simplified

    if (graph := _GRAPH.get()) is None:
        raise _untraced_error(op)
    key = op, *[f"${a.index}" if isinstance(a, Value) else repr(a) for a in operands]
    if key not in graph.values:
        if len(graph.values) >= graph.limit:
            raise GraphLimitError
        graph.values[key] = Value(graph, op, operands)
    return graph.values[key]


def _simplify_op(op: str, a: Any, b: Any = None, c: Any = None) -> Any:
    """Return a simpler expression for `op` on the operands `a`, `b` and `c`, or None."""
    if op in ("add", "mul", "and", "or") and isinstance(b, Value) and not isinstance(a, Value):
        return apply_op(op, b, a)
    match op:
        case "where" if isinstance(a, bool):
            return b if a else c
        case "where" if b is c or (isinstance(b, float) and is_exactly(c, b)):
            return b
        case "where" if a.op == "not":
            return apply_op("where", a.operands[0], c, b)
        case "and" | "or" if isinstance(b, bool):
            return a if b == (op == "and") else b
        case "add" | "sub" if is_exactly(b, 0):
            return a
        case "mul" if is_exactly(b, 1):
            return a
        case "pow" if isinstance(b, float):
            return _expand_power(a, b)
    return None


def _expand_power(base: Operand, exponent: float) -> Any:
    """Return `base ** exponent` as products or a root for an integer or ±0.5, and else None."""
    if abs(exponent) == 0.5:
        return apply_op("sqrt" if exponent > 0 else "rsqrt", base)
    if not exponent.is_integer():
        return None  # the derivative of x·√x would be NaN at 0
    if exponent in (0, 1):
        return base if exponent else 1.0
    if exponent < 0:
        return apply_op("reciprocal", _expand_power(base, -exponent))
    if exponent % 2:
        return apply_op("mul", _expand_power(base, exponent - 1), base)
    return apply_op("mul", root := _expand_power(base, exponent / 2), root)


def topological_sort(
    roots: Iterable[Operand], get_edges: Callable[[Value], Iterable[Operand]] = lambda v: v.operands
) -> list[Value]:
    """Return the non-input nodes that `roots` depend on, each after its `get_edges(node)`."""
    visited: dict[int, Value] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, is_ready = stack.pop()
        if not isinstance(value, Value) or value.op == "input":
            continue
        if is_ready:
            visited[value.index] = value
        elif value.index not in visited:
            stack += [(value, True), *[(v, False) for v in reversed(list(get_edges(value)))]]
    return list(visited.values())


def serialize_formula(names: Sequence[str], inputs: Sequence[Value], result: Operand) -> str:
    """Return the text that computes `result` from `inputs`: x, then the parameters `names`."""
    steps = topological_sort([result])
    labels = {value.index: f"${i}" for i, value in enumerate([*inputs, *steps])}

    def to_line(op: str, *operands: Operand) -> str:
        words = [labels[a.index] if isinstance(a, Value) else repr(a) for a in operands]
        return " ".join([op, *words])

    lines = [*[to_line(step.op, *step.operands) for step in steps], to_line("return", result)]
    return f"{' '.join(names)}: {'; '.join(lines)}"


def parameter_names(text: str) -> list[str]:
    """Return the parameter names in the serialized formula `text`."""
    return text.split(":")[0].split()


def replay_formula(text: str, inputs: Sequence[Operand]) -> Operand:
    """Trace the serialized formula `text` on `inputs`, x and its parameters. Return its result."""
    values = list(inputs)
    for line in text.split(":")[1].split(";"):
        op, *words = line.split()
        operands = [values[int(word[1:])] if word[0] == "$" else float(word) for word in words]
        values.append(as_number(*operands) if op == "return" else apply_op(op, *operands))
    return values[-1]
