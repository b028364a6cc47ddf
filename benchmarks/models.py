"""Whole Flax training steps in bfloat16, with head, loss and AdamW, at XLA's default flags."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import Array

import jaxact
from benchmarks.expert_layer import run_tokamax
from benchmarks.jax_losses import chunked_loss, optax_loss
from benchmarks.timing import Job, kernel_times, wall_times

ATTENTION = "cudnn"
STEPS_IN_FLIGHT = 4
"""A training loop does not wait for each step, so the host works ahead of the GPU."""

_NORM = {"param_dtype": jnp.bfloat16, "epsilon": 1e-6}
_dense = functools.partial(nn.Dense, param_dtype=jnp.bfloat16)


class Variant(NamedTuple):
    fused: bool = False
    loss: Callable[[Array, Array, Array], Array] = optax_loss
    recompute: bool = False
    """Whether a decoder's `MLP` fuses its layers, and recomputes the activation's output."""
    tokamax: bool = False
    """Whether the experts' matmuls are tokamax's."""


VARIANTS = {
    "stock": Variant(),
    "stock, chunked loss": Variant(loss=chunked_loss),
    "optax's loss": Variant(True),
    "jaxact": Variant(True, jaxact.linear_cross_entropy),
    "with recompute": Variant(True, jaxact.linear_cross_entropy, recompute=True),
    "with tokamax": Variant(True, jaxact.linear_cross_entropy, tokamax=True),
}


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    classes: int
    tied: bool = True
    head_norm: bool = False
    p: float = 0.0
    experts: int = 0
    choices: int = 0


class _Model(nn.Module):
    """All variants name their kernels alike, and so start from the same weights."""

    shape: Shape
    variant: Variant

    def project_qkv(self, x: Array, use_bias: bool) -> list[Array]:
        counts = {"q": self.shape.heads, "k": self.shape.kv_heads, "v": self.shape.kv_heads}
        width = self.shape.head_width
        return [
            _dense(n * width, use_bias, name=name)(x).reshape(*x.shape[:2], n, width)
            for name, n in counts.items()
        ]


class _FeedForward(_Model):
    """A feed-forward block from separate layers, with the names that `MLP` gives them."""

    gated: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape, fused = self.shape, self.variant.fused
        biased = not (self.gated or fused)
        y = _dense(shape.hidden, biased, name="up_proj")(x)
        if self.gated:
            y = nn.silu(_dense(shape.hidden, False, name="gate_proj")(x)) * y
        elif fused:
            y = jaxact.linen.BiasActDropout("gelu", param_dtype=jnp.bfloat16)(y)
        else:
            y = nn.gelu(y, approximate=False)
        return _dense(shape.width, biased, name="down_proj")(y)


class _TokamaxExperts(_Model):
    """`jaxact.linen.MoE`, with the same parameters, around tokamax's grouped matmul."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape, tokens = self.shape, x.reshape(-1, x.shape[-1])
        sizes = {"up": (shape.width, 2 * shape.hidden), "down": (shape.hidden, shape.width)}
        up, down = (
            self.param(name, nn.initializers.zeros, (shape.experts, *size), jnp.bfloat16)
            for name, size in sizes.items()
        )
        scores = _dense(shape.experts, False, name="router")(tokens).astype(jnp.float32)
        top_scores, experts = jax.lax.top_k(scores, shape.choices)
        return run_tokamax(tokens, jax.nn.softmax(top_scores), up, down, experts).reshape(x.shape)


def _make_swiglu(model: _Model) -> nn.Module:
    if model.variant.tokamax:
        return _TokamaxExperts(model.shape, model.variant, name="moe")
    if (shape := model.shape).experts:
        sizes = shape.hidden, shape.experts, shape.choices
        return jaxact.linen.MoE(*sizes, param_dtype=jnp.bfloat16, name="moe")
    if not model.variant.fused:
        return _FeedForward(model.shape, model.variant, gated=True, name="mlp")
    options = {"use_bias": False, "param_dtype": jnp.bfloat16, "name": "mlp"}
    return jaxact.linen.MLP(
        model.shape.hidden, "swiglu", fuse_layers=model.variant.recompute, **options
    )


class _EncoderLayer(_Model):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape, fused = self.shape, self.variant.fused

        def add_and_norm(y: Array, x: Array, name: str) -> Array:
            if not fused:
                return nn.LayerNorm(**_NORM)(x + nn.Dropout(shape.p, deterministic=False)(y))
            bias = self.param(name, nn.initializers.zeros, (shape.width,), jnp.bfloat16)
            norm = jaxact.linen.LayerNorm(**_NORM, rate=shape.p, deterministic=False)
            return norm(y, residual=x, x_bias=bias)[0]

        y = jax.nn.dot_product_attention(*self.project_qkv(x, True), implementation=ATTENTION)
        x = add_and_norm(_dense(shape.width, not fused, name="o")(y.reshape(x.shape)), x, "o_bias")
        return add_and_norm(_FeedForward(shape, self.variant, gated=False)(x), x, "down_bias")


