"""Drop-in replacements for PyTorch's activation modules."""

from torch import Tensor, nn

from shared_kernels.arguments.activation_spec import gelu_variant
from torchact import activations, gating
from torchact._core.compat import dispatcher
from torchact._core.interop.jagged import is_strided_nested
from torchact._core.runtime.modules import snapshot_forwards


def _needs_torch_op(module: nn.Module, input: Tensor) -> bool:
    """Whether a call needs PyTorch's own operation: the kernels never overwrite their input."""
    return getattr(module, "inplace", False) or is_strided_nested(input)


class ReLU(nn.ReLU):
    """A `torch.nn.ReLU` that runs `relu`, which is `max(x, 0)`.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.ReLU()(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _needs_torch_op(self, input):
            return super().forward(input)
        return activations.relu(input)


class LeakyReLU(nn.LeakyReLU):
    """A `torch.nn.LeakyReLU` that runs `leaky_relu`: `x` above 0, else `negative_slope * x`.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.LeakyReLU(0.25)(torch.tensor([-1.0, 2.0]))
        tensor([-0.2500,  2.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _needs_torch_op(self, input):
            return super().forward(input)
        return activations.leaky_relu(input, self.negative_slope)


class GELU(nn.GELU):
    """A `torch.nn.GELU` that runs `gelu`. With `"tanh"` or True, it runs `gelu_tanh`.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.GELU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545])
    """

    def __init__(self, approximate: bool | str = "none") -> None:
        super().__init__("none" if gelu_variant(approximate) == "gelu" else "tanh")

    def forward(self, input: Tensor) -> Tensor:
        if is_strided_nested(input):
            return super().forward(input)
        return activations.gelu(input, self.approximate)


class SiLU(nn.SiLU):
    """A `torch.nn.SiLU` that runs `silu`, which is `x * sigmoid(x)`.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.SiLU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _needs_torch_op(self, input):
            return super().forward(input)
        return activations.silu(input)


class Mish(nn.Mish):
    """A `torch.nn.Mish` that runs `mish`, which is `x * tanh(softplus(x))`.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.Mish()(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _needs_torch_op(self, input):
            return super().forward(input)
        return activations.mish(input)


class Softsign(nn.Softsign):
    """A `torch.nn.Softsign` that runs `softsign`, which is `x / (1 + abs(x))`.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.Softsign()(torch.tensor([-1.0, 3.0]))
        tensor([-0.5000,  0.7500])
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.softsign(input)


class Sigmoid(nn.Sigmoid):
    """A `torch.nn.Sigmoid` that runs `sigmoid`, which is `1 / (1 + exp(-x))`.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.Sigmoid()(torch.tensor([0.0, 2.0]))
        tensor([0.5000, 0.8808])
    """

    def forward(self, input: Tensor) -> Tensor:
        return activations.sigmoid(input)


class Tanh(nn.Tanh):
    """A `torch.nn.Tanh` that runs `tanh`, the hyperbolic tangent.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.Tanh()(torch.tensor([0.0, 2.0]))
        tensor([0.0000, 0.9640])
    """

    def forward(self, input: Tensor) -> Tensor:
        if is_strided_nested(input):
            return super().forward(input)
        return activations.tanh(input)


class GLU(nn.GLU):
    """A `torch.nn.GLU` that runs `glu`.

    It computes `a * sigmoid(b)`, where `a` is the first half of the axis `dim` and `b` is the
    second. That axis is half as long in the result.

    Example:
        >>> import torch, torchact
        >>> torchact.nn.GLU()(torch.tensor([10.0, 20.0, 0.0, 0.0]))
        tensor([ 5., 10.])
    """

    def forward(self, input: Tensor) -> Tensor:
        if self.dim == -1:  # a jagged tensor has no `movedim`
            return gating.glu(input, packed="gate_last")
        y = gating.glu(input.movedim(self.dim, -1), packed="gate_last").movedim(-1, self.dim)
        return dispatcher.reshape_result(y, y.shape)


snapshot_forwards(ReLU, LeakyReLU, GELU, SiLU, Mish, Softsign, Sigmoid, Tanh)
