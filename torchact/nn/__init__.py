"""PyTorch modules.

A module that has the name of one in `torch.nn` is a subclass of it, with the same arguments and the
same `state_dict`. With `inplace=True`, it overwrites its input as PyTorch's does, and gains nothing
from the kernels.

A module that applies dropout does so only in training mode. Its `p` and `broadcast_dims`, and the
`key` of its call, are as for `bias_act_dropout`. `MLP`, `Gated` and `BiasActDropout` keep their
dropout as the child `module.dropout`, and so does a norm whose `p` is above 0. That child is an
`nn.Dropout`, so code that looks for dropout by type finds it. Its work is fused into the parent's
kernel, unless it has hooks or has been replaced, in which case it is called.

The `activation` of `MLP`, `Gated` and `BiasActDropout` may be anything that `Activation` lists, or
a `Learnable`, `PReLU` or `XIELU` module, which is kept as `module.activation`. All of these are
fused. Any other callable or module works too, but is called between a fused bias and a fused
dropout. So is a learnable module that is a subclass or has hooks, and a `PReLU` with several slopes
whose axis 1 is not the last.

`device` and `dtype` say where and in which dtype the parameters are created.
"""

from torchact.nn.activations import GELU, GLU, LeakyReLU, Mish, ReLU, Sigmoid, SiLU, Softsign, Tanh
from torchact.nn.dropout import Dropout
from torchact.nn.fused import BiasActDropout, FusedDropoutBias, Gated
from torchact.nn.learnable import XIELU, Learnable, PReLU
from torchact.nn.mlp import MLP
from torchact.nn.moe import MoE
from torchact.nn.norms import LayerNorm, RMSNorm

__all__ = [
    "GELU",
    "GLU",
    "MLP",
    "XIELU",
    "BiasActDropout",
    "Dropout",
    "FusedDropoutBias",
    "Gated",
    "LayerNorm",
    "LeakyReLU",
    "Learnable",
    "Mish",
    "MoE",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "SiLU",
    "Sigmoid",
    "Softsign",
    "Tanh",
]
