"""Calls that stand for each family. Every test in this folder runs on all of them."""

import dataclasses
from collections.abc import Callable

import jax
import pytest
import torch

import jaxact
import torchact
from tests.support.formulas import USER_FORMULAS
from tests.support.frameworks import assert_close, assert_same_bits, normal

DROP = 0.25
EPS = 1e-3
MAPPED = ["all", "x", "last", "key"]
"""Which arguments `vmap` maps over."""


@dataclasses.dataclass(frozen=True)
class Case:
    family: str
    """Or several, with spaces between."""
    function: Callable
    """From a package, a key and the arrays by name, to a result or a tuple of them."""
    axes: dict[str, str]
    """Of each array: "..." is all leading axes, "last" the last of those, "n" the width."""
    inexact: tuple[str, ...] = ()
    """The results that pass through the frameworks' own operations; "all" for every one."""
    drops: bool = True
    mixes_rows: bool = False
    """Whether a row of the result depends on other rows, which a mesh must then gather."""
    sums_columns: bool = False
    """Whether it is a product, whose result no longer has the last axis of `x`."""
    passes_back_to_x: int = 1
    is_loss: bool = False
    """Whether its results are float32, the first with one number for each row."""
    is_smooth: bool = True
    """Whether it has forward mode and second derivatives."""
    only_dtype: str | None = None
    """The one dtype that its kernels take, if they do not take all."""

    @property
    def tolerance(self):
        return 2**-6 if self.only_dtype else 1e-5

    def numpy(self, leading=(2, 3), width=16, dtype="float32", batch=()):
        dtype = self.only_dtype or dtype
        sizes = {"...": leading, "last": leading[-1:], "n": (width,), "2n": (2 * width,)}
        sizes |= {str(size): (size,) for size in (1, 2, 3)}
        sizes["rotated"] = (width - 2 - width % 2,)
        shapes = {n: sum((sizes[a] for a in axes.split()), batch) for n, axes in self.axes.items()}
        return {name: normal(s, dtype, seed, 1) for seed, (name, s) in enumerate(shapes.items())}

    def arrays(self, fw, *sizes, **options):
        return {name: fw.array(array) for name, array in self.numpy(*sizes, **options).items()}

    def bound(self, package):
        """The function as `(arrays, key) -> tuple`."""

        def function(arrays, key):
            results = self.function(package, key, **arrays)
            return results if isinstance(results, tuple) else (results,)

        return function

    @property
    def in_jax(self):
        return self.bound(jaxact)

    @property
    def in_torch(self):
        return self.bound(torchact)

    def assert_alike(self, actual, expected):
        """The same bits, as far as they are promised, for what `passes` returns."""
        for name, value in actual.items():
            loose = name in self.inexact or "all" in self.inexact
            tolerance = 1e-5 if "32" in str(value.dtype) else 2**-6
            if loose:
                assert_close(value, expected[name], tolerance)
            else:
                assert_same_bits(value, expected[name])


def _experts(m, key, x, weights, bias):
    """Three experts, which the weights choose; a fourth value routes nowhere."""
    tokens = x.shape[0] * x.shape[1]
    weights = weights.reshape(tokens, 2)
    routes = m.moe.route(_labels(weights), 3)
    rows = m.moe.dispatch(x.reshape(tokens, x.shape[2]), routes)
    by_row = {"row_scale": m.moe.sort(weights, routes), "group_sizes": routes.group_sizes}
    rows = m.bias_act_dropout(rows, bias, "silu", DROP, key=key, **by_row)
    return m.moe.combine(rows, routes, weights, bias=bias).reshape(x.shape)


def _grouped_matmul(m, key, x, matrices):
    """Three groups, whose sizes the matrices choose. Some rows may be in none."""
    rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
    sizes = (1 + _labels(matrices[:, 0, 0])) * rows.shape[0] // 7
    return m.moe.matmul(rows, matrices, sizes).reshape(x.shape)


