"""`ActSpec`, the activation that a `Call` holds: name lookup and parameter binding."""

import difflib
import enum
from collections.abc import Mapping
from typing import Any

from shared_kernels.base.scalars import check_number, is_real
from shared_kernels.formulas import expression
from shared_kernels.formulas.built_in import TRACED
from shared_kernels.math.activations import ALIASES, HANDWRITTEN, PARAMETERS

GATED = {
    "glu": "sigmoid",
    "reglu": "relu",
    "geglu": "gelu",
    "swiglu": "swish",
    "bilinear": "identity",
}
"""The gated names, and the activation that each applies to its gate."""

type Parameter = float | tuple[float | None, ...] | None
type ActSpec = tuple[str, Parameter]
"""An activation and its parameters, as the first two fields of the family's `Options`."""

_RANGES = {
    ("smelu", "beta"): (1.2e-38, 1.7e38, "positive, from 1.2e-38 to 1.7e38,"),
    ("swish", "beta"): (0.0, 2.3e38, "at most 2.3e38 in size"),
    ("celu", "alpha"): (1.2e-38, 8e37, "from 1.2e-38 to 8e37 in size"),
    ("softplus", "beta"): (1.2e-38, 8e37, "from 1.2e-38 to 8e37 in size"),
}
"""`(min, max, error text)` of a parameter, beyond which a derived constant overflows float32."""


def canonical_name(name: Any) -> str:
    """Return the public function's name for `name`: an alias or a gated name, or an enum of one."""
    text = name.value if isinstance(name, enum.Enum) else name
    if not isinstance(text, str):
        raise TypeError(f"an activation name must be a string, got {name!r}")
    text = text.strip().lower().replace("-", "_")
    if text in GATED:
        return text
    if text in ALIASES:
        return ALIASES[text]
    names = sorted([*ALIASES, *GATED])
    similar = difflib.get_close_matches(text, names, n=4)
    hint = f"did you mean {', '.join(similar)}?" if similar else f"known: {', '.join(names)}"
    raise ValueError(f"unknown activation {text!r}; {hint}")


def gelu_variant(approximate: Any) -> str:
    """Return "gelu" or "gelu_tanh", as the argument `approximate` selects."""
    if approximate is False or (isinstance(approximate, str) and approximate == "none"):
        return "gelu"
    if approximate is True or (isinstance(approximate, str) and approximate == "tanh"):
        return "gelu_tanh"
    raise ValueError(f"approximate must be False, 'none', True or 'tanh', got {approximate!r}")


def parameter_names(name: str) -> list[str]:
    """Return the parameter names of `name`, which is a built-in's name or a formula's text."""
    return _NAMES[name] if name in _NAMES else expression.parameter_names(name)


def get_params(spec: ActSpec) -> dict[str, Any]:
    """Return the parameters of `spec` by name. One that has no value yet maps to None."""
    name, parameter = spec
    values = parameter if isinstance(parameter, tuple) else () if parameter is None else [parameter]
    return dict(zip(parameter_names(name), values, strict=True))


def _merge_params(spec: ActSpec, params: Any) -> dict[str, Any]:
    """Return `get_params(spec)` updated with the user's `params`, after checking their names."""
    if not isinstance(params, dict) and not hasattr(params, "items"):
        raise TypeError(f"params must be a dictionary by name, got {type(params).__name__}")
    values, label = get_params(spec), spec[0] if spec[0] in _NAMES else "the formula"
    for key, value in params.items():
        if key not in values:
            raise TypeError(f"{label} takes {', '.join(values) or 'no parameter'}, got {key}")
        if value is None:
            raise TypeError(f"{key} must be a Python number or an array, got None")
        values[key] = value
    return values


def _make_spec(name: str, values: dict[str, Any]) -> ActSpec:
    """Return the `ActSpec` of `name` with the parameter `values`, after range checks."""
    numbers = [None if value is None else check_number(key, value) for key, value in values.items()]
    for key, value in zip(values, numbers, strict=True):
        if value is not None and (name, key) in _RANGES:
            minimum, maximum, requirement = _RANGES[name, key]
            if not minimum <= (value if name == "smelu" else abs(value)) <= maximum:
                raise ValueError(f"{key} must be {requirement} for {name}, got {value}")
    if name == "hardtanh":
        low, high = numbers
        if low is not None and high is not None and low > high:
            raise ValueError(f"min_val is {low}; it must not be above max_val, {high}")
    if name in HANDWRITTEN and all(value is not None for value in numbers):
        return name, numbers[0] if numbers else None
    return name, tuple(numbers)


def bind_params(spec: ActSpec, params: Any) -> tuple[ActSpec, list[Any]]:
    """Return `spec` with the numbers in `params` bound, and the arrays in `params`.

    The arrays are in parameter order, and each has the value None in the returned spec.
    """
    if spec[0] in PARAMETERS and type(params) is dict and len(params) == 1:
        number = params.get(PARAMETERS[spec[0]][0])
        if type(number) is float and 1e-30 < number < 1e30:  # fast path
            return (spec[0], number), []
    values, arrays = _merge_params(spec, params), []
    for name, value in values.items():
        if value is None:
            raise TypeError(f"{name} has no default; pass params={{{name!r}: ...}}")
        if not isinstance(value, (float, int)) and not is_real(value):
            if not hasattr(value, "ndim"):
                type_name = type(value).__name__
                raise TypeError(f"{name} must be a Python number or an array, got {type_name}")
            arrays.append(value)
            values[name] = None
    return _make_spec(spec[0], values), arrays


def bind_numbers(spec: ActSpec, numbers: Mapping[str, Any]) -> ActSpec:
    """Return `spec` with the parameter values `numbers` bound. A parameter may stay unbound."""
    if spec[0] == "gelu" and list(numbers) == ["approximate"]:
        return gelu_variant(numbers["approximate"]), None
    if spec[0] == "gelu" and numbers:
        raise TypeError(f"gelu takes approximate, got {', '.join(numbers)}")
    return _make_spec(spec[0], _merge_params(spec, numbers))


def traced_call(spec: ActSpec, x: Any, params: Mapping[str, Any]) -> Any:
    """Apply `spec` to `x` inside a formula, where `params` may hold traced values too."""
    name, values = spec[0], _merge_params(spec, params)
    for key, value in values.items():
        if value is None:
            raise expression.MisuseError(f"{key} has no default; pass it to the formula")
    _make_spec(name, {n: value if is_real(value) else None for n, value in values.items()})
    inputs = [expression.as_number(value) for value in (x, *values.values())]
    return expression.replay_formula(TRACED[name].text if name in TRACED else name, inputs)


def spec_from_name(name: Any, numbers: Mapping[str, Any]) -> ActSpec:
    """Return the `ActSpec` of the built-in `name`, with `numbers` in place of its defaults."""
    name = canonical_name(name)
    if name in GATED:
        raise ValueError(
            f"activation {name!r} is gated; call {name}() or get_activation({name!r}, packed=...). "
            f"Beside gate= or packed=, pass the gate's activation, {GATED[name]!r}"
        )
    return bind_numbers(DEFAULTS[name], numbers) if numbers else DEFAULTS[name]


_NAMES = {name: expression.parameter_names(traced.text) for name, traced in TRACED.items()}

DEFAULTS = {
    alias: _make_spec(name, dict(zip(_NAMES[name], TRACED[name].defaults, strict=True)))
    for alias, name in ALIASES.items()
}
"""The `ActSpec` of each name and alias, with default parameter values."""
