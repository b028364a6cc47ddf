"""`linear_cross_entropy` and `linear_log_probs` against float64, in one chunk and in several."""

import math
import re

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import jaxact
import torchact
from tests.families.test_cross_entropy import EVERYTHING, labels_for
from tests.support import frameworks, loss_reference
from tests.support.chunks import limit_chunk_bytes
from tests.support.frameworks import assert_close, normal
from tests.support.labels import disable_label_check


def head(fw, function, labels, **options):
    """`function` of the package, for a weight of shape (V, D)."""
    labels = fw.array(np.asarray(labels, np.int32))

    def call(api, arrays):
        weight = arrays["weight"].T if api is jaxact else arrays["weight"]
        found = getattr(api, function)(**{**arrays, "weight": weight}, labels=labels, **options)
        return tuple(found[:3]) if isinstance(found, tuple) else found

    return call


def exact(function, labels, **options):
    def call(arrays):
        logits = F.linear(arrays["x"], arrays["weight"], arrays.get("bias"))
        keywords = {n: a for n, a in arrays.items() if n in ("token_weights", "temperature")}
        return function(logits, torch.tensor(labels).long(), **keywords, **options)

    return call


def arrays_for(tokens, width, classes, dtype="float32", biased=False):
    arrays = {"x": normal((*tokens, width), dtype, 0, 1)}
    arrays["weight"] = normal((classes, width), dtype, 1, width**-0.5)
    return arrays | ({"bias": normal(classes, dtype, 2, 1)} if biased else {})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("classes", "dtype", "chunk", "extras", "options"),
    [
        (24, "float32", 99, False, {}),
        (21, "float32", 4, True, EVERYTHING),
        (21, "float32", 4, True, {"reduction": "none", "label_smoothing": 0.1}),
        (24, "bfloat16", 5, False, {"reduction": "sum", "ignore_index": 0}),
        (24, "float16", 5, True, {"scale": 30.0, "softcap": 5.0}),
    ],
    ids=str,
)
@pytest.mark.costly(2)
def test_the_loss_against_float64(fw, classes, dtype, chunk, extras, options):
    arrays = arrays_for((2, 7), 16, classes, dtype, extras)
    arrays |= {"token_weights": 100 * abs(normal((2, 7), seed=4))} if extras else {}
    labels = labels_for((2, 7), classes, options.get("ignore_index", -100))
    dy = normal((2, 7) if options.get("reduction") == "none" else (), seed=3)
    with limit_chunk_bytes(chunk * classes * arrays["x"].itemsize):
        found = fw.vjp(head(fw, "linear_cross_entropy", labels, **options), arrays, dy=dy)
    expected = loss_reference.vjp(exact(loss_reference.loss, labels, **options), arrays, dy)
    assert found[0].dtype == np.float32
    assert all(found[1][name].dtype == array.dtype for name, array in arrays.items())
    assert_close(found, expected, 1e-5 if dtype == "float32" else 2**-6)


@pytest.mark.quick
@pytest.mark.parametrize(
    "options", [{}, {"scale": 2.0, "softcap": 3.0, "temperature": 0.7}], ids=str
)
def test_log_probs_against_float64(fw, options):
    arrays, labels = arrays_for((2, 7), 16, 21, biased=True), labels_for((2, 7), 21)
    dy = tuple(normal((2, 7), seed=seed) for seed in range(3))
    with limit_chunk_bytes(5 * 64 * 4):
        found = fw.vjp(head(fw, "linear_log_probs", labels, entropy=True, **options), arrays, dy=dy)
    assert_close(
        found, loss_reference.vjp(exact(loss_reference.log_probs, labels, **options), arrays, dy)
    )


@pytest.mark.quick
def test_several_labels_and_an_array_temperature_against_float64(fw):
    """Rows of logits span three tiles. Labels repeat, and lie at the tiles' edges."""
    arrays = arrays_for((5,), 8, 4099, biased=True) | {"temperature": np.array(0.7, "f4")}
    labels = [[0, 4098, 0], [2047, 2048, 5], [-100] * 3, [-100, 4096, -100], [9, 9, 9]]
    dy = normal((5, 3)), normal(5, seed=1), normal(5, seed=2)
    function = head(fw, "linear_log_probs", labels, entropy=True, softcap=3.0)
    with limit_chunk_bytes(2 * 4160 * 4):
        actual = fw.vjp(function, arrays, dy=dy)
    reference = exact(loss_reference.log_probs, labels, softcap=3.0)
    assert_close(actual, loss_reference.vjp(reference, arrays, dy))