def _feed_forward(m, key, x, weights, matrices, bias):
    """Dividing by 4 is exact, and so is the order in which two gradients of `small` add up."""
    experts, small = _labels(weights), matrices / 4
    return m.moe.feed_forward(
        x, experts, weights, small, small.mT, activation="silu", out_bias=bias, p=DROP, key=key
    )


def _labels(weights):
    """Four values, which the weights choose. The losses ignore the label 1."""
    return (weights > 0) + 2 * (abs(weights) > 0.8)


def _cross_entropy(m, key, x, token_weights, bias):
    options = {"ignore_index": 1, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 4.0}
    arrays = m.bias_act(x, bias, None), _labels(token_weights)
    each = m.cross_entropy(*arrays, reduction="none", token_weights=token_weights, **options)
    return each, m.cross_entropy(*arrays, token_weights=abs(token_weights), ignore_index=1)


def _head(m, key, x, weight, bias, token_weights):
    arrays = x, (weight.mT if m is jaxact else weight) / 4, _labels(token_weights), bias
    found = m.linear_log_probs(*arrays, ignore_index=1, temperature=2.0, entropy=True)
    options = {"ignore_index": 1, "label_smoothing": 0.1, "token_weights": abs(token_weights)}
    # No inexact product feeds a sum here, since a compiler would make one rounding of the two.
    mixed = (found.log_probs + found.entropy / 4) * token_weights
    return mixed, m.linear_cross_entropy(*arrays, **options)


def _lora_linear(m, key, x, weight, lora_a, lora_b, bias):
    matrices = [matrix.mT if m is jaxact else matrix for matrix in (weight, lora_a, lora_b)]
    return m.lora_linear(x, *matrices, bias, scale=0.5, p=DROP, key=key)


CASES = {
    "gated": Case(
        "act",
        lambda m, key, x, up, bias, up_bias: m.swiglu(
            x, up, bias=(bias, up_bias), beta=1.702, limit=2.0, p=DROP, key=key
        ),
        {"x": "... n", "up": "... n", "bias": "n", "up_bias": "n"},
    ),
    "packed": Case(
        "act",
        lambda m, key, x, bias: m.geglu(
            x, bias=bias, packed="interleaved", p=DROP, key=key, broadcast_dims=(0,)
        ),
        {"x": "... 2n", "bias": "2n"},
    ),
    "act_linear": Case(
        "act_linear",
        lambda m, key, x, bias, weight: m.act_linear(
            x, weight if m is jaxact else weight.mT, activation=m.silu, bias=bias, p=DROP, key=key
        ),
        {"x": "... n", "bias": "n", "weight": "n n"},
        inexact=("all",),
    ),
    "learnt": Case(
        "act",
        lambda m, key, x, scale, shift: m.bias_act_dropout(
            x, None, USER_FORMULAS["star"], DROP, key=key, params={"scale": scale, "shift": shift}
        ),
        {"x": "... n", "scale": "n", "shift": "1"},
    ),
    "fused": Case(
        "act",
        lambda m, key, x, bias, residual: m.bias_act_dropout(
            x, bias, "gelu", DROP, key=key, residual=residual
        ),
        {"x": "... n", "bias": "n", "residual": "... n"},
    ),
    "rms_norm": Case(
        "norm",
        lambda m, key, x, weight: m.rms_norm(x, weight, eps=EPS, weight_offset=1.0),
        {"x": "... n", "weight": "n"},
        drops=False,
    ),
    "add_layer_norm": Case(
        "norm",
        lambda m, key, x, residual, weight, bias, x_bias: m.add_layer_norm(
            x, residual, weight, bias, eps=EPS, x_bias=x_bias, p=DROP, key=key
        ),
        {"x": "... n", "residual": "... n", "weight": "n", "bias": "n", "x_bias": "n"},
    ),
    "rms_norm_rope": Case(
        "rotary",
        lambda m, key, x, weight, cos, sin: m.rms_norm_rope(
            x, weight, cos, sin, eps=EPS, pairs="halves", rotary_dim=cos.shape[-1]
        ),
        {"x": "... n", "weight": "n", "cos": "last rotated", "sin": "last rotated"},
        inexact=("d_cos", "d_sin"),
        drops=False,
    ),
    "row_scale": Case(
        "row_scaled",
        lambda m, key, x, scale, bias: m.swiglu(
            x, packed="interleaved", bias=bias, p=DROP, key=key, row_scale=scale
        ),
        {"x": "... 2n", "scale": "...", "bias": "2n"},
    ),
    "experts": Case(
        "experts grouped",
        _experts,
        {"x": "... n", "weights": "... 2", "bias": "3 n"},
        mixes_rows=True,
        passes_back_to_x=3,
    ),
    "grouped_matmul": Case(
        "grouped_matmul",
        _grouped_matmul,
        {"x": "... n", "matrices": "3 n n"},
        drops=False,
        mixes_rows=True,
        sums_columns=True,
    ),
    "feed_forward": Case(
        "feed_forward",
        _feed_forward,
        {"x": "... n", "weights": "... 2", "matrices": "3 n n", "bias": "3 n"},
        passes_back_to_x=2,
    ),
    "cross_entropy": Case(
        "softmax token_loss label_check",
        _cross_entropy,
        {"x": "... n", "token_weights": "...", "bias": "n"},
        drops=False,
        is_loss=True,
    ),
    "head": Case(
        "head head_loss",
        _head,
        {"x": "... n", "weight": "n n", "bias": "n", "token_weights": "..."},
        inexact=("all",),
        drops=False,
        is_loss=True,
    ),
    "lora_linear": Case(
        "lora_linear dropout_matmul",
        _lora_linear,
        {"x": "... n", "weight": "n n", "lora_a": "3 n", "lora_b": "n 3", "bias": "n"},
        inexact=("all",),
        sums_columns=True,
    ),
    "fp8_linear": Case(
        "fp8_linear fp8_cast",
        lambda m, key, x, weight, bias: m.fp8_linear(x, weight.mT if m is jaxact else weight, bias),
        {"x": "... n", "weight": "n n", "bias": "n"},
        inexact=("all",),
        drops=False,
        sums_columns=True,
        is_smooth=False,
        only_dtype="bfloat16",
    ),
}


