"""A scanned two-layer Linen decoder with logical axis names, from Linen's modules or jaxact's."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxact

WIDTH, HEADS, HIDDEN = 256, 4, 512
RULES = (("batch", "data"), ("embed", "data"), ("mlp", "model"))
"""Tensor parallelism, with the weights also sharded over the data axis."""


def make_initializer(*names):
    return nn.with_logical_partitioning(nn.initializers.normal(0.02), names)


def constrain_to_batch(x):
    return nn.with_logical_constraint(x, ("batch", None, None))


def make_dense(features, name, axes=("embed", "mlp")):
    return nn.Dense(features, False, kernel_init=make_initializer(*axes), name=name)


class Layer(nn.Module):
    fused: bool

    def add_and_norm(self, x, h):
        x, h = constrain_to_batch(x), constrain_to_batch(h)
        if self.fused:
            y, h = jaxact.linen.RMSNorm(rate=0.1, deterministic=False)(x, residual=h)
        else:
            h += nn.Dropout(0.1, deterministic=False)(x)
            y = nn.RMSNorm()(h)
        return constrain_to_batch(y), h

    def apply_rope(self, x, cos, sin):
        if self.fused:
            return jaxact.rope(x, cos, sin, pairs="halves")
        first, second = jnp.split(x, 2, -1)
        return x * cos + jnp.concatenate([-second, first], -1) * sin

    def mlp(self, x):
        if self.fused:
            options = {"use_bias": False, "kernel_init": make_initializer("embed", "mlp")}
            return jaxact.linen.MLP(HIDDEN, "swiglu", 0.1, deterministic=False, **options)(x)
        y = nn.silu(make_dense(HIDDEN, "gate")(x)) * make_dense(HIDDEN, "up")(x)
        return make_dense(WIDTH, "down", ("mlp", "embed"))(nn.Dropout(0.1, deterministic=False)(y))

    @nn.compact
    def __call__(self, carry, tables):
        x, h = self.add_and_norm(*carry)
        q, k, v = (make_dense(WIDTH, name)(x).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
        q, k = self.apply_rope(q, *tables), self.apply_rope(k, *tables)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x, h = self.add_and_norm(make_dense(WIDTH, "o", ("mlp", "embed"))(y), h)
        return (self.mlp(x), h), None


def compile_step(fused):
    """The compiled program of the loss and gradients, on 2 × 2 of JAX's default devices."""
    model = nn.scan(
        Layer, variable_axes={"params": 0}, split_rngs={"params": True, "dropout": True},
        in_axes=nn.broadcast, length=2, metadata_params={nn.PARTITION_NAME: None},
    )(fused)  # fmt: skip
    tables = np.ones((2, 16, 1, WIDTH // HEADS), "f4")

    def loss(parameters, x, key):
        rngs = {"dropout": jax.random.wrap_key_data(key)}
        (x, h), _ = model.apply(parameters, (x, x), tuple(tables), rngs=rngs)
        return jnp.square(x + h).mean()

    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    x = jax.ShapeDtypeStruct((4, 16, WIDTH), "f4", sharding=NamedSharding(mesh, P("data")))
    boxed = jax.eval_shape(lambda x: model.init(jax.random.key(0), (x, x), tuple(tables)), x)
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), mesh, RULES)
    arguments = nn.unbox(boxed), x, jax.ShapeDtypeStruct((2,), "u4")
    with jax.set_mesh(mesh), nn.logical_axis_rules(RULES):
        step = jax.jit(
            jax.value_and_grad(loss),
            in_shardings=(shardings, x.sharding, P()),
            out_shardings=(P(), shardings),
        )
        return step.lower(*arguments).compile().as_text()


def count_collectives(text):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", text))
