"""A composite that is declared in this file alone runs in both packages, under every transform.

    h = dropout(gelu(x))        y = h · weight + skip        h_squared = h²

`weight` may be float32 beside a 16-bit `x`, and the matmul accumulates into a copy of `skip`.
"""

import io
from typing import NamedTuple
from unittest import mock

import jax
import pytest
import torch

import jaxact
import torchact
from jaxact._core import composites as jax_composites
from jaxact._core import dispatch as jax_dispatch
from shared_kernels.base.arrays import dtype_of, get_namespace
from shared_kernels.base.family import FAMILIES, Axes, Call, register_op
from shared_kernels.execution.composite import Composite
from shared_kernels.execution.gradients import compute_vjp
from shared_kernels.families.act.declaration import ACT
from shared_kernels.families.act.options import Options as ActOptions
from tests.support.frameworks import assert_close, normal
from torchact._core import composites as torch_composites
from torchact._core import dispatch as torch_dispatch

pytestmark = pytest.mark.versions(2)

P, KEY = 0.25, 7


class Options(NamedTuple):
    activation: str = "gelu"


def make_activation(call, arrays):
    """The call of the activation, and its inputs."""
    options, results = ActOptions(call.options.activation), (("y", dtype_of(arrays["x"])),)
    activation = call.replace(family=ACT, options=options, results=results, backward=False)
    names = ("x", "key", "row_ids", "col_ids")
    return activation, {name: arrays[name] for name in names if name in arrays}


def compute_residuals(run, call, inputs, needs_grad):
    return {"h": run(*make_activation(call, inputs))["y"]}


def forward(run, call, arrays):
    xp, h = get_namespace(arrays["h"]), arrays["h"]
    y = xp.matmul(h, xp.cast(arrays["weight"], dtype_of(h)), arrays["skip"] + 0)
    return {"y": y, "h_squared": h * h}


def backward(run, call, saved):
    xp, h, needs_grad = get_namespace(saved["h"]), saved["h"], dict(call.results)
    d_h = 2 * h * saved["d_h_squared"] if "d_h_squared" in saved else None
    gradients = {}
    if (d_y := saved.get("d_y")) is not None:
        d_h = xp.matmul(d_y, xp.cast(saved["weight"], dtype_of(h)).T, d_h)
        gradients = {"d_weight": xp.matmul(h.T, d_y, None), "d_skip": d_y + 0}
    if "d_x" in needs_grad:
        activation, inputs = make_activation(call, saved)
        inputs["d_y"] = xp.cast(d_h, dtype_of(h))
        gradients.update(compute_vjp(run, activation, inputs, {"d_x": needs_grad["d_x"]}))
    return gradients


AXES = {
    **dict.fromkeys(("x", "h_squared"), "rows cols"),
    **dict.fromkeys(("skip", "y"), "rows outputs"),
    "weight": "cols outputs",
}
TOY = Composite(
    name="toy",
    options=Options,
    axes=lambda options: Axes(AXES, unsharded=("cols",)),
    check=lambda call, arrays: dict.fromkeys(("y", "h_squared"), dtype_of(arrays["x"])),
    residuals=compute_residuals,
    forward=forward,
    backward=backward,
)


@pytest.fixture(autouse=True)
def declared():
    with mock.patch.dict(FAMILIES):
        register_op(TOY)
        yield


def run_toy(package, x, weight, skip):
    call, inputs = Call("toy", Options(), P), {"x": x, "weight": weight, "skip": skip}
    if package is jaxact:
        return tuple(jax_composites.apply(*jax_dispatch.prepare_call(call, inputs, KEY)))
    call, inputs = torch_dispatch.prepare_call(call, inputs)
    return tuple(torch_composites.apply(call, *torch_dispatch.with_key(call, inputs, KEY)))


def run_unfused(package, x, weight, skip):
    h = package.bias_act_dropout(x, None, "gelu", P, key=KEY)
    return h @ get_namespace(h).cast(weight, dtype_of(h)) + skip, h * h


def make_inputs(*batch, dtype="float32"):
    x, skip = normal((*batch, 5, 16), dtype, 1), normal((*batch, 5, 3), dtype, 2)
    return x, normal((16, 3), seed=3), skip


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-6)])
def test_outputs_and_gradients(fw, dtype, tolerance):
    inputs = make_inputs(dtype=dtype)
    actual, expected = fw.vjp(run_toy, *inputs), fw.vjp(run_unfused, *inputs)
    assert_close(actual, expected, tolerance)
    assert_close(fw.run(run_toy, *inputs), expected[0], tolerance)
    assert [gradient.dtype for gradient in actual[1:]] == [array.dtype for array in inputs]


def test_the_inputs_and_the_residual_are_saved(host):
    shapes = [shape for shape in host.get_saved_shapes(run_toy, *make_inputs()) if len(shape) == 2]
    assert shapes == [(5, 3), (5, 16), (5, 16), (16, 3)]


@pytest.mark.parametrize("index", [0, 1])
def test_first_and_second_derivatives_with_an_unused_output(host, index):
    x, *others = make_inputs()
    weight, skip = map(host.array, others)
    actual = lambda package, x: run_toy(package, x, weight, skip)[index]
    expected = lambda package, x: run_unfused(package, x, weight, skip)[index]
    assert_close(host.vjp(actual, x), host.vjp(expected, x))
    assert_close(host.second_derivative(actual, x), host.second_derivative(expected, x))


def test_the_operator_gives_zeros_for_an_input_that_no_gradient_reaches(pt):
    x, weight, skip = map(pt.array, make_inputs())
    d_weight = torch.func.grad(lambda weight: run_toy(torchact, x, weight, skip)[1].sum())(weight)
    assert torch.equal(d_weight, torch.zeros_like(weight))


def compile_function(function, package, *inputs):
    if package is jaxact:
        return jax.jit(lambda *inputs: function(package, *inputs))(*inputs)
    bound = lambda *inputs: function(torchact, *inputs)
    return torch.compile(bound, fullgraph=True, backend="aot_eager")(*inputs)


def test_compiled(host):
    compiled, inputs = lambda *arguments: compile_function(run_toy, *arguments), make_inputs()
    expected = host.vjp(run_unfused, *inputs)
    assert_close(host.vjp(compiled, *inputs), expected)
    assert_close(host.run(compiled, *inputs), expected[0])


def test_vmap(host):
    def make_batched(function):
        def batched(package, x, weight, skip):
            vmap = jax.vmap if package is jaxact else torch.vmap
            return vmap(lambda x, skip: function(package, x, weight, skip))(x, skip)

        return batched

    inputs = make_inputs(2)
    expected = host.vjp(make_batched(run_unfused), *inputs)
    assert_close(host.vjp(make_batched(run_toy), *inputs), expected)


class ToyModule(torch.nn.Module):
    def forward(self, x, weight, skip):
        return run_toy(torchact, x, weight, skip)


def test_exported(host):
    inputs = make_inputs()
    arrays = tuple(map(host.array, inputs))
    if host.api is jaxact:
        exported = jax.export.export(jax.jit(lambda *arrays: run_toy(jaxact, *arrays)))(*arrays)
        loaded = exported.call
    else:
        program, stored = torch.export.export(ToyModule(), arrays), io.BytesIO()
        targets = [node.target for node in program.graph.nodes]
        assert targets.count(torch.ops.torchact.run.default) == 1
        torch.export.save(program, stored)
        loaded = torch.export.load(io.BytesIO(stored.getvalue())).module()
    actual = host.vjp(lambda package, *arrays: loaded(*arrays), *inputs)
    assert_close(actual, host.vjp(run_unfused, *inputs))
