"""Fused kernels for the work between a transformer's matmuls, for PyTorch.

## The two packages

`jaxact` and `torchact` run the same Triton kernels. A *kernel* is one GPU program, and to *fuse*
several steps is to do them in one kernel, so that the data passes through memory once. The
functions that both packages have take the same arguments and defaults, and raise the same errors,
except where their descriptions say otherwise.

What the packages export is public, and so are `formula` and `moe` in both, `jaxact.linen`,
`jaxact.nnx`, `torchact.nn` and `torchact.hf`. Their other submodules and `shared_kernels` are
internal.

## Arrays and errors

- Arrays are float16, bfloat16, float32 or float64, with any number of axes and any size, strides
  and alignment. In a shape such as `(..., N)`, the dots stand for any leading axes. A *column* is a
  position on the last axis, and a *row* is a position on all the others.
- The kernels compute in float32 and round once, at the end. float64 is computed in float64.
- A float32 bias does not upcast a 16-bit result. Each gradient has the dtype of its input.
- No function writes to its inputs.
- A wrong shape, dtype, device, name, probability, key or parameter raises `ValueError` or
  `TypeError` before any kernel is launched.
- In PyTorch, a view whose rows are dense and evenly spaced is read in place, and other views are
  copied. Results are contiguous, except as `rope` describes.
- `torchact` also takes nested tensors with `layout=torch.jagged`, and computes on their `values()`.
  All jagged arguments must share their offsets, which the result has too.
- `fp8_linear` takes neither float64 nor jagged tensors, and `lora_linear` no jagged ones.

## Kernels and the portable path

Arrays on a CUDA device run the kernels. If those cannot run, the error says what to install. Other
devices take the *portable path*, which uses plain `jax.numpy` or `torch` operations and needs no
Triton. `backend` tells you which path an array takes. On CUDA, the portable path is taken only:

- inside `with portable():`
- if any array of the call is float64, or the result is empty
- for the tangents of forward-mode differentiation, and for second derivatives
- for the gradients of the tables of `rope`, and of an array `temperature`
- with a warning, on a JAX mesh that has automatic axes beside explicit or manual ones
- with a warning, on a GPU older than sm_70

A kernel is compiled when it is first used. A new dropout key or a new `p` compiles no other kernel,
but a new Python number for an activation's parameter does. A new number of rows usually does not,
with two exceptions. JAX compiles another kernel when the number of rows, or of GPU programs that
share them, becomes 1. And in both packages, a call without bias or dropout may compile up to four
kernels as the number of rows varies, if its width is not a multiple of 8.

## Types in the signatures

| Type | What to pass |
| --- | --- |
| `ActivationLike` | A name such as `"gelu"`, or anything else that `Activation` lists |
| `Params` | A dictionary from the names of an activation's parameters to numbers or arrays |
| `Key` | A dropout key: an integer, or another of the forms that `fold_in` lists |
| `Packed` | `"gate_first"`, `"gate_last"`, `"interleaved"` or `"stacked"`; see `gated` |
| `GatedBias` | An array, a pair of arrays or None; see `gated` |
| `Pairs` | `"halves"` or `"interleaved"`; see `rope` |
| `Reduction` | `"mean"`, `"sum"` or `"none"`; see `cross_entropy` |
"""

import importlib
import sys
from types import ModuleType

from shared_kernels import __version__ as __version__
from shared_kernels.arguments import formula as formula
from shared_kernels.arguments.activation import Activation, is_gated
from torchact import _framework_activations as _framework_activations
from torchact import _legacy_operator as _legacy_operator
from torchact import moe as moe
from torchact import nn as nn
from torchact.activations import (
    celu,
    elu,
    gelu,
    gelu_10,
    gelu_tanh,
    hardsigmoid,
    hardswish,
    hardtanh,
    laplace,
    leaky_relu,
    log_sigmoid,
    mish,
    quick_gelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    smelu,
    snake,
    softplus,
    softsign,
    sqrt_softplus,
    squared_relu,
    star_relu,
    swish,
    tanh,
    xielu,
)
from torchact.backends import backend, portable
from torchact.fp8 import fp8_linear
from torchact.fused import (
    bias_act,
    bias_act_dropout,
    bias_dropout,
    bias_dropout_add,
    bias_gelu,
    dropout,
    dropout_mask,
)
from torchact.gating import bilinear, gated, geglu, glu, reglu, swiglu
from torchact.keys import fold_in
from torchact.lookup import get_activation
from torchact.lora import lora_linear
from torchact.losses import LogProbs, cross_entropy, linear_cross_entropy, linear_log_probs
from torchact.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from torchact.projection import act_linear
from torchact.rotation import rms_norm_rope, rope

__all__ = [
    "Activation",
    "LogProbs",
    "act_linear",
    "add_layer_norm",
    "add_rms_norm",
    "backend",
    "bias_act",
    "bias_act_dropout",
    "bias_dropout",
    "bias_dropout_add",
    "bias_gelu",
    "bilinear",
    "celu",
    "cross_entropy",
    "dropout",
    "dropout_mask",
    "elu",
    "fold_in",
    "fp8_linear",
    "gated",
    "geglu",
    "gelu",
    "gelu_10",
    "gelu_tanh",
    "get_activation",
    "glu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "is_gated",
    "laplace",
    "layer_norm",
    "leaky_relu",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_sigmoid",
    "lora_linear",
    "mish",
    "portable",
    "quick_gelu",
    "reglu",
    "relu",
    "relu6",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "selu",
    "sigmoid",
    "silu",
    "smelu",
    "snake",
    "softplus",
    "softsign",
    "sqrt_softplus",
    "squared_relu",
    "star_relu",
    "swiglu",
    "swish",
    "tanh",
    "xielu",
]

sys.modules[f"{__name__}.formula"] = formula  # for `from torchact.formula import where`


def __getattr__(name: str) -> ModuleType:
    """Import transformers, which is optional, only for those who use it."""
    if name == "hf":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
