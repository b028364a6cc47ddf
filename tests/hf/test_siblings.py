"""Linear layers that read one variable share its fp8 cast, but only while it cannot change."""

import copy
from unittest import mock

import pytest
import torch

import torchact
from tests.support.frameworks import assert_same_bits
from torchact.hf.transforms import fp8

BODIES = {
    "return self.a(x) + self.b(x) * self.c(x)": [3],
    "q = self.rms(self.a(x).view(-1, 8))\nk = self.b(x)\nreturn q + k": [2],
    "return self.c(self.act(self.a(x)) * self.b(x))": [2, 1],
    "h = self.norm(x)\nh = self.a(h) + self.b(h)\nreturn self.c(h)": [2, 1],
    "y = self.a(x) + self.b(x)\nx = -x\nreturn y + self.c(x) + self.a(x)": [2, 2],
    "y = self.a(x)\nif self.on:\n    y = y + self.b(x) + self.c(x)\nreturn y": [1, 2],
    "x = self.a(x)\nreturn self.b(x)": [1, 1],
    "q = self.a(x)\nx.data.mul_(4)\nreturn q + self.b(x)": [1, 1],
    "q = self.a(x)\nspoil(x)\nreturn q + self.b(x)": [1, 1],
    "q = self.a(x)\nself.overwrite(x)\nreturn q + self.b(x)": [1, 1],
    "q = self.a(x)\nif self.on:\n    x = -x\nreturn q + self.b(x)": [1, 1],
    "return self.a(x) + (x := -x) + self.b(x)": [1, 1],
    "q = self.a(x)\nif self.on:\n    return q\nreturn self.b(x)": [1],
}


@pytest.fixture(autouse=True)
def _make_every_layer_large():
    limits = "MIN_MODEL_WIDTH", "MIN_LAYER_WIDTH", "MIN_WEIGHT_SIZE", "MIN_TOKEN_COUNT"
    with mock.patch.multiple(fp8, **dict.fromkeys(limits, 1)):
        yield


class Fp8Linear(torch.nn.Linear):
    def forward(self, x):
        return torchact.fp8_linear(x, self.weight, self.bias)


def get_group_sizes(module):
    """The number of layers in each fp8 call, after comparing with one cast for each layer."""
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    reference = copy.deepcopy(module)
    for name in "abc":
        reference.get_submodule(name).__class__ = Fp8Linear
    torchact.hf.patch(reference)
    expected = reference(x.clone())
    torchact.hf.patch(module, fp8=True)
    siblings = torchact.fp8.fp8_linear_siblings
    with mock.patch.object(torchact.fp8, "fp8_linear_siblings", wraps=siblings) as spy:
        assert_same_bits(module(x.clone()), expected)
    return [len(call.args[1]) for call in spy.call_args_list]


@pytest.mark.parametrize("body", BODIES)
def test_groups(define, body):
    assert get_group_sizes(define(body)) == BODIES[body]


@pytest.mark.parametrize("name", ["a", "b", "rms"])
def test_a_hook_between_the_siblings_sees_stocks_order(define, name):
    module = define("q = self.rms(self.a(x))\nreturn q + self.b(x)")
    module.get_submodule(name).register_forward_hook(lambda *_: None)
    assert get_group_sizes(module) == [1, 1]


def test_calls_from_outside_never_share_a_cast(define):
    module, x = define("return self.a(x) + self.b(x)"), torch.randn(4, 8)
    torchact.hf.patch(module, fp8=True)
    module.a(x)
    x.data.mul_(4)
    assert_same_bits(module.b(x), torchact.fp8_linear(x, module.b.weight, module.b.bias))