def cases_where(condition):
    """The last case of each family runs on every version set, and the others count as slow."""
    last = {case.family: name for name, case in CASES.items()}.values()
    chosen = [
        pytest.param(case, id=name, marks=[] if name in last else [pytest.mark.slow])
        for name, case in CASES.items()
        if condition(case)
    ]
    return pytest.mark.parametrize("case", chosen)


every_case = cases_where(lambda case: True)
every_kernel_case = cases_where(lambda case: "all" not in case.inexact)
every_smooth_case = cases_where(lambda case: case.is_smooth)
every_case_that_drops = cases_where(lambda case: case.drops)


def passes(function, arrays, key, wanted=None, relay=lambda gradient: gradient):
    """The results "y0", "y1" and the gradients "d_x", ... of `wanted` arrays, in either package.

    Each result plus 1 serves as its own gradient, after `relay`.
    """
    moving = {name: arrays[name] for name in wanted or arrays}
    if isinstance(arrays["x"], torch.Tensor):
        moving = {name: tensor.detach().requires_grad_() for name, tensor in moving.items()}
        results = function(arrays | moving, key)
        incoming = [relay(result.detach() + 1) for result in results]
        found = torch.autograd.grad(results, list(moving.values()), incoming)
        gradients = dict(zip(moving, found, strict=True))
    else:
        results, pull = jax.vjp(lambda moving: function(arrays | moving, key), moving)
        (gradients,) = pull(tuple(result + 1 for result in results))
    return named(results, gradients)


def named(results, gradients):
    values = {f"y{i}": result for i, result in enumerate(results)}
    return values | {f"d_{name}": gradient for name, gradient in gradients.items()}


def dot(first, second):
    """The inner product of two trees of arrays."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return sum((a * b).sum() for a, b in pairs)
