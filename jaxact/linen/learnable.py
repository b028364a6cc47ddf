"""Activations with parameters to learn. `MLP` and `BiasActDropout` fuse them."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict
from jax import Array
from jax.typing import DTypeLike

from jaxact._core import compat
from jaxact._flax.learnable import BoundAct, FusableActivation
from shared_kernels.arguments import learnable
from shared_kernels.arguments.activation import ActivationLike


class _LearnableBase(nn.Module, FusableActivation):
    def _get_config(self) -> tuple[ActivationLike, Mapping[str, float], tuple[int, ...]]:
        """Return the activation, the initial value of each parameter, and the parameters' shape."""
        raise NotImplementedError

    @nn.compact
    def bind_activation(self) -> BoundAct:
        activation, init, shape = self._get_config()
        dtype: Any = self.param_dtype
        params = {
            name: self.param(name, nn.initializers.constant(value), shape, dtype)
            for name, value in init.items()
        }
        return BoundAct(activation, params)

    @nn.nowrap
    def is_unchanged(self) -> bool:
        return FusableActivation.is_unchanged(self) and not compat.is_linen_intercepted()

    def __call__(self, inputs: Array) -> Array:
        return self.bind_activation()(inputs)


class Learnable(_LearnableBase):
    """An activation whose parameters are learnt.

    A call applies the activation to inputs of shape `(..., N)`, and returns the same shape.

    Args:
        activation: A built-in activation or a formula, in any form that `Activation` lists.
        initial: The names of the parameters to learn, each with its first value. Each becomes a
            parameter of the module under that name.
        features: N, to learn one value for each column, in parameters of shape `(N,)`. With None
            they have shape `(1,)`.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> snake = jaxact.linen.Learnable("snake", {"alpha": 1.0}, features=2)
        >>> snake.init(jax.random.key(0), jnp.ones(2))
        {'params': {'alpha': Array([1., 1.], dtype=float32)}}
    """

    activation: ActivationLike
    initial: Mapping[str, float]
    features: int | None = None
    param_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        if isinstance(self.initial, Mapping):
            object.__setattr__(self, "initial", FrozenDict(self.initial))  # to be hashable
        super().__post_init__()

    def _get_config(self) -> tuple[ActivationLike, Mapping[str, float], tuple[int, ...]]:
        return learnable.check_learnable(self.activation, self.initial, self.features)


class PReLU(_LearnableBase):
    """A replacement for `flax.linen.PReLU` that runs `leaky_relu` with a learnt slope.

    It computes `x` where `x > 0`, and `negative_slope * x` elsewhere. The scalar parameter
    `negative_slope` is that of Flax's module, so its checkpoints load.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> prelu, x = jaxact.linen.PReLU(negative_slope_init=0.25), jnp.array([-1.0, 2.0])
        >>> prelu.apply(prelu.init(jax.random.key(0), x), x)
        Array([-0.25,  2.  ], dtype=float32)
    """

    param_dtype: DTypeLike = jnp.float32
    negative_slope_init: float = 0.01

    def _get_config(self) -> tuple[ActivationLike, Mapping[str, float], tuple[int, ...]]:
        return "leaky_relu", {"negative_slope": self.negative_slope_init}, ()


class XIELU(_LearnableBase):
    """The activation `xielu` with learnt parameters, as transformers' `XIELUActivation` has it.

        y = xielu(x, softplus(alpha_p), beta + softplus(alpha_n), beta, eps)

    The parameters `alpha_p` and `alpha_n` have shape `(1,)`. `alpha_p_init` and `alpha_n_init` are
    the first values that `xielu` receives. The former must be above 0, and the latter above `beta`.

    Example:
        >>> import jax, jaxact, jax.numpy as jnp
        >>> xielu, x = jaxact.linen.XIELU(), jnp.array([-1.0, 2.0])
        >>> xielu.apply(xielu.init(jax.random.key(0), x), x)
        Array([-0.20569646,  4.2       ], dtype=float32)
    """

    alpha_p_init: float = 0.8
    alpha_n_init: float = 0.8
    beta: float = 0.5
    eps: float = -1e-6
    param_dtype: DTypeLike = jnp.float32

    def _get_config(self) -> tuple[ActivationLike, Mapping[str, float], tuple[int, ...]]:
        initial = learnable.xielu_initial_values(self.alpha_p_init, self.alpha_n_init, self.beta)
        return learnable.bind_xielu(self.beta, self.eps), initial, (1,)