def test_an_array_temperature_that_is_not_positive_gives_nan(host):
    arrays = arrays_for((2,), 8, 8) | {"temperature": np.array(-1.0, "f4")}
    log_probs = host.run(head(host, "linear_log_probs", [1, -100]), arrays)[0]
    np.testing.assert_array_equal(log_probs, [np.nan, 0])


def test_boolean_token_weights_count_as_0_and_1(host):
    arrays, mask = arrays_for((3,), 8, 8), np.array([True, False, True])
    loss = head(host, "linear_cross_entropy", [1, 2, 3], token_weights=host.array(mask))
    expected = loss_reference.vjp(exact(loss_reference.loss, [1, -100, 3]), arrays, 1.0)
    assert_close(host.vjp(loss, arrays), expected)


@pytest.mark.parametrize("token_count", [9, 1000])
def test_the_jax_program_has_two_chunks_of_matmuls_at_any_length(token_count):
    step = jax.jit(jax.grad(jaxact.linear_cross_entropy, (0, 1)))
    with limit_chunk_bytes(3 * 24 * 4):
        program = step.lower(normal((token_count, 8)), normal((8, 24)), np.zeros(token_count, "i4"))
    assert program.as_text().count("stablehlo.dot_general") == 6


def log_probs_of(fw, logits, labels, **options):
    """By way of the bias, which passes them on as they are."""
    logits = np.asarray(logits, np.float32)
    arrays = np.ones((len(labels), 1), "f4"), np.zeros((len(logits), 1), "f4"), logits

    def call(api, x, weight, bias):
        weight = weight.T if api is jaxact else weight
        return api.linear_log_probs(x, weight, fw.array(np.int32(labels)), bias, **options)

    return call, *arrays


def test_a_masked_class_leaves_the_entropy_alone(fw):
    call, *arrays = log_probs_of(fw, [0, 0, -np.inf], [0], entropy=True)
    entropy, *_, gradient = fw.vjp(lambda *a: call(*a).entropy, *arrays)
    assert entropy == pytest.approx(0.693147, abs=1e-6)
    assert abs(gradient).max() < 1e-7
    assert gradient[2] == 0


@disable_label_check()
def test_the_fields_of_log_probs(fw):
    logits = np.zeros(4200)
    logits[[2100, 60, 4199]] = 1
    found = fw.run(*log_probs_of(fw, logits, [60, -100, 4200]))
    total = math.log(4197 + 3 * math.e)
    np.testing.assert_allclose(found.log_probs, [1 - total, 0, np.nan], 1e-6)
    np.testing.assert_allclose(found.logsumexp, [total, 0, total], 1e-6)
    np.testing.assert_array_equal(found.argmax, np.int32([60, 0, 60]), strict=True)
    assert found.entropy is None


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("labels", [[-100] * 3, [-100, 1, -100]], ids=["all", "some"])
def test_ignored_tokens_reach_no_gradient(fw, reduction, labels):
    arrays = arrays_for((3,), 8, 8, "bfloat16", biased=True)
    call = head(fw, "linear_cross_entropy", labels, reduction=reduction)
    y, gradients = expected = fw.vjp(call, arrays)
    assert y.any() == gradients["weight"].any() == gradients["bias"].any() == (1 in labels)
    assert not gradients["x"][[0, 2]].any()
    arrays["x"][[0, 2]] = np.nan
    assert_close(fw.vjp(call, arrays), expected, 0)


def _error(found, expected):
    return np.linalg.norm(found.astype("f8") - expected) / np.linalg.norm(expected)


