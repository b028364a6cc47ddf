"""Activations with parameters to learn. `MLP` and `BiasActDropout` fuse them."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxact._flax.learnable import BoundAct, FusableActivation
from shared_kernels.arguments import learnable
from shared_kernels.arguments.activation import ActivationLike


class Learnable(nnx.Module, FusableActivation):
    """An activation whose parameters are learnt.

    The arguments are as for `jaxact.linen.Learnable`. Each parameter that `initial` names becomes
    an `nnx.Param` of the module, of shape `(features,)` or else `(1,)`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> snake = jaxact.nnx.Learnable("snake", {"alpha": 1.0}, features=2)
        >>> snake(jnp.ones(2)), snake.alpha.shape
        (Array([1.7080734, 1.7080734], dtype=float32), (2,))
    """

    def __init__(
        self,
        activation: ActivationLike,
        initial: Mapping[str, float],
        features: int | None = None,
        *,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.activation, numbers, shape = learnable.check_learnable(activation, initial, features)
        self.learnt = tuple(numbers)
        for name, value in numbers.items():
            if hasattr(self, name):
                raise ValueError(f"{name} is an attribute of the module; rename that parameter")
            setattr(self, name, nnx.Param(jnp.full(shape, value, param_dtype)))

    def bind_activation(self) -> BoundAct:
        return BoundAct(self.activation, {name: getattr(self, name)[...] for name in self.learnt})

    def __call__(self, inputs: Array) -> Array:
        return self.bind_activation()(inputs)


class PReLU(Learnable):
    """A replacement for `flax.nnx.PReLU` that runs `leaky_relu` with a learnt slope.

    It computes `x` where `x > 0`, and `negative_slope * x` elsewhere, in the dtype of the input.
    The scalar parameter `negative_slope` is that of Flax's module, so its checkpoints load.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.nnx.PReLU(0.25)(jnp.array([-1.0, 2.0]))
        Array([-0.25,  2.  ], dtype=float32)
    """

    def __init__(
        self, negative_slope_init: float = 0.01, *, param_dtype: DTypeLike = jnp.float32
    ) -> None:
        super().__init__("leaky_relu", {"negative_slope": negative_slope_init})
        self.negative_slope = nnx.Param(jnp.asarray(negative_slope_init, param_dtype))


class XIELU(Learnable):
    """The activation `xielu` with learnt parameters, as transformers' `XIELUActivation` has it.

    The formula, the arguments and the parameters are as for `jaxact.linen.XIELU`.

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> jaxact.nnx.XIELU()(jnp.array([-1.0, 2.0]))
        Array([-0.20569646,  4.2       ], dtype=float32)
    """

    def __init__(
        self,
        alpha_p_init: float = 0.8,
        alpha_n_init: float = 0.8,
        beta: float = 0.5,
        eps: float = -1e-6,
        *,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        initial = learnable.xielu_initial_values(alpha_p_init, alpha_n_init, beta)
        super().__init__(learnable.bind_xielu(beta, eps), initial, param_dtype=param_dtype)
