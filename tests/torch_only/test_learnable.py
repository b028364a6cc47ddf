"""Learnable activations as modules, and any callable as a module's activation."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchact
from tests.support import reference
from tests.support.formulas import ORACLES, USER_FORMULAS
from tests.support.frameworks import assert_close
from torchact.nn import MLP, XIELU, BiasActDropout, Gated, Learnable, PReLU


def passes(function, module, x):
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()])


@pytest.mark.parametrize(("count", "shape"), [(1, (2, 3, 4)), (3, (2, 3, 4, 5)), (3, (2, 3))])
def test_prelu(pt, count, shape):
    stock, ours, x = nn.PReLU(count).to(pt.device), PReLU(count).to(pt.device), pt.randn(*shape)
    nn.init.normal_(stock.weight)
    ours.load_state_dict(stock.state_dict())
    assert_close(passes(ours, ours, x), passes(stock, stock, x))
    assert ours(x).stride() == stock(x).stride()
    assert_close(torch.fx.symbolic_trace(nn.Sequential(ours))(x), stock(x))


def test_xielu(pt):
    from transformers import activations

    stock = activations.XIELUActivation(0.6, 0.9, dtype=torch.float32).to(pt.device)
    ours, x = XIELU(0.6, 0.9, device=pt.device), pt.randn(4, 8)
    assert_close(dict(ours.state_dict()), dict(stock.state_dict()))
    stock.beta.fill_(0.3)
    ours.load_state_dict(stock.state_dict())
    assert_close(passes(ours, ours, x), passes(stock, stock, x))


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.gain * x.sin()


ACTIVATIONS = {
    "function": (lambda: torch.atan, lambda a: a),
    "module": (Mine, lambda a: a),
    "prelu": (nn.PReLU, lambda a: a),
    "prelu by axis 1": (lambda: nn.PReLU(3), lambda a: a),
    "learnable": (
        lambda: Learnable(USER_FORMULAS["star"], {"scale": 0.5}, 6),
        lambda a: lambda x: ORACLES["star"](x, a.scale),
    ),
}


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_mlp(kind, gated):
    build, oracle = ACTIVATIONS[kind]
    mlp, x = MLP(4, 6, build(), gated=gated), torch.randn(2, 3, 4, requires_grad=True)
    act = oracle(mlp.activation)
    hidden = lambda x: act(mlp.gate_proj(x)) * mlp.up_proj(x) if gated else act(mlp.up_proj(x))
    assert_close(passes(mlp, mlp, x), passes(lambda x: mlp.down_proj(hidden(x)), mlp, x))
    assert_close(copy.deepcopy(mlp)(x), mlp(x))


@pytest.mark.parametrize("kind", ["module", "learnable"])
def test_bias_act_dropout(kind):
    build, oracle = ACTIVATIONS[kind]
    module, x = BiasActDropout(6, build(), 0.5), torch.randn(3, 6, requires_grad=True)
    nn.init.normal_(module.bias)
    mask = torch.tensor(reference.mask((3, 6), 0.5, 1))
    exact = lambda x: x + 2 * mask * oracle(module.activation)(x + module.bias)
    assert_close(passes(lambda x: module(x, x, key=1), module, x), passes(exact, module, x))
    assert_close(pickle.loads(pickle.dumps(module))(x, x, key=1), exact(x))


@pytest.mark.parametrize("layout", reference.LAYOUTS)
def test_gated_calls_what_it_cannot_fuse(layout):
    x = 3 * torch.randn((3, 2, 4) if layout == "stacked" else (3, 8))
    options = {"limit": 2, "limit_after": "gate" in layout, "up_offset": 1, "p": 0.5}
    called = Gated(lambda x: F.relu(x) ** 2, layout, **options)
    assert_close(called(x, key=1), Gated("squared_relu", layout, **options)(x, key=1))


def test_a_learnable_module_is_fused_until_it_has_a_hook():
    mlp, x, seen = MLP(4, 6, XIELU()), torch.randn(3, 4), []
    graphs = []
    y = torch.compile(mlp, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)(x)
    lines = graphs[0].print_readable(False).splitlines()
    calls = [line for line in lines if "torchact.run" in line and '"backward"' not in line]
    assert len(calls) == 1  # for the bias and the activation together
    mlp.activation.register_forward_hook(lambda module, args, out: seen.append(out.shape))
    assert_close(mlp(x), y)
    assert seen == [(3, 6)]


def test_wrong_arguments():
    for build, message in {
        lambda: MLP(4, 6, nn.GELU): "the class GELU; pass an instance",
        lambda: MLP(4, 6, 3): "activation must be",
        lambda: Learnable("elu", {"beta": 1.0}): "elu takes alpha, got beta",
        lambda: Learnable("elu", {}): "initial must map",
        lambda: Learnable(USER_FORMULAS["xielu"], {"alpha_p": 1.0}): "alpha_n has no default",
        lambda: XIELU(alpha_n_init=0.4): "alpha_n_init must be above 0.5",
        lambda: torchact.nn.PReLU(3)(torch.ones(2, 4)): "axis 1 must have 3",
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            build()
