"""Activation handling that the Linen and NNX modules share."""

from typing import Any, NamedTuple

from jax import Array

from jaxact.fused import Params, bias_act, bias_act_dropout
from shared_kernels.arguments.activation import ActivationLike, is_fusable


class BoundAct(NamedTuple):
    """An activation with the present values of its parameters."""

    activation: ActivationLike
    params: Params | None

    def __call__(self, inputs: Array) -> Array:
        return bias_act(inputs, None, self.activation, params=self.params)


class FusableActivation:
    """A module whose call is `self.bind_activation()(inputs)`, unless a subclass overrides it."""

    def bind_activation(self) -> BoundAct:
        raise NotImplementedError

    def is_unchanged(self) -> bool:
        """Whether a fused module may use `bind_activation` in place of a call."""
        return type(self).__module__ in ("jaxact.linen.learnable", "jaxact.nnx.learnable")


def fused_activation(activation: Any) -> BoundAct | None:
    """Return `activation` bound to its parameters if a kernel can apply it, and otherwise None."""
    if isinstance(activation, FusableActivation):
        return activation.bind_activation() if activation.is_unchanged() else None
    return BoundAct(activation, None) if is_fusable(activation) else None


def any_bias_act_dropout(x: Array, bias: Array | None, activation: Any, **options: Any) -> Array:
    """`bias_act_dropout`, with any callable as the activation."""
    if (bound := fused_activation(activation)) is None:
        return bias_act_dropout(activation(bias_act(x, bias, None)), **options)
    return bias_act_dropout(x, bias, bound.activation, params=bound.params, **options)
