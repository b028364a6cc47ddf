"""Mask format 1. Stored keys depend on every literal in this file."""

import jax
import numpy as np
import pytest

from tests.support import reference
from tests.support.frameworks import DTYPES, numpy_dtype, to_numpy

DRAWS = {
    0: "59605 26151 50573 57705 44108 48215 56280 39680 52388 63716 "
    "50668 27344 25161 59939 23029 29604 17587 1865 6198 28065",
    42: "5899 16429 63263 2423 10715 41886 39513 41443 57118 5519 "
    "62228 60529 33785 40286 5257 43821 59310 29343 53348 43399",
    2**40 + 7: "40760 6260 21477 64679 29068 20111 109 64792 57415 8131 "
    "54803 34198 26350 45277 40600 39515 31651 33814 60035 17629",
    (1, 2, 3, 4): "62559 32302 39004 37476 35599 8137 18766 64423 9941 39761 "
    "64406 42297 979 64134 35042 61656 23543 1043 32561 60673",
}


@pytest.mark.parametrize("key", DRAWS, ids=str)
@pytest.mark.sampled(jax=4)
def test_published_draws(fw, key):
    draws = np.array(DRAWS[key].split(), int).reshape(2, 10)
    np.testing.assert_array_equal(reference.draws((2, 10), key), draws)
    for draw in draws[1, -2:]:  # an even and an odd column, on both sides of the threshold
        for p, threshold in (((draw + 0.49) / 65536, draw), ((draw + 0.5) / 65536, draw + 1)):
            np.testing.assert_array_equal(fw.mask((2, 10), p, key), draws >= threshold)


@pytest.mark.parametrize("shape", [(), (1,), (77,), (3, 5, 7), (40, 264), (0, 4), (4, 0)], ids=str)
@pytest.mark.sampled(jax=2, cuda=2)
def test_shapes(fw, shape):
    mask = fw.mask(shape, 0.3, 2**64 - 1)
    assert (mask.dtype, mask.shape) == (bool, shape)
    np.testing.assert_array_equal(mask, reference.mask(shape, 0.3, 2**64 - 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sampled(jax=3)
def test_dropout_applies_the_mask_and_the_float32_scale(fw, dtype):
    y = fw.run(lambda m, x: m.dropout(x, 0.1, key=5), np.ones((9, 24), numpy_dtype(dtype)))
    expected = reference.mask((9, 24), 0.1, 5) * np.float32(1 / 0.9)
    np.testing.assert_array_equal(y, expected.astype(y.dtype))


def test_the_mask_does_not_repeat_with_the_tile(fw):
    assert len(np.unique(fw.mask((128, 128), 0.5, 0), axis=0)) == 128
    assert fw.mask((256, 256), 0.9, 0).any(axis=0).all()


@pytest.mark.parametrize(("p", "kept"), [(1e-9, True), (1 - 1e-9, False), (1, False)])
@pytest.mark.sampled(jax=3)
def test_extreme_probabilities(fw, p, kept):
    # These keys draw 0 and 65535 somewhere in this shape.
    draws = [reference.draws((64, 256), key) for key in range(12)]
    key = next(k for k, d in enumerate(draws) if (d == (0 if kept else 65535)).any())
    y, dx = fw.vjp(lambda m, x: m.dropout(x, p, key=key), np.ones((64, 256), "f4"))
    assert (y == kept).all()
    assert (dx == kept).all()


def test_no_key_is_needed_when_nothing_is_dropped(fw):
    x = fw.array(np.ones(4, "f4"))
    assert fw.api.dropout(x, 0.0) is x
    assert fw.api.dropout(x, 0.5, False) is x
    y = fw.api.bias_act_dropout(x, x, "squared_relu", 0.5, training=False, residual=x)
    np.testing.assert_array_equal(to_numpy(y), [5] * 4)


@pytest.mark.parametrize("dims", [(0,), (1,), (-1,), (0, 2), (0, 1, 2), (1, -2)], ids=str)
@pytest.mark.sampled(jax=3, cuda=2)
def test_broadcast_dims(fw, dims):
    function = lambda m, x: m.dropout(x, 0.5, key=3, broadcast_dims=dims)
    expected = 2 * reference.mask((3, 5, 20), 0.5, 3, dims)
    np.testing.assert_array_equal(fw.vjp(function, np.ones((3, 5, 20), "f4")), [expected] * 2)


def test_every_kind_of_key(fw):
    def words(key):
        return np.asarray(jax.random.key_data(key)).tolist()

    big = [2**32 - 5, 2**31, 3, 2**31 + 9]
    rbg, unsafe7, unsafe8 = (
        jax.random.key(s, impl=i) for s, i in ((7, "rbg"), (7, "unsafe_rbg"), (8, "unsafe_rbg"))
    )
    cases = [
        (jax.random.key(42), 42),
        (jax.random.PRNGKey(42), 42),
        (np.int64(2**40 + 7), 2**40 + 7),
        (np.array(2**64 - 1, np.uint64), 2**64 - 1),
        (fw.array(np.int32(42)), 42),
        (fw.array(np.uint32(2**32 - 1)), 2**32 - 1),
        (fw.array(np.array(big[:2], np.uint32)), big[:2]),
        (fw.array(np.array(big, np.uint32)), big),
        (fw.array(np.array(big, np.uint32).view(np.int32)), big),
        (fw.array(np.repeat(np.array(big, np.uint32).view(np.int32), 2))[::2], big),
        (np.array(big, np.uint32), big),
        (big, big),
        *((key, words(key)) for key in (rbg, unsafe7, unsafe8)),
    ]
    for key, same in cases:
        np.testing.assert_array_equal(
            fw.mask((4, 16), 0.5, key), reference.mask((4, 16), 0.5, same)
        )
    assert (fw.mask((4, 16), 0.5, unsafe7) != fw.mask((4, 16), 0.5, unsafe8)).any()
    with fw.x64():
        wide = fw.mask((4, 16), 0.5, fw.array(np.int64(2**40 + 7)))
    np.testing.assert_array_equal(wide, reference.mask((4, 16), 0.5, 2**40 + 7))


@pytest.mark.parametrize("n", [0, 1, 12345, 2**32 - 1])
def test_fold_in(fw, n):
    words = np.array([2**32 - 2, 77, 5, 2**31], np.uint32)
    expected = np.asarray(jax.random.fold_in(words[:2], np.uint32(n)))
    for key in (int(words[0]) << 32 | 77, fw.array(words[:2]), fw.array(words[:2].view("i4"))):
        for counter in (n, fw.array(np.uint32(n))):
            folded = to_numpy(fw.api.fold_in(key, counter))
            assert folded.dtype == np.uint32
            np.testing.assert_array_equal(folded, expected)
    four = to_numpy(fw.api.fold_in(fw.array(words), n))
    np.testing.assert_array_equal(four, [*expected, *words[2:]])
