"""The head, the experts and fp8 in a model that Qwix has wrapped."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import linen, nnx

import jaxact
import jaxact.nnx
from tests.support.frameworks import assert_close, normal
from tests.support.manual import find_examples

pytestmark = pytest.mark.slow

X, LABELS = jnp.asarray(normal((4, 8))), np.arange(4)
LORA = {"rank": 2, "alpha": 3.0, "lora_b_initializer": jax.nn.initializers.normal(1.0)}
FP8 = {"dtype": jnp.bfloat16, "dot_general": jaxact.fp8_dot_general}


class Model(nnx.Module):
    def __init__(self, body=lambda rngs: jaxact.relu):
        rngs = nnx.Rngs(0)
        self.first, self.body = nnx.Linear(8, 8, rngs=rngs), body(rngs)
        self.head = nnx.Linear(8, 16, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(self.first(x)))


def apply_lora(model, *rules):
    return qwix.apply_lora_to_model(model, qwix.LoraProvider(rules), X, rngs=nnx.Rngs(1))


def get_adapter_gradients(loss, model):
    gradient = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
    return nnx.to_pure_dict(nnx.jit(gradient)(model))


def test_the_documented_loss_trains_the_adapter_of_the_head():
    (example,) = [e for e in find_examples("docs/jax.md") if "def head_loss" in e.source]
    example.run(scope := {"jaxact": jaxact})
    model = apply_lora(Model(), qwix.LoraRule(module_path="head", **LORA))
    fused = lambda m: scope["head_loss"](m.head, m.body(m.first(X)), LABELS, alpha=3.0, rank=2)
    stock = lambda m: optax.softmax_cross_entropy_with_integer_labels(m(X), LABELS).mean()
    assert_close(get_adapter_gradients(fused, model), get_adapter_gradients(stock, model))


BODIES = {
    "moe.feed_forward": lambda rngs: jaxact.nnx.MoE(8, 8, 2, 1, rngs=rngs),
    "fp8_dot_general": lambda rngs: nnx.Linear(8, 8, **FP8, rngs=rngs),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_rule_is_refused_unless_it_excludes_the_module(name):
    """Qwix must not reach the matmuls of an excluded module either."""
    everywhere = qwix.LoraRule(**LORA)
    with pytest.raises(
        ValueError, match=f"module_path='.\\*' matches the module that calls {name}"
    ):
        nnx.eval_shape(lambda: apply_lora(Model(BODIES[name]), everywhere))

    def compute_gradients():
        model = apply_lora(
            Model(BODIES[name]), qwix.QuantizationRule(module_path="body.*"), everywhere
        )
        return get_adapter_gradients(lambda m: m(X).sum(), model)

    assert set(jax.eval_shape(compute_gradients)) == {"first", "head"}


@pytest.mark.parametrize("operation", ["einsum", "ragged_dot"])
def test_a_rule_for_an_operation_of_stock_experts_is_refused(operation):
    rule = qwix.QtRule(module_path="body", op_names=(operation,), weight_qtype="int8")
    model = Model(BODIES["moe.feed_forward"])
    with pytest.raises(ValueError, match=r"QtRule .* calls moe\.feed_forward"):
        qwix.quantize_model(model, qwix.QtProvider([rule]), X)


@pytest.mark.parametrize("function", [jaxact.linear_cross_entropy, jaxact.linear_log_probs])
def test_int8_training_around_the_head(function):
    class LanguageModel(linen.Module):
        @linen.compact
        def __call__(self, x):
            weight = self.param("head", linen.initializers.normal(), (8, 16))
            return function(linen.Dense(8, name="first")(x), weight, LABELS)

    def trace(module_path):
        rule = qwix.QtRule(module_path=module_path, weight_qtype="int8", act_qtype="int8")
        model = qwix.quantize_model(LanguageModel(), qwix.QtProvider([rule]))
        return str(jax.make_jaxpr(model.init_with_output)(jax.random.key(0), X))

    with pytest.raises(ValueError, match=f"QtRule .* calls {function.__name__}"):
        trace(".*")
    assert "i8[8,8]" in (program := trace("first")) and "i8[8,16]" not in program
