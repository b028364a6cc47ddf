"""Writing a formula, storing it, misusing it, and the frameworks' own activations."""

import copy
import functools
import io
import math
import pickle
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jaxact
import torchact
from shared_kernels.arguments.activation import resolve_spec
from tests.support.formulas import USER_FORMULAS
from tests.support.frameworks import assert_close, assert_same_bits, normal
from torchact import formula


def test_both_packages_have_the_same_module():
    from jaxact.formula import where

    assert jaxact.formula is formula
    assert where is formula.where


def test_a_formula_without_source_is_known_by_its_expression():
    def scaled(factor, name):
        scope = {"formula": formula, "factor": factor}
        exec(f"def {name}(x, a=1.0): return factor * formula.tanh(a * x)", scope)
        return formula.activation(scope[name])

    assert {scaled(2, "f"): 1}[scaled(2.0, "g")] == 1
    assert scaled(2, "f") != scaled(3, "f")
    assert repr(scaled(2, "f")) == "<formula f(x, a=1.0)>"
    x = torch.tensor([0.5])
    assert [float(scaled(n, "f")(x)) / math.tanh(0.5) for n in (2, 3)] == pytest.approx([2, 3])


def test_pickle_and_deepcopy():
    star, x = USER_FORMULAS["star"], torch.tensor([2.0])
    for twin in (pickle.loads(pickle.dumps(star)), copy.deepcopy(star)):
        assert twin == star
        assert float(twin(x, shift=1)) == pytest.approx(4.6)


def test_the_stored_text_keeps_its_meaning():
    text = "scale shift: lt 0.0 $0; mul $0 $0; where $3 $4 0.0; mul $1 $5; add $6 $2; return $7"
    assert USER_FORMULAS["star"].name == text


def test_formulas_call_each_other_and_the_built_ins(host):
    m, x = host.api, normal(9)

    @formula.activation
    def outer(x, *, gain=np.float32(2)):  # noqa: B008
        stock = m.silu(x) + m.leaky_relu(x, gain) + formula.gelu(x, "tanh") + formula.softplus(1.0)
        return np.float32(3) * USER_FORMULAS["star"](x, shift=gain) + stock

    t = torch.tensor(x)
    stock = F.silu(t) + F.leaky_relu(t, 2) + F.gelu(t, approximate="tanh") + math.log1p(math.e)
    assert_close(outer(host.array(x)), 3 * (0.9 * t.relu() ** 2 + 2) + stock)


