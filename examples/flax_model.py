"""The demo's transformer in Flax. Compare with torch_model.py."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jaxact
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
    initial: Weights

    @nn.compact
    def __call__(self, batch: jax.Array, key: jax.Array) -> jax.Array:
        """The loss of predicting each next byte."""

        def weight(name: str) -> jax.Array:
            return self.param(name, lambda _: jnp.asarray(self.initial[name]))

        def add_and_norm(y: jax.Array, x: jax.Array, name: str, n: int) -> tuple[jax.Array, ...]:
            bias = self.param(f"{name}_bias", nn.initializers.zeros, (WIDTH,))
            return jaxact.add_layer_norm(
                y, x, eps=NORM_EPS, x_bias=bias, p=DROPOUT, key=jaxact.fold_in(key, n)
            )

        tokens, labels = batch[:, :-1], batch[:, 1:]
        x = weight("tokens")[tokens] + weight("positions")
        normed = jaxact.layer_norm(x, eps=NORM_EPS)
        for layer in range(LAYERS):
            qkv = (normed @ weight(f"qkv_{layer}")).reshape(*tokens.shape, 3, HEADS, -1)
            heads = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
            y = heads.reshape(x.shape) @ weight(f"out_{layer}")
            normed, x = add_and_norm(y, x, f"out_{layer}", 2 * layer)
            y = jaxact.gelu(normed @ weight(f"up_{layer}")) @ weight(f"down_{layer}")
            normed, x = add_and_norm(y, x, f"down_{layer}", 2 * layer + 1)
        return jaxact.linear_cross_entropy(normed, weight("head"), labels)


class Trainer:
    def __init__(self, weights: Weights, seed: int, batch: np.ndarray) -> None:
        model, optimizer = Transformer(weights), optax.adam(LEARNING_RATE, eps=ADAM_EPS)
        key = jax.random.key(seed)
        parameters = jax.jit(lambda: model.init(key, batch, key))()
        self.state = parameters, optimizer.init(parameters)
        self.backend = jaxact.backend(parameters["params"]["head"])
        self.device = jax.default_backend()

        @jax.jit
        def update(state: Any, batch: jax.Array, step: int) -> tuple[Any, jax.Array]:
            with jax.default_matmul_precision("highest"):
                own = jaxact.fold_in(key, step)
                value, gradients = jax.value_and_grad(model.apply)(state[0], batch, own)
            changes, moments = optimizer.update(gradients, state[1])
            return (optax.apply_updates(state[0], changes), moments), value

        self.update = update

    def step(self, batch: np.ndarray, step: int) -> float:
        self.state, loss = self.update(self.state, batch, step)
        return float(loss)
