"""Flax NNX modules.

These need the `flax` extra. They compute what their namesakes in `jaxact.linen` compute, and take
the same kinds of `activation`. They follow Flax's conventions for `rngs`, `dtype`, `param_dtype`
and initializers.

In a module that applies dropout, `rate` is the probability of dropping an element, and
`broadcast_dims` are the axes along which the mask repeats. `deterministic=True` turns dropout off;
`train()`, `eval()` and `nnx.view` set it, and a call can override it. The module draws its key from
the stream `rng_collection` of the call's `rngs`, or else of the constructor's. A call can pass a
`key` instead, which is as for `bias_act_dropout`.

`MLP`, `BiasActDropout` and the norms keep their rate in the child `module.dropout`. That child is
an `nnx.Dropout`, so code that looks for dropout by type finds it. The stream of keys stays on the
parent, as `module.rngs`. At `rate=0` these modules have no random state, like Flax's own layers,
and they fork a stream from the constructor's `rngs` when the rate is raised. That cannot be done if
the module was built, or is changed, inside a transform such as `nnx.jit`. In that case, give it a
rate from the start, or pass `rngs` or `key` to the call.
"""

from jaxact.nnx.dropout import BiasActDropout, Dropout
from jaxact.nnx.learnable import XIELU, Learnable, PReLU
from jaxact.nnx.mlp import MLP, feed_forward
from jaxact.nnx.moe import MoE
from jaxact.nnx.norms import LayerNorm, RMSNorm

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
