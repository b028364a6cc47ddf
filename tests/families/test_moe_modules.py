"""The `MoE` modules of PyTorch, Linen and NNX, against a loop over the experts."""

import copy
import pickle

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P
from torch.fx import symbolic_trace

import jaxact.linen
import jaxact.nnx
import torchact
from tests.support import experts_reference
from tests.support.frameworks import Torch, assert_close, assert_same_bits, normal
from tests.support.meshes import make_mesh, put

X = normal((2, 5, 8), scale=1)
SHAPES = {
    "router": (8, 4),
    "up": (4, 8, 12),
    "down": (4, 6, 8),
    "bias": (4, 12),
    "out_bias": (4, 8),
}
VALUES = {
    name: normal(shape, seed=seed, scale=0.5)
    for seed, (name, shape) in enumerate(SHAPES.items(), 1)
}


def by_loop(normalize):
    def layer(_, values):
        x, values = torch.tensor(X).flatten(0, 1), dict(values)
        scores = x @ values.pop("router")
        experts = scores.argsort(descending=True)[:, :2]
        weights = scores.exp().gather(1, experts)
        weights = weights / (weights if normalize else scores.exp()).sum(1, keepdim=True)
        swiglu = lambda z: F.silu(z[:, :6]) * z[:, 6:]
        y = experts_reference.feed_forward(experts.numpy(), swiglu, x, weights, **values)
        return y.view(X.shape), scores.view(2, 5, 4)

    return Torch("cpu").vjp(layer, VALUES)


@pytest.mark.parametrize("normalize", [True, False])
def test_in_pytorch(pt, normalize):
    options = {"bias": True, "normalize": normalize, "return_router_logits": True}
    module = torchact.nn.MoE(8, 6, 4, 2, **options, device=pt.device)

    def layer(_, values):
        named = {"router.weight" if n == "router" else n: v for n, v in values.items()}
        named["router.weight"] = values["router"].T
        return torch.func.functional_call(module, named, pt.array(X), strict=True)

    assert_close(pt.vjp(layer, VALUES), by_loop(normalize))


@pytest.mark.parametrize(("flavour", "normalize"), [("linen", True), ("nnx", False)])
def test_in_flax(jx, flavour, normalize):
    options = {"use_bias": True, "normalize": normalize, "return_router_logits": True}

    def layer(_, values):
        named = values | {"router": {"kernel": values["router"]}}
        if flavour == "linen":
            return nn.remat(jaxact.linen.MoE)(6, 4, 2, **options).apply({"params": named}, X)
        graph, state = nnx.split(jaxact.nnx.MoE(8, 6, 4, 2, **options, rngs=nnx.Rngs(0)))
        nnx.replace_by_pure_dict(state, named)
        return nnx.merge(graph, state)(X)

    assert_close(jx.vjp(jax.jit(layer, static_argnums=0), VALUES), by_loop(normalize))


def test_equal_scores_go_to_the_lowest_experts(fw):
    values = {name: VALUES[name].repeat(16, 0) for name in ("up", "down")}

    def layer(m, values):
        if m is torchact:
            named = values | {"router.weight": fw.array(np.zeros((64, 8), "f4"))}
            return torch.func.functional_call(m.nn.MoE(8, 6, 64, 2), named, fw.array(X))
        named = values | {"router": {"kernel": np.zeros((8, 64), "f4")}}
        return jax.jit(m.linen.MoE(6, 64, 2).apply)({"params": named}, X)

    gradient = fw.vjp(layer, values)[-1]["up"]
    assert np.flatnonzero(abs(gradient).sum((1, 2))).tolist() == [0, 1]


def test_the_router_of_a_single_choice_learns_by_default():
    module = torchact.nn.MoE(8, 6, 4, 1)
    module(torch.tensor(X)).square().sum().backward()
    assert module.router.weight.grad.abs().max() > 1e-3
    module = jaxact.nnx.MoE(8, 6, 4, 1, rngs=nnx.Rngs(0))
    gradient = nnx.jit(nnx.grad(lambda m: (m(X) ** 2).sum()))(module)
    assert abs(gradient["router"]["kernel"][...]).max() > 1e-3


def test_float64_routes_in_float64():
    torch.manual_seed(0)
    x = torch.tensor(X[0, :2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(torchact.nn.MoE(8, 6, 4, 2, dtype=torch.float64), x)


def test_each_expert_starts_like_a_linear_layer():
    up = torchact.nn.MoE(256, 64, 16, 2).up
    assert up.std().item() == pytest.approx(torch.nn.Linear(256, 999).weight.std().item(), 0.02)
    down = jaxact.nnx.MoE(256, 64, 16, 2, rngs=nnx.Rngs(0)).down[...]
    assert float(down.std()) == pytest.approx(64**-0.5, 0.02)


def test_an_ungated_module_in_bfloat16():
    module = jaxact.linen.MoE(6, 4, 2, "gelu", dtype="bfloat16")
    y, variables = jax.jit(module.init_with_output)(jax.random.key(0), X)
    assert (y.dtype, y.shape) == ("bfloat16", X.shape)
    kinds = jax.tree.map(lambda a: (a.shape, a.dtype.name), variables["params"])
    assert kinds == {
        "router": {"kernel": ((8, 4), "float32")},
        "up": ((4, 8, 6), "float32"),
        "down": ((4, 6, 8), "float32"),
    }


def test_copies_and_pickles():
    module, x = torchact.nn.MoE(8, 6, 4, 2, "geglu"), torch.tensor(X)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), symbolic_trace(module)):
        assert_same_bits(twin(x), module(x))
    module = jaxact.nnx.MoE(8, 6, 4, 2, "geglu", rngs=nnx.Rngs(0))
    assert_same_bits(
        nnx.jit(lambda module: module(X))(nnx.clone(module)), nnx.jit(lambda m: m(X))(module)
    )


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_experts_that_an_initializer_splits(kind):
    init = nn.with_partitioning(nn.initializers.lecun_normal(batch_axis=0), ("b", None, None))
    module, mesh, x = (
        jaxact.linen.MoE(6, 4, 2, up_init=init, down_init=init),
        make_mesh(kind),
        X.repeat(2, 0),
    )
    with jax.default_device(jax.devices("cpu")[0]):
        expected, boxed = jax.jit(module.init_with_output)(jax.random.key(0), x)
    specs = nn.get_partition_spec(boxed)
    assert specs["params"]["down"] == P("b", None, None)
    variables = jax.tree.map(lambda a, spec: put(mesh, a, *spec), nn.unbox(boxed), specs)
    with jax.set_mesh(mesh):
        found = jax.jit(module.apply)(variables, put(mesh, x, "a"))
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((6, 4, 5), ValueError, "top_k is 5; it must be at most num_experts, 4"),
        ((6, 0, 1), ValueError, "num_experts must be at least 1"),
        ((6.0, 4, 2), TypeError, "hidden_features must be a Python integer"),
        ((6, 4, 2, np.sin), TypeError, "activation must be"),
    ],
)
def test_errors(arguments, error, message):
    for build in (
        lambda: torchact.nn.MoE(8, *arguments),
        lambda: jaxact.nnx.MoE(8, *arguments, rngs=nnx.Rngs(0)),
        lambda: jaxact.linen.MoE(*arguments).init(jax.random.key(0), X),
    ):
        with pytest.raises(error, match=message):
            build()
