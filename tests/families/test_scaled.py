"""`row_scale=` and `group_sizes=`, against loops over the groups."""

import numpy as np
import pytest

from tests.support import experts_reference, reference
from tests.support.formulas import USER_FORMULAS
from tests.support.frameworks import assert_close, normal
from tests.support.norm_reference import assert_within_bound

KEY, ROWS = 7, 230
SIZES = {
    "uneven": [0, 101, 3, 0, 96, 7],
    "one": [0, 0, 0, 0, 0, ROWS],
    "none": [0] * 6,
    "wild": [-5, 60, 2**31 - 1, 2**31 - 1, -(2**31), 1],
}


def inputs(rows, width, groups, dtype):
    """d_y, gate, up, their biases, and the scale."""
    shapes = *[(rows, width)] * 3, *[(groups, width)] * 2
    return [normal(s, dtype, seed, 1) for seed, s in enumerate(shapes)] + [normal((rows,))]


def assert_matches(found, expected, dtype):
    for i, (actual, exact) in enumerate(zip(found, expected, strict=True)):
        assert_within_bound(actual, exact, "float32" if exact.ndim == 1 else dtype, f"array {i}")


@pytest.mark.parametrize("kind", SIZES)
@pytest.mark.sampled(jax=2, cuda=2)
def test_groups_with_nan_in_the_padding(fw, kind):
    sizes = np.array(SIZES[kind], np.int32)
    meant = [0, 60, ROWS - 60, 0, 0, 0] if kind == "wild" else SIZES[kind]
    d_y, *arrays = given = inputs(ROWS, 40, 6, "float32")
    for array in given:
        array[sum(meant) if len(array) == ROWS else len(array) :] = np.nan

    def call(m, gate, up, gate_bias, up_bias, scale):
        biases = gate_bias, up_bias
        return m.swiglu(gate, up, bias=biases, row_scale=scale, group_sizes=fw.array(sizes))

    found = fw.vjp(call, *arrays, dy=d_y)
    assert_matches(found, experts_reference.scaled_gate(meant, *given), "float32")


@pytest.mark.parametrize(
    ("layout", "width", "biased"),
    [("interleaved", 264, True), ("gate_last", 264, False), ("stacked", 21, True)],
)
@pytest.mark.sampled(jax=2, cuda=2)
def test_packed_with_dropout(fw, layout, width, biased):
    sizes, given = [9, 0, 22], inputs(37, width, 3, "float32")
    d_y, gate, up, gate_bias, up_bias, scale = given
    arrays = {"gate": reference.pack(layout, gate, up), "row_scale": scale}
    if biased:
        arrays["bias"] = reference.pack(layout, gate_bias, up_bias)
    else:
        gate_bias[:], up_bias[:] = 0, 0
    options = {"packed": layout, "p": 0.25, "key": KEY, "group_sizes": fw.array(np.int32(sizes))}
    y, gradients = fw.vjp(lambda m, arrays: m.swiglu(**arrays, **options), arrays, dy=d_y)

    factor = reference.mask(d_y.shape, 0.25, KEY) / 0.75
    exact_y, *exact = experts_reference.scaled_gate(sizes, *given, factor)
    packed = {"gate": exact[:2], "bias": exact[2:4]}
    expected = {"row_scale": exact[4]} | {n: reference.pack(layout, *packed[n]) for n in packed}
    assert_matches([y, *gradients.values()], [exact_y, *map(expected.get, gradients)], "float32")


def test_a_row_scale_comes_before_dropout_and_residual(fw):
    x, residual, d_y = (normal((2, 9, 40), "bfloat16", seed) for seed in range(3))
    bias, scale = normal((40,), "bfloat16", 3), normal((2, 9), "bfloat16", 4)

    def call(m, x, bias, residual, scale):
        return m.bias_act_dropout(
            x, bias, "gelu", 0.25, key=KEY, residual=residual, row_scale=scale
        )

    wide, pulled = scale.astype("f8")[..., None], d_y.astype("f8")
    y, d_x, d_bias, _ = reference.fused(x, bias, None, pulled * wide, "gelu", 0.25, KEY)
    expected = residual + y * wide, d_x, d_bias, pulled, (y * pulled).sum(-1)
    assert_close(fw.vjp(call, x, bias, residual, scale, dy=d_y), expected, 2**-8)


