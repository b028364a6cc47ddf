import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
from tests.support import reference
from tests.support.frameworks import assert_close, assert_same_bits, normal


def fused(x, bias, key):
    return jaxact.bias_act_dropout(x, bias, "gelu", 0.25, key=key, residual=x)


def with_gradients(function):
    def both(x, bias, key):
        y, pull = jax.vjp(lambda x, bias: function(x, bias, key), x, bias)
        return y, *pull(x)

    return both


def arguments(*batch):
    return (
        normal((*batch, 3, 16)),
        normal((*batch, 16), seed=1),
        jax.random.split(jax.random.key(0), batch),
    )


def scanned(function):
    return lambda x, b, k: jax.lax.scan(lambda x, _: (function(x, b, k), None), x, length=1)[0]


def mapped(function):
    return lambda x, b, k: jax.vmap(function, (0, None, None))(x[None], b, k)[0]


TRANSFORMS = {"jit": jax.jit, "checkpoint": jax.checkpoint, "scan": scanned, "vmap": mapped}


@pytest.mark.parametrize("outer", TRANSFORMS.values(), ids=list(TRANSFORMS))
@pytest.mark.parametrize("inner", TRANSFORMS.values(), ids=list(TRANSFORMS))
@pytest.mark.slow
@pytest.mark.sampled(jax=3, cuda=2)
def test_any_nesting(jx, outer, inner):
    x, bias, key = arguments()
    y, dx, d_bias, d_residual = reference.fused(
        x, bias, x, x, "gelu", 0.25, jax.random.key_data(key)
    )
    assert_close(with_gradients(outer(inner(fused)))(x, bias, key), (y, dx + d_residual, d_bias))


def test_gradient_of_nested_vmaps(jx_all):
    x, bias, keys = arguments(2, 3)
    function = jax.vmap(jax.vmap(fused, (0, None, 0)), (0, None, None))
    d_bias = jax.grad(lambda b: function(x, b, keys[0]).sum())(bias[0, 0])
    words = jax.random.key_data(keys[0])
    parts = [
        reference.fused(x[i, j], bias[0, 0], None, 1, "gelu", 0.25, words[j])[2]
        for i, j in np.ndindex(2, 3)
    ]
    assert_close(d_bias, sum(parts))


def test_vmap_over_keys_of_every_kind(jx):
    mask = jax.vmap(lambda key: jaxact.dropout_mask((2, 9), 0.5, key))
    np.testing.assert_array_equal(
        mask(jnp.arange(3)), [reference.mask((2, 9), 0.5, k) for k in range(3)]
    )
    keys = jax.random.split(jax.random.key(1, impl="rbg"), 3)
    expected = [reference.mask((2, 9), 0.5, words) for words in jax.random.key_data(keys)]
    np.testing.assert_array_equal(mask(keys), expected)


def test_checkpointing_gives_the_same_bits(jx):
    function = lambda x, b, k: jaxact.bias_act_dropout(x, b, "gelu", 0.5, key=k)
    expected = with_gradients(function)(*arguments())
    assert_same_bits(with_gradients(jax.checkpoint(function))(*arguments()), expected)


def test_inputs_that_jax_nn_accepts(jx):
    assert_close(jax.grad(jaxact.silu)(0.0), 0.5)
    assert jaxact.gelu(np.ones(3)).dtype == jnp.float32
    assert jax.eval_shape(fused, *arguments()).shape == (3, 16)
    with jax.disable_jit():
        assert_close(jaxact.sigmoid(jnp.zeros(2)), np.full(2, 0.5))


def test_key_errors_and_types():
    with pytest.raises(ValueError, match="dropout needs one"):
        jaxact.dropout(jnp.ones(3))
    with pytest.raises(ValueError, match="must be one key"):
        jaxact.dropout(jnp.ones(3), key=jax.random.split(jax.random.key(0)))
    key = jax.random.key(3)
    assert jax.jit(jaxact.fold_in)(key, 5) == jax.random.fold_in(key, 5)
    assert (
        jaxact.fold_in(jax.random.key(3, impl="rbg"), 5).dtype
        == jax.random.key(0, impl="rbg").dtype
    )


def test_too_many_rows():
    with pytest.raises(ValueError, match="fewer than 2\\*\\*32"):
        jax.eval_shape(
            lambda x: jaxact.dropout(x, key=0), jax.ShapeDtypeStruct((2**16, 2**16, 1), "f4")
        )


def test_backend_of_a_traced_array(jx):
    seen = []
    jax.jit(lambda x: seen.append(jaxact.backend(x)))(1.0)
    assert seen == ["triton" if jx.device == "cuda" else "portable"]
