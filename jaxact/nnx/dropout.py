"""Dropout, alone or after a bias and an activation, and the base of modules with dropout."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, nnx
from jax import Array
from jax.nn.initializers import Initializer, zeros
from jax.typing import DTypeLike

from jaxact._flax.learnable import any_bias_act_dropout
from jaxact.fused import bias_dropout_add, dropout
from jaxact.keys import Key
from shared_kernels.arguments.activation import ActivationLike, resolve_if_fusable
from shared_kernels.base import scalars
from shared_kernels.base.scalars import check_flag, check_probability

Rngs = nnx.Rngs | nnx.RngStream


def dropout_options(
    module: Any, deterministic: bool | None, rngs: Rngs | Array | None, key: Key | None
) -> dict[str, Any]:
    """Return `p`, `key` and `broadcast_dims` for one call of `module`.

    `module` has the attributes of `nnx.Dropout`. A key is drawn, from `rngs` or else `module.rngs`,
    only if `key` is None and dropout is on.
    """
    deterministic = module.deterministic if deterministic is None else deterministic
    rate = check_probability(module.rate, "rate")
    if rate and check_flag("deterministic", deterministic):
        rate = 0.0
    if not isinstance(rngs, Rngs | Array | None):
        raise TypeError(f"rngs must be an Rngs, an RngStream or a key, got {type(rngs).__name__}")
    if rate and key is None:
        source = module.rngs if rngs is None else rngs
        if source is None and rate < 1:
            raise ValueError(
                f"{type(module).__name__} is not deterministic, so it needs rngs: pass rngs or key "
                "to the call, or build it with rngs and, under a transform, a rate above 0"
            )
        source = source[module.rng_collection] if isinstance(source, nnx.Rngs) else source
        key = source() if isinstance(source, nnx.RngStream) else source
    return {"p": rate, "key": 0 if key is None else key, "broadcast_dims": module.broadcast_dims}


def check_rngs(rngs: object) -> None:
    """Check the `rngs` of a module that has parameters."""
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {type(rngs).__name__}")


class Dropout(nnx.Dropout):
    """A `flax.nnx.Dropout` that runs `dropout`, and so stores no mask.

    Unless it is deterministic, it sets each element to 0 with probability `rate` and multiplies the
    others by `1 / (1 - rate)`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.nnx.Dropout(0.5)(jnp.ones(6), key=7)
        Array([0., 2., 2., 0., 2., 0.], dtype=float32)
    """

    def __init__(
        self,
        rate: float,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: Rngs | None = None,
    ) -> None:
        super().__init__(
            check_probability(rate, "rate"),
            broadcast_dims=scalars.check_broadcast_dims(broadcast_dims),
            deterministic=deterministic,
            rng_collection=rng_collection,
            rngs=rngs,
        )

    def __call__(
        self,
        inputs: Array,
        *,
        deterministic: bool | None = None,
        rngs: Rngs | Array | None = None,
        key: Key | None = None,
    ) -> Array:
        return dropout(inputs, **dropout_options(self, deterministic, rngs, key))


@dataclasses.dataclass(frozen=True)
class _Spare:
    """An RNG stream to fork later. All instances are equal: it is not state or structure."""

    stream: nnx.RngStream | None = dataclasses.field(default=None, compare=False)


_WITH_SPARE_STREAM: weakref.WeakSet[DropoutParent] = weakref.WeakSet()
"""The modules that have a spare stream. A child finds its parent among them."""


class _Child(Dropout):
    """The settings of a `DropoutParent` module's dropout. The parent holds the stream of keys."""

    def __setattr__(self, name: str, value: Any) -> None:
        is_raised = name == "rate" and vars(self).get("rate") == 0 and value
        super().__setattr__(name, value)
        for parent in list(_WITH_SPARE_STREAM) if is_raised else ():
            if vars(parent).get("dropout") is self and vars(parent).get("rngs") is None:
                with contextlib.suppress(errors.TraceContextError):  # then the call must bring rngs
                    parent.rngs = parent._spare.stream.fork()  # type: ignore[union-attr]


def _child_property(name: str) -> Any:
    def set_on_child(self: DropoutParent, value: Any) -> None:
        if "dropout" not in vars(self):  # as when a module that was stored without one is loaded
            self.dropout = _Child(0.0)
        setattr(self.dropout, name, value)

    return property(lambda self: getattr(self.dropout, name), set_on_child)


