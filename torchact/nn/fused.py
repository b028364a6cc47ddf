"""The fused functions with their options bound."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from shared_kernels.arguments.activation import (
    ActivationLike,
    resolve_gating,
    resolve_if_fusable,
    resolve_spec,
)
from shared_kernels.base import scalars
from shared_kernels.families.act import calls
from shared_kernels.families.act.calls import Packed
from torchact import fused, gating
from torchact._core import dispatch
from torchact._core.interop import fx, jagged
from torchact.keys import Key
from torchact.nn.dropout import Dropout, DropoutParent, call_child, fused_options
from torchact.nn.learnable import fused_activation


def _copy_if_inplace(x: Tensor, activation: Any) -> Tensor:
    """Return a copy of `x` if `activation` would overwrite it, and otherwise `x` itself."""
    return x.clone() if getattr(activation, "inplace", False) else x


class Gated(DropoutParent):
    """A module that runs `gated`, which computes `dropout(activation(gate) * up)`.

    The arguments are those of the function, and `activation` may also be a gated name such as
    `"swiglu"`. Call the module with `gate` and `up` of shape `(..., N)`, or with one array if it
    was built with `packed`. The result has shape `(..., N)`.

    Example:
        >>> import torch, torchact
        >>> reglu = torchact.nn.Gated("reglu", packed="gate_first")
        >>> reglu(torch.tensor([-1.0, 2.0, 10.0, 20.0]))
        tensor([ 0., 40.])
    """

    def __init__(
        self,
        activation: ActivationLike,
        packed: Packed | None = None,
        *,
        limit: float | None = None,
        limit_after: bool = False,
        up_offset: float = 0.0,
        p: float = 0.0,
        broadcast_dims: Sequence[int] = (),
    ) -> None:
        super().__init__()
        calls.gated_call(
            resolve_spec(None), packed is None, packed, limit, limit_after, up_offset, p, True, ()
        )
        self.activation = resolve_gating(activation, True)[0]
        self.packed = packed
        self.limit, self.limit_after, self.up_offset = limit, limit_after, up_offset
        self.dropout = Dropout(p, broadcast_dims=broadcast_dims)

    def forward(self, gate: Tensor, up: Tensor | None = None, *, key: Key | None = None) -> Any:
        if isinstance(gate, Proxy):
            if fx.can_be_leaf(self, gate):
                return fx.record_module(self, gate, up=up, key=key)
            up = None if self.packed and fx.is_optional(up) else up
        child = self._modules["dropout"]
        options = fused_options(child, gate, key)
        if (act_args := fused_activation(self.activation, gate, self.packed)) is None:
            gate, up = self._compute_factors(gate, up)
            y = gating.bilinear(gate, up, up_offset=self.up_offset, **(options or {}))
        else:
            y = gating.gated(
                gate, up, packed=self.packed, limit=self.limit, limit_after=self.limit_after,
                up_offset=self.up_offset, **act_args, **(options or {}),
            )  # fmt: skip
        return call_child(child, y, key) if options is None else y

    def _compute_factors(self, gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return `activation(gate)` and `up`, unpacked and clamped, for an unfused activation."""
        packed, limit = self.packed, self.limit
        call = calls.gated_call(
            resolve_spec(None), up is not None, packed, limit, False, 0.0, 0.0, True, ()
        )
        if not (fx.has_proxy(gate) or jagged.is_jagged(gate)):
            dispatch.prepare_call(call, {"x": gate, "up": up})  # for its checks
        if up is None:
            if packed != "stacked":
                gate = gate.unflatten(-1, (-1, 2) if packed == "interleaved" else (2, -1))
            axis, first = -1 if packed == "interleaved" else -2, int(packed == "gate_last")
            gate, up = gate.select(axis, first), gate.select(axis, 1 - first)
        gate = _copy_if_inplace(gate, self.activation)
        if limit is None:
            return self.activation(gate), up
        value = self.activation(gate if self.limit_after else gate.clamp(max=limit))
        return value.clamp(max=limit) if self.limit_after else value, up.clamp(-limit, limit)

    def extra_repr(self) -> str:
        return f"{self.activation}, packed={self.packed!r}, limit={self.limit}, p={self.p}"


class BiasActDropout(DropoutParent):
    """A module that holds a bias and runs `bias_act_dropout`.

        y = residual + dropout(activation(input + bias))

    Put it after an `nn.Linear` with `bias=False`. `input`, the optional `residual` and the result
    all have shape `(..., features)`. The parameter `bias` has shape `(features,)` and starts at 0.
    With `features=None` there is no bias.

    Example:
        >>> import torch, torchact
        >>> layer = torchact.nn.BiasActDropout(2, "relu")
        >>> layer(torch.tensor([[-1.0, 2.0]]), residual=torch.ones(1, 2)).tolist()
        [[1.0, 3.0]]
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        features: int | None,
        activation: ActivationLike = None,
        p: float = 0.0,
        *,
        broadcast_dims: Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(features, Sequence) and len(features) == 1:  # the shape of the bias
            (features,) = features
        if features is not None:
            features = scalars.check_size("features", features)
        self.features, self.activation = features, resolve_if_fusable(activation)
        self.dropout = Dropout(p, broadcast_dims=broadcast_dims)
        bias = None if features is None else torch.zeros(features, device=device, dtype=dtype)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias))

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, key: Key | None = None
    ) -> Any:
        if isinstance(input, Proxy) and fx.can_be_leaf(self, input):
            return fx.record_module(self, input, residual=residual, key=key)
        child = self._modules["dropout"]
        bias = self.bias
        if (act_args := fused_activation(self.activation, input)) is None:
            input = fused.bias_act(input, bias, None)
            input = self.activation(_copy_if_inplace(input, self.activation))
            bias, act_args = None, {"activation": None}
        if (options := fused_options(child, input, key)) is None:
            y = call_child(child, fused.bias_act(input, bias, **act_args), key)
            return fused.bias_dropout_add(y, None, residual, 0.0)
        return fused.bias_act_dropout(input, bias, residual=residual, **act_args, **options)

    def extra_repr(self) -> str:
        return f"{self.features}, {self.activation}, p={self.p}"


class FusedDropoutBias(BiasActDropout):
    """A `torchact.nn.BiasActDropout` with the constructor of xformers' `FusedDropoutBias`.

    `bias_shape` is the width of the input, or None for no bias. Here the bias is a parameter, so it
    is trained and is in the `state_dict`.

    Example:
        >>> import torch, torchact
        >>> layer = torchact.nn.FusedDropoutBias(0.5, 6, "relu")
        >>> layer(torch.ones(6), key=7).tolist()
        [0.0, 2.0, 2.0, 0.0, 2.0, 0.0]
    """

    def __init__(self, p: float, bias_shape: int | None, activation: ActivationLike = None) -> None:
        super().__init__(bias_shape, activation, p)
