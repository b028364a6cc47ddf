"""Argument checks that the `MoE` modules of both packages share."""

from typing import Any, NamedTuple

from shared_kernels.arguments.activation import Activation, resolve_gating, to_activation
from shared_kernels.base.family import Shape
from shared_kernels.base.scalars import check_flag, check_size
from shared_kernels.families.act.calls import Packed


class MoeConfig(NamedTuple):
    """A module's checked settings."""

    activation: Activation
    packed: Packed | None
    shapes: dict[str, Shape]
    """The shape of each parameter, by its argument name in `moe.feed_forward`."""


def check_config(
    in_features: Any,
    hidden_features: Any,
    num_experts: Any,
    top_k: Any,
    activation: Any,
    gated: Any,
    has_biases: bool,
) -> MoeConfig:
    """Check the constructor arguments of an `MoE` module, and return its `MoeConfig`."""
    width = check_size("in_features", in_features, 1)
    hidden = check_size("hidden_features", hidden_features, 1)
    experts = check_size("num_experts", num_experts, 1)
    if check_size("top_k", top_k, 1) > experts:
        raise ValueError(f"top_k is {top_k}; it must be at most num_experts, {experts}")
    activation, gated = resolve_gating(activation, gated)
    up_width = 2 * hidden if gated else hidden
    shapes: dict[str, Shape] = {"up": (experts, width, up_width), "down": (experts, hidden, width)}
    if has_biases:
        shapes |= {"bias": (experts, up_width), "out_bias": (experts, width)}
    return MoeConfig(to_activation(activation), "gate_first" if gated else None, shapes)


def should_normalize(normalize: Any, top_k: int) -> bool:
    """Whether to scale a token's weights to sum to 1. None means unless `top_k` is 1.

    A single normalized weight would be a constant.
    """
    return bool(top_k > 1) if normalize is None else check_flag("normalize", normalize)
