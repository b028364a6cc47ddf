import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchact
from tests.support import reference
from tests.support.frameworks import assert_close, assert_same_bits


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(
            (name, ())
            for name in ("ReLU", "GELU", "SiLU", "Mish", "Softsign", "Sigmoid", "Tanh", "GLU")
        ),
        ("LeakyReLU", (0.2,)),
        ("GELU", ("tanh",)),
        ("GLU", (0,)),
        ("Dropout", (0.0,)),
    ],
    ids=str,
)
def test_namesakes(pt, name, arguments):
    x = pt.randn(4, 6)
    before, ours, theirs = (
        x.clone(),
        getattr(torchact.nn, name)(*arguments),
        getattr(nn, name)(*arguments),
    )
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert_close(ours(x), theirs(x.clone()))
    assert_same_bits(x, before)


@pytest.mark.parametrize("name", ["ReLU", "LeakyReLU", "SiLU", "Mish", "Dropout"])
def test_inplace_changes_the_input(pt, name):
    x, options = pt.randn(4, 16), {"key": 3} if name == "Dropout" else {}
    expected = getattr(torchact.nn, name)()(x, **options)
    y = x * 1
    assert getattr(torchact.nn, name)(inplace=True)(y, **options) is y
    assert_close(*[(z, *torch.autograd.grad(z.sum(), x)) for z in (y, expected)])


@pytest.mark.parametrize("kind", [nn.Linear, nn.GELU, torchact.nn.Dropout])
@pytest.mark.parametrize("method", ["forward", "__call__"])
def test_a_layer_whose_class_has_been_wrapped_is_called(monkeypatch, kind, method):
    mlp, x = torchact.nn.MLP(8, 16), torch.randn(4, 8)
    mlp.activation = nn.GELU()
    original = getattr(kind, method)
    wrapped = lambda *args, **kwargs: original(*args, **kwargs) + 1
    monkeypatch.setattr(kind, method, functools.wraps(original)(wrapped), raising=False)
    assert_close(mlp(x), mlp.down_proj(mlp.dropout(mlp.activation(mlp.up_proj(x)))))


def kept(shape, device):
    return 2 * torch.tensor(reference.mask(shape, 0.5, 3).copy(), device=device)


def test_modules_that_drop(pt):
    x = pt.randn(4, 16)
    with_bias = (
        torchact.nn.BiasActDropout(16, "gelu", 0.5),
        torchact.nn.FusedDropoutBias(0.5, 16, "gelu"),
    )
    for module in with_bias:
        module.to(pt.device).load_state_dict({"bias": torch.ones(16)})
        assert [name for name, _ in module.named_parameters()] == ["bias"]
    cases = [
        (torchact.nn.Dropout(), x),
        (torchact.nn.FusedDropoutBias(p=0.5, bias_shape=None), x),
        (torchact.nn.Gated("swiglu", "gate_first", p=0.5), F.silu(x[:, :8]) * x[:, 8:]),
        *((module, F.gelu(x + 1)) for module in with_bias),
    ]
    for module, expected in cases:
        assert_close(module(x, key=3), expected * kept(expected.shape, x.device))
        assert not torch.equal(module(x), module(x))
        assert_close(module.eval()(x), expected)


@pytest.mark.parametrize("activation", ["gelu", "geglu"])
@pytest.mark.parametrize("hooked", [False, True])
def test_mlp(pt, activation, hooked):
    module, x = (
        torchact.nn.MLP(16, 24, activation, 0.5, out_features=5, device=pt.device),
        pt.randn(4, 16),
    )
    layers = ["gate_proj"] * (activation == "geglu") + ["up_proj", "down_proj"]
    # Checkpoints depend on these names.
    assert list(module.state_dict()) == [
        f"{name}.{part}" for name in layers for part in ("weight", "bias")
    ]
    for layer in map(module.get_submodule, layers) if hooked else ():
        layer.register_forward_hook(lambda module, inputs, output: 3 * output)

    y = (
        F.gelu(module.up_proj(x))
        if module.gate_proj is None
        else F.gelu(module.gate_proj(x)) * module.up_proj(x)
    )
    results = [module(x, key=3), module.down_proj(y * kept(y.shape, x.device))]
    gradients = [
        torch.autograd.grad(out.square().sum(), [x, *module.parameters()]) for out in results
    ]
    assert_close((results[0], gradients[0]), (results[1], gradients[1]))


MODULES = {
    "BiasActDropout": lambda: torchact.nn.BiasActDropout(
        8, torchact.Activation("swish", beta=2), 0.5
    ),
    "Dropout": torchact.nn.Dropout,
    "Gated": lambda: torchact.nn.Gated(torchact.mish, "interleaved", limit=1, p=0.5),
    "MLP": lambda: torchact.nn.MLP(8, 16, "swiglu", 0.5),
}


@pytest.mark.parametrize("name", MODULES)
def test_copying_compiling_and_the_meta_device(name):
    module, x = MODULES[name](), torch.randn(3, 8)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        assert_same_bits(twin(x, key=1), module(x, key=1))
    with torch.device("meta"):
        assert MODULES[name]()(torch.empty(3, 8)).shape == module(x).shape


@pytest.mark.parametrize("restore", [lambda m: m, lambda m: pickle.loads(pickle.dumps(m))])
def test_the_encoder_s_fast_path_does_not_lose_a_weight_offset(restore):
    stock = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    ours = copy.deepcopy(stock)
    ours.norm1 = torchact.nn.LayerNorm(8, weight_offset=1.0).eval()
    assert list(ours.state_dict()) == list(stock.state_dict())
    x = torch.linspace(-2, 2, 48).view(2, 3, 8)
    with torch.no_grad():
        torch.testing.assert_close(restore(ours)(x), stock(x))


@pytest.mark.parametrize("late", [False, True], ids=["built", "set later"])
def test_an_encoder_with_a_padding_mask_takes_our_modules(late):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation=nn.GELU())
    stock = nn.TransformerEncoder(layer, 2).eval()
    ours = copy.deepcopy(stock)
    for layer in ours.layers:
        layer.norm1 = torchact.nn.LayerNorm(8, weight_offset=0.0 if late else 1.0)
        layer.norm1.weight_offset = 1.0
        layer.norm1.reset_parameters()
        layer.activation, layer.dropout = torchact.nn.GELU(), torchact.nn.Dropout()
    x, padding = torch.linspace(-2, 2, 48).view(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]) > 0
    with torch.no_grad():
        found, expected = (each(x, src_key_padding_mask=padding) for each in (ours.eval(), stock))
    torch.testing.assert_close(found, expected)
