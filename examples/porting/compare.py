"""Copying weights from NNX to PyTorch, and running both sides on one batch."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
import torch
from flax import nnx
from jax.sharding import Mesh

from examples.porting import flax_decoder, torch_decoder
from examples.porting.config import VOCABULARY


class Result(NamedTuple):
    loss: float
    gradients: dict[str, np.ndarray]
    """By PyTorch's names, in PyTorch's layout."""


def for_pytorch(state: nnx.State) -> dict[str, np.ndarray]:
    """NNX parameters, or their gradients, as the arrays of a `state_dict`."""
    found = {}
    for (*path, leaf), variable in nnx.to_flat_state(state):
        array = np.asarray(variable.get_value())
        if leaf == "kernel":
            array = array.swapaxes(-1, -2)
        path.append("weight" if leaf in ("kernel", "scale", "embedding") else leaf)
        if path[0] == "layers":  # scanned layers share one array, along its first axis
            found |= {".".join(["layers", str(i), *path[1:]]): own for i, own in enumerate(array)}
        else:
            found[".".join(path)] = array
    return found


def batch() -> np.ndarray:
    return np.random.default_rng(0).integers(VOCABULARY, size=(4, 17), dtype=np.int32)


def in_flax(mesh: Mesh, key: int) -> tuple[dict[str, np.ndarray], Result]:
    """A new model's weights, and its result."""
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        model = nnx.jit(lambda: flax_decoder.Decoder(seed=0))()
        step = nnx.jit(nnx.value_and_grad(flax_decoder.Decoder.__call__))
        loss, gradients = step(model, batch(), jax.random.key(key))
    return for_pytorch(nnx.state(model, nnx.Param)), Result(float(loss), for_pytorch(gradients))


def in_pytorch(weights: dict[str, np.ndarray], device: str, key: int) -> Result:
    model = torch_decoder.Decoder().to(device)
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    loss = model(torch.tensor(batch(), dtype=torch.long, device=device), key)
    loss.backward()
    return Result(loss.item(), {name: p.grad.cpu().numpy() for name, p in model.named_parameters()})


def gradient_gap(a: Result, b: Result) -> float:
    """The largest difference in any gradient, relative to that gradient's largest element."""
    pairs = ((gradient, b.gradients[name]) for name, gradient in a.gradients.items())
    return float(np.max([abs(x - y).max() / abs(x).max() for x, y in pairs]))
