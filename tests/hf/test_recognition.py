"""Code that no table lists: twins of the known patterns are fused, and near misses are not."""

import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.activations import ACT2FN, ClippedGELUActivation

import torchact
from tests.hf import user_code
from tests.hf.spies import fused_calls
from tests.hf.user_code import ROTARY, calls_once_patched

ACT, GATED, ADD, ADD_NORM = "bias_act_dropout", "gated", "bias_dropout_add", "add_layer_norm"
CHAINS = {
    "return self.c(self.b(x) * F.silu(self.a(x)))": {GATED: 1},
    "g = self.act(self.a(x))\nu = self.b(x)\nh: int = g * u\nreturn self.drop(h)": {GATED: 1},
    "u, g = torch.chunk(self.wide(x), 2, -1)\nreturn u * self.act(g)": {GATED: 1},
    "u, g = self.wide(x).chunk(2, -1)\nreturn u * self.act(g) + u": {GATED: 1},
    "p = self.wide(x).chunk(2, -1)\nreturn self.act(p[0]) * p[1]": {GATED: 1},
    "if self.on:\n    x = self.act(self.a(x))\nreturn x": {ACT: 1},
    "return self.act(self.a(x)) * self.act(self.b(x))": {GATED: 1, ACT: 1},
    "return x + F.dropout(self.a(x), 1.0, self.training)": {ADD: 1},
    "return self.drop_all(self.drop_all(self.a(x))) + x": {ADD: 1},
    "return self.norm(self.drop_all(self.a(x)) + x)": {ADD_NORM: 1},
    "h = x + self.a(x)\nr = h\nh = r + self.b(self.norm(h))\nreturn self.norm(h)": {ADD_NORM: 2},
    "m = None\nh = x + self.a(x)\nif m is not None: h = -h\nreturn self.norm(h)": {ADD_NORM: 1},
    "m = 1\nh = x + self.a(x)\nif m is not None:\n    h = -h\nreturn self.norm(h)": {ADD: 1},
    "r = x.mT.contiguous().mT\nreturn self.norm(r + self.a(x))": {},
    "return self.torch_rms(x + self.a(x))": {"add_rms_norm": 1},
    # Operands that broadcast, or are no tensors.
    "return self.act(self.a(x)) * self.gain": {ACT: 1},
    "return self.act(self.a(x)) * 2": {ACT: 1},
    "return self.norm(self.a(x) + x[:1])": {ACT: 1},
    "return self.drop_all(x) + 1": {ACT: 1},
    # A value that is used twice is computed where stock computes it.
    "g = self.act(self.a(x))\nreturn g * self.b(x) + g": {ACT: 1},
    "g = self.act(self.a(x))\nh = g * self.b(x)\nif self.on:\n    h = h - g\nreturn h": {ACT: 1},
    "g = self.act(self.a(x))\nh = g * x\nif self.off:\n    g = h\nreturn h - g": {ACT: 1},
    "g = self.act(self.a(x))\nh = g * x\ng += 1\nreturn g": {ACT: 1},
    "f = lambda: g\ng = self.act(self.a(x))\nh = g * x\nreturn h - f()": {ACT: 1},
    "g = self.act(self.a(x))\nreturn sum([g * x for _ in range(2)])": {ACT: 1},
    "g = self.act(self.a(x))\nfor _ in range(2):\n    x = g * x\nreturn x": {ACT: 1},
    "self.kept = g = self.act(self.a(x))\nreturn g * x - self.kept": {ACT: 1},
    # Work is not put off past code that could change its input.
    "d = F.dropout(x, 1e-12)\nx.mul_(2)\nreturn d + x": {},
    "d = F.dropout(x, 1e-12)\ny = spoil(x)\nreturn d + y": {},
    "v = x[:]\nd = F.dropout(v, 1e-12)\nreturn d + spoil(x)": {},
    "h = x + self.a(x)\nh *= 2\nreturn self.norm(h)": {},
    "h = x + self.a(x)\nreturn spoil(h) - self.norm(h)": {},
    "h = x + self.a(x)\nreturn (spoil(h) if self.on else h) - self.norm(h)": {},
    "g = self.a(x)\nv = g\ny = F.relu(g)\nu = self.b(spoil(v))\nreturn y * u": {},
    "g = self.a(x)\nv = g[:]\ny = F.relu(g)\nu = self.b(torch.neg_(v))\nreturn y * u": {},
    "v = [x]\nd = F.dropout(x, 1e-12)\nfor t in v:\n    spoil(t)\nreturn d + x": {},
    # Nor is it moved past a new binding of its input's name.
    "h = x + self.a(x)\nreturn (h := h * h) + self.norm(h)": {},
    "h = x + self.a(x)\ng = h\nreturn (g := -g) + self.norm(g)": {},
    # Stock keeps the result of relu, and we would keep its input.
    "g = self.a(x)\ny = F.relu(g)\ng += 1\nreturn y * g": {},
    # Not the operations of the known patterns.
    "return x + F.dropout(self.a(x), 1.0, inplace=True)": {},
    "return F.gelu(self.a(x), approximate='tanh')": {},
    "F = torch\nreturn F.relu(self.a(x))": {},
    "return self.norm(x - self.a(x))": {},
    "g = self.act(self.a(x))\nreturn g * x + locals()['g']": {},
}  # fmt: skip


