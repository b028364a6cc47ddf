"""A new transform needs only its own class and an entry in `TRANSFORMS`."""

import ast
import copy
import pickle

import pytest
import torch
from torch import nn

import torchact
from tests.hf import tiny
from torchact.hf.rewrite.rewriter import Chain
from torchact.hf.rewrite.transform import Transform
from torchact.hf.transforms import TRANSFORMS

CALLS = []


def negate_input(child, x):
    CALLS.append(child)
    return child(-x)


class NegateTransform(Transform):
    """In method scope: negates the input of each `nn.Softshrink` child."""

    name = "negate"

    def get_role(self, child):
        return "softshrink" if isinstance(child, nn.Softshrink) else None

    def match_expression(self, rewriter, node):
        if isinstance(rewriter.get_operand(node, "softshrink"), ast.Name):
            rewriter.commit(Chain({node: rewriter.redirect_to(negate_input)}), node, self.name)


class ZeroTransform(Transform):
    """In module scope: replaces rotary embedding's tables by zeros, unless the module is marked."""

    name = "zero"

    def match_class(self, fusion):
        if fusion.stock.__name__ == "LlamaRotaryEmbedding":
            fusion.replace_forward(self.name, lambda module, x, *_, **__: (0 * x, 0 * x), "Zeros.")

    def get_skip_reason(self, module, fusion):
        return getattr(module, "reason", None)


@pytest.fixture(autouse=True)
def _add_transforms():
    TRANSFORMS.extend([NegateTransform(), ZeroTransform()])
    yield
    del TRANSFORMS[-2:], CALLS[:]


def test_a_method_transform_combines_with_the_others(define):
    module, x = define("return self.shrink(x) + self.act(self.a(x))"), torch.randn(2, 8)
    module.shrink = nn.Softshrink()
    stock_output = module(x)
    expected = module.shrink(-x) + module.act(module.a(x))
    assert torchact.hf.patch(module).kinds[""] == ("mlp", "negate")
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        torch.testing.assert_close(twin(x), expected)
    torchact.hf.unpatch(module)
    assert torch.equal(module(x), stock_output)
    assert len(CALLS) == 3


def test_a_module_transform_gets_a_report_and_guards():
    model = tiny.build("llama")
    tables, x, positions = model.model.rotary_emb, torch.ones(1, 3, 8), torch.arange(3)[None]
    assert torchact.hf.patch(model).kinds["model.rotary_emb"] == ("zero",)
    assert not tables(x, positions)[0].any()
    tables.reason = "it is marked"
    assert torchact.hf.patch(model).left == {"model.rotary_emb": "it is marked"}
    assert tables(x, positions)[0].any()