def test_every_kind_of_exponent():
    x = torch.tensor([0.5, 3.0], requires_grad=True)
    for n in (*np.arange(-3, 3.25, 0.25).tolist(), 7):
        y = formula.activation(lambda x, n: x**n)(x, n)
        assert_close((y, *torch.autograd.grad(y.sum(), x)), (x**n, n * x ** (n - 1)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.slope = nn.Parameter(torch.full((8,), 0.7)), nn.Parameter(torch.ones(()))

    def forward(self, x):
        params = {"scale": self.scale, "shift": 0.25}
        x = torchact.bias_act_dropout(x, None, USER_FORMULAS["star"], 0.5, key=1, params=params)
        x = torchact.bias_act(USER_FORMULAS["snake"](x, self.slope), None, F.silu)
        return torchact.elu(torchact.leaky_relu(x - 1, self.slope), 2.0)


def test_export_fx_and_compile():
    block, x, stored = Block(), torch.tensor(normal((4, 8))), io.BytesIO()
    torch.export.save(torch.export.export(block, (x,)), stored)
    loaded = torch.export.load(io.BytesIO(stored.getvalue())).module()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")

    def passes(module):
        y = module(x)
        return y, torch.autograd.grad(y.sum(), [module.scale, module.slope])

    for twin in (loaded, torch.fx.symbolic_trace(block), compiled):
        assert_same_bits(passes(twin), passes(block))


def test_another_formula_or_number_compiles_again():
    function = lambda x, f, a: torchact.bias_act(x, None, f, params={"a": a})
    compiled, x = torch.compile(function, fullgraph=True, backend="eager"), torch.tensor([2.0])
    times, plus = map(formula.activation, (lambda x, a: x * a, lambda x, a: x + a))
    calls = [(times, 3.0), (plus, 3.0), (plus, 5.0), (plus, x)]
    assert [float(compiled(x, *call)) for call in calls] == [6, 5, 7, 4]


def leaked(x):
    return formula.activation(lambda y: x + y)


MISUSE = {
    "lambda x: x if x > 0 else 0": "formula.where",
    "lambda x, a=1.0: x if a else 0": "at a parameter.*formula.where",
    "lambda x: x * (x in {0.0, 1.0})": r"Write \(x == 0.0\) \| \(x == 1.0\)",
    "lambda x: {0.0: 1.0}.get(x, x)": "a set or a dictionary",
    "lambda x: max(x, 0)": "formula.maximum",
    "lambda x: formula.where(0 < x < 1, x, 0)": "combine conditions with &",
    "lambda x: formula.where(x, x, 0)": "write a comparison",
    "lambda x: formula.where(x > 0 & x < 1, x, 0)": "write a comparison",
    "lambda x: torch.exp(x)": r"PyTorch's exp .*formula\.exp",
    "lambda x: F.silu(x)": r"PyTorch's silu .*formula\.exp",
    "lambda x: jnp.exp(x)": r"formula\.exp",
    "lambda x: jax.nn.relu(x)": r"formula\.exp",
    "lambda x: jnp.where(x > 0, x, 0)": r"formula\.where",
    "lambda x: np.exp(x)": r"formula\.exp",
    "lambda x: x - np.mean(x)": r"formula\.exp",
    "lambda x: math.exp(x)": r"formula\.exp",
    "lambda x: x.exp()": r"formula\.exp",
    "lambda x: x[0]": r"formula\.exp",
    "lambda x: formula.tan(x)": "formula has no function 'tan'",
    "lambda x: x * torch.ones(3)": "params=",
    "lambda x: torch.ones(3) * x": "params=",
    "lambda x: jnp.ones(3) * x": "params=",
    "lambda x: (x, x)": "must return one value, got tuple",
    "lambda x: None": "must return one value",
    "lambda x, *a: x": "named parameters",
    "lambda: 1": "must take x",
    "lambda x, a=torch.ones(1): x": "the default of a must be a Python number",
    "lambda x: USER_FORMULAS['snake'](x)": "alpha has no default",
    "leaked": "outside the formula that it belongs to",
    "'gelu'": "must be a function",
}


@pytest.mark.parametrize("source", MISUSE)
def test_misuse(source):
    with pytest.raises(TypeError, match=MISUSE[source]):
        formula.activation(eval(source))


def test_a_forgotten_decorator(host):
    x = host.array(normal(3))
    for function in (formula.exp, formula.sigmoid, lambda x: formula.where(x > 0, x, 0.0)):
        with pytest.raises(TypeError, match=r"only inside a @formula\.activation"):
            function(x)


def test_wrong_parameters(host):
    x = host.array(normal((2, 3)))
    with pytest.raises(TypeError, match="alpha has no default; pass params="):
        host.api.bias_act(x, None, USER_FORMULAS["snake"])
    with pytest.raises(TypeError, match="alpha_p has no default"):
        USER_FORMULAS["xielu"](x, alpha_n=x[0])
    with pytest.raises(TypeError, match="takes scale, shift, got size"):
        USER_FORMULAS["star"](x, size=1)
    many = formula.activation(lambda x, a, b, c, d, e, f, g, h, i: x)
    with pytest.raises(ValueError, match="at most 8 parameters may be arrays"):
        many(x, *[x[0]] * 9)


def test_an_endless_formula_is_refused_quickly():
    start = time.process_time()
    with pytest.raises(ValueError, match="more than 256 operations"):
        formula.activation(lambda x: sum(x * i for i in range(10**12)))
    assert time.process_time() - start < 1


def test_the_largest_formula_runs():
    def function(x, a):
        for _ in range(85):
            x = formula.where(a > 0, formula.sin(x), 0.0) * a
        return x

    x, a = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    exact = functools.reduce(lambda x, _: x.sin() * a, range(85), x)
    ours = formula.activation(function)(x, a)
    assert_close(torch.autograd.grad(ours, (x, a)), torch.autograd.grad(exact, (x, a)))


MODULES = "CELU ELU GELU Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish ReLU"
MODULES += " ReLU6 SELU Sigmoid SiLU Softplus Softsign Tanh"
FUNCTIONS = "celu elu gelu leaky_relu mish relu relu6 selu sigmoid silu softplus tanh"


def test_pytorchs_own_activations():
    known = [getattr(nn, name)() for name in MODULES.split()]
    names = f"{FUNCTIONS} hardsigmoid hardswish hardtanh logsigmoid softsign"
    known += [getattr(F, name) for name in names.split()] + [torch.relu, torch.tanh, torch.sigmoid]
    known += [nn.GELU("tanh"), nn.ELU(2.0), nn.Hardtanh(-2, 0.5), nn.Softplus(2, 30)]
    known += [nn.ReLU(inplace=True), torchact.nn.LeakyReLU(0.3)]
    known += [functools.partial(F.gelu, approximate="tanh"), functools.partial(F.celu, alpha=2)]
    known += [
        functools.partial(torchact.swish, beta=2),
        functools.partial(USER_FORMULAS["star"], scale=2),
    ]
    x = torch.linspace(-8, 8, 65)
    for function in known:
        assert_close(torchact.bias_act(x, None, function), function(x.clone()), 1e-6)


def test_jaxs_own_activations():
    names = f"{FUNCTIONS} swish hard_sigmoid hard_swish hard_tanh log_sigmoid soft_sign identity"
    known = [getattr(jax.nn, name) for name in names.split()]
    known += [functools.partial(jax.nn.gelu, approximate=False)]
    known += [functools.partial(jax.nn.leaky_relu, negative_slope=0.3)]
    x = jnp.linspace(-8, 8, 65)
    pairs = jax.jit(lambda x: [(jaxact.bias_act(x, None, f), f(x)) for f in known])(x)
    for pair in pairs:
        assert_close(*pair, 1e-6)
    assert resolve_spec(jax.nn.gelu) == resolve_spec("gelu_tanh")


def test_what_only_looks_like_a_known_activation_is_refused():
    class Mine(nn.SiLU):
        pass

    hooked = nn.SiLU()
    hooked.register_forward_hook(lambda *_: None)
    wrapper = functools.wraps(torchact.relu)(lambda x: x)
    learnt = functools.partial(torchact.elu, alpha=torch.ones(1))
    for function in (Mine(), hooked, wrapper, learnt, nn.SiLU, nn.Softplus(threshold=1)):
        with pytest.raises(TypeError, match=r"@formula\.activation"):
            torchact.bias_act(torch.ones(1), None, function)


def test_modules_call_a_known_activation_whose_settings_the_kernels_do_not_take():
    x = torch.linspace(-8, 8, 8)
    for stock in (nn.Hardtanh(0, math.inf), nn.LeakyReLU(torch.tensor(0.5))):
        assert_same_bits(torchact.nn.BiasActDropout(8, stock)(x), stock(x))


def test_an_activation_that_works_in_place_leaves_the_input_alone():
    x, act = -torch.ones(2), nn.Threshold(0.0, 5.0, inplace=True)
    assert torchact.nn.BiasActDropout(None, act)(x).tolist() == [5, 5]
    assert torchact.nn.Gated(act, "gate_first")(x).tolist() == [-5]
    assert x.tolist() == [-1, -1]


def test_every_name_of_transformers_without_a_parameter():
    from transformers.activations import ACT2FN

    x = torch.linspace(-12, 12, 97)
    for name in sorted(set(ACT2FN) - {"prelu", "xielu"}):
        assert_close(torchact.get_activation(name)(x), ACT2FN[name](x), 1e-6)
        assert callable(jaxact.get_activation(name))
