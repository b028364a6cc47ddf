"""Run a forward and backward pass of a twinact that is installed with one extra only.

Usage: python tools/check_wheel.py EXTRA wheel|git
"""

import gc
import importlib
import importlib.metadata
import importlib.util
import json
import math
import sys
from pathlib import Path

gc.disable()  # the collector would traverse a framework's objects many times during its import

extra, source = sys.argv[1:]
origin = json.loads(importlib.metadata.distribution("twinact").read_text("direct_url.json"))
assert {"wheel": "archive_info", "git": "vcs_info"}[source] in origin, origin
framework, other = ("jax", "torch") if extra in ("jax", "flax") else ("torch", "jax")
assert importlib.util.find_spec(other) is None, f"the {extra} extra installed {other}"

package = importlib.import_module(f"{framework}act")
package_directory = Path(package.__file__).parent
assert package_directory.is_relative_to(sys.prefix), (
    f"{package_directory} is not the installed package"
)
assert (package_directory / "py.typed").exists()


def function(x):
    return package.bias_act_dropout(x, None, "gelu", 0.5, key=0)  # key 0 keeps the first element


if framework == "jax":
    import jax

    value, gradient = jax.value_and_grad(function)(1.0)
else:
    import torch

    x = torch.ones((), requires_grad=True)
    value = function(x)
    (gradient,) = torch.autograd.grad(value, x)

assert math.isclose(value.item(), 2 * 0.8413447, rel_tol=1e-5), value
assert math.isclose(gradient.item(), 2 * 1.0833155, rel_tol=1e-5), gradient

if extra == "flax":
    from flax import nnx

    x = jax.numpy.ones((2, 4))
    assert package.nnx.MLP(4, 8, rngs=nnx.Rngs(0))(x).shape == x.shape
    assert package.linen.MLP(8).init_with_output(jax.random.key(0), x)[0].shape == x.shape
if extra == "hf":
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    tokens = torch.tensor([[1, 2, 3]])

    def run_step():
        loss = model(tokens, labels=tokens).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected, report = run_step(), package.hf.patch(model, logits=False)
    assert report.changed and not report.left, report
    with package.portable():
        torch.testing.assert_close(run_step(), expected)

installed = {d.name: d.version for d in importlib.metadata.distributions()}
names = ("jax", "jax-triton", "flax", "torch", "triton", "transformers")
versions = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
print(
    f"[{extra}] from {source} works without {other} on Python {sys.version.split()[0]}: {versions}"
)
