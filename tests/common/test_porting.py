import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from examples.porting import compare


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        pytest.param("cpu", (2, 2), marks=pytest.mark.slow),
        pytest.param("cuda", (1, 1), marks=pytest.mark.cuda),
    ],
)
def test_both_sides_agree_in_loss_and_gradients_only_with_the_same_key(device, shape):
    devices = np.reshape(jax.devices(device)[: np.prod(shape)], shape)
    weights, flax = compare.in_flax(Mesh(devices, ("data", "model")), key=7)
    same, other = (compare.in_pytorch(weights, device, key) for key in (7, 8))
    assert same.gradients.keys() == flax.gradients.keys()
    assert same.loss == pytest.approx(flax.loss, rel=1e-5)
    assert compare.gradient_gap(flax, same) < 5e-5
    assert compare.gradient_gap(flax, other) > 0.1