def test_learnable_parameters_see_no_padding(fw):
    x, scale, d_y = normal((9, 40)), normal((9,), seed=1), normal((9, 40), seed=2)
    slopes, shift, sizes = normal((40,), seed=3), np.float32([0.5]), fw.array(np.int32([3, 4]))
    x[7:], d_y[7:] = np.nan, np.nan

    def call(m, x, scale, slopes, shift):
        options = {"params": {"scale": slopes, "shift": shift}, "group_sizes": sizes}
        return m.bias_act_dropout(x, None, USER_FORMULAS["star"], row_scale=scale, **options)

    real = np.arange(9)[:, None] < 7
    above, pulled = np.where(real & (x > 0), x, 0), np.where(real, d_y, 0)
    value, weighted = real * (slopes * above**2 + shift), pulled * scale[:, None]
    expected = value * scale[:, None], weighted * 2 * slopes * above, (pulled * value).sum(1)
    expected += (weighted * above**2).sum(0), weighted.sum()[None]
    assert_close(fw.vjp(call, x, scale, slopes, shift, dy=d_y), expected)


def test_without_an_activation_padding_passes_only_the_residual(fw):
    x, sizes = np.array([[1, 2], [3, 4], [np.nan, np.inf]], "f4"), fw.array(np.int32([1, 1]))
    call = lambda m, x, bias, r: m.bias_act_dropout(x, bias, residual=r, group_sizes=sizes)
    y, d_x, d_bias, _ = fw.vjp(call, x, np.float32([[10, 20], [30, 40]]), np.ones((3, 2), "f4"))
    assert y.tolist() == [[12, 23], [34, 45], [1, 1]]
    assert (d_x.tolist(), d_bias.tolist()) == ([[1, 1], [1, 1], [0, 0]], [[1, 1], [1, 1]])


def test_an_unsigned_size_beyond_all_rows(host):
    x, sizes = host.array(np.ones((3, 2), "f4")), host.array(np.uint32([2**31 + 5]))
    assert host.api.bias_act_dropout(x, None, "relu", group_sizes=sizes).sum() == 6


def test_no_rows(host):
    sizes = host.array(np.zeros(3, "i4"))
    call = lambda m, x, b, s: m.swiglu(
        x, packed="gate_first", bias=b, row_scale=s, group_sizes=sizes
    )
    y, d_x, d_bias, d_scale = host.vjp(call, normal((0, 8)), normal((3, 8)), normal((0,)))
    assert (y.shape, d_x.shape, d_scale.shape, d_bias.tolist()) == (
        (0, 4),
        (0, 8),
        (0,),
        [[0] * 8] * 3,
    )


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((5, 8), {"row_scale": normal((5, 1))}, ValueError, r"row_scale has shape \(5, 1\)"),
        ((5, 8), {"row_scale": np.ones(5, "i4")}, TypeError, "row_scale has dtype int32"),
        ((), {"row_scale": normal(())}, ValueError, r"row_scale has shape \(\)"),
        ((5, 8), {"group_sizes": normal((2,))}, TypeError, "group_sizes has dtype float32"),
        ((5, 8), {"group_sizes": np.ones((1, 2), "i4")}, ValueError, r"it must be \(E,\)"),
        ((1, 5, 8), {"group_sizes": np.ones(2, "i4")}, ValueError, "it must have rank 2"),
        ((5, 8), {"group_sizes": np.ones(2, "i4"), "bias": normal((8,))}, ValueError, r"\(2, 8\)"),
        ((5, 8), {"row_scale": normal((5,)), "bias": normal((2, 8))}, ValueError, r"needs \(8,\)"),
    ],
)
def test_errors(host, shape, options, error, message):
    with pytest.raises(error, match=message):
        host.run(lambda m, x, options: m.bias_act_dropout(x, **options), normal(shape), options)
