"""Finding out whether a module may run on a packed row, by running it in isolation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchact.hf.analysis.experts import is_experts_class
from torchact.hf.analysis.tokenwise import TokenMixingError, TokenwiseVerifier, choose_token_counts
from torchact.hf.rewrite.wrapping import (
    UnsupportedError,
    intercept_calls,
    isolate_trial,
    map_tensors,
    swap_tensors,
)
from torchact.hf.transforms.unpad.attention import AttentionOutputs, can_run_varlen
from torchact.hf.transforms.unpad.packing import find_token_axis, make_packing, pack_argument


class ModuleCall(NamedTuple):
    """A call of `forward` on a padded batch."""

    module: nn.Module
    forward: Callable[..., Any]
    """Already bound to `module`."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    hidden_states: Tensor
    mask: Any

    def run_converted(self, convert: Callable[[Any], Any]) -> Any:
        """Call `forward` with `convert` applied to each argument."""
        kwargs = {name: convert(value) for name, value in self.kwargs.items()}
        return self.forward(*map(convert, self.args), **kwargs)

    def run_packed(self, pack: Callable[[Tensor], Any], mask: Any) -> Any:
        """Call `forward` with `pack` applied to each tensor, and `mask` in place of stock's."""
        has_mask = self.mask is not None
        return self.run_converted(
            lambda value: mask if has_mask and value is self.mask else map_tensors(pack, value)
        )


@dataclass
class TrialResult:
    skip_reason: str | None = None
    """Why the module cannot be packed."""
    has_attention: bool = False
    can_run_varlen: bool = True


class _TrialMask:
    """Stands for attention, which is the one operator that may mix tokens."""

    def __init__(self, verifier: TokenwiseVerifier, result: TrialResult) -> None:
        self._verifier, self._result = verifier, result

    def __getattr__(self, name: object) -> Any:
        raise TokenMixingError("code that reads the attention mask")

    __getitem__ = __getattr__

    def run_attention(
        self, function: Any, module: nn.Module, *operands: Tensor, **kwargs: Any
    ) -> AttentionOutputs:
        get_axes = self._verifier.get_token_axes
        others = [v for k, v in kwargs.items() if isinstance(v, Tensor) and k != "position_ids"]
        query, _, value = operands
        shapes = {(x.ndim, len(x), *get_axes(x), x.shape[2]) for x in operands}
        if shapes != {(4, 1, 2, self._verifier.token_count)} or any(map(get_axes, others)):
            raise TokenMixingError("attention with inputs other than q, k and v for each token")
        with self._verifier.pause():
            self._result.has_attention = True
            self._result.can_run_varlen &= can_run_varlen(function, operands, kwargs)
            return value.new_ones(1, query.shape[2], query.shape[1], value.shape[3]), None


def run_packed_trial(call: ModuleCall) -> TrialResult:
    """Whether attention and transformers' experts are all that mixes tokens in `call`."""
    module, result = call.module, TrialResult()
    counts = choose_token_counts(
        [call.hidden_states[0, 0], *module.parameters(), *module.buffers()]
    )
    try:
        first, second = (_verify_call(call, count, result) for count in counts)
        if first.scalars != second.scalars:
            raise TokenMixingError("a factor that depends on the number of tokens")
    except TokenMixingError as error:
        result.skip_reason = f"may mix tokens in {error}"
    except UnsupportedError as error:
        result.skip_reason = str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        result.skip_reason = f"raises {type(error).__name__} on a packed row"
    return result


def _verify_call(call: ModuleCall, count: int, result: TrialResult) -> TokenwiseVerifier:
    """Run `call` on a row of `count` tokens, and return the verifier that has watched it."""
    x, verifier = call.hidden_states, TokenwiseVerifier(count)
    shape = x.shape[0], x.shape[1]
    packing = make_packing(np.arange(count) % math.prod(shape), shape, count, x.device)

    def pack(tensor: Tensor) -> Any:
        if find_token_axis(tensor, shape) is None:
            return tensor if not tensor.ndim else object()  # any use of it raises
        with verifier.pause():
            return pack_argument(tensor, packing)

    def run_unverified(_: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with verifier.pause():
            return forward(*args, **kwargs)

    def check_output(tensor: Tensor) -> None:
        if tensor.shape[:2] != (1, count) and tensor.shape[:1] != (count,):
            raise TokenMixingError("an output that has no value for each token")

    experts = [module for module in call.module.modules() if is_experts_class(type(module))]
    with isolate_trial(call.module, x), intercept_calls(experts, run_unverified):
        with torch.no_grad(), verifier:
            outputs = call.run_packed(pack, _TrialMask(verifier, result))
        map_tensors(check_output, outputs)
    return verifier


def reads_other_tokens(call: ModuleCall, is_computed: Tensor) -> bool:
    """Whether the output of `call` at the tokens `is_computed` has a gradient at any other token.

    For a causal convolution or scan, and for masked attention, that gradient is exactly zero.
    """
    x = call.hidden_states.detach().requires_grad_()
    try:
        with isolate_trial(call.module, x), _randomize_zeros(call.module), torch.enable_grad():
            outputs = call.run_converted(lambda v: x.clone() if v is call.hidden_states else v)
            y = outputs[0] if isinstance(outputs, tuple) else outputs
            (gradient,) = torch.autograd.grad(y[is_computed], x, torch.randn_like(y[is_computed]))
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return True
    return bool(gradient[~is_computed].any())


def _randomize_zeros(module: nn.Module) -> Any:
    """A context in which parameters that are all zero, and would hide a dependence, are random."""
    zeros = [
        p for p in module.parameters()
        if type(p) is nn.Parameter and p.is_floating_point() and not p.any()
    ]  # fmt: skip
    return swap_tensors(module, {p: nn.Parameter(0.02 * torch.randn_like(p)) for p in zeros})
