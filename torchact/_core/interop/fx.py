"""`torch.fx`, whose proxies have no shape or dtype: a call is recorded, and validated when run.

A graph names the public function that was called, so it loads in every later release.
"""

from collections.abc import Callable
from typing import Any, cast

from torch import nn
from torch.fx import Proxy
from torch.fx.node import map_aggregate

from shared_kernels.arguments.activation import resolve_spec, to_activation
from shared_kernels.arguments.activation_spec import DEFAULTS, get_params
from shared_kernels.base.scalars import REQUIRED
from torchact._core.compat import hooks


def has_proxy(*values: Any) -> bool:
    """Whether any of `values` is a proxy."""
    for value in values:  # noqa: SIM110, since every call runs this and `any` is slower
        if isinstance(value, Proxy):
            return True
    return False


def record_call[T](function: Callable[..., T], arguments: dict[str, Any]) -> T:
    """Add one node that calls `function` with `arguments` to the graph, and return its proxy.

    `arguments` is the function's `locals()`, and must contain a proxy.
    """
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    tracer = next(value for value in leaves if isinstance(value, Proxy)).tracer
    kwargs = {name: value for name, value in arguments.items() if value is not REQUIRED}
    if kwargs.get("activation") is not None:
        kwargs |= _as_literal(tracer, kwargs["activation"], kwargs.get("params"))
    first = kwargs.pop(next(iter(kwargs)))  # tools look for a node's input among its `args`
    return cast(T, tracer.create_proxy("call_function", function, (first,), kwargs))


def _as_literal(tracer: Any, activation: Any, params: Any) -> dict[str, Any]:
    """Return keywords that a graph can store for `activation` and its `params`.

    A built-in becomes its name and parameters, and a formula an attribute of the graph's root.
    """
    spec = resolve_spec(activation)
    if spec[0] in DEFAULTS:
        return {"activation": spec[0], "params": {**get_params(spec), **(params or {})} or None}
    name = tracer.get_fresh_qualname("_formula")
    setattr(tracer.root, name, to_activation(activation))
    return {"activation": tracer.create_proxy("get_attr", name, (), {})}


def is_optional(value: Any) -> bool:
    """Whether `value` is the proxy of an argument of the root that defaults to None."""
    is_argument = isinstance(value, Proxy) and value.node.op == "placeholder"
    return is_argument and value.node.args == (None,)


def can_be_leaf(module: nn.Module, proxy: Any) -> bool:
    """Whether the tracer of `proxy` can record `module` as one `call_module` node.

    A graph cannot call its own root, and hooks, which are being traced, would run twice.
    """
    return hooks.is_unhooked(module) and proxy.tracer.root is not module


def record_module(module: nn.Module, proxy: Any, **keywords: Any) -> Any:
    """Record a call of `module`, as the tracer does for PyTorch's own: it then obeys `eval()`."""
    kwargs = {name: value for name, value in keywords.items() if value is not None}
    path = proxy.tracer.path_of_module(module)
    return proxy.tracer.create_proxy("call_module", path, (proxy,), kwargs)
