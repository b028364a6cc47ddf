"""A stored program may return the named tuples of either package."""

import io

import jax
import numpy as np
import pytest
import torch

import jaxact
import torchact

X, LABELS = np.eye(8, dtype="f4"), np.arange(8, dtype="i4")
either_tuple = pytest.mark.parametrize(
    "function",
    [
        lambda api, x, labels: api.linear_log_probs(x, x, labels, entropy=True),
        lambda api, x, labels: api.moe.route(labels[:, None], 8),
    ],
    ids=["LogProbs", "Routes"],
)


@either_tuple
def test_torch_export(function):
    class Model(torch.nn.Module):
        def forward(self, x, labels):
            return function(torchact, x, labels)

    inputs, stored = (torch.tensor(X), torch.tensor(LABELS)), io.BytesIO()
    torch.export.save(torch.export.export(Model(), inputs), stored)
    found, expected = torch.export.load(stored).module()(*inputs), Model()(*inputs)
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected)


@either_tuple
def test_jax_export(function):
    jitted = jax.jit(lambda x, labels: function(jaxact, x, labels))
    stored = jax.export.export(jitted)(X, LABELS).serialize()
    found = jax.export.deserialize(stored).call(X, LABELS)
    jax.tree.map(np.testing.assert_array_equal, found, jitted(X, LABELS))
