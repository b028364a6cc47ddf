"""`torch.compile` and `torch.export`."""

import io

import pytest
import torch

from tests.contract.cases import every_case, passes
from tests.support.compiler import enable_triton_in_dynamo
from tests.support.frameworks import assert_close, assert_same_bits


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with enable_triton_in_dynamo():
        yield


def key_on(device):
    return torch.tensor([1, 2], dtype=torch.int32, device=device)


@every_case
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.quick), True])
@pytest.mark.sampled(cpu=2, cuda=2)
def test_compiled_equals_eager(pt, case, dynamic):
    compiled, key = torch.compile(case.in_torch, fullgraph=True, dynamic=dynamic), key_on(pt.device)
    for i, rows in enumerate((5, 9, 9) if dynamic else (5, 5, 5)):
        tensors = case.arrays(pt, (3, rows))
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            found = passes(compiled, tensors, key)
        expected = passes(case.in_torch, tensors, key)
        assert_same_bits(found["y0"], expected["y0"])
        case.assert_alike(found, expected)


@every_case
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.sampled(cpu=2, cuda=2)
def test_export(pt, case, strict):
    function = case.in_torch

    class Model(torch.nn.Module):
        def forward(self, tensors, key):
            return function(tensors, key)

    rows = torch.export.Dim("rows")
    shapes = {name: {0: rows} if "..." in axes else None for name, axes in case.axes.items()}
    example, stored = (case.arrays(pt, (5, 3)), key_on(pt.device)), io.BytesIO()
    program = torch.export.export(Model(), example, dynamic_shapes=(shapes, None), strict=strict)
    torch.export.save(program, stored)
    arguments = case.arrays(pt, (9, 3)), key_on(pt.device) + 1
    found = passes(torch.export.load(stored).module(), *arguments)
    expected = passes(function, *arguments)
    assert_same_bits(found["y0"], expected["y0"])
    case.assert_alike(found, expected)


@every_case
@pytest.mark.costly(2)
def test_per_sample_gradients_compile(pt, case):
    function, name = case.in_torch, next(name for name, a in case.axes.items() if "..." not in a)
    tensors, samples = case.arrays(pt), case.arrays(pt, batch=(3,))["x"]

    def loss(parameter, x):
        y = function({**tensors, name: parameter, "x": x}, 1)[0]
        return (y * y).sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))
    parameter = tensors[name].clone().requires_grad_()
    looped = torch.stack([torch.autograd.grad(loss(parameter, x), parameter)[0] for x in samples])
    compiled = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    assert_close(compiled(tensors[name], samples), looped)
