"""Activations with parameters to learn, and how the fused modules take any activation."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from shared_kernels.arguments.activation import Activation, ActivationLike, is_fusable
from shared_kernels.arguments.learnable import bind_xielu, check_learnable, xielu_initial_values
from torchact import activations, fused
from torchact._core.compat import dispatcher
from torchact._core.interop import fx
from torchact._core.runtime import modules


class PReLU(nn.PReLU):
    """A `torch.nn.PReLU` that runs `leaky_relu` with a learnt slope.

    It computes `x` where `x > 0`, and `weight * x` elsewhere. The parameter `weight` has
    `num_parameters` slopes, which start at `init`. As in PyTorch, several slopes go along axis 1.
    For one slope per column of the last axis, use `torchact.nn.Learnable`. Under autocast, a
    float32 input stays float32, where PyTorch's module lowers it.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.PReLU(init=0.25)(torch.tensor([-1.0, 2.0])).tolist()
        [-0.25, 2.0]
    """

    def forward(self, input: Tensor) -> Any:
        if self.num_parameters == 1:
            return activations.leaky_relu(input, self.weight)
        if isinstance(input, Proxy) and fx.can_be_leaf(self, input):
            return fx.record_module(self, input)
        if not isinstance(input, Proxy) and input.shape[1:2] != (self.num_parameters,):
            raise ValueError(
                f"input has shape {tuple(input.shape)}; axis 1 must have {self.num_parameters} "
                "channels. For a slope per column, use Learnable('leaky_relu', ...)"
            )
        y = activations.leaky_relu(input.movedim(1, -1), self.weight).movedim(-1, 1)
        y = y.contiguous() if not isinstance(input, Proxy) and input.is_contiguous() else y
        return dispatcher.reshape_result(y, y.shape)


class Learnable(nn.Module):
    """An activation whose parameters are learnt.

    A call applies the activation to an input of shape `(..., N)`, and returns the same shape.

    Args:
        activation: A built-in activation or a formula, in any form that `Activation` lists.
        initial: The names of the parameters to learn, each with its first value. Each becomes a
            parameter of the module under that name.
        features: N, to learn one value for each column, in parameters of shape `(N,)`. With None
            they have shape `(1,)`.

    Example:
        >>> import torch, torchact
        >>> snake = torchact.nn.Learnable("snake", {"alpha": 1.0}, features=16)
        >>> mlp = torchact.nn.MLP(8, 16, snake)
        >>> mlp(torch.ones(2, 8)).shape, mlp.activation.alpha.shape
        (torch.Size([2, 8]), torch.Size([16]))
    """

    def __init__(
        self,
        activation: ActivationLike,
        initial: Mapping[str, float],
        features: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation, self.initial, shape = check_learnable(activation, initial, features)
        self.features = features
        for name in self.initial:
            if hasattr(self, name):
                raise ValueError(f"{name} is an attribute of the module; rename that parameter")
            setattr(self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, value in self.initial.items():
            nn.init.constant_(getattr(self, name), value)

    def _get_params(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.initial}

    def forward(self, input: Tensor) -> Tensor:
        return fused.bias_act(input, None, self.activation, params=self._get_params())

    def extra_repr(self) -> str:
        return f"{self.activation}, {self.initial}, features={self.features}"


class XIELU(Learnable):
    """The activation `xielu` with learnt parameters, as transformers' `XIELUActivation` has it.

        y = xielu(x, softplus(alpha_p), beta + softplus(alpha_n), beta, eps)

    The parameters `alpha_p` and `alpha_n` have shape `(1,)`, and `beta` and `eps` are buffers, so
    checkpoints from transformers load. `alpha_p_init` and `alpha_n_init` are the first values that
    `xielu` receives. The former must be above 0, and the latter above `beta`.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.XIELU()(torch.tensor([-1.0, 2.0])).detach()
        tensor([-0.2057,  4.2000])
    """

    def __init__(
        self,
        alpha_p_init: float = 0.8,
        alpha_n_init: float = 0.8,
        beta: float = 0.5,
        eps: float = -1e-6,
        dtype: torch.dtype | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        initial = xielu_initial_values(alpha_p_init, alpha_n_init, beta)
        super().__init__(bind_xielu(beta, eps), initial, device=device, dtype=dtype)
        for name, value in (("beta", beta), ("eps", eps)):
            self.register_buffer(name, torch.tensor(float(value), device=device, dtype=dtype))
            self.initial[name] = float(value)

    def extra_repr(self) -> str:
        return ""


modules.snapshot_forwards(PReLU, nn.PReLU, Learnable, XIELU)


def fused_activation(
    activation: Any, x: Tensor, packed: str | None = None
) -> dict[str, Any] | None:
    """Return the keywords that fuse `activation` for an input like `x`, or None to call it."""
    if isinstance(activation, Activation):
        return {"activation": activation}
    if not isinstance(activation, nn.Module):
        return {"activation": activation} if is_fusable(activation) else None
    is_real = isinstance(x, Tensor)
    if not (modules.can_skip_call(activation, x) if is_real else modules.is_unmodified(activation)):
        return None
    if isinstance(activation, Learnable):
        return {"activation": activation.activation, "params": activation._get_params()}
    if type(activation) in (PReLU, nn.PReLU):
        is_per_column = is_real and x.ndim == 2 + (packed == "stacked")
        if activation.num_parameters == 1 or is_per_column:
            return {"activation": "leaky_relu", "params": {"negative_slope": activation.weight}}
    return {"activation": activation} if is_fusable(activation) else None
