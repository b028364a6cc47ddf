"""What `activation=` accepts: names, `Activation`s, formulas, and known functions and modules."""

import enum
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from shared_kernels.arguments import activation_spec
from shared_kernels.arguments.activation_spec import DEFAULTS, ActSpec, get_params, spec_from_name
from shared_kernels.base.scalars import check_flag, is_real
from shared_kernels.formulas import expression


def is_gated(name: str | enum.Enum) -> bool:
    """Return whether `name`, which is as for `get_activation`, names a gated activation.

    A gated activation multiplies two inputs, so the linear layer before it must be twice as wide.

    Example:
        >>> import torchact
        >>> torchact.is_gated("swiglu"), torchact.is_gated("gelu")
        (True, False)
    """
    return activation_spec.canonical_name(name) in activation_spec.GATED


# Pickles store the names of the fields. `torch.load(weights_only=True)` compares the path in a file
# with `__module__`, which therefore stays the stored path that `stored_paths` resolves.
@dataclass(frozen=True, init=False, repr=False)
class Activation:
    """A built-in activation with numbers for its parameters, to pass as `activation=`.

    It takes a name, as `get_activation` does, but not a gated one, and the parameters as keywords.
    It is hashable and can be pickled.

    Every `activation=` argument takes any of these:

    - None, for no activation.
    - A name such as `"gelu"`, one of the activation functions such as `gelu`, or an `Activation`.
    - A formula of your own, from `formula.activation`.
    - A function of `torch.nn.functional`, `torch` or `jax.nn` that has a counterpart here. It keeps
      its meaning: `jax.nn.gelu` is the tanh form, and `F.gelu` is the exact one. Only its
      derivative at a kink may change, since that follows PyTorch in both packages.
    - The `torch.nn` module for such a function, or its counterpart in `torchact.nn`, if it has no
      hooks and is not a subclass. Its settings are read when it is passed, and the module is not
      kept. The input is never overwritten, whatever `inplace` says. `Softplus` needs a `threshold`
      of at least 20.
    - A `functools.partial` of such a function or of a formula, with Python values as keywords.

    Example:
        >>> import torch, torchact
        >>> leaky = torchact.Activation("leaky_relu", negative_slope=0.25)
        >>> torchact.bias_act(torch.tensor([-2.0, 2.0]), None, leaky)
        tensor([-0.5000,  2.0000])
    """

    __module__ = "shared_kernels.names"

    name: str
    parameter: activation_spec.Parameter

    def __init__(self, name: str | enum.Enum, **parameters: float | bool | str) -> None:
        self._set_spec(spec_from_name(name, parameters))

    def _set_spec(self, spec: ActSpec) -> None:
        object.__setattr__(self, "name", spec[0])
        object.__setattr__(self, "parameter", spec[1])

    def __repr__(self) -> str:
        values = get_params((self.name, self.parameter)).items()
        return f"Activation({self.name!r}{''.join(f', {n}={value}' for n, value in values)})"


sys.modules[Activation.__module__].__file__ = __file__  # for `inspect.getsource`


class Formula(Activation):
    """A user's activation, as `formula.activation` returns it. Its `name` is its expression.

    Calling it applies it: to an array of either framework, or inside another formula.
    """

    __module__ = Activation.__module__

    def __init__(self, spec: ActSpec) -> None:
        self._set_spec(spec)

    def __call__(self, x: Any, /, *values: Any, **keywords: Any) -> Any:
        names = activation_spec.parameter_names(self.name)
        if len(values) > len(names) or any(name in keywords for name in names[: len(values)]):
            raise TypeError(f"the formula takes x and {', '.join(names) or 'no parameter'}, once")
        params = {**dict(zip(names, values, strict=False)), **keywords}
        if isinstance(x, (expression.Value, float, int)):
            return activation_spec.traced_call((self.name, self.parameter), x, params)
        return get_frontend(x).bias_act(x, None, self, params=params)

    def __repr__(self) -> str:
        values = get_params((self.name, self.parameter)).items()
        parameters = "".join(f", {n}" if value is None else f", {n}={value}" for n, value in values)
        return f"<formula {self.__dict__.get('__name__', '')}(x{parameters})>"


