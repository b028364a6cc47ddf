"""Flax Linen modules.

These need the `flax` extra. They follow Flax's conventions for `dtype`, `param_dtype` and
initializers, and all take Linen's `parent` and `name` too.

A module that applies dropout has the fields of `flax.linen.Dropout`. `rate` is the probability of
dropping an element, and `broadcast_dims` are the axes along which the mask repeats.
`deterministic=True` turns dropout off. If `rate` is above 0, give `deterministic` either as a field
or in the call. The module draws its key from the stream that `rng_collection` names, unless the
call passes a `key`, which is as for `bias_act_dropout`.

The `activation` of `MLP`, `BiasActDropout` and `feed_forward` may be anything that `Activation`
lists, or a `Learnable`, `PReLU` or `XIELU` module, which the first two keep as `module.activation`.
All of these are fused. Any other callable or module, including a subclass of those three, works
too, but is called between a fused bias and a fused dropout.
"""

from jaxact.linen.dropout import BiasActDropout, Dropout
from jaxact.linen.learnable import XIELU, Learnable, PReLU
from jaxact.linen.mlp import MLP, feed_forward
from jaxact.linen.moe import MoE
from jaxact.linen.norms import LayerNorm, RMSNorm

__all__ = [
    "MLP",
    "XIELU",
    "BiasActDropout",
    "Dropout",
    "LayerNorm",
    "Learnable",
    "MoE",
    "PReLU",
    "RMSNorm",
    "feed_forward",
]
