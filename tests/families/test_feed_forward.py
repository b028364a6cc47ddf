"""`moe.feed_forward`, against a float64 loop over the experts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchact
from tests.support import experts_reference, reference
from tests.support.frameworks import Jax, Torch, assert_close, assert_same_bits, normal

TOKENS, CHOICES, COUNT, WIDTH, HIDDEN = 11, 3, 6, 24, 40
EXPERTS = experts_reference.make_expert_indices(TOKENS, CHOICES, COUNT, "uneven")
SWIGLU = {"activation": "silu", "packed": "gate_first"}
GATE = normal((COUNT, WIDTH, HIDDEN))
SEPARATE = {"gate": GATE, "up": GATE, "packed": None}


def swiglu(z):
    return F.silu(z[:, :HIDDEN]) * z[:, HIDDEN:]


def clamped(z):
    return F.silu(z[:, ::2].clamp(max=0.7)) * (z[:, 1::2].clamp(-0.7, 0.7) + 1)


def arrays_for(dtype, wide=2 * HIDDEN, biased=False, tokens=TOKENS):
    shapes = {"x": (tokens, WIDTH), "up": (COUNT, WIDTH, wide), "down": (COUNT, HIDDEN, WIDTH)}
    shapes |= {"bias": (COUNT, wide), "out_bias": (COUNT, WIDTH)} if biased else {}
    arrays = {n: normal(s, dtype, seed, 0.4) for seed, (n, s) in enumerate(shapes.items())}
    return arrays | {"weights": normal((tokens, CHOICES), "float32", 9, 1)}


def layer(fw, experts=EXPERTS, **options):
    chosen = fw.array(experts)
    return lambda m, arrays: m.moe.feed_forward(experts=chosen, **arrays, **options)


def exact(between, arrays, dy, experts=EXPERTS, **more):
    wide = {name: array.astype("f8") for name, array in arrays.items()}
    loop = lambda _, arrays: experts_reference.feed_forward(experts, between, **arrays, **more)
    return Torch("cpu").vjp(loop, wide, dy=dy)


FORMS = {
    "swiglu": (SWIGLU, swiglu, 2, False),
    "gelu with biases": ({"activation": "gelu"}, F.gelu, 1, True),
    "clamped with biases": (
        {"activation": "silu", "packed": "interleaved", "limit": 0.7, "up_offset": 1.0},
        clamped,
        2,
        True,
    ),
}


@pytest.mark.parametrize(
    ("form", "dtype"),
    [("swiglu", "bfloat16"), ("gelu with biases", "float16"), ("clamped with biases", "float32")],
)
@pytest.mark.quick
@pytest.mark.versions(2)
def test_both_passes(fw, form, dtype):
    """The weights of the choices that route nowhere are NaN."""
    options, between, multiple, biased = FORMS[form]
    arrays, dy = arrays_for(dtype, multiple * HIDDEN, biased), normal((TOKENS, WIDTH), dtype, 8)
    expected = exact(between, arrays, dy)
    arrays["weights"][(EXPERTS < 0) | (EXPERTS >= COUNT)] = np.nan
    found = fw.vjp(layer(fw, **options), arrays, dy=dy)
    assert_close(found, expected, {"bfloat16": 2**-6, "float16": 2**-9, "float32": 1e-5}[dtype])
    assert all(found[1][name].dtype == array.dtype for name, array in arrays.items())


def split_gates(arrays):
    """Return the packed `arrays` with a separate "gate", and "gate_bias" if they have a bias."""
    separate = dict(arrays)
    for gate, up in (("gate", "up"), ("gate_bias", "bias")):
        if up in arrays:
            separate[gate], separate[up] = np.split(arrays[up], 2, -1)
    return separate


@pytest.mark.quick
@pytest.mark.versions
def test_a_separate_gate(fw):
    """The hidden width of 40 ends inside a tile, along the columns and along the sum."""
    arrays, dy = arrays_for("float32", biased=True), normal((TOKENS, WIDTH), seed=8)

    def call(m, arrays):
        bias = arrays["gate_bias"], arrays["bias"]
        others = {name: array for name, array in arrays.items() if name != "gate_bias"}
        return layer(fw, activation="silu")(m, others | {"bias": bias})

    y, gradients = exact(swiglu, arrays, dy)
    assert_close(fw.vjp(call, split_gates(arrays), dy=dy), (y, split_gates(gradients)))


@pytest.mark.parametrize("hidden", [8, 96])
def test_a_separate_gate_that_ends_in_half_a_tile(pt_kernels, hidden):
    """Both halves of z fill whole tiles together. The interpreter checks the bounds of stores."""
    shapes = {"x": (TOKENS, WIDTH), "up": (COUNT, WIDTH, 2 * hidden)}
    shapes["down"] = COUNT, hidden, WIDTH
    arrays = {n: normal(s, seed=seed, scale=0.4) for seed, (n, s) in enumerate(shapes.items())}
    arrays["weights"], dy = normal((TOKENS, CHOICES), seed=9), normal((TOKENS, WIDTH), seed=8)

    y, gradients = exact(lambda z: F.silu(z[:, :hidden]) * z[:, hidden:], arrays, dy)
    actual = pt_kernels.vjp(layer(pt_kernels, activation="silu"), split_gates(arrays), dy=dy)
    assert_close(actual, (y, split_gates(gradients)))


@pytest.mark.parametrize("transposed", ["gate up", "up"])
def test_only_a_transposed_gate_needs_a_gradient(pt_all, transposed):
    arrays, dy = arrays_for("float32", biased=True), normal((TOKENS, WIDTH), seed=8)
    arrays["bias"][:, :HIDDEN] = 0
    tensors = {name: pt_all.array(array) for name, array in split_gates(arrays).items()}
    tensors |= {name: tensors[name].mT.contiguous().mT for name in transposed.split()}
    gate, bias = tensors.pop("gate"), (None, tensors.pop("bias"))
    del tensors["gate_bias"]
    y = layer(pt_all, activation="silu", gate=gate.requires_grad_(), bias=bias)(torchact, tensors)
    y.backward(pt_all.array(dy))
    assert_close(gate.grad, split_gates(exact(swiglu, arrays, dy)[1])["gate"])


def test_a_separate_gate_saves_no_packed_matrices(host):
    arrays = arrays_for("float32", HIDDEN)
    arrays["gate"] = -arrays["up"]
    call = lambda m, *a: layer(host, activation="silu")(m, dict(zip(arrays, a, strict=True)))
    stacks = [shape for shape in host.get_saved_shapes(call, *arrays.values()) if len(shape) == 3]
    assert sorted(stacks) == sorted(arrays[name].shape for name in ("gate", "up", "down"))


@pytest.mark.parametrize("shared", [(), (0,), (-1,)], ids=str)
@pytest.mark.sampled(jax=3, cuda=3)
def test_each_choice_has_its_own_mask(fw, shared):
    arrays, dy = arrays_for("float32"), normal((TOKENS, WIDTH), seed=8)
    factor = torch.tensor(reference.mask((TOKENS, CHOICES, HIDDEN), 0.5, 7, shared) * 2.0)
    found = fw.vjp(layer(fw, **SWIGLU, p=0.5, key=7, broadcast_dims=shared), arrays, dy=dy)
    assert_close(found, exact(swiglu, arrays, dy, factor=factor))


def test_a_learnt_parameter(pt_all):
    arrays, dy = arrays_for("float32", HIDDEN), normal((TOKENS, WIDTH), seed=8)
    slope, chosen = normal(HIDDEN, seed=5), pt_all.array(EXPERTS)

    def ours(m, arrays, slope):
        params = {"negative_slope": slope}
        return m.moe.feed_forward(experts=chosen, **arrays, activation="leaky_relu", params=params)

    def loop(_, arrays, slope):
        return experts_reference.feed_forward(EXPERTS, lambda z: F.prelu(z, slope), **arrays)

    expected = Torch("cpu").vjp(loop, arrays, slope, dy=dy)
    assert_close(pt_all.vjp(ours, arrays, slope, dy=dy), expected)


def test_a_capacity_cuts_the_last_choices_in_row_order(fw):
    arrays, dy = arrays_for("float32", biased=True), normal((TOKENS, WIDTH), seed=8)
    places = experts_reference.route(EXPERTS, COUNT)[3]
    fitting = np.where(places < 13, EXPERTS, -1)
    assert ((fitting != EXPERTS) & (EXPERTS >= 0) & (EXPERTS < COUNT)).any()
    found = fw.vjp(layer(fw, **SWIGLU, capacity=13), arrays, dy=dy)
    assert_close(found, exact(swiglu, arrays, dy, fitting))


def test_a_token_does_not_depend_on_the_rest_of_the_batch(twins):
    tokens = 3000 if twins[1].device == "cuda" else 90
    arrays = arrays_for("bfloat16", tokens=tokens)
    experts = experts_reference.make_expert_indices(tokens, CHOICES, COUNT, "uneven")
    whole = [fw.vjp(layer(fw, experts, **SWIGLU), arrays) for fw in twins]
    assert_same_bits(*whole)
    few = arrays | {name: arrays[name][-5:] for name in ("x", "weights")}
    for fw, (y, gradients) in zip(twins, whole, strict=True):
        own, own_gradients = fw.vjp(layer(fw, experts[-5:], **SWIGLU), few)
        assert_same_bits((own, own_gradients["x"]), (y[-5:], gradients["x"][-5:]))


def test_it_keeps_only_the_first_product_for_each_row(host):
    arrays = arrays_for("bfloat16", biased=True)
    call = lambda m, *given: layer(host, **SWIGLU)(m, dict(zip(arrays, given, strict=True)))
    rows = [
        shape for shape in host.get_saved_shapes(call, *arrays.values()) if shape[0] == EXPERTS.size
    ]
    assert rows == [(EXPERTS.size,), (EXPERTS.size, 2 * HIDDEN)]


def test_float16_overflows_only_where_the_plain_layer_does(fw):
    """The activation is 9216 and its weight 9.6. Then d_y · down is 2¹⁷ before a weight of 2⁻⁶."""
    half = lambda value, *shape: np.full(shape, value, "f2")
    for up, down, weight, d_y in ((96, 2**-10, 9.6, 2**-6), (2**-6, 128, 2**-6, 1024)):
        arrays = {"x": half(1, 1, 1), "up": half(up, 1, 1, 2), "down": half(down, 1, 1, 1)}
        arrays["weights"], experts = np.full((1, 1), weight, "f4"), np.zeros((1, 1), "i4")
        options = {"activation": None, "packed": "gate_first"}
        found = fw.vjp(layer(fw, experts, **options), arrays, dy=half(d_y, 1, 1))
        expected = exact(lambda z: z[:, :1] * z[:, 1:], arrays, half(d_y, 1, 1), experts)
        assert_close(found, expected, 2**-9)


def test_one_token_and_no_choices(host):
    arrays = arrays_for("float32")
    whole = host.run(layer(host, **SWIGLU), arrays)
    one = arrays | {name: arrays[name][3] for name in ("x", "weights")}
    assert_close(host.run(layer(host, EXPERTS[3], **SWIGLU), one), whole[3])
    none = arrays | {"weights": arrays["weights"][:, :0]}
    y, gradients = host.vjp(layer(host, EXPERTS[:, :0], **SWIGLU), none)
    assert not any(array.any() for array in (y, *gradients.values()))


def test_fx_records_the_public_functions():
    def both(x, experts, weights, up, down):
        y = torchact.moe.feed_forward(x, experts, weights, up, down, **SWIGLU)
        return torchact.moe.matmul(
            y, up, torchact.moe.route(experts, COUNT, capacity=9).group_sizes
        )

    arrays = {n: torch.tensor(a) for n, a in (arrays_for("float32") | {"experts": EXPERTS}).items()}
    assert_same_bits(torch.fx.symbolic_trace(both)(**arrays), both(**arrays))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"packed": None}, ValueError, r"needs \(6, 24, 40\). If it holds gates too"),
        ({"packed": "stacked"}, ValueError, "pass packed='gate_first'"),
        ({"up": normal((6, 24, 40))}, ValueError, r"needs \(6, 24, 80\), with the gates"),
        ({"down": normal((6, 24, 40))}, ValueError, r"down has shape .* needs \(E, N, 24\)"),
        ({"gate": GATE}, ValueError, "packed='gate_first' .* but gate was given too"),
        ({**SEPARATE, "gate": GATE[:, :9]}, ValueError, r"gate has shape \(6, 9, 40\); .* of up"),
        (
            {**SEPARATE, "bias": GATE[:, 0]},
            TypeError,
            r"bias must be a pair \(gate_bias, up_bias\)",
        ),
        ({"bias": (None, None)}, TypeError, "bias is a tuple, .* but gate was not given"),
        ({"experts": EXPERTS[:5]}, ValueError, r"experts has shape .* needs \(11, K\)"),
        ({"experts": normal((11, 3))}, TypeError, "experts has dtype float32"),
        ({"weights": normal((11, 2))}, ValueError, r"weights has shape \(11, 2\)"),
        ({"weights": None}, TypeError, "weights must be a .*, got NoneType"),
        ({"bias": normal(80)}, ValueError, r"bias has shape \(80,\); it must be \(6, 80\)"),
        ({"out_bias": normal((6, 80))}, ValueError, r"out_bias has shape .* \(6, 24\)"),
        ({"capacity": 0}, ValueError, "capacity must be at least 1"),
        ({"capacity": 1.25}, TypeError, "capacity must be a Python integer, got float"),
        ({"p": 0.5, "key": 1, "broadcast_dims": (2,)}, ValueError, "broadcast_dims has axis 2"),
    ],
)
def test_errors(host, change, error, message):
    given = arrays_for("float32") | {"experts": EXPERTS} | SWIGLU | change
    given = {n: host.array(v) if isinstance(v, np.ndarray) else v for n, v in given.items()}
    with pytest.raises(error, match=message):
        host.api.moe.feed_forward(**given)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_whole_tiles(dtype):
    experts = experts_reference.make_expert_indices(900, 2, 5, "uneven")
    shapes = {"x": (900, 512), "up": (5, 512, 768), "down": (5, 384, 512), "out_bias": (5, 512)}
    arrays = {n: normal(s, dtype, seed, 0.1) for seed, (n, s) in enumerate(shapes.items())}
    arrays["weights"], dy = normal((900, 2), dtype, 8), normal((900, 512), dtype, 9)
    jx, pt = (
        fw.vjp(layer(fw, experts, **SWIGLU), arrays, dy=dy) for fw in (Jax("cuda"), Torch("cuda"))
    )
    assert_same_bits(jx, pt)
    separate = split_gates(arrays)

    def run_separate(fw):
        y, gradients = fw.vjp(layer(fw, experts, activation="silu"), separate, dy=dy)
        gradients["up"] = np.concatenate([gradients.pop("gate"), gradients["up"]], -1)
        return y, gradients

    assert_same_bits(run_separate(Torch("cuda")), pt)
    assert_same_bits(run_separate(Jax("cuda")), pt)
    assert_close(pt, exact(lambda z: F.silu(z[:, :384]) * z[:, 384:], arrays, dy, experts), 2**-6)