type ActivationLike = str | enum.Enum | Activation | Callable[..., Any] | None


class Frontend(NamedTuple):
    """The array types and functions that `jaxact` or `torchact` registers when it is imported."""

    arrays: tuple[type, ...]
    bias_act: Callable[..., Any]
    match_activation: Callable[[Any, dict[str, Any]], tuple[str, Mapping[str, Any]] | None]
    """Maps a framework's activation and its keywords to a built-in's name and parameters, or
    None."""


FRONTENDS: list[Frontend] = []


def get_frontend(x: Any) -> Frontend:
    """Return the `Frontend` whose array types include that of `x`, or raise TypeError."""
    for frontend in FRONTENDS:
        if isinstance(x, frontend.arrays):
            return frontend
    raise TypeError(f"x must be a tensor or a JAX array, got {type(x).__name__}")


def match_activation(function: Any) -> ActSpec | None:
    """Return the `ActSpec` of `function`, a function, partial or module, or None if unknown."""
    numbers: dict[str, Any] = {}
    if type(function) is functools.partial and not function.args:
        function, numbers = function.func, dict(function.keywords)
        if not all(isinstance(value, str) or is_real(value) for value in numbers.values()):
            return None
    if isinstance(function, Activation):
        return activation_spec.bind_numbers((function.name, function.parameter), numbers)
    if getattr(function, "__module__", None) in ("jaxact.activations", "torchact.activations"):
        is_built_in = not hasattr(function, "__wrapped__")  # a wrapper copies `__module__`
        return spec_from_name(function.__name__, numbers) if is_built_in else None
    for frontend in FRONTENDS:
        if (match := frontend.match_activation(function, numbers)) is not None:
            try:
                return spec_from_name(*match)
            except (TypeError, ValueError):  # a setting that only the framework takes
                return None
    return None


def resolve_spec(activation: Any) -> ActSpec:
    """Return the `ActSpec` of `activation`, which is anything that `activation=` accepts."""
    if activation is None:
        return "identity", None
    if isinstance(activation, Activation):
        return activation.name, activation.parameter
    if type(activation) is str and activation in DEFAULTS:
        return DEFAULTS[activation]
    if isinstance(activation, (str, enum.Enum)):
        return spec_from_name(activation, {})
    if (spec := match_activation(activation)) is not None:
        return spec
    raise TypeError(
        "activation must be None, a name, an Activation, a formula, or a known activation of this "
        f"package or the framework, got {activation!r}. Write your own under @formula.activation, "
        "and pass its arrays to a function as params="
    )


def to_activation(activation: Any) -> Activation:
    """Convert an `activation=` argument to an `Activation`, which a module can store and pickle."""
    if isinstance(activation, Activation):
        return activation
    spec = resolve_spec(activation)
    return Activation(spec[0], **get_params(spec)) if spec[0] in DEFAULTS else Formula(spec)


def is_fusable(activation: Any) -> bool:
    """Whether the kernels can compute `activation`. A module has to call any other callable."""
    if isinstance(activation, type):
        raise TypeError(f"activation is the class {activation.__name__}; pass an instance of it")
    return not callable(activation) or match_activation(activation) is not None


def resolve_if_fusable(activation: Any) -> Any:
    """Return `activation` as an `Activation` if the kernels can compute it, and else unchanged."""
    return to_activation(activation) if is_fusable(activation) else activation


def resolve_gating(activation: Any, gated: bool) -> tuple[Any, bool]:
    """Return `resolve_if_fusable(activation)` and whether the MLP is gated.

    A gated name such as "swiglu" gives the gate's activation and True, whatever `gated` is.
    """
    gated = check_flag("gated", gated)
    if isinstance(activation, (str, enum.Enum)) and is_gated(activation):
        return Activation(activation_spec.GATED[activation_spec.canonical_name(activation)]), True
    return resolve_if_fusable(activation), gated
