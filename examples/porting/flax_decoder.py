"""The decoder in NNX: scanned, rematerialised and sharded. Compare with torch_decoder.py."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

import jaxact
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

_COLUMNS = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
_ROWS = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("model", None))
_KEEP_WIDE = jax.checkpoint_policies.save_only_these_names("gate_proj", "up_proj")


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, WIDTH, WIDTH, use_bias=False, rngs=rngs)
        norm = functools.partial(jaxact.nnx.RMSNorm, WIDTH, epsilon=EPS, rate=DROPOUT, rngs=rngs)
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.q, self.k, self.v = (linear(kernel_init=_COLUMNS) for _ in range(3))
        self.o = linear(kernel_init=_ROWS)
        self.q_norm, self.k_norm = (nnx.Param(jnp.ones(HEAD_WIDTH)) for _ in range(2))
        self.mlp = jaxact.nnx.MLP(
            WIDTH, HIDDEN, "swiglu", DROPOUT, use_bias=False, kernel_init=_COLUMNS, rngs=rngs
        )

    def __call__(
        self, x: Array, h: Array, cos: Array, sin: Array, key: Array
    ) -> tuple[Array, Array]:
        """Add the last branch `x` to the stream `h`. Return this layer's last branch, and `h`."""
        x, h = self.attention_norm(x, residual=h, key=jaxact.fold_in(key, 0))
        q, k, v = (f(x).reshape(*x.shape[:2], HEADS, -1) for f in (self.q, self.k, self.v))
        q = jaxact.rms_norm_rope(q, self.q_norm[...], cos, sin, eps=EPS, pairs="halves")
        k = jaxact.rms_norm_rope(k, self.k_norm[...], cos, sin, eps=EPS, pairs="halves")
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x, h = self.mlp_norm(self.o(y.reshape(x.shape)), residual=h, key=jaxact.fold_in(key, 1))
        return self.mlp(x, key=jaxact.fold_in(key, 2)), h


class Decoder(nnx.Module):
    def __init__(self, seed: int) -> None:
        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
        def stacked(key: Array) -> Layer:
            return Layer(nnx.Rngs(params=key))

        rngs = nnx.Rngs(params=seed)  # no stream for dropout: every call brings its key
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.layers = stacked(jax.random.split(rngs.params(), LAYERS))
        self.norm = jaxact.nnx.RMSNorm(WIDTH, epsilon=EPS, rngs=rngs)

    def __call__(self, tokens: Array, key: Array) -> Array:
        """The loss of predicting each next token."""
        cos, sin = tables(tokens.shape[1] - 1)

        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        @nnx.remat(policy=_KEEP_WIDE, prevent_cse=False)
        def through(carry: tuple[Array, Array], layer: Layer, index: Array) -> tuple[Array, Array]:
            return layer(*carry, cos, sin, jaxact.fold_in(key, index))

        x = jax.lax.with_sharding_constraint(self.embed(tokens[:, :-1]), P("data"))
        x, h = through((x, jnp.zeros_like(x)), self.layers, jnp.arange(LAYERS))
        x, table = self.norm(x, residual=h)[0], self.embed.embedding[...]
        return jaxact.linear_cross_entropy(x, table.T, tokens[:, 1:])
