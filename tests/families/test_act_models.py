"""The model table of docs/layers.md, against each model's own code in `transformers`."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.activations import ACT2FN

from tests.support.frameworks import assert_close, normal

pytestmark = pytest.mark.slow


def method(path):
    """A method of a `transformers` class, given as "model.Class.method"."""
    model, kind, name = path.split(".")
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    return getattr(getattr(module, kind), name)


def same(x):
    return x


def gate_half(x):
    return x[..., :12]


def up_half(x):
    return x[..., 12:]


def llama_like(activation, **more):
    """A `self` whose projections only pick the halves of the input."""
    return {
        "gate_proj": gate_half,
        "up_proj": up_half,
        "down_proj": same,
        "act_fn": ACT2FN[activation],
        **more,
    }


class Identity(SimpleNamespace):
    __call__ = staticmethod(same)


MODELS = {
    "llama.LlamaMLP.forward": (llama_like("silu"), lambda m, x: m.swiglu(gate_half(x), up_half(x))),
    "phi3.Phi3MLP.forward": (
        {"gate_up_proj": same, "down_proj": same, "activation_fn": ACT2FN["silu"]},
        lambda m, x: m.swiglu(x, packed="gate_first"),
    ),
    "gemma.GemmaMLP.forward": (
        llama_like("gelu_pytorch_tanh"),
        lambda m, x: m.geglu(gate_half(x), up_half(x), approximate=True),
    ),
    "t5.T5DenseGatedActDense.forward": (
        {
            "wi_0": gate_half,
            "wi_1": up_half,
            "wo": Identity(weight=None),
            "dropout": same,
            "act": ACT2FN["gelu_new"],
        },
        lambda m, x: m.geglu(gate_half(x), up_half(x), approximate=True),
    ),
    "bitnet.BitNetMLP.forward": (
        llama_like("relu2", ffn_sub_norm=same),
        lambda m, x: m.gated(gate_half(x), up_half(x), activation="squared_relu"),
    ),
    "gpt_oss.GptOssExperts._apply_gate": (
        {"limit": 7.0, "alpha": 1.702},
        lambda m, x: m.swiglu(x, packed="interleaved", limit=7, beta=1.702, up_offset=1),
    ),
    "deepseek_v4.DeepseekV4MLP.forward": (
        llama_like("silu", limit=10.0),
        lambda m, x: m.swiglu(gate_half(x), up_half(x), limit=10),
    ),
    "deepseek_v4.DeepseekV4Experts._apply_gate": (
        {"limit": 10.0, "act_fn": ACT2FN["silu"]},
        lambda m, x: m.swiglu(x, packed="gate_first", limit=10),
    ),
}


@pytest.mark.parametrize("path", MODELS)
@pytest.mark.sampled(jax=3, cuda=2)
def test_model(fw, path):
    attributes, call = MODELS[path]
    x, dy = normal((9, 24), scale=8), normal((9, 12), seed=1)
    exact = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y = method(path)(SimpleNamespace(**attributes), exact)
    assert_close(
        fw.vjp(call, x, dy=dy), (y, *torch.autograd.grad(y, exact, torch.tensor(dy).double()))
    )


def test_maxtext(fw):
    """Its fused projection gives (..., 2, N), and `mlp_activations` is ["silu", "linear"]."""
    x = normal((3, 5, 2, 8)).astype(np.float64)
    expected = x[..., 0, :] / (1 + np.exp(-x[..., 0, :])) * x[..., 1, :]
    assert_close(fw.run(lambda m, x: m.swiglu(x, packed="stacked"), x.astype("f4")), expected)
