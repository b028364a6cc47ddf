"""Names, signatures and errors, which are the same in both packages."""

import enum
import inspect
import pickle

import numpy as np
import pytest

import jaxact
import torchact
from tests.support import reference
from tests.support.frameworks import assert_close, normal

DROP = "training=True, *, key=None, broadcast_dims=()"
GATED = (
    "packed=None, bias=None, limit=None, limit_after=False, up_offset=0.0, p=0.0, training=True, "
    "key=None, broadcast_dims=()"
)
ROWS = "row_scale=None, group_sizes=None"
NORM = "eps=<required>, weight_offset=0.0, dtype=None"
ADD_NORM = (
    "eps=<required>, x_bias=None, p=0.0, training=True, key=None, broadcast_dims=(), "
    "weight_offset=0.0, dtype=None"
)
# Released programs rely on these.
LOSS = (
    "reduction='mean', ignore_index=-100, token_weights=None, label_smoothing=0.0, z_loss=0.0, "
    "scale=1.0, softcap=None"
)
SIGNATURES = {
    **dict.fromkeys([*reference.ACTIVATIONS, "backend"], "x"),
    **dict.fromkeys(reference.TRACED, "x"),
    **dict.fromkeys(["elu", "celu", "snake"], "x, alpha=1.0"),
    "softplus": "x, beta=1.0",
    "hardtanh": "x, min_val=-1.0, max_val=1.0",
    "star_relu": "x, scale=0.8944, shift=-0.4472",
    "xielu": "x, alpha_p=0.8, alpha_n=0.8, beta=0.5, eps=0.0",
    "leaky_relu": "x, negative_slope=0.01",
    "smelu": "x, beta=2.0",
    "swish": "x, beta=1.0",
    "gelu": "x, approximate=False",
    "bias_act_dropout": f"x, bias=None, activation=None, p=0.0, {DROP}, residual=None, "
    f"params=None, {ROWS}",
    "bias_act": "x, bias, activation, *, params=None",
    "bias_gelu": "x, bias, approximate=False",
    "dropout": f"x, p=0.5, {DROP}",
    "bias_dropout": f"x, bias, p=0.5, {DROP}",
    "bias_dropout_add": f"x, bias, residual, p=0.5, {DROP}",
    "dropout_mask": "shape, p, key",
    "fold_in": "key, n",
    "gated": f"gate, up=None, *, activation, {GATED}, params=None, {ROWS}",
    **dict.fromkeys(["glu", "reglu", "bilinear"], f"gate, up=None, *, {GATED}, {ROWS}"),
    "geglu": f"gate, up=None, *, approximate=False, {GATED}, {ROWS}",
    "swiglu": f"gate, up=None, *, beta=1.0, {GATED}, {ROWS}",
    "act_linear": f"x, weight, up=None, *, activation, out_bias=None, {GATED}, params=None",
    "fp8_linear": "x, weight, bias=None",
    "lora_linear": "x, weight, lora_a, lora_b, bias=None, *, scale=1.0, p=0.0, training=True, "
    "key=None",
    "rms_norm": f"x, weight=None, *, {NORM}",
    "layer_norm": f"x, weight=None, bias=None, *, {NORM}",
    "add_rms_norm": f"x, residual, weight=None, *, {ADD_NORM}",
    "add_layer_norm": f"x, residual, weight=None, bias=None, *, {ADD_NORM}",
    "rope": "x, cos, sin, *, pairs=<required>, rotary_dim=None",
    "rms_norm_rope": "x, weight, cos, sin, *, eps=<required>, pairs=<required>, weight_offset=0.0, "
    "rotary_dim=None",
    "cross_entropy": f"logits, labels, *, {LOSS}",
    "linear_cross_entropy": f"x, weight, labels, bias=None, *, {LOSS}",
    "linear_log_probs": "x, weight, labels, bias=None, *, ignore_index=-100, scale=1.0, "
    "softcap=None, temperature=1.0, entropy=False",
    "LogProbs": "log_probs, logsumexp, entropy, argmax",
    "get_activation": "name, packed=None",
    "is_gated": "name",
    "portable": "",
    "Activation": "name, **parameters",
}


@pytest.mark.parametrize("package", [jaxact, torchact])
def test_signatures(package):
    def spelled(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]

    dot = "lhs, rhs, dimension_numbers, precision=None, preferred_element_type=None"
    extra = {
        jaxact: {"fp8_dot_general": f"{dot}, *, out_sharding=None"},
        torchact: {"dropout_mask": "shape, p, key, device=None"},
    }[package]
    assert {name: spelled(getattr(package, name)) for name in package.__all__} == SIGNATURES | extra


