"""From a configuration string to a function."""

import enum
from collections.abc import Callable

from torch import Tensor

from shared_kernels.families.act.calls import Packed
from shared_kernels.families.act.lookup import find_by_name
from torchact import activations, gating


def get_activation(name: str | enum.Enum, packed: Packed | None = None) -> Callable[..., Tensor]:
    """Return the function for an activation's name, such as one from a model's configuration.

    The name of every activation function works, and so do `"glu"`, `"reglu"`, `"geglu"`,
    `"swiglu"`, `"bilinear"` and these aliases:

    | Alias | Function |
    | --- | --- |
    | `"gelu_new"`, `"gelu_fast"`, `"gelu_approx"`, `"gelu_accurate"` | `gelu_tanh` |
    | `"gelu_pytorch_tanh"`, `"gelu_python_tanh"` | `gelu_tanh` |
    | `"gelu_python"` | `gelu` |
    | `"relu2"` | `squared_relu` |
    | `"logsigmoid"` | `log_sigmoid` |
    | `"sqrtsoftplus"` | `sqrt_softplus` |
    | `"starrelu"` | `star_relu` |
    | `"hard_tanh"` | `hardtanh` |
    | `"hard_sigmoid"` | `hardsigmoid` |
    | `"hard_swish"`, `"hard_silu"` | `hardswish` |
    | `"linear"`, `"identity"` | A function that returns its input |

    That covers every activation name of a GPT-NeoX configuration. It also covers every name in
    transformers' `ACT2FN`, except the two with parameters to learn: for its `"prelu"` and
    `"xielu"`, use the modules `PReLU` and `XIELU`. Here, `"xielu"` names the function.

    Args:
        name: A string, or an enum whose value is one. Case and surrounding spaces are ignored, and
            `-` counts as `_`.
        packed: A layout, as for `gated`. A gated function is returned with it bound, and takes two
            arrays if it is None. Other functions ignore it, so a model can always pass its layout.

    Example:
        >>> import torch, torchact
        >>> torchact.get_activation("gelu_new") is torchact.gelu_tanh
        True
        >>> torchact.get_activation("reglu", packed="gate_last")(torch.tensor([10.0, 2.0]))
        tensor([20.])
    """
    return find_by_name(name, packed, activations, gating)
