"""One interface over both packages, so that one suite tests them. Inputs and results are NumPy."""

import contextlib

import jax
import ml_dtypes
import numpy as np
import torch

import jaxact
import torchact

DTYPES = ("bfloat16", "float16", "float32")


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def normal(shape, dtype="float32", seed=0, scale=2.0):
    return np.asarray(
        scale * np.random.default_rng(seed).standard_normal(shape), numpy_dtype(dtype)
    )


def assert_same_bits(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = to_numpy(a), to_numpy(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def assert_close(actual, expected, tolerance=1e-5):
    """Assert that each error is at most `tolerance` times the maximum of its expected array."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = to_numpy(a).astype(np.float64), to_numpy(b).astype(np.float64)
        assert a.shape == b.shape
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=0))


def to_numpy(array):
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    array = array.detach().cpu()
    if array.dtype == torch.bfloat16:
        return array.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    if array.dtype == torch.float8_e4m3fn:
        return array.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
    return array.numpy()


class Framework:
    kernels = False

    def __init__(self, device):
        self.device = device

    def run(self, function, *arrays):
        """`function(package, *arrays)`, which gives an array or a tuple of them."""
        return jax.tree.map(to_numpy, function(self.api, *jax.tree.map(self.array, arrays)))

    def vjp(self, function, *arrays, dy=None):
        """The result of `run` and the gradient of each array. `dy` defaults to ones."""
        y, pullback = self._vjp(lambda *a: function(self.api, *a), jax.tree.map(self.array, arrays))
        y = jax.tree.map(to_numpy, y)
        dy = jax.tree.map(np.ones_like, y) if dy is None else dy
        dy = jax.tree.map(lambda y, dy: self.array(np.asarray(dy).astype(y.dtype)), y, dy)
        return y, *jax.tree.map(to_numpy, pullback(dy))


class Jax(Framework):
    api = jaxact

    def device_context(self):
        return jax.default_device(jax.devices(self.device)[0])

    def x64(self):
        return jax.enable_x64()

    def array(self, values):
        if isinstance(values, np.ndarray):  # jnp.asarray compiles a program for each shape
            return jax.device_put(values.copy())
        return jax.numpy.asarray(values)

    def _vjp(self, function, arrays):
        return jax.vjp(function, *arrays)

    def second_derivative(self, function, x):
        derivative = jax.grad(lambda x: function(self.api, x).sum())
        return to_numpy(jax.grad(lambda x: derivative(x).sum())(self.array(x)))

    def get_saved_shapes(self, function, *arrays):
        """The sorted shapes of the arrays that `function` saves for the backward pass."""
        _, pullback = jax.vjp(lambda *a: function(self.api, *a), *map(self.array, arrays))
        return sorted(leaf.shape for leaf in jax.tree.leaves(pullback) if leaf.size)

    def mask(self, shape, p, key):
        return to_numpy(jaxact.dropout_mask(shape, p, key))


class Torch(Framework):
    api = torchact

    def device_context(self):
        return contextlib.nullcontext()

    x64 = device_context

    def array(self, values):
        values = np.array(values, order="C")
        if values.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(self.device)
        return torch.from_numpy(values).to(self.device)

    def randn(self, *shape, dtype="float32", seed=0):
        return self.array(normal(shape, dtype, seed)).requires_grad_()

    def _vjp(self, function, arrays):
        leaves, tree = jax.tree.flatten(arrays)
        y = function(*tree.unflatten([leaf.requires_grad_() for leaf in leaves]))
        return y, lambda dy: tree.unflatten(torch.autograd.grad(y, leaves, dy))

    def second_derivative(self, function, x):
        x = self.array(x).requires_grad_()
        (derivative,) = torch.autograd.grad(function(self.api, x).sum(), x, create_graph=True)
        return to_numpy(torch.autograd.grad(derivative.sum(), x)[0])

    def get_saved_shapes(self, function, *arrays):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(tuple(t.shape)), id):
            function(self.api, *(self.array(array).requires_grad_() for array in arrays))
        return sorted(shapes)

    def mask(self, shape, p, key):
        return to_numpy(torchact.dropout_mask(shape, p, key, device=self.device))


def create_framework(package, device):
    return {"jax": Jax, "torch": Torch}[package](device)
