"""Drop-in replacements for PyTorch's norms, which can also fuse the preceding residual sum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from shared_kernels.base.scalars import check_eps, check_flag, check_number
from torchact import fused
from torchact._core.interop import fx
from torchact._core.interop.jagged import is_strided_nested
from torchact.keys import Key
from torchact.nn.dropout import DropoutParent, call_child, fused_options
from torchact.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm


class _Norm(DropoutParent):
    """What the norms add to PyTorch's. They have a child `dropout` only once they need one."""

    normalized_shape: tuple[int, ...]
    eps: Any
    elementwise_affine: bool
    weight: nn.Parameter
    weight_offset = 0.0  # PyTorch's constructor resets the parameters before this is set

    def _init_options(self, weight_offset: float, p: float, broadcast_dims: Sequence[int]) -> None:
        if len(self.normalized_shape) != 1:
            raise ValueError(
                f"normalized_shape is {self.normalized_shape}, but torchact normalises only the "
                "last axis; flatten the input, or use PyTorch's own module"
            )
        self.weight_offset = check_number("weight_offset", weight_offset)
        if self.weight is None and weight_offset:
            raise ValueError(
                f"weight_offset is {weight_offset}; that needs elementwise_affine=True"
            )
        if self.eps is not None or isinstance(self, nn.LayerNorm):
            check_eps(self.eps)
        check_flag("elementwise_affine", self.elementwise_affine)
        self.p, self.broadcast_dims = p, broadcast_dims
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.weight_offset:
            nn.init.constant_(self.weight, 1 - self.weight_offset)

    def _run_norm(
        self, centred: bool, x: Tensor, bias: Any, residual: Any, x_bias: Any, key: Key | None
    ) -> Any:
        if isinstance(x, Proxy) and fx.can_be_leaf(self, x):
            return fx.record_module(self, x, residual=residual, x_bias=x_bias, key=key)
        if is_strided_nested(x) and residual is None:
            parts = [self._run_norm(centred, part, bias, None, x_bias, key) for part in x.unbind()]
            return torch.nested.as_nested_tensor(parts)
        return _normalise(
            centred, self.normalized_shape[0], self.eps, self.weight_offset,
            x, self.weight, bias, residual, x_bias, self._modules.get("dropout"), key,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight_offset={self.weight_offset}, p={self.p}"


class RMSNorm(_Norm, nn.RMSNorm):
    """A `torch.nn.RMSNorm` that runs `rms_norm`, and can also take the residual sum before it.

        y = x / sqrt(mean(x²) + eps) * (weight + weight_offset)

    Args:
        normalized_shape: The width N of the last axis. A shape of several axes is refused.
        eps: With None, it is `2**-23`, or `2**-52` in float64, as in PyTorch.
        elementwise_affine: Whether the module has the parameter `weight`, of shape `(N,)`.
        weight_offset: A number that is added to `weight`; Gemma uses 1. The sum starts at 1,
            whatever the offset.
        p, broadcast_dims: The dropout of a call that has a `residual`. Other calls drop nothing.

    Call:
        x: The input, of shape `(..., N)`.
        residual: An array of the shape of `x`. With it, the module runs `add_rms_norm`, and
            normalises `h = residual + dropout(x + x_bias)` in place of `x`.
        x_bias, key: A bias of shape `(N,)` and a dropout key. Both need a `residual`.

    Returns:
        `y`, or the pair `(y, h)` if there is a `residual`. `y` has the dtype of the array that is
        normalised, or float32 where CUDA autocast would upcast the result of PyTorch's module.

    Example:
        >>> import torch, torchact
        >>> norm = torchact.nn.RMSNorm(2, eps=1e-6)
        >>> y, h = norm(torch.tensor([1.0, 3.0]), residual=torch.tensor([0.0, 4.0]))
        >>> y.detach(), h.detach()
        (tensor([0.2000, 1.4000]), tensor([1., 7.]))
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        p: float = 0.0,
        broadcast_dims: Sequence[int] = (),
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self._init_options(weight_offset, p, broadcast_dims)

    def forward(
        self,
        x: Tensor,
        *,
        residual: Tensor | None = None,
        x_bias: Tensor | None = None,
        key: Key | None = None,
    ) -> Any:
        return self._run_norm(False, x, None, residual, x_bias, key)


class LayerNorm(_Norm, nn.LayerNorm):
    """A `torch.nn.LayerNorm` that runs `layer_norm`, and can also take the residual sum before it.

        y = (x - mean(x)) / sqrt(var(x) + eps) * (weight + weight_offset) + bias

    `eps` must be a number, and `bias=False` leaves out the parameter `bias`. The other arguments,
    the call and the result are as for `torchact.nn.RMSNorm`. With a `residual` it runs
    `add_layer_norm`.

    In inference, `nn.TransformerEncoderLayer` has a fast path that applies a norm's weight itself,
    which would lose the offset. So a module with a `weight_offset` turns that path off, through a
    child named `no_fast_path`.

    Example:
        >>> import torch, torchact
        >>> norm = torchact.nn.LayerNorm(2)
        >>> y, h = norm(torch.tensor([1.0, 3.0]), residual=torch.tensor([0.0, 4.0]))
        >>> y.detach(), h.detach()
        (tensor([-1.0000,  1.0000]), tensor([1., 7.]))
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        p: float = 0.0,
        broadcast_dims: Sequence[int] = (),
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self._init_options(weight_offset, p, broadcast_dims)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight_offset":
            self._disable_fast_path()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._disable_fast_path()

    def _disable_fast_path(self) -> None:
        """Keep `nn.TransformerEncoderLayer` from applying the weight itself, without its offset.

        It does that in inference, unless a module in it has a hook. The child that holds our hook
        is never called, so any function will do.
        """
        if self.weight_offset and "no_fast_path" not in self._modules:
            self.no_fast_path = nn.Identity()
            self.no_fast_path.register_forward_pre_hook(print)

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        x_bias: Tensor | None = None,
        key: Key | None = None,
    ) -> Any:
        return self._run_norm(True, input, self.bias, residual, x_bias, key)