class DropoutParent(nnx.Module):
    """A module whose dropout is its child `dropout`, so that a search by module type finds it.

    The child is fused into the parent's kernel, unless it has been replaced. At rate 0 there is no
    RNG stream, so that the state equals that of Flax's layers. A stream is forked from the
    constructor's `rngs` when the rate is raised.
    """

    dropout: Any
    rngs: nnx.RngStream | None
    _SETTINGS = ("rate", "broadcast_dims", "deterministic", "rng_collection")
    rate, broadcast_dims, deterministic, rng_collection = map(_child_property, _SETTINGS)

    def __init__(
        self,
        rate: float,
        broadcast_dims: Sequence[int],
        deterministic: bool | None,
        rng_collection: str,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(rngs)
        self.dropout = _Child(
            rate,
            broadcast_dims=broadcast_dims,
            deterministic=deterministic,
            rng_collection=rng_collection,
        )
        stream = rngs[rng_collection] if rng_collection in rngs or "default" in rngs else None
        self.rngs = nnx.data(stream.fork() if rate and stream is not None else None)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(stream))
        self._spare = _Spare(None if rate or is_traced else stream)

    @property
    def _spare(self) -> _Spare:
        spare: _Spare = vars(self).get("_spare", _Spare())
        return spare

    @_spare.setter
    def _spare(self, spare: _Spare) -> None:
        """NNX also calls this setter when it rebuilds a module, as in `clone` and `merge`."""
        vars(self)["_spare"] = spare
        if spare.stream is not None:
            _WITH_SPARE_STREAM.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        by_property = (*self._SETTINGS, "_spare")
        super().__setstate__({k: v for k, v in state.items() if k not in by_property})
        for name in by_property:
            if name in state:
                setattr(self, name, state[name])

    def set_view(self, deterministic: bool | None = None) -> None:
        """Set `deterministic` for `nnx.view`, whose filter may select only the parent."""
        if deterministic is not None and hasattr(self, "deterministic"):
            self.deterministic = deterministic

    def _resolve_dropout(
        self, deterministic: bool | None, rngs: Rngs | Array | None, key: Key | None
    ) -> dict[str, Any] | Callable[[Array], Array]:
        """Return the arguments of fused dropout, or a callable if the child has been replaced."""
        child = self.dropout
        if type(child) is _Child:
            return dropout_options(self, deterministic, rngs, key)
        if type(child) is Dropout:
            return dropout_options(child, deterministic, rngs, key)
        if not isinstance(child, nnx.Dropout):
            return lambda x: child(x)
        if key is not None:
            raise ValueError(
                f"key was given, but dropout is {type(child).__name__}, which takes none; "
                "use jaxact.nnx.Dropout there"
            )
        return functools.partial(child, deterministic=deterministic, rngs=rngs)


class BiasActDropout(DropoutParent):
    """A module that holds a bias and runs `bias_act_dropout`.

        y = residual + dropout(activation(inputs + bias))

    Put it after an `nnx.Linear` with `use_bias=False`. `inputs`, the optional `residual` and the
    result all have shape `(..., features)`. The parameter `bias` has shape `(features,)` and starts
    as `bias_init` says. With `use_bias=False` there is no bias.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> from flax import nnx
        >>> layer = jaxact.nnx.BiasActDropout(2, "relu", rngs=nnx.Rngs(0))
        >>> layer(jnp.array([[-1.0, 2.0]]), residual=jnp.ones((1, 2)))
        Array([[1., 3.]], dtype=float32)
    """

    def __init__(
        self,
        features: int,
        activation: ActivationLike = None,
        rate: float = 0.0,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        bias_init: Initializer = zeros,
        rngs: nnx.Rngs,
    ) -> None:
        features = scalars.check_size("features", features)
        super().__init__(rate, broadcast_dims, deterministic, rng_collection, rngs)
        self.activation = resolve_if_fusable(activation)
        bias = nnx.Param(bias_init(rngs.params(), (features,), param_dtype)) if use_bias else None
        self.bias = nnx.data(bias)

    def __call__(
        self,
        inputs: Array,
        residual: Array | None = None,
        *,
        deterministic: bool | None = None,
        rngs: Rngs | Array | None = None,
        key: Key | None = None,
    ) -> Array:
        bias = None if self.bias is None else self.bias[...]
        drop = self._resolve_dropout(deterministic, rngs, key)
        if callable(drop):
            y = drop(any_bias_act_dropout(inputs, bias, self.activation))
            return bias_dropout_add(y, None, residual, 0.0)
        return any_bias_act_dropout(inputs, bias, self.activation, residual=residual, **drop)
