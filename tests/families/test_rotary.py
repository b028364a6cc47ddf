"""The mathematics of rotary embedding, on the portable path and the kernels."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

import torchact
from tests.support import norm_reference, rotary_reference
from tests.support.frameworks import assert_close, assert_same_bits, normal
from tests.support.norm_reference import assert_within_bound

pytestmark = pytest.mark.slow

PAIRS = ("halves", "interleaved")
# Most tests share these shapes, since each other one compiles more kernels.
SHAPE, TABLE = (2, 3, 5, 16), (5, 16)


class Case(NamedTuple):
    """The tables are random, so the two entries of a pair differ, and cos² + sin² is not 1."""

    pairs: str = "halves"
    shape: tuple[int, ...] = SHAPE
    table: tuple[int, ...] = TABLE
    dtype: str = "float32"
    table_dtype: str | None = None
    norm: bool = False
    weight: bool = True
    weight_offset: float = 0.0

    def __str__(self):
        shapes = ("x".join(map(str, shape)) for shape in (self.shape, self.table))
        name = "rms_norm_rope" if self.norm else "rope"
        return "-".join([name, self.pairs, *shapes, self.dtype])

    def arrays(self):
        arrays = {"x": normal(self.shape, self.dtype)}
        for seed, name in enumerate(("cos", "sin"), 1):
            arrays[name] = normal(self.table, self.table_dtype or self.dtype, seed, 1.0)
        if self.norm and self.weight:
            arrays["weight"] = normal(self.shape[-1:], self.dtype, 3)
        return arrays

    def __call__(self, api, arrays):
        options = {"pairs": self.pairs, "rotary_dim": self.table[-1]}
        if not self.norm:
            return api.rope(**arrays, **options)
        options |= {"eps": 0.1, "weight_offset": self.weight_offset}
        return api.rms_norm_rope(**{"weight": None, **arrays}, **options)

    def exact(self, arrays, dy):
        """y and the gradients by name, in float64."""

        def norm(dy):
            x, weight = arrays["x"], arrays.get("weight")
            return norm_reference.norm("rms_norm", x, weight, None, dy, 0.1, self.weight_offset)

        x = norm(dy)[0] if self.norm else arrays["x"]
        y, dx, d_cos, d_sin = rotary_reference.rope(x, arrays["cos"], arrays["sin"], dy, self.pairs)
        dx, d_weight = norm(dx)[1:3] if self.norm else (dx, None)
        return y, {"x": dx, "weight": d_weight, "cos": d_cos, "sin": d_sin}


CASES = [
    *(Case(pairs, norm=norm) for pairs in PAIRS for norm in (False, True)),
    Case(shape=(2, 5, 3, 128), table=(2, 5, 1, 128), dtype="bfloat16", table_dtype="float32"),
    Case(shape=(2, 9, 7, 64), table=(2, 1, 7, 64), dtype="bfloat16", norm=True, weight_offset=1.0),
    Case(shape=(2, 3, 5, 80), table=(1, 1, 5, 20), dtype="float16"),
    Case("interleaved", (3, 5, 256), (3, 5, 64), "float16", "float32", norm=True),
    Case("interleaved", (70, 7), (6,), "bfloat16"),
    Case(shape=(2, 3, 2, 3, 11), table=(2, 1, 2, 1, 6), norm=True, weight=False),
    Case(shape=(2,), table=(2,)),
]


def check(fw, case, constant=("cos", "sin")):
    arrays, dy = case.arrays(), normal(case.shape, case.dtype, 4)
    constants = {name: fw.array(arrays[name]) for name in constant}
    moving = {name: array for name, array in arrays.items() if name not in constants}
    y, gradients = fw.vjp(lambda api, moving: case(api, constants | moving), moving, dy=dy)
    exact, exact_gradients = case.exact(arrays, dy)
    assert_within_bound(y, exact, case.dtype, "y")
    for name, array in moving.items():
        assert_within_bound(gradients[name], exact_gradients[name], array.dtype.name, f"d{name}")


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.sampled(jax=2, cuda=2)
@pytest.mark.optimised
def test_accuracy(fw, case):
    check(fw, case)


@pytest.mark.parametrize(
    ("case", "constant"),
    [(CASES[0], ("x", "cos")), (CASES[3], ()), (CASES[5], ("sin",)), (CASES[6], ())],
    ids=str,
)
@pytest.mark.sampled(jax=2, cuda=2)
def test_tables_that_need_a_gradient_get_one(fw, case, constant):
    check(fw, case, constant)


def test_float64(fw):
    with fw.x64():
        check(fw, Case(dtype="float64", table=(5, 8), norm=True, weight_offset=0.1), ())


@pytest.mark.parametrize(
    ("pairs", "expected"), [("halves", [-3, -4, 1, 2]), ("interleaved", [-2, 1, -4, 3])]
)
def test_which_columns_are_paired(fw, pairs, expected):
    x, cos, sin = np.float32([[1, 2, 3, 4], [0] * 4, [1] * 4])
    y = fw.run(lambda api, *arrays: api.rope(*arrays, pairs=pairs), x, cos, sin)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("pairs", PAIRS)
@pytest.mark.parametrize(("rotary_dim", "norm"), [(16, False), (6, True)])
@pytest.mark.sampled(interpreter=2, cuda=2)
def test_tables_with_one_entry_a_pair(fw, pairs, rotary_dim, norm):
    """As flash-attention and Tunix build them. Each pair is turned as a complex number."""
    x, angles = normal(SHAPE), normal((5, rotary_dim // 2), seed=1)

    def rotated(api, x, cos, sin):
        options = {"pairs": pairs, "rotary_dim": rotary_dim}
        if norm:
            return api.rms_norm_rope(x, None, cos, sin, eps=0.0, **options)
        return api.rope(x, cos, sin, **options)

    y, _, d_cos, d_sin = fw.vjp(rotated, x, np.cos(angles), np.sin(angles))
    expected, half = x.astype("f8"), rotary_dim // 2
    if norm:
        expected /= np.sqrt((expected**2).mean(-1, keepdims=True))
    real, imaginary = np.s_[..., :half], np.s_[..., half:rotary_dim]
    if pairs == "interleaved":
        real, imaginary = np.s_[..., :rotary_dim:2], np.s_[..., 1:rotary_dim:2]
    z = expected[real] + 1j * expected[imaginary]
    turned = z * np.exp(1j * angles)
    expected[real], expected[imaginary] = turned.real, turned.imag
    sums = (z.real + z.imag).sum((0, 1)), (z.real - z.imag).sum((0, 1))
    assert_close((y, d_cos, d_sin), (expected, *sums))


def test_a_narrow_table_is_not_guessed(host):
    x, table = host.array(normal(SHAPE)), host.array(normal((5, 8)))
    both_readings = "each pair, pass rotary_dim=16.*each column.*pass rotary_dim=8"
    with pytest.raises(ValueError, match=both_readings):
        host.api.rope(x, table, table, pairs="halves")
    with pytest.raises(ValueError, match=both_readings):
        host.api.rms_norm_rope(x, None, table, table, eps=0.1, pairs="halves")


def test_an_error_names_the_shape_of_the_table_that_was_given(host):
    x, table = host.array(normal((2, 5, 3, 16))), host.array(normal((5, 4)))
    with pytest.raises(ValueError, match=r"cos has shape \(5, 4\).*\(2, 5, 3, 4\)"):
        host.api.rope(x, table, table, pairs="halves", rotary_dim=8)


def test_nan_reaches_only_its_pair_and_the_other_columns_pass_through(fw):
    case = CASES[6]
    arrays = case.arrays()
    expected = fw.run(case, arrays).copy()
    assert_same_bits(expected[..., 20:], arrays["x"][..., 20:])
    arrays["x"][1, 2, 3, [4, 20]] = expected[1, 2, 3, [4, 14, 20]] = np.nan
    np.testing.assert_array_equal(fw.run(case, arrays), expected)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(("shape", "table"), [((0, 5, 16), TABLE), ((2, 0, 16), (0, 16))], ids=str)
def test_empty_arrays(fw, norm, shape, table):
    case = Case(shape=shape, table=table, norm=norm)
    arrays = case.arrays()
    y, gradients = fw.vjp(case, arrays)
    assert y.shape == shape
    for name, array in arrays.items():
        np.testing.assert_array_equal(gradients[name], np.zeros_like(array), strict=True)


def _permuted(x, order):
    """The values of `x`, dense in memory with its axes in `order`."""
    return x.permute(order).contiguous().permute(np.argsort(order).tolist())


LAYOUTS = {
    "transposed": (lambda x: _permuted(x, (0, 2, 1, 3)), True),
    "sequence-first": (lambda x: _permuted(x, (2, 0, 1, 3)), True),
    "last-axis-permuted": (lambda x: _permuted(x, (0, 1, 3, 2)), False),
    "packed": (lambda x: torch.stack([-x, x, -x], 2)[:, :, 1], False),
    "packed-transposed": (
        lambda x: torch.stack([-x.transpose(1, 2), x.transpose(1, 2)], 2)[:, :, 1].transpose(1, 2),
        False,
    ),
    "expanded": (lambda x: x[:1].expand(SHAPE), False),
}


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_a_dense_permuted_input_passes_on_its_strides(pt_all, layout, norm):
    (view, passed_on), case = LAYOUTS[layout], Case(norm=norm)
    arrays = {name: pt_all.array(array) for name, array in case.arrays().items()}
    x = view(arrays["x"])
    y, dense = (case(torchact, arrays | {"x": given}) for given in (x, x.contiguous()))
    assert not x.is_contiguous() and dense.is_contiguous()
    assert y.stride() == (x if passed_on else dense).stride()
    (assert_same_bits if pt_all.kernels else assert_close)(y.contiguous(), dense)


@pytest.mark.parametrize("missing", ["pairs", "eps"])
def test_pairs_and_eps_have_no_default(host, missing):
    arguments = {name: host.array(array) for name, array in Case(norm=True).arrays().items()}
    arguments |= {"eps": 0.1, "pairs": "halves"}
    del arguments[missing]
    with pytest.raises(TypeError, match=missing):
        host.api.rms_norm_rope(**arguments)
    with pytest.raises(TypeError, match="pairs"):
        host.api.rope(arguments["x"], arguments["cos"], arguments["sin"])


def tables(*shape):
    return {"cos": normal(shape), "sin": normal(shape)}


WRONG = {
    "unknown-pairs": ("halves.*interleaved", {"pairs": "neox"}, ValueError),
    "scalar-x": ("x", {"x": normal(())}, ValueError),
    "integer-x": ("x", {"x": np.ones(SHAPE, np.int32)}, TypeError),
    "integer-table": ("sin", {"sin": np.ones(TABLE, np.int32)}, TypeError),
    "no-table": ("cos", {"cos": None}, TypeError),
    "scalar-tables": ("cos", tables(), ValueError),
    "odd-tables": ("cos", tables(5, 7), ValueError),
    "wide-tables": ("cos", tables(5, 18), ValueError),
    "unlike-widths": ("sin", {"sin": normal((5, 8))}, ValueError),
    "wrong-length": ("cos", tables(4, 16), ValueError),
    "tables-of-higher-rank": ("cos", tables(2, *SHAPE), ValueError),
    "tables-that-would-widen-x": ("cos", {"x": normal((2, 3, 1, 16))}, ValueError),
    "odd-rotary_dim": ("rotary_dim", {"rotary_dim": 7}, ValueError),
    "wide-rotary_dim": ("rotary_dim", {"rotary_dim": 32}, ValueError),
    "fraction-as-rotary_dim": ("rotary_dim", {"rotary_dim": 0.5}, TypeError),
    "tables-that-miss-rotary_dim": ("cos", {"rotary_dim": 8}, ValueError),
    "weight": ("weight", {"weight": normal(8)}, ValueError),
    "eps": ("eps", {"eps": -1.0}, ValueError),
    "weight_offset": ("weight_offset", {"weight_offset": "1"}, TypeError),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_argument_is_named(host, fault):
    named, changes, kind = WRONG[fault]
    arguments = Case(norm=True).arrays() | {"eps": 0.1, "pairs": "halves"} | changes
    arguments = {k: host.array(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    with pytest.raises(kind, match=rf"\b{named}\b"):
        host.api.rms_norm_rope(**arguments)
