"""Modules as a user might write them, each in a file of its own."""

import importlib.util
import itertools
import sys
import textwrap

import pytest
import torch

import torchact
from tests.hf.spies import fused_calls

MODULE = """
import torch
import torch.nn.functional as F
from torch import nn

def swap(t):
    return torch.cat([-t[..., t.shape[-1] // 2 :], t[..., : t.shape[-1] // 2]], dim=-1)

def spoil(t):
    t.detach().mul_(2)
    return t

class RMS(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(8)), 0.1

    def forward(self, x):
        h = x.float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * h.type_as(x)

def apply_rotary(a, b, cos, sin):
{rotary}

class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.wide, self.act, self.norm = nn.Linear(8, 16), nn.SiLU(), nn.LayerNorm(8)
        self.drop, self.drop_all = nn.Dropout(0.0), nn.Dropout(1.0)
        self.gain, self.shift = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))
        self.rms, self.torch_rms, self.overwrite = RMS(), nn.RMSNorm(8), nn.ReLU(inplace=True)
        self.tiny, self.on, self.off = 0.1, True, False

    def forward(self, x):
{body}
"""
ROTARY = "return a * cos + swap(a) * sin, sin * swap(b) + cos * b"
_numbers = itertools.count()


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Makes a module from the body of its `forward`, in a file of its own."""

    def define(body, rotary=ROTARY, name="Mine"):
        path = tmp_path / f"mine_{next(_numbers)}.py"
        body, rotary = textwrap.indent(body, 8 * " "), textwrap.indent(rotary, 4 * " ")
        path.write_text(MODULE.format(body=body, rotary=rotary, name=name))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        file = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, file)
        spec.loader.exec_module(file)
        torch.manual_seed(0)
        return getattr(file, name)()

    return define


def calls_once_patched(module, dtype=torch.float32, **options):
    """Checks the result and the gradients on the way."""

    def results():
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(2, 3, 4, 8, dtype=dtype, generator=generator, requires_grad=True)
        y = module(x * 1)
        wanted = [x, *module.parameters()]
        cotangent = torch.randn(y.shape, generator=generator).to(y)
        return y, torch.autograd.grad(y, wanted, cotangent, allow_unused=True)

    expected = results()
    torchact.hf.patch(module, **options)
    tolerance = 1e-4 if dtype == torch.float32 else 0.2
    torch.testing.assert_close(results(), expected, rtol=0, atol=tolerance)
    return dict(fused_calls(results))
