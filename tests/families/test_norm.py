"""The mathematics of the norms, on the portable path and the kernels."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.support import norm_reference, reference
from tests.support.frameworks import Torch, assert_close, assert_same_bits, normal, numpy_dtype
from tests.support.norm_reference import assert_within_bound

pytestmark = pytest.mark.slow

KINDS = ("rms_norm", "layer_norm")
KEY = 2**40 + 7
# Most tests share this shape and one set of stages, since each other one compiles more kernels.
SHAPE = (2, 3, 37)


class Case(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    dtypes: dict[str, str]
    """Of each array that the call has."""
    options: dict

    def __str__(self):
        arrays = (f"{name}:{dtype}" for name, dtype in self.dtypes.items())
        options = (f"{name}={value}" for name, value in self.options.items() if name != "key")
        return "-".join([self.kind, "x".join(map(str, self.shape)), *arrays, *options])

    def arrays(self):
        return {
            name: normal(self.shape if name in ("x", "residual") else self.shape[-1:], dtype, seed)
            for seed, (name, dtype) in enumerate(self.dtypes.items())
        }

    def __call__(self, api, arrays):
        options = dict(self.options)
        if "dtype" in options:
            options["dtype"] = dtype_in(api, options["dtype"])
        name = f"add_{self.kind}" if "residual" in arrays else self.kind
        return getattr(api, name)(**arrays, **options)

    def result_dtypes(self):
        x, residual = self.dtypes["x"], self.dtypes.get("residual")
        y = self.options.get("dtype", x)
        return [y] if residual is None else [y, x if x == residual else "float32"]

    def cotangents(self):
        return [normal(self.shape, dtype, 10 + i) for i, dtype in enumerate(self.result_dtypes())]

    def both_passes(self, fw, arrays, cotangents, frozen=()):
        """A list of the results, and the gradients by name."""
        constants = {name: fw.array(arrays[name]) for name in frozen}
        moving = {name: array for name, array in arrays.items() if name not in frozen}
        call = lambda api, moving: self(api, constants | moving)
        if "residual" in arrays:
            results, gradients = fw.vjp(call, moving, dy=tuple(cotangents))
            return list(results), gradients
        y, gradients = fw.vjp(call, moving, dy=cotangents[0])
        return [y], gradients

    def exact(self, arrays, h, dy, dh=0.0):
        """The results and gradients in float64. The norm reads `h`, which has been rounded."""
        x, weight, bias, x_bias, residual = map(
            arrays.get, ("x", "weight", "bias", "x_bias", "residual")
        )
        eps, offset = self.options["eps"], self.options.get("weight_offset", 0.0)
        y, dx, d_weight, d_bias = norm_reference.norm(self.kind, h, weight, bias, dy, eps, offset)
        gradients = {"x": dx, "weight": d_weight, "bias": d_bias}
        if residual is None:
            return [y], gradients
        h, *of_sum = norm_reference.residual_sum(
            x, x_bias, residual, dx + norm_reference.f64(dh), **self.dropout()
        )
        return [y, h], gradients | dict(zip(("x", "x_bias", "residual"), of_sum, strict=True))

    def dropout(self):
        return {k: v for k, v in self.options.items() if k in ("p", "key", "broadcast_dims")}


def dtype_in(api, name):
    return numpy_dtype(name) if api.__name__ == "jaxact" else getattr(torch, name)


def case(kind, shape, names, of="float32", but=None, eps=1e-5, **options):
    if "p" in options:
        options["key"] = KEY
    return Case(
        kind, shape, dict.fromkeys(names.split(), of) | (but or {}), {"eps": eps, **options}
    )


def plain(kind, shape=SHAPE, of="float32", **options):
    return case(kind, shape, "x weight" + " bias" * (kind == "layer_norm"), of, **options)


def full(kind, shape=SHAPE, of="float32", **options):
    """Every stage."""
    names = "x residual x_bias weight" + " bias" * (kind == "layer_norm")
    return case(kind, shape, names, of, **{"p": 0.25, **options})


STREAM = {"residual": "float32", "weight": "float32"}
SUMS = [
    *map(full, KINDS),
    full("layer_norm", (5, 768), "bfloat16"),
    full("rms_norm", (3, 2560), "bfloat16", but=STREAM, weight_offset=1.0),
    case("rms_norm", (70, 128), "x residual weight", "float16"),
    case("layer_norm", (2, 3, 40), "x residual", "bfloat16", p=0.5, broadcast_dims=(0,)),
]
CASES = [
    *SUMS,
    *map(plain, KINDS),
    # At width 1 the gradient is a difference of nearly equal terms, unless eps is as large as x².
    plain("rms_norm", (5, 1), eps=16.0),
    plain("layer_norm", (5, 1)),
    plain("rms_norm", (19, 768), "bfloat16", dtype="float32", eps=0.0),
    plain("layer_norm", (3, 2560), dtype="float16", weight_offset=-0.5),
    plain("layer_norm", (2, 20001), "bfloat16"),
    case("rms_norm", (2, 65536), "x weight", "float16"),
    full("layer_norm", (2, 32777), "bfloat16"),
    case("rms_norm", (37,), "x"),
    case("layer_norm", (1100, 24), "x bias", "bfloat16"),
]


def check(fw, case):
    arrays, cotangents = case.arrays(), case.cotangents()
    # The interpreter takes about a second for the sums of every thousand columns.
    parameters = [name for name in arrays if name not in ("x", "residual")]
    slow = fw.kernels and fw.device == "cpu" and len(parameters) * case.shape[-1] > 1000
    results, gradients = case.both_passes(fw, arrays, cotangents, parameters if slow else ())
    h = results[1] if "residual" in arrays else arrays["x"]
    exact, exact_gradients = case.exact(arrays, h, *cotangents)
    for name, *compared in zip("yh", results, exact, case.result_dtypes(), strict=False):
        assert_within_bound(*compared, name)
    for name, gradient in gradients.items():
        assert_within_bound(gradient, exact_gradients[name], case.dtypes[name], f"d{name}")


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.sampled(jax=2, cuda=2)
@pytest.mark.optimised
@pytest.mark.costly(2)
def test_accuracy(fw, case):
    check(fw, case)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(jax=2, cuda=2)
def test_float64(fw, kind):
    with fw.x64():
        check(fw, full(kind, of="float64", weight_offset=0.1))


@pytest.mark.parametrize("case", SUMS, ids=str)
@pytest.mark.sampled(jax=3, cuda=2)
@pytest.mark.optimised
def test_the_fused_call_has_the_bits_of_two_separate_ones(fw, case):
    def both(api, arrays):
        x, residual = arrays["x"], arrays["residual"]
        h = api.bias_dropout_add(x, arrays.get("x_bias"), residual, **{"p": 0.0, **case.dropout()})
        parameters = {name: arrays[name] for name in ("weight", "bias") if name in arrays}
        options = {k: v for k, v in case.options.items() if k not in case.dropout()}
        y = getattr(api, case.kind)(h, **parameters, **options, dtype=x.dtype)
        return case(api, arrays), (y, h)

    assert_same_bits(*both(fw.api, {name: fw.array(a) for name, a in case.arrays().items()}))


@pytest.mark.parametrize("start", [4, 4096])
def test_the_variance_has_no_padding_in_it_and_does_not_cancel(fw, start):
    y = fw.run(lambda api, x: api.layer_norm(x, eps=0.0), np.float32([0, 1, 2]) + start)
    np.testing.assert_allclose(y, [-1.224745, 0, 1.224745], atol=1e-6)


def test_a_streamed_row_whose_first_subtile_is_an_outlier_does_not_cancel(pt_kernels):
    x = normal((1, 40960), scale=1) + 4096
    x[:, :4096] += 100
    dy, call = normal(x.shape, seed=1), lambda api, x: api.layer_norm(x, eps=0.0)
    reference = lambda _, x: torch.nn.functional.layer_norm(x, x.shape[-1:], eps=0.0)
    expected = Torch("cpu").vjp(reference, x.astype("f8"), dy=dy)
    assert_close(pt_kernels.vjp(call, x, dy=dy), expected, 2e-6)


def test_the_gradient_of_the_stream_goes_around_the_norm(fw):
    x, residual, dy, dh = np.float32([[1, 3], [2, 1], [1, 0], [1, 1]])
    call = lambda api, x, residual: api.add_rms_norm(x, residual, eps=0.0)
    (_, h), *gradients = fw.vjp(call, x, residual, dy=(dy, dh))
    np.testing.assert_array_equal(h, [3, 4])
    np.testing.assert_allclose(gradients, [[1.181019, 0.864235]] * 2, atol=1e-6)


def test_the_offset_is_added_in_float32(fw):
    x, weight = np.float32([1, -1]), np.full(2, 2**-9, numpy_dtype("bfloat16"))
    y = fw.run(lambda api, x, w: api.rms_norm(x, w, eps=0.0, weight_offset=1), x, weight)
    np.testing.assert_allclose(y, [1.001953, -1.001953], atol=1e-6)


@pytest.mark.parametrize(
    "case",
    [plain("rms_norm", (0, 37)), plain("layer_norm", (3, 0)), full("layer_norm", (2, 0, 37))],
    ids=str,
)
def test_empty_arrays(fw, case):
    arrays = case.arrays()
    results, gradients = case.both_passes(fw, arrays, case.cotangents())
    assert all(result.shape == case.shape for result in results)
    for name, array in arrays.items():
        np.testing.assert_array_equal(gradients[name], np.zeros_like(array), strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_stays_in_its_row(fw, kind):
    case = plain(kind)
    arrays, cotangents = case.arrays(), case.cotangents()
    (clean_y,), clean = case.both_passes(fw, arrays, cotangents)
    arrays["x"][1, 0, -1] = np.nan
    (y,), gradients = case.both_passes(fw, arrays, cotangents)
    for actual, expected in ((y, clean_y.copy()), (gradients["x"], clean["x"].copy())):
        expected[1, 0] = np.nan
        np.testing.assert_array_equal(actual, expected)
    assert np.isnan(gradients["weight"]).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(jax=2)
def test_a_dropped_nan_vanishes(fw, kind):
    case = full(kind)
    arrays, cotangents = case.arrays(), case.cotangents()
    clean = case.both_passes(fw, arrays, cotangents)
    dropped = ~reference.mask(SHAPE, 0.25, KEY)
    arrays["x"][dropped] = np.nan
    assert_same_bits(case.both_passes(fw, arrays, cotangents), clean)

    cotangents[0][:] = np.nan
    dx = case.both_passes(fw, arrays, cotangents)[1]["x"]
    np.testing.assert_array_equal(dx, np.where(dropped, 0, np.nan))


@pytest.mark.parametrize("options", [{"p": 0.0}, {"p": 0.5, "training": False}], ids=str)
def test_without_dropout_no_key_is_needed(host, options):
    x, residual = normal(SHAPE), normal(SHAPE, seed=1)
    h = host.run(lambda api, *a: api.add_rms_norm(*a, eps=1e-5, **options)[1], x, residual)
    assert_same_bits(h, x + residual)


def test_the_residual_is_optional(host):
    x, x_bias = normal(SHAPE), normal(SHAPE[-1], seed=1)
    call = lambda api, x, x_bias: api.add_rms_norm(x, None, x_bias=x_bias, eps=1e-5)
    y, h = host.run(call, x, x_bias)
    assert_same_bits(h, x + x_bias)
    assert_same_bits(y, host.run(lambda api, h: api.rms_norm(h, eps=1e-5), h))


@pytest.mark.parametrize("used", [0, 1], ids=["y", "h"])
def test_only_one_result_is_differentiated(fw, used):
    case = full("layer_norm")
    arrays, cotangents = case.arrays(), case.cotangents()
    cotangents[1 - used][:] = 0
    constants = {name: fw.array(array) for name, array in arrays.items()}
    moving = {k: v for k, v in arrays.items() if used == 0 or k not in ("weight", "bias")}
    call = lambda api, moving: case(api, constants | moving)[used]
    _, gradients = fw.vjp(call, moving, dy=cotangents[used])
    h = fw.run(lambda api: case(api, constants)[1])
    _, exact = case.exact(arrays, h, *cotangents)
    for name in moving:
        assert_within_bound(gradients[name], exact[name], "float32", f"d{name}")


def test_a_weight_that_the_loss_does_not_depend_on(pt_all):
    x, residual, weight = pt_all.randn(*SHAPE), pt_all.randn(*SHAPE), pt_all.randn(SHAPE[-1])
    pt_all.api.add_rms_norm(x, residual, weight, eps=1e-5)[1].sum().backward()
    assert (x.grad == 1).all() and (residual.grad == 1).all()
    assert weight.grad is None or not weight.grad.any()


@pytest.mark.parametrize("case", [*map(plain, KINDS), *map(full, KINDS)], ids=str)
def test_the_backward_pass_keeps_one_large_array(fw, case):
    case = case._replace(shape=(4, 5, 37))
    arrays = case.arrays()
    call = lambda api, *values: case(api, dict(zip(arrays, values, strict=True)))
    *small, large = sorted(
        math.prod(shape) for shape in fw.get_saved_shapes(call, *arrays.values())
    )
    assert large == 20 * 37
    assert sum(size for size in small if size != 37) <= 2 * 20 + 4  # two numbers a row, and the key


def test_only_the_kernels_have_a_widest_row(fw):
    refusal = pytest.raises(ValueError, match=r"65,?536")
    with refusal if fw.kernels else contextlib.nullcontext():
        y = fw.run(lambda api, x: api.rms_norm(x, eps=0.0), np.full((1, 65537), 2, np.float32))
        np.testing.assert_allclose(y, 1, rtol=1e-5)


@pytest.mark.parametrize("name", [*KINDS, "add_rms_norm", "add_layer_norm"])
def test_a_missing_eps_names_each_framework_s_own(host, name):
    x = host.array(normal(SHAPE))
    with pytest.raises(TypeError, match="eps") as error:
        getattr(host.api, name)(*[x] * (1 + name.startswith("add")))
    for pattern in ("PyTorch|torch", "Flax|flax", "1e-0?5", "1e-0?6"):
        error.match(pattern)


WRONG = [
    ("x", np.float32(1), ValueError),
    ("x", np.ones(SHAPE, np.int32), TypeError),
    ("x", "text", TypeError),
    ("residual", normal(SHAPE[1:]), ValueError),
    ("residual", np.ones(SHAPE, np.int32), TypeError),
    ("weight", normal(36), ValueError),
    ("weight", normal((1, 37)), ValueError),
    ("weight", np.ones(37, np.int32), TypeError),
    ("bias", normal(1), ValueError),
    ("x_bias", normal(SHAPE), ValueError),
    ("eps", -1e-5, ValueError),
    ("eps", math.nan, ValueError),
    ("eps", "1e-5", TypeError),
    ("weight_offset", math.inf, ValueError),
    ("weight_offset", normal(37), TypeError),
    ("dtype", "int32", TypeError),
    ("p", 1.5, ValueError),
    ("training", "no", TypeError),
    ("broadcast_dims", (3,), ValueError),
    ("key", -1, ValueError),
]


@pytest.mark.parametrize(("name", "value", "kind"), WRONG, ids=[name for name, _, _ in WRONG])
def test_a_wrong_argument_is_named(host, name, value, kind):
    case = full("layer_norm")
    arguments = case.arrays() | case.options
    arguments[name] = dtype_in(host.api, value) if name == "dtype" else value
    arguments = {
        name: host.array(value) if isinstance(value, np.ndarray | np.generic) else value
        for name, value in arguments.items()
    }
    with pytest.raises(kind, match=rf"\b{name}\b"):
        host.api.add_layer_norm(**arguments)
