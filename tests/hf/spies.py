"""Seeing which of torchact's public functions a patched model calls."""

import collections
import contextlib
from unittest import mock

import torchact

FUNCTIONS = (
    "act_linear",
    "add_layer_norm",
    "add_rms_norm",
    "bias_act_dropout",
    "bias_dropout_add",
    "cross_entropy",
    "feed_forward",
    "gated",
    "layer_norm",
    "linear_cross_entropy",
    "lora_linear_siblings",
    "rms_norm",
    "rms_norm_rope",
    "rope",
)
OWNERS = {"feed_forward": torchact.moe, "lora_linear_siblings": torchact.lora}


@contextlib.contextmanager
def spying():
    """Yields the spies by name."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))
            for name in FUNCTIONS
            for owner in [OWNERS.get(name, torchact)]
        }


def fused_calls(function, *args, **kwargs):
    """How often `function(*args, **kwargs)` calls each."""
    with spying() as spies:
        function(*args, **kwargs)
    return +collections.Counter({name: spy.call_count for name, spy in spies.items()})