class Choice(enum.Enum):
    SQUARED = "squared_relu"


def test_names(host):
    m = host.api
    tanh_forms = ["gelu_new", "gelu_fast", "gelu_approx", "gelu_accurate", "gelu_pytorch_tanh"]
    aliases = dict.fromkeys([*tanh_forms, " GELU-Tanh "], m.gelu_tanh)
    aliases |= {"gelu_python": m.gelu, "relu2": m.squared_relu, Choice.SQUARED: m.squared_relu}
    for name, function in (aliases | {n: getattr(m, n) for n in reference.ACTIVATIONS}).items():
        assert m.get_activation(name, packed="gate_last") is function
        assert not m.is_gated(name)
    x = host.array(normal(4))
    assert m.get_activation("linear")(x) is m.get_activation("identity")(x) is x
    assert m.bias_act(x, None, m.get_activation("linear")) is x


@pytest.mark.parametrize("name", ["geglu", "reglu", "bilinear", "swiglu", "glu"])
def test_gated_names(host, name):
    m, x = host.api, host.array(normal((2, 6)))
    assert m.is_gated(name.upper())
    packed = pickle.loads(pickle.dumps(m.get_activation(name, packed="gate_last")))
    assert_close(packed(x), m.get_activation(name)(x[:, 3:], x[:, :3]))


def test_activation_objects(host):
    Activation = host.api.Activation
    leaky = Activation("Leaky-ReLU", negative_slope=0.2)
    assert {leaky: 1}[Activation("leaky_relu", negative_slope=0.2)] == 1
    assert leaky != Activation("leaky_relu")
    assert Activation("gelu", approximate="tanh") == Activation("gelu_new")
    assert eval(repr(leaky)) == pickle.loads(pickle.dumps(leaky)) == leaky
    assert_close(
        host.run(lambda m, x: m.bias_act(x, None, leaky), np.float32([-5])), np.float32([-1])
    )