def test_many_chunks_are_as_accurate_as_one(pt):
    arrays, labels = arrays_for((512,), 32, 64, "bfloat16"), np.arange(512) % 64
    _, expected = loss_reference.vjp(exact(loss_reference.loss, labels), arrays, 1.0)
    errors = []
    for chunks in (1, 64):
        with limit_chunk_bytes(512 // chunks * 64 * 2):
            _, found = pt.vjp(head(pt, "linear_cross_entropy", labels), arrays)
        errors.append(_error(found["weight"], expected["weight"]))
    assert errors[1] < 1.02 * errors[0] < 2**-8


@pytest.mark.parametrize("package", ["jax", "torch"])
def test_small_float16_gradients_survive_until_the_loss_scale(pt, package):
    """Of the classes that no label names, half have a probability of about 1e-8."""
    fw, labels = frameworks.create_framework(package, pt.device), np.arange(4096) % 8
    arrays = arrays_for((4096,), 16, 64, "float16", biased=True)
    arrays["bias"][32:] -= 12
    _, expected = loss_reference.vjp(exact(loss_reference.loss, labels), arrays, 2.0**14)
    _, found = fw.vjp(head(fw, "linear_cross_entropy", labels), arrays, dy=2.0**14)

    def stock(api, arrays):
        logits = F.linear(arrays["x"], arrays["weight"], arrays["bias"]).float()
        return F.cross_entropy(logits, torch.tensor(labels, device=pt.device))

    _, theirs = pt.vjp(stock, arrays, dy=2.0**14)
    for rows in (slice(8), slice(8, 32), slice(32, 64)):
        ours, stocks = (
            _error(d["weight"][rows], expected["weight"][rows]) for d in (found, theirs)
        )
        assert ours < 1.1 * stocks


@pytest.mark.parametrize(
    ("options", "token_weight"),
    [
        ({"z_loss": 0.5}, 1.0),
        ({"z_loss": 0.01, "scale": 50.0, "reduction": "sum"}, 1.0),
        ({"label_smoothing": 1.0, "scale": 100.0}, 1e30),
        ({"scale": 1e-2, "softcap": 30.0}, 1e-10),
    ],
    ids=str,
)
def test_the_internal_float16_scale_does_not_overflow(fw, options, token_weight):
    """The first logit is 20, and the label is another class."""
    arrays = {"x": np.ones((2, 1), "f2"), "weight": np.array([[20], [0], [1]], "f2")}
    weights = np.float32([token_weight, token_weight / 2])
    loss = head(fw, "linear_cross_entropy", [1, 2], token_weights=fw.array(weights), **options)
    reference = exact(loss_reference.loss, [1, 2], token_weights=torch.tensor(weights), **options)
    assert_close(fw.vjp(loss, arrays), loss_reference.vjp(reference, arrays, 1.0), 2**-8)


@pytest.mark.parametrize(
    ("reduction", "wanted", "products"),
    [("mean", "x weight", 3), ("none", "x weight", 4), ("sum", "x", 2), ("mean", "", 1)],
)
def test_the_number_of_products(reduction, wanted, products):
    """In PyTorch, they take only the 5 tokens that count."""
    arrays, labels = arrays_for((7,), 16, 24), labels_for((7,), 24)
    tensors = {n: torch.tensor(a, requires_grad=n in wanted.split()) for n, a in arrays.items()}
    with profile(activities=[ProfilerActivity.CPU], with_flops=True) as trace:
        loss = torchact.linear_cross_entropy(
            **tensors, labels=torch.tensor(labels), reduction=reduction
        )
        if wanted:
            loss.sum().backward()
    flops = [event.flops for event in trace.events() if event.name.endswith("mm")]
    assert flops == [2 * 5 * 16 * 24] * products

    def step(varied):
        x, weight = (arrays | varied).values()
        return jaxact.linear_cross_entropy(x, weight.T, labels, reduction=reduction).sum()

    program = jax.jit(jax.value_and_grad(step)).lower({n: arrays[n] for n in wanted.split()})
    assert len(re.findall(r"stablehlo.dot_general", program.as_text())) == products


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_pytorch_holds_one_chunk_of_logits(reduction, portable):
    from benchmarks.cpu import peak_bytes

    x, weight = torch.randn(4096, 8, requires_grad=True), torch.randn(2048, 8, requires_grad=True)
    labels = torch.arange(4096) % 2048

    def step():
        torchact.linear_cross_entropy(x, weight, labels, reduction=reduction).sum().backward()

    with limit_chunk_bytes(2**21), torchact.portable() if portable else torch.enable_grad():
        assert peak_bytes(step) < 4096 * 2048 * 4 / 3


def test_autocast_casts_as_linear_does(pt):
    x, weight, labels = pt.randn(6, 16), pt.randn(24, 16, seed=1), torch.arange(6, device=pt.device)
    with torch.autocast(pt.device, torch.bfloat16):
        losses = (
            torchact.linear_cross_entropy(x, weight, labels),
            F.cross_entropy(F.linear(x, weight).float(), labels),
        )
    found, expected = ((loss, torch.autograd.grad(loss, (x, weight))) for loss in losses)
    assert_close(found[0], expected[0], 1e-6)
    assert_close(found, expected, 2**-7)
    with pytest.raises(TypeError, match="weight has dtype bfloat16; x has float32"):
        torchact.linear_cross_entropy(x, weight.bfloat16(), labels)


def test_one_token(host):
    arrays = arrays_for((), 8, 5)
    found = host.vjp(head(host, "linear_cross_entropy", 3), arrays)
    assert_close(found, loss_reference.vjp(exact(loss_reference.loss, 3), arrays, 1.0))
    assert_close(host.run(head(host, "linear_log_probs", 3), arrays)[0], -found[0])


ERRORS = {
    "linear_cross_entropy(x, w.T, t)": (ValueError, "weight has shape .* looks transposed"),
    "linear_cross_entropy(x, w[0], t)": (ValueError, "weight has shape"),
    "linear_cross_entropy(x, w, t, x[0])": (ValueError, r"bias has shape \(3,\); .* needs \(5,\)"),
    "linear_cross_entropy(x, w, t[1:])": (ValueError, r"labels has shape \(3,\); x of shape"),
    "linear_cross_entropy(x, None, t)": (TypeError, "weight must be a"),
    "linear_cross_entropy(t, w, t)": (TypeError, "x has dtype int32"),
    "linear_log_probs(x, w, t, temperature=0)": (ValueError, "temperature must be positive"),
    "linear_log_probs(x, w, t, temperature=x[0])": (ValueError, r"temperature has shape \(3,\)"),
    "linear_log_probs(x, w, t[None])": (ValueError, "labels has shape .* a last axis of several"),
    "linear_cross_entropy(x, w, t[:, None])": (ValueError, r"labels has shape \(4, 1\)"),
    "linear_log_probs(x, w, t, entropy='yes')": (TypeError, "entropy must be True or False"),
}


@pytest.mark.parametrize("call", ERRORS)
def test_errors_name_the_argument(host, call):
    weight = normal((3, 5) if host.api is jaxact else (5, 3))
    arrays = {"x": normal((4, 3)), "w": weight, "t": np.zeros(4, np.int32)}
    scope = {name: host.array(array) for name, array in arrays.items()}
    with pytest.raises(ERRORS[call][0], match=ERRORS[call][1]):
        eval(f"api.{call}", {**scope, "api": host.api})


def test_vmap_over_no_elements():
    x, weight, labels = np.ones((0, 3, 8), "f4"), np.ones((8, 5), "f4"), np.zeros((0, 3), "i4")
    both = jax.value_and_grad(jaxact.linear_cross_entropy, (0, 1))
    found = jax.vmap(both, (0, None, 0))(x, weight, labels)
    assert [array.shape for array in jax.tree.leaves(found)] == [(0,), (0, 3, 8), (0, 8, 5)]


def test_log_probs_ignore_the_default_dtype():
    arguments = torch.ones(3, 8), torch.ones(5, 8), torch.zeros(3).long()
    torch.set_default_dtype(torch.float64)
    try:
        assert torchact.linear_log_probs(*arguments).log_probs.dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", ["bias", "token_weights"])
def test_fx_traces_an_optional_array_alone(name):
    x, weight, labels = torch.randn(5, 8), torch.randn(5, 8), torch.arange(5)
    loss = lambda value: torchact.linear_cross_entropy(x, weight, labels, **{name: value})
    assert torch.fx.symbolic_trace(loss)(value := torch.rand(5)) == loss(value)


@pytest.mark.cuda
def test_float16_accumulation_is_no_obstacle(monkeypatch):
    """PyTorch then refuses a float32 product of float16 operands."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    x, labels = torch.randn(16, 64, device="cuda").half(), torch.arange(16, device="cuda")
    weight = (torch.randn(32, 64, device="cuda").half() / 8).requires_grad_()
    (found,) = torch.autograd.grad(torchact.linear_cross_entropy(x, weight, labels), weight)
    (expected,) = torch.autograd.grad(F.cross_entropy(x.float() @ weight.float().T, labels), weight)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-2)


def test_a_sum_over_a_count_of_no_tokens_has_zero_gradients(fw):
    total = head(fw, "linear_cross_entropy", [-100] * 4, reduction="sum")
    arrays = arrays_for((4,), 8, 16, biased=True)
    loss, gradients = fw.vjp(lambda api, arrays: total(api, arrays) / 0.0, arrays)
    assert np.isnan(loss)
    assert not any(gradient.any() for gradient in gradients.values())


def test_jax_makes_the_gradient_of_a_kernel_without_transposing_it():
    """XLA would carry the transposition on into an embedding's gradient, at a tenth of a step."""
    loss = lambda weight: jaxact.linear_cross_entropy(normal((4, 8)), weight, np.arange(4))
    text = jax.jit(jax.grad(loss)).lower(normal((8, 24))).as_text()
    assert re.search(r"dot_general .* -> tensor<8x24xf32>", text)
    assert not re.search(r"transpose .* -> tensor<8x24xf32>", text)