@pytest.mark.parametrize("body", CHAINS)
def test_chains(define, body):
    assert calls_once_patched(define(body)) == CHAINS[body]


RMS = "h = x.float()\nh = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.tiny)\n"
CENTRED = RMS.replace("x.float()", "x.float()\nh = h - h.mean(dim=-1, keepdim=True)")
DIVIDED = RMS.replace("* torch.rsqrt(h.pow(2)", "/ torch.sqrt((h**2)")
NORMS = {
    RMS + "return h.type_as(x)": "rms_norm",
    RMS + "return h.to(x.dtype) * self.gain": "rms_norm",
    RMS + "return ((self.gain + 2) * h).to(dtype=x.dtype)": "rms_norm",
    RMS + "return self.gain * h.to(self.gain.dtype)": "rms_norm",
    RMS + "if self.off:\n    h = h * self.gain\nreturn h.type_as(x)": "rms_norm",
    DIVIDED + "return h.type_as(x)": "rms_norm",
    CENTRED + "return self.shift + self.gain * h.type_as(x)": "layer_norm",
    RMS + "return self.shift + self.gain * h.type_as(x)": None,
    RMS + "return h.type_as(x) * (1 - self.gain)": None,
    RMS + "return h.half() * self.gain": None,
    RMS + "return h": None,
    RMS + "unused = spoil(h)\nreturn h.type_as(x)": None,
    RMS.replace("-1", "-2") + "return h.type_as(x)": None,
    RMS.replace("mean", "sum") + "return h.type_as(x)": None,
    RMS.replace("True) + self.tiny)", "True)) + self.tiny") + "return h.type_as(x)": None,
    RMS.replace("self.tiny", "self.shift.abs()") + "return h.type_as(x)": None,
}  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("body", NORMS, ids=range(len(NORMS)))
def test_norms(define, body, dtype):
    assert list(calls_once_patched(define(body), dtype)) == [NORMS[body]] * bool(NORMS[body])


def test_a_norm_whose_weight_is_not_a_vector_runs_its_own_code(define):
    module = define(RMS + "return h.type_as(x) * self.gain")
    module.gain = nn.Parameter(torch.randn(4, 8))
    assert not calls_once_patched(module)


TABLES = "cos, sin = x[0, 0].cos(), x[0, 1].sin()\n"
ROTATE = "q, k = apply_rotary(self.a(x), self.b(x), cos, sin)\nreturn q * k"


@pytest.mark.parametrize(
    ("rotary", "tables", "calls"),
    [
        (ROTARY, TABLES, 2),
        ("cos, sin = cos[None], -sin[None]\n" + ROTARY, TABLES, 2),
        (ROTARY, "cos, sin = x[None].cos(), x[None].sin()\n", 0),
        (ROTARY, "cos, sin = x[..., :1], x[..., 1:2]\n", 0),
        (ROTARY, "cos, sin = 0.6, 0.8\n", 0),
        (ROTARY.replace("+", "-"), TABLES, 0),
        (ROTARY.replace("swap(b)", "swap(a)"), TABLES, 0),
        (ROTARY.replace("cos * b", "sin * b"), TABLES, 0),
        ("cos = cos * a\n" + ROTARY, TABLES, 0),
    ],
    ids=range(9),
)
def test_rotary_functions(define, rotary, tables, calls):
    assert calls_once_patched(define(tables + ROTATE, rotary)).get("rope", 0) == calls


def test_near_misses_are_reported(define):
    module = define(TABLES + ROTATE, ROTARY.replace("+", "-"))
    assert torchact.hf.patch(module).left == {
        "": "apply_rotary matches no known pattern of rotary embedding"
    }
    norm = define(RMS + "return h", name="MyRMSNorm")
    for child in dict(norm.named_children()):
        delattr(norm, child)
    assert torchact.hf.patch(norm).left == {"": "its forward matches no known pattern of a norm"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text.replace("self.a(x)", "self.b(x)"), "is not the code in its source file"),
        (lambda text: "", "has no source to read"),
    ],
)
def test_source_that_is_not_the_running_code_is_not_trusted(define, tmp_path, change, reason):
    module = define("return self.act(self.a(x))", name="MyMLP")
    (path,) = tmp_path.glob("*.py")
    path.write_text(change(path.read_text()))
    assert torchact.hf.patch(module).left == {"": f"its forward {reason}"}
    assert not calls_once_patched(module)