class Encoder(_Model):
    """BERT's layers. There is no dropout inside attention."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(self.shape.layers):
            x = _EncoderLayer(self.shape, self.variant)(x)
        return x


def _add_and_norm(fused: bool, x: Array, h: Array | None) -> tuple[Array, Array]:
    """Return `norm(h + x)` and `h + x`, for the residual stream `h`."""
    norm = (jaxact.linen if fused else nn).RMSNorm(**_NORM)
    if fused and h is not None:
        return norm(x, residual=h)
    h = x if h is None else h + x
    return norm(h), h


class _DecoderLayer(_Model):
    def apply_rope(self, x: Array, cos: Array, sin: Array, name: str) -> Array:
        if not self.variant.fused:
            x = nn.RMSNorm(**_NORM, name=name)(x) if self.shape.head_norm else x
            first, second = jnp.split(x, 2, -1)
            return x * cos + jnp.concatenate([-second, first], -1) * sin
        if not self.shape.head_norm:
            return jaxact.rope(x, cos, sin, pairs="halves")
        scale = self.param(name, nn.initializers.ones, x.shape[-1:], jnp.bfloat16)
        return jaxact.rms_norm_rope(x, scale, cos, sin, eps=_NORM["epsilon"], pairs="halves")

    @nn.compact
    def __call__(self, x: Array, h: Array | None, cos: Array, sin: Array) -> tuple[Array, Array]:
        x, h = _add_and_norm(self.variant.fused, x, h)
        q, k, v = self.project_qkv(x, False)
        q, k = self.apply_rope(q, cos, sin, "q_norm"), self.apply_rope(k, cos, sin, "k_norm")
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=ATTENTION)
        y = _dense(self.shape.width, False, name="o")(y.reshape(*x.shape[:2], -1))
        x, h = _add_and_norm(self.variant.fused, y, h)
        return _make_swiglu(self)(x), h


class Decoder(_Model):
    """Llama's layers, or Qwen3's with `head_norm`, and the final norm."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        half = self.shape.head_width // 2
        angles = np.arange(x.shape[1])[:, None, None] * np.tile(1e6 ** -(np.arange(half) / half), 2)
        cos, sin = (jnp.asarray(f(angles), jnp.bfloat16) for f in (np.cos, np.sin))
        h = None
        for _ in range(self.shape.layers):
            x, h = _DecoderLayer(self.shape, self.variant)(x, h, cos, sin)
        return _add_and_norm(self.variant.fused, x, h)[0]


class LanguageModel(_Model):
    """The mean loss of predicting each next token, around the layers of `kind`."""

    kind: type[_Model]

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        shape, labels = self.shape, jnp.roll(tokens, -1, 1)
        embed = nn.Embed(shape.classes, shape.width, param_dtype=jnp.bfloat16, name="embed")
        x, head = self.kind(shape, self.variant, name="layers")(embed(tokens)), embed.embedding.T
        if not shape.tied:
            head = self.param("head", nn.initializers.zeros, head.shape, jnp.bfloat16)
        return self.variant.loss(x, head, labels)


def _random_normal(name: str, shape: tuple[int, ...], scale: float) -> Array:
    """Values made on the host, with a period that divides no size: there is nothing to compile."""
    period = np.random.default_rng(zlib.crc32(name.encode())).normal(0, scale, 100_003)
    return jax.device_put(np.resize(period.astype(jnp.bfloat16), shape))


def _init_parameter(path: Any, like: jax.ShapeDtypeStruct) -> Array:
    if like.ndim >= 2:
        return _random_normal(jax.tree_util.keystr(path), like.shape, 0.02)
    return jax.device_put(np.full(like.shape, "bias" not in path[-1].key, like.dtype))


class Trainer:
    """A lowered step. `state` has the weights and the optimizer's state."""

    def __init__(self, lowered: Any, state: list[Any], inputs: tuple[Array, Array]) -> None:
        self.lowered, self.state, self.inputs = lowered, state, inputs

    def compile(self) -> None:
        """XLA chooses each matmul's kernel by timing it, so the GPU must be otherwise idle."""
        self.compiled = self.lowered.compile()

    def run(self, steps: int = 1) -> Array:
        for _ in range(steps):
            self.state[:], value = self.compiled(self.state, *self.inputs)
        return value.block_until_ready()

    def peak_bytes(self) -> int:
        return self.compiled.memory_analysis().temp_size_in_bytes