def _normalise(
    centred: bool,
    width: int,
    eps: float | None,
    weight_offset: float,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    x_bias: Tensor | None,
    child: nn.Module | None,
    key: Key | None,
) -> Any:
    """Run a norm module's call: LayerNorm if `centred`, and otherwise RMSNorm.

    It reads shapes and dtypes, so `torch.fx` records it as one node where the module cannot be a
    leaf. Stored graphs name this function.
    """
    if isinstance(x, Proxy):
        return fx.record_call(_normalise, locals())
    dtype = _result_dtype(F.layer_norm if centred else F.rms_norm, width, x, residual)
    eps = default_eps(dtype) if eps is None else eps
    options: dict[str, Any] = {"eps": eps, "weight_offset": weight_offset, "dtype": dtype}
    if residual is None:
        if x_bias is not None or key is not None:
            raise ValueError("x_bias and key apply to the sum before the norm; pass residual too")
        return layer_norm(x, weight, bias, **options) if centred else rms_norm(x, weight, **options)
    if (drop := fused_options(child, x, key)) is None:
        x = call_child(child, fused.bias_act(x, x_bias, None), key)
    else:
        options.update(drop, x_bias=x_bias)
    if centred:
        return add_layer_norm(x, residual, weight, bias, **options)
    return add_rms_norm(x, residual, weight, **options)


def _result_dtype(
    norm: Callable[..., Tensor], width: int, x: Tensor, residual: Tensor | None
) -> torch.dtype:
    """Validate `x` and `residual`, and return the dtype of PyTorch's `norm` of their sum."""
    for name, value in (("x", x), ("residual", x if residual is None else residual)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if x.ndim == 0 or x.size(-1) != width:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (..., {width})")
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return autocast_norm_dtype(norm, dtype, x)


def autocast_norm_dtype(norm: Callable[..., Tensor], dtype: torch.dtype, x: Tensor) -> torch.dtype:
    """Return the dtype of PyTorch's `norm` for an input of `dtype` on the device of `x`."""
    if dtype.itemsize == 2 and x.is_cuda and torch.is_autocast_enabled("cuda"):
        # Which norms autocast upcasts depends on PyTorch's version.
        return norm(torch.empty(0, 1, dtype=dtype, device=x.device), (1,)).dtype
    return dtype


def default_eps(dtype: torch.dtype) -> float:
    """Return the default `eps` of `nn.RMSNorm` for `dtype`: the epsilon of its compute dtype."""
    return 2.0**-52 if dtype == torch.float64 else 2.0**-23