ERRORS = {
    "m.gelu([1.0])": (TypeError, "x must be a .*got list"),
    "m.gelu(a(3, dtype='i4'))": (TypeError, "x has dtype int32"),
    "m.gelu(a(3, dtype='c8'))": (TypeError, "x has dtype complex64"),
    "m.gelu(x, 'fast')": (ValueError, "approximate must be .*'fast'"),
    "m.gelu(x, 1)": (ValueError, "approximate"),
    "m.swish(x, '1')": (TypeError, "beta must be a Python number or an array, got str"),
    "m.swish(x, 3e38)": (ValueError, "beta must be at most"),
    "m.smelu(x, 1e-39)": (ValueError, "beta must be positive"),
    "m.celu(x, 0)": (ValueError, "alpha must be from"),
    "m.hardtanh(x, 1, 0)": (ValueError, "min_val is 1.0"),
    "m.elu(x, a(4))": (ValueError, r"alpha has shape \(4,\).*needs \(\), \(1,\) or \(6,\)"),
    "m.elu(x, a(1, 1))": (ValueError, r"alpha has shape \(1, 1\)"),
    "m.elu(x, a(6, dtype='i4'))": (TypeError, "alpha has dtype int32"),
    "m.elu(x, None)": (TypeError, "alpha must be a Python number or an array"),
    "m.bias_act(x, None, 'elu', params={'beta': 1})": (TypeError, "elu takes alpha, got beta"),
    "m.bias_act(x, None, None, params={'beta': 1})": (TypeError, "takes no parameter"),
    "m.bias_act(x, None, 'elu', params=[1])": (TypeError, "params must be a dictionary"),
    "m.gated(x, activation='elu', packed='gate_last', params={'alpha': a(6)})": (
        ValueError,
        r"alpha has shape \(6,\).*or \(3,\)",
    ),
    "m.swish(x, float('nan'))": (ValueError, "beta must be finite"),
    "m.smelu(x, 0)": (ValueError, "beta must be positive"),
    "m.leaky_relu(x, True)": (TypeError, "negative_slope"),
    "m.bias_gelu(x, a(4))": (ValueError, r"bias has shape \(4,\).*needs \(6,\)"),
    "m.bias_gelu(x, a(1, 6))": (ValueError, r"bias has shape \(1, 6\)"),
    "m.bias_gelu(a(6), x)": (ValueError, "Megatron"),
    "m.bias_gelu(x, a(6, dtype='i4'))": (TypeError, "bias has dtype int32"),
    "m.bias_dropout_add(x, None, a(6), 0.0)": (ValueError, r"residual has shape \(6,\).*\(4, 6\)"),
    "m.bias_act(x, None, 'gleu')": (ValueError, "did you mean .*gelu"),
    "m.bias_act(x, None, 'swiglu')": (ValueError, "is gated"),
    "m.bias_act(x, None, abs)": (TypeError, "activation must be"),
    "m.get_activation('zzz')": (ValueError, "known: .*mish"),
    "m.get_activation(None)": (TypeError, "must be a string"),
    "m.get_activation('glu', packed='halves')": (ValueError, "packed is 'halves'"),
    "m.Activation('relu', beta=1)": (TypeError, "relu takes no parameter, got beta"),
    "m.Activation('swish', alpha=1)": (TypeError, "swish takes beta, got alpha"),
    "m.dropout(x, 1.5, key=0)": (ValueError, "p must be between 0 and 1, got 1.5"),
    "m.dropout(x, -0.1, False)": (ValueError, "p must be between"),
    "m.dropout(x, float('nan'), key=0)": (ValueError, "p must be"),
    "m.dropout(x, a(), key=0)": (TypeError, "p must be a Python number"),
    "m.dropout(x, 0.5, a(dtype=bool), key=0)": (TypeError, "training must be True or False"),
    "m.dropout(x, 0.5, 42)": (TypeError, "training must be True or False"),
    "m.dropout(x, key=-1)": (ValueError, "key is -1"),
    "m.dropout(x, key=2**64)": (ValueError, "key is 18446744073709551616"),
    "m.dropout(x, key=True)": (TypeError, "key is True"),
    "m.dropout(x, key='seed')": (TypeError, "key is 'seed'"),
    "m.dropout(x, key=[1, 2**32])": (ValueError, "32-bit words"),
    "m.dropout(x, key=a(2))": (TypeError, "key has dtype .*float32"),
    "m.dropout(x, key=a(2, dtype='i2'))": (TypeError, "key has dtype .*int16"),
    "m.dropout(x, key=a(3, dtype='i4'))": (ValueError, r"key has shape \(3,\)"),
    "m.dropout(x, key=0, broadcast_dims=(2,))": (ValueError, "broadcast_dims has axis 2"),
    "m.dropout(x, key=0, broadcast_dims=1)": (TypeError, "broadcast_dims must be a tuple"),
    "m.dropout_mask((2, -1), 0.5, 0)": (ValueError, "shape must have no negative"),
    "m.dropout_mask((2.0,), 0.5, 0)": (TypeError, "shape must be a tuple of integers"),
    "m.fold_in(0, -1)": (ValueError, "n is -1"),
    "m.fold_in(0, 0.5)": (TypeError, "n is 0.5"),
    "m.fold_in(0, a(2, dtype='i4'))": (TypeError, "it must be one integer"),
    "m.fold_in(None, 1)": (TypeError, "key is None"),
    "m.swiglu(x)": (ValueError, "gate_first.*gate_last.*interleaved.*stacked"),
    "m.swiglu(x, x, packed='gate_last')": (ValueError, "up was given too"),
    "m.swiglu(a(4, 5), packed='gate_last')": (ValueError, "needs an even last axis"),
    "m.swiglu(x, packed='stacked')": (ValueError, r"needs \(..., 2, N\)"),
    "m.swiglu(x, a(4, 5))": (ValueError, r"up has shape \(4, 5\)"),
    "m.swiglu(x, x, bias=a(6))": (TypeError, "bias must be a pair"),
    "m.swiglu(x, packed='gate_last', bias=(a(3), a(3)))": (TypeError, "bias must be one array"),
    "m.swiglu(x, packed='gate_last', bias=a(3))": (ValueError, r"needs \(6,\)"),
    "m.swiglu(x, x, limit=-1)": (ValueError, "limit must be positive"),
    "m.swiglu(x, x, limit=a())": (TypeError, "limit must be a Python number"),
    "m.act_linear(x, a(5, 5), activation='relu')": (ValueError, r"weight has shape \(5, 5\)"),
    "m.act_linear(x, a(6, 6, dtype='i4'), activation='relu')": (
        TypeError,
        "weight has dtype int32",
    ),
    "m.act_linear(x, a(6, 6), activation='relu', out_bias=a(5))": (
        ValueError,
        "out_bias has shape",
    ),
    "m.act_linear(x, a(6, 6), activation='relu', limit=1)": (ValueError, "need gating"),
}


@pytest.mark.parametrize("call", ERRORS)
def test_errors(host, call):
    def array(*shape, dtype="f4"):
        return host.array(np.ones(shape, dtype))

    kind, message = ERRORS[call]
    with pytest.raises(kind, match=message):
        eval(call, {"m": host.api, "a": array, "x": array(4, 6)})
