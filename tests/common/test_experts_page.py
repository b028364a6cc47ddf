"""The layers of docs/experts.md, against a loop over the experts."""

import functools

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchact
from tests.support import experts_reference
from tests.support.frameworks import Jax, Torch, assert_close, normal
from tests.support.manual import find_examples

EXPERTS = experts_reference.make_expert_indices(12, 2, 4, "uneven")
SHAPES = (12, 16), (12, 2), (4, 16, 16), (4, 8, 16)


def loop(_, x, weights, gate_up, down):
    y = torch.zeros_like(x)
    for expert, tokens, ks, _ in experts_reference.iter_groups(EXPERTS, 4):
        gate, up = (x[tokens] @ gate_up[expert]).chunk(2, -1)
        rows = (gate * gate.sigmoid() * up) @ down[expert]
        y = y.index_add(0, torch.tensor(tokens), weights[tokens, ks, None] * rows)
    return y


def by_grouped_mm(x, experts, weights, gate_up, down):
    """`routes.offsets` serves PyTorch's own product."""
    routes = torchact.moe.route(experts, len(down))
    rows = F.grouped_mm(torchact.moe.dispatch(x, routes), gate_up, offs=routes.offsets)
    by_row = {"row_scale": torchact.moe.sort(weights, routes), "group_sizes": routes.group_sizes}
    rows = torchact.swiglu(rows, packed="gate_first", **by_row)
    return torchact.moe.combine(F.grouped_mm(rows, down, offs=routes.offsets), routes)


def check(fw, name, *leading):
    page = {"by_grouped_mm": by_grouped_mm}
    for example in find_examples("docs/experts.md"):
        if "def " in example.source:
            example.run(page)
    layer = functools.partial(page[name], *leading)
    layer = jax.jit(layer) if isinstance(fw, Jax) else layer
    arrays = [normal(shape, "bfloat16", seed, 0.5) for seed, shape in enumerate(SHAPES)]
    dy = normal(SHAPES[0], "bfloat16", 9)
    found = fw.vjp(lambda _, x, *others: layer(x, fw.array(EXPERTS), *others), *arrays, dy=dy)
    assert_close(found, Torch("cpu").vjp(loop, *map(np.float64, arrays), dy=dy), 2**-5)


@pytest.mark.parametrize("name", ["torch_layer", "by_grouped_mm"])
def test_the_pytorch_layer(pt, name):
    check(pt, name)


def test_the_jax_layer(jx):
    check(jx, "jax_layer")


@pytest.mark.slow
def test_expert_parallelism():
    devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
    with jax.default_device(devices[0, 0]):
        check(Jax("cpu"), "parallel_layer", jax.sharding.Mesh(devices, ("data", "expert")))