@pytest.mark.parametrize(
    "activation",
    [
        *(ACT2FN[name].float() for name in ACT2FN if name != "linear"),
        nn.GELU(), nn.Mish(), nn.Softsign(), nn.SELU(), nn.LogSigmoid(), nn.Hardsigmoid(),
        nn.GELU("tanh"), nn.LeakyReLU(0.3), nn.ELU(2.0), nn.CELU(2.0), nn.Softplus(2.0),
        nn.Hardtanh(-0.5, 2.0), F.gelu, F.relu, F.relu6, F.elu, F.selu, F.mish, F.hardswish,
        torchact.nn.SiLU(), torchact.nn.GELU("tanh"), torchact.nn.LeakyReLU(0.3),
    ],
    ids=lambda activation: getattr(activation, "__name__", type(activation).__name__),
)  # fmt: skip
def test_activations(define, activation):
    module = define("return self.act(self.a(3 * x))")
    del module.act
    module.act = activation
    assert calls_once_patched(module) == {ACT: 1}


@pytest.mark.parametrize(
    "activation",
    [
        nn.Softplus(threshold=1),
        nn.Hardtanh(0, torch.inf),
        nn.ReLU(inplace=True),
        ClippedGELUActivation(-10, 1),
        nn.PReLU(8),
    ],
    ids=lambda activation: type(activation).__name__,
)
def test_activations_with_other_settings_stay_stock(define, activation):
    module = define("return self.act(self.a(3 * x.reshape(-1, 8)))")
    module.act = activation
    assert not calls_once_patched(module)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", ["prelu", "xielu"])
def test_learnt_parameters_get_their_gradients(define, name, recompute):
    module = define("return self.c(self.act(self.a(x)) * self.b(x))")
    module.act = ACT2FN[name].float()
    calls = calls_once_patched(module, recompute=recompute)
    assert calls == {"act_linear" if recompute else "gated": 1}


def test_recompute_takes_dropout_and_the_last_bias(define):
    module = define("return self.c(self.drop_all(self.act(self.a(x)))) * self.b(F.relu(self.a(x)))")
    assert calls_once_patched(module, recompute=True) == {"act_linear": 2}


REMOTE = """
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

class Config(PreTrainedConfig):
    model_type = "remote"

class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.g, self.e = nn.Parameter(torch.randn(8)), 1e-3

    def forward(self, t):
        u = t.float()
        return self.g * (u * torch.rsqrt(self.e + u.square().mean(-1, keepdim=True))).type_as(t)

class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two, self.scale = nn.Linear(8, 8), nn.Linear(8, 8), Scale()

    def forward(self, t):
        return self.scale(t + self.two(t) * nn.functional.silu(self.one(t)))

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.stage = Stage()
        self.post_init()

    def forward(self, t):
        return self.stage(t)
"""


def test_remote_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "c"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "remote.py").write_text(REMOTE)
    (tmp_path / "config.json").write_text(
        '{"auto_map": {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}}'
    )
    config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    model = transformers.AutoModel.from_config(config, trust_remote_code=True)
    assert calls_once_patched(model) == {GATED: 1, "add_rms_norm": 1}


NEW_SYNTAX = {
    "lazy module": ("import torch.nn.functional as F", "lazy import torch.nn.functional as F"),
    "lazy torch": (
        "import torch\nimport torch.nn.functional as F",
        "lazy import torch\nfrom torch.nn import functional as F",
    ),
    "lazy name": (
        "from torch import nn",
        "from torch import nn\nlazy from torch.nn import functional as F",
    ),
    "lazy missing": (
        "from torch import nn",
        "from torch import nn\nlazy from absent import absent",
    ),
    "type parameter": ("def forward(self, x):", "def forward[T](self, x: T) -> T:"),
}


@pytest.mark.parametrize("syntax", NEW_SYNTAX)
def test_newer_syntax(define, monkeypatch, syntax):
    if syntax.startswith("lazy") and sys.version_info < (3, 15):
        pytest.skip("lazy imports need Python 3.15")
    monkeypatch.setattr(user_code, "MODULE", user_code.MODULE.replace(*NEW_SYNTAX[syntax]))
    module = define("if self.off:\n    absent(x)\nreturn self.rms(self.b(x) * F.silu(self.a(x)))")
    assert torchact.hf.patch(module).kinds == {"": ("mlp",), "rms": ("norm",)}
    assert fused_calls(module, torch.randn(2, 8)) == {GATED: 1, "rms_norm": 1}
