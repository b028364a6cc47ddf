"""The decoder in PyTorch. Compare with flax_decoder.py."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchact
from examples.porting.config import (
    DROPOUT,
    EPS,
    HEAD_WIDTH,
    HEADS,
    HIDDEN,
    LAYERS,
    VOCABULARY,
    WIDTH,
    tables,
)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        norm = functools.partial(torchact.nn.RMSNorm, WIDTH, EPS, p=DROPOUT)
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.q_norm, self.k_norm = (nn.Parameter(torch.ones(HEAD_WIDTH)) for _ in range(2))
        self.mlp = torchact.nn.MLP(WIDTH, HIDDEN, "swiglu", DROPOUT, bias=False)

    def forward(
        self, x: Tensor, h: Tensor, cos: Tensor, sin: Tensor, key: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Add the last branch `x` to the stream `h`. Return this layer's last branch, and `h`."""
        x, h = self.attention_norm(x, residual=h, key=torchact.fold_in(key, 0))
        q, k, v = (f(x).unflatten(-1, (HEADS, -1)) for f in (self.q, self.k, self.v))
        q = torchact.rms_norm_rope(q, self.q_norm, cos, sin, eps=EPS, pairs="halves")
        k = torchact.rms_norm_rope(k, self.k_norm, cos, sin, eps=EPS, pairs="halves")
        y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
        y = y.transpose(1, 2).flatten(2)
        x, h = self.mlp_norm(self.o(y), residual=h, key=torchact.fold_in(key, 1))
        return self.mlp(x, key=torchact.fold_in(key, 2)), h


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.norm = torchact.nn.RMSNorm(WIDTH, EPS)

    def forward(self, tokens: Tensor, key: int) -> Tensor:
        """The loss of predicting each next token."""
        cos, sin = (torch.from_numpy(t).to(tokens.device) for t in tables(tokens.shape[1] - 1))
        x = self.embed(tokens[:, :-1])
        h = torch.zeros_like(x)
        for index, layer in enumerate(self.layers):
            x, h = layer(x, h, cos, sin, torchact.fold_in(key, index))
        x, table = self.norm(x, residual=h)[0], self.embed.weight
        return torchact.linear_cross_entropy(x, table, tokens[:, 1:])