def _make_trainers(
    model: _Model, tokens: Array, states: dict[Any, list[Any]]
) -> dict[str, Trainer]:
    """A trainer for each PRNG that the model's dropout can use. Equal trees share weights."""
    optimizer = optax.adamw(1e-6)

    def update(state: list[Any], tokens: Array, key: Array) -> Any:
        parameters, moments = state
        loss = functools.partial(model.apply, tokens=tokens, rngs={"dropout": key})
        value, gradients = jax.value_and_grad(loss)(parameters)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return [optax.apply_updates(parameters, updates), moments], value

    shapes = jax.eval_shape(model.init, jax.random.key(1), tokens)
    if (tree := jax.tree.structure(shapes)) not in states:
        parameters = jax.tree.map_with_path(_init_parameter, shapes)
        states[tree] = [parameters, optimizer.init(parameters)]
    trainers_by_setting, uses_jax_rng = {}, model.shape.p and not model.variant.fused
    for generator in ("threefry2x32", "rbg") if uses_jax_rng else ("threefry2x32",):
        inputs = tokens, jax.random.key(1, impl=generator)
        lowered = jax.jit(update, donate_argnums=0).lower(states[tree], *inputs)
        trainers_by_setting[generator] = Trainer(lowered, states[tree], inputs)
    return trainers_by_setting


@dataclasses.dataclass(frozen=True)
class Step:
    """The variants of one model, interleaved in one process. Each reports its fastest PRNG."""

    model: str
    kind: type[_Model]
    shape: Shape
    tokens: tuple[int, int]
    variants: tuple[str, ...]
    memory: int
    wall_clock = True

    def prepare(self) -> Callable[[], dict[str, Any]]:
        tokens = jnp.asarray(
            np.random.default_rng(0).integers(self.shape.classes, size=self.tokens)
        )
        states: dict[Any, list[Any]] = {}
        models = {n: LanguageModel(self.shape, VARIANTS[n], self.kind) for n in self.variants}
        trainers = {name: _make_trainers(model, tokens, states) for name, model in models.items()}
        return functools.partial(self._measure, trainers)

    def _measure(self, trainers: dict[str, dict[str, Trainer]]) -> dict[str, Any]:
        all_trainers = [
            trainer for by_setting in trainers.values() for trainer in by_setting.values()
        ]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Trainer.compile, all_trainers))
        losses = [float(trainer.run()) for trainer in all_trainers]
        if not all(abs(loss / losses[0] - 1) < 0.01 for loss in losses):
            raise AssertionError(f"{self.model} has the losses {losses}")
        step_times = iter(
            wall_times([functools.partial(t.run, STEPS_IN_FLIGHT) for t in all_trainers], 1, 5)
        )
        times = {
            name: {setting: round(next(step_times) / STEPS_IN_FLIGHT, 1) for setting in by_setting}
            for name, by_setting in trainers.items()
        }
        best = {
            name: trainers[name][min(by_setting, key=by_setting.__getitem__)]
            for name, by_setting in times.items()
        }
        kernels = kernel_times([Job(trainer.run) for trainer in best.values()], 1)
        return {
            "model": self.model,
            "tokens": self.tokens,
            "time": {name: min(by_setting.values()) for name, by_setting in times.items()},
            "kernel_time": dict(zip(best, kernels, strict=True)),
            "peak_bytes": {name: trainer.peak_bytes() for name, trainer in best.items()},
            "settings": times,
        }


_IF_INSTALLED = ["with tokamax"] if importlib.util.find_spec("tokamax") else []

MODELS = [
    Step(
        "Qwen3-0.6B", Decoder, Shape(28, 1024, 3072, 16, 8, 128, 151936, head_norm=True),
        (4, 2048), tuple(VARIANTS)[:5], 30 * 2**30,
    ),
    Step(
        "BERT-base, 4 layers", Encoder, Shape(4, 768, 3072, 12, 12, 64, 30522, p=0.1),
        (32, 512), tuple(VARIANTS)[:4], 10 * 2**30,
    ),
    Step(
        "Llama-3-8B, 2 layers", Decoder, Shape(2, 4096, 14336, 32, 8, 128, 128256, tied=False),
        (4, 2048), tuple(VARIANTS)[:4], 30 * 2**30,
    ),
]  # fmt: skip

# There is no stock variant, since `ragged_dot` runs out of memory with this many experts.
EXPERT_STEP = Step(
    "Qwen3-30B-A3B, 2 layers", Decoder,
    Shape(2, 2048, 768, 32, 4, 128, 151936, False, True, experts=128, choices=8),
    (4, 2048), ("optax's loss", "jaxact", *_IF_INSTALLED), 30 * 2**30,
)  # fmt: skip
