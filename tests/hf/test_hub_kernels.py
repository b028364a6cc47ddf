"""The Hub kernels that `from_pretrained` applies by default do not displace the patch."""

import collections
import copy
import dataclasses
import pickle
import types

import pytest
import torch
import transformers
from packaging.version import Version
from torch import nn

import torchact
from tests.hf import tiny
from tests.hf.spies import fused_calls

pytestmark = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="before transformers 5.27, the tests have no Hub kernels by default",
)
HUB_CALLS = collections.Counter()


@dataclasses.dataclass(frozen=True)
class LocalRepository:
    """A Hub kernel that counts its calls under `layer_name`, and runs the layer's own code."""

    layer_name: str

    def load(self):
        def run_layer(layer, *args):
            HUB_CALLS[self.layer_name] += 1
            return type(layer).forward(layer, *args)

        forwards = {
            "rotary_pos_emb": lambda self, q, k, cos, sin, dim=1: run_layer(self, q, k, cos, sin),
            "RMSNormGated": lambda self, x, gate=None: run_layer(self, x, gate),
        }
        forward = forwards.get(self.layer_name, lambda self, x: run_layer(self, x))
        return type(self.layer_name, (nn.Module,), {"forward": forward})


ACTIVATIONS = {
    "FastGELU": "gelu_fast",
    "GeLU": "gelu",
    "GeluTanh": "gelu_pytorch_tanh",
    "NewGELU": "gelu_new",
    "QuickGELU": "quick_gelu",
    "SiLU": "silu",
}


@pytest.fixture
def load_model(tmp_path):
    """Gives a function that returns a model `from_config` and its copy `from_pretrained`."""
    import kernels

    def load(family, **settings):
        stock = tiny.build(family, **settings)
        stock.save_pretrained(tmp_path)
        return stock, type(stock).from_pretrained(tmp_path)

    names = "RMSNorm", "RMSNormGated", "rotary_pos_emb", *ACTIVATIONS
    with kernels.use_kernel_mapping({name: {"cpu": LocalRepository(name)} for name in names}):
        yield load


def count_hub_calls(model):
    HUB_CALLS.clear()
    tiny.output(model)
    return dict(HUB_CALLS)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[("qwen3", {"hidden_act": name}) for name in ACTIVATIONS.values()],
        *[(family, {}) for family in ("bert", "gpt2", "mixtral")],
    ],
    ids=str,
)
def test_a_pretrained_model_runs_the_same_fused_calls(load_model, family, settings):
    built, loaded = load_model(family, **settings)
    hub_calls = count_hub_calls(loaded)
    assert hub_calls
    assert torchact.hf.patch(loaded).kinds == torchact.hf.patch(built).kinds
    for training in (False, True, False):
        expected = fused_calls(tiny.output, built.train(training))
        assert fused_calls(tiny.output, loaded.train(training)) == expected
        assert not count_hub_calls(loaded)
    torch.testing.assert_close(tiny.output(loaded), tiny.output(built))

    torchact.hf.unpatch(loaded)
    assert loaded.kernel_config is None
    assert count_hub_calls(loaded) == hub_calls


def test_layers_that_are_not_fused_keep_their_hub_kernels(load_model):
    _, model = load_model("qwen3")
    expected = count_hub_calls(model)
    torchact.hf.patch(model, rope=False, mlp=False)
    del expected["RMSNorm"]
    assert count_hub_calls(model) == count_hub_calls(model.train()) == expected

    _, model = load_model("qwen3_next")
    expected = count_hub_calls(model)["RMSNormGated"]
    torchact.hf.patch(model)
    assert count_hub_calls(model.train())["RMSNormGated"] == expected


@pytest.mark.parametrize("is_chosen_first", [True, False])
def test_a_kernel_config_of_the_user_is_kept(load_model, is_chosen_first):
    _, model = load_model("llama")
    config = transformers.KernelConfig({"SiLU": {"cpu": LocalRepository("chosen")}})
    if not is_chosen_first:
        torchact.hf.patch(model)
    model.kernel_config = config
    model.set_use_kernels(True)
    assert count_hub_calls(model)["chosen"] == 2
    assert "model.layers.0.mlp" in torchact.hf.patch(model).left
    assert count_hub_calls(model.train()) == {"chosen": 2}
    torchact.hf.unpatch(model)
    assert model.kernel_config is config
    assert list(config.kernel_mapping) == ["SiLU"]


def test_a_forward_of_the_user_is_kept(load_model):
    _, model = load_model("llama")
    norm = model.model.norm
    norm.forward = types.MethodType(lambda self, x: 0 * x, norm)
    for change in (torchact.hf.patch, torchact.hf.unpatch):
        change(model)
        assert not tiny.output(model).any()


def test_copies_stay_fused(load_model):
    _, model = load_model("llama")
    torchact.hf.patch(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not count_hub_calls(twin.train())
        torchact.hf.unpatch(twin)
        assert count_hub_calls(twin).keys() == {"RMSNorm", "SiLU", "rotary_pos_emb"}


def test_a_rotary_kernel_that_is_set_after_the_patch_is_called():
    torchact.hf.patch(model := tiny.build("llama"))
    (function,) = model.model.layers[0].self_attn._kernel_funcs.values()
    function.forward = (lambda self, q, k, *_: (q, k)).__get__(function)
    assert fused_calls(tiny.output, model)["rope"] == 2
