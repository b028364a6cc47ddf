"""A call with every stage, for the tests that are not about one family."""

import torch

import torchact


def fused(x, bias, key):
    return torchact.bias_act_dropout(x, bias, "gelu", 0.25, key=key, residual=x)


def with_gradients(function, x, bias, *rest):
    y = function(x, bias, *rest)
    return y, *torch.autograd.grad(y, (x, bias), x.detach().to(y.dtype))
