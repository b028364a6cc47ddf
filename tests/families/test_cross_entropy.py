"""`cross_entropy` against float64, and against values that are known."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchact
from tests.support import loss_reference
from tests.support.frameworks import assert_close, assert_same_bits, normal
from tests.support.labels import disable_label_check

EVERYTHING = {"label_smoothing": 0.1, "z_loss": 1e-2, "scale": 0.7, "softcap": 3.0}
TOLERANCES = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-8}


def labels_for(shape, classes, ignore_index=-100):
    """Every fourth is ignored, and the first and the last class are among the others."""
    labels = np.random.default_rng(1).integers(classes, size=math.prod(shape), dtype=np.int32)
    labels[0], labels[2:3], labels[1::4] = classes - 1, 0, ignore_index
    return labels.reshape(shape)


def both_passes(fw, logits, labels, dy=None, **options):
    """The loss, and the gradient of the logits."""
    labels = fw.array(np.asarray(labels, np.int32))
    logits = np.asarray(logits, getattr(logits, "dtype", np.float32))
    return fw.vjp(lambda api, z: api.cross_entropy(z, labels, **options), logits, dy=dy)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "dtype", "weighted", "options"),
    [
        ((3, 5, 11), "float32", False, {}),
        ((9, 1), "float32", False, {"reduction": "sum", "z_loss": 0.5}),
        ((2, 3, 200), "bfloat16", True, EVERYTHING),
        ((5, 2048), "float16", True, {"reduction": "none", "ignore_index": 0}),
        ((9, 6147), "bfloat16", False, {"reduction": "sum", "label_smoothing": 1.0}),
        ((3, 8200), "float32", True, {"reduction": "none", **EVERYTHING}),
        ((1030, 3), "float32", True, {"scale": 4.0}),
    ],
    ids=str,
)
@pytest.mark.costly(2)
def test_against_float64(fw, shape, dtype, weighted, options):
    arrays = {"logits": normal(shape, dtype)}
    arrays |= {"token_weights": abs(normal(shape[:-1], seed=2))} if weighted else {}
    labels = labels_for(shape[:-1], shape[-1], options.get("ignore_index", -100))
    dy = normal(shape[:-1] if options.get("reduction") == "none" else (), seed=3)

    ours = lambda api, arrays: api.cross_entropy(labels=fw.array(labels), **arrays, **options)
    exact = lambda arrays: loss_reference.loss(
        labels=torch.tensor(labels).long(), **arrays, **options
    )
    (y, gradients), (expected, wanted) = (
        fw.vjp(ours, arrays, dy=dy),
        loss_reference.vjp(exact, arrays, dy),
    )
    assert y.dtype == np.float32
    assert_close(y, expected, 2e-6)
    for name, array in arrays.items():
        assert gradients[name].dtype == array.dtype
        assert_close(gradients[name], wanted[name], TOLERANCES[dtype] if name == "logits" else 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_is_pytorchs_own_loss(reduction):
    logits, labels = torch.randn(12, 7, dtype=torch.float64), torch.tensor(labels_for((12,), 7))
    options = {"reduction": reduction, "label_smoothing": 0.2}
    found = torchact.cross_entropy(logits, labels, **options)
    assert found.dtype == torch.float64
    assert_close(found, F.cross_entropy(logits, labels.long(), **options), 1e-14)


def test_the_tail_of_the_vocabulary_stays_out_of_the_sum(fw):
    y, gradient = both_passes(fw, np.zeros((2, 50257), np.float32), [0, 50256])
    assert y == pytest.approx(10.824905, abs=2e-6)
    assert gradient[1, 0] == pytest.approx(0.5 / 50257, rel=1e-5)


def test_large_logits(fw):
    y, gradient = both_passes(fw, [[1000, 0]], [1])
    assert (y, gradient.tolist()) == (1000, [[1, -1]])
    assert both_passes(fw, [[1e6, 1e6]], [1])[0] == pytest.approx(math.log(2), rel=1e-6)
    assert both_passes(fw, [[3e38, -3e38]], [0])[0] == 0


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_a_masked_class_is_as_good_as_absent(fw, options):
    y, gradient = both_passes(fw, [[-np.inf, 1, 2, -np.inf]], [1], **options)
    expected, wanted = both_passes(fw, [[1, 2]], [0], **options)
    assert_close((y, gradient[:, 1:3]), (expected, wanted), 1e-6)
    assert not gradient[:, [0, 3]].any()


def test_each_token_has_its_own_cotangent(fw):
    _, gradient = both_passes(fw, [[0, 0], [0, 0]], [0, 1], dy=np.array([1, 0]), reduction="none")
    assert gradient.tolist() == [[-0.5, 0.5], [0, 0]]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_tokens_give_zeros_whatever_they_hold(fw, reduction):
    arrays = {"logits": np.full((2, 3), np.nan, "f4"), "token_weights": np.full(2, np.inf, "f4")}
    labels = fw.array(np.full(2, -100, np.int32))
    call = lambda api, arrays: api.cross_entropy(labels=labels, reduction=reduction, **arrays)
    y, gradients = fw.vjp(call, arrays, dy=np.full(2, np.nan) if reduction == "none" else None)
    assert not any(array.any() for array in (y, *gradients.values()))


@pytest.mark.parametrize(("weights", "expected"), [([1, -1], math.inf), ([0, 0], 0)], ids=str)
def test_a_mean_over_weights_that_sum_to_zero(fw, weights, expected):
    """Weights that cancel must not give a loss of 0 and no gradient. PyTorch gives infinity."""
    options = {"token_weights": fw.array(np.float32(weights))}
    y, gradient = both_passes(fw, [[0, 1], [1, 0]], [0, 0], **options)
    assert y == expected
    assert gradient.any() == bool(expected)


@disable_label_check()
def test_wrong_labels_and_nan_give_nan_in_their_own_rows(fw):
    logits = np.zeros((6, 3), np.float32)
    logits[3, 2], logits[4, 1] = np.nan, np.inf
    y, gradient = both_passes(fw, logits, [3, -1, 2**31 - 1, 0, 0, 0], reduction="none")
    assert np.isnan(y).tolist() == [True] * 5 + [False]
    assert np.isnan(gradient).all(-1).tolist() == [True] * 5 + [False]


@disable_label_check()
def test_a_label_is_not_cut_to_32_bits(pt_all):
    labels = torch.tensor([2**32 + 1, 2**32 - 100], device=pt_all.device)
    assert torchact.cross_entropy(pt_all.randn(2, 3), labels, reduction="none").isnan().all()


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_narrow_labels(host, dtype):
    logits, labels = normal((2, 200)), np.array([156, 3])  # -100 as a byte
    found = host.run(lambda api, *a: api.cross_entropy(*a), logits, labels.astype(dtype))
    assert_same_bits(found, both_passes(host, logits, labels)[0])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_token_and_none(fw, reduction):
    y, gradient = both_passes(fw, [0, 0], 1, reduction=reduction)
    assert (y.shape, gradient.tolist()) == ((), [0.5, -0.5])
    y, gradient = both_passes(fw, np.zeros((0, 2), "f4"), [], reduction=reduction)
    assert (y.tolist(), gradient.shape) == (0 if reduction == "mean" else [], (0, 2))


def test_a_row_has_the_same_bits_wherever_it_lies(pt_kernels):
    """At this width, each of eight rows starts at another place in a vector."""
    logits = np.tile(normal((1, 6151), "float32"), (8, 1))
    y, gradient = both_passes(pt_kernels, logits, [5] * 8, reduction="none", **EVERYTHING)
    assert_same_bits((y, gradient), (np.tile(y[:1], 8), np.tile(gradient[:1], (8, 1))))
    spaced = torch.zeros(8, 6160, device=pt_kernels.device)[:, :6151].copy_(torch.tensor(logits))
    labels = torch.full((8,), 5, device=pt_kernels.device)
    assert_same_bits(torchact.cross_entropy(spaced, labels, reduction="none", **EVERYTHING), y)


def test_it_keeps_the_logits_and_a_few_numbers_for_each_token(host):
    labels = host.array(np.zeros(6, np.int32))
    kept = host.get_saved_shapes(
        lambda api, z: api.cross_entropy(z, labels), normal((6, 40), "bfloat16")
    )
    assert [shape for shape in kept if math.prod(shape) > 6] == [(6, 40)]


ERRORS = {
    "z, t, reduction='avg'": (ValueError, "reduction is 'avg'; it must be 'mean'"),
    "z, t, ignore_index=None": (TypeError, "ignore_index must be a Python integer"),
    "z, t, ignore_index=2**31": (ValueError, "ignore_index must fit int32"),
    "z, t, label_smoothing=1.5": (ValueError, "label_smoothing must be between 0 and 1"),
    "z, t, z_loss=-1": (ValueError, "z_loss must not be negative"),
    "z, t, scale=0": (ValueError, "scale must be positive"),
    "z, t, scale=z": (TypeError, "scale must be a Python number"),
    "z, t, softcap=-30.0": (ValueError, "softcap must be positive"),
    "z, z": (TypeError, "labels has dtype float32"),
    "t, t": (TypeError, "logits has dtype int32"),
    "z, None": (TypeError, "labels must be a"),
    "z, t[:2]": (ValueError, r"labels has shape \(2,\); logits of shape \(4, 3\) needs \(4,\)"),
    "z, t, token_weights=z[0]": (ValueError, "token_weights has shape .* one entry for each token"),
    "z, t, token_weights=t": (TypeError, "token_weights has dtype int32"),
    "z[:, :0], t": (ValueError, "at least one class"),
}


@pytest.mark.parametrize("arguments", ERRORS)
def test_errors_name_the_argument(host, arguments):
    scope = {"z": host.array(normal((4, 3))), "t": host.array(np.zeros(4, np.int32))}
    with pytest.raises(ERRORS[arguments][0], match=ERRORS[arguments][1]):
        eval(f"api.cross_entropy({arguments})", {**scope, "api": host.api})
