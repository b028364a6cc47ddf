"""The demo's transformer in PyTorch. Compare with flax_model.py."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchact
from examples.config import (
    ADAM_EPS,
    DROPOUT,
    HEADS,
    LAYERS,
    LEARNING_RATE,
    NORM_EPS,
    WIDTH,
    Weights,
)


class Transformer(nn.Module):
    def __init__(self, initial: Weights) -> None:
        super().__init__()
        self.weight = nn.ParameterDict({name: torch.tensor(w) for name, w in initial.items()})
        self.bias = nn.ParameterDict(
            {name: torch.zeros(WIDTH) for name in initial if name.startswith(("out", "down"))}
        )

    def forward(self, batch: Tensor, key: Tensor) -> Tensor:
        """The loss of predicting each next byte."""

        def add_and_norm(y: Tensor, x: Tensor, name: str, n: int) -> tuple[Tensor, ...]:
            return torchact.add_layer_norm(
                y, x, eps=NORM_EPS, x_bias=self.bias[name], p=DROPOUT, key=torchact.fold_in(key, n)
            )

        weight, tokens, labels = self.weight, batch[:, :-1], batch[:, 1:]
        x = weight["tokens"][tokens] + weight["positions"]
        normed = torchact.layer_norm(x, eps=NORM_EPS)
        for layer in range(LAYERS):
            qkv = (normed @ weight[f"qkv_{layer}"]).reshape(*tokens.shape, 3, HEADS, -1)
            heads = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
            y = heads.transpose(1, 2).reshape(x.shape) @ weight[f"out_{layer}"]
            normed, x = add_and_norm(y, x, f"out_{layer}", 2 * layer)
            y = torchact.gelu(normed @ weight[f"up_{layer}"]) @ weight[f"down_{layer}"]
            normed, x = add_and_norm(y, x, f"down_{layer}", 2 * layer + 1)
        return torchact.linear_cross_entropy(normed, weight["head"].T, labels)


class Trainer:
    def __init__(self, weights: Weights, seed: int) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model, self.seed = Transformer(weights).to(self.device), seed
        self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE, eps=ADAM_EPS)
        self.backend = torchact.backend(self.model.weight["head"])

    def step(self, batch: np.ndarray, step: int) -> float:
        tokens = torch.tensor(batch, dtype=torch.long, device=self.device)
        loss = self.model(tokens, torchact.fold_in(self.seed, step))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()
