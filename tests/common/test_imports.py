"""What importing does, and does not do. Each test has a process of its own."""

import importlib.metadata
import tomllib

import pytest

from shared_kernels.base.family import FAMILIES
from shared_kernels.base.versions import SUPPORTED
from tests.support.processes import ROOT, run_python

WITHOUT = "import sys; sys.modules.update(dict.fromkeys({!r}))\n"

USE = {
    "jaxact": "import jax, jaxact\n"
    "print(jax.grad(lambda x: jaxact.bias_act_dropout(x, None, 'gelu', 0.5, key=0))(0.0))",
    "torchact": "import torch, torchact\n"
    "x = torch.zeros((), requires_grad=True)\n"
    "torchact.bias_act_dropout(x, None, 'gelu', 0.5, key=0).backward(); print(x.grad.item())",
}


@pytest.mark.parametrize(("package", "other"), [("jaxact", "torch"), ("torchact", "jax")])
def test_a_package_needs_only_its_own_framework(package, other):
    missing = [other, "triton", "jax_triton", "flax", "transformers"]
    assert run_python("-c", WITHOUT.format(missing) + USE[package], JAX_PLATFORMS="cpu") == "1.0\n"


def test_shared_kernels_needs_neither_framework():
    script = """
import importlib, pkgutil, shared_kernels
for module in pkgutil.walk_packages(shared_kernels.__path__, "shared_kernels."):
    importlib.import_module(module.name)
print(*sorted(shared_kernels.base.family.FAMILIES))
"""
    assert run_python("-c", WITHOUT.format(["jax", "torch"]) + script).split() == sorted(FAMILIES)


@pytest.mark.parametrize("missing", ["triton", "jax_triton"])
@pytest.mark.slow
def test_cuda_without_the_kernels_says_what_to_install(missing):
    script = """
import jax, jaxact
try:
    jax.jit(jaxact.gelu).trace(1.0).lower(lowering_platforms=("cuda",))
except ImportError as error:
    print(error)
"""
    assert "[jax] extra" in run_python(
        "-c", WITHOUT.format([missing]) + script, JAX_PLATFORMS="cpu"
    )


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("order", "cached"), [("jaxact, torchact", True), ("torchact, jaxact", False)]
)
def test_no_side_effects(order, cached, gpu, tmp_path):
    script = f"""
        import os, jax, torch
        before = dict(os.environ), dict(jax.config.values)
        import {order}
        assert (dict(os.environ), dict(jax.config.values)) == before
        assert not torch.cuda.is_initialized()
        assert not jax._src.xla_bridge.backends_are_initialized()
        if {gpu}:
            print(jaxact.gelu(1.0) == torchact.gelu(torch.ones((), device="cuda")).item())
        else:
            from tests.support.offline import lower_for_cuda
            print("triton_kernel_call" in lower_for_cuda(jaxact.gelu, 1.0))
        assert os.environ.get("TRITON_CACHE_DIR") == before[0].get("TRITON_CACHE_DIR")
    """
    assert run_python("-c", script, TRITON_CACHE_DIR=str(tmp_path) if cached else None) == "True\n"


@pytest.mark.parametrize(
    ("package", "owner", "name", "module"),
    [
        ("torch", "torch._C", "_current_graph_task_id", "torchact"),
        ("jax", "jax._src.lax.lax", "_convert_element_type", "jaxact"),
        (
            "transformers",
            "transformers.integrations.moe",
            "grouped_mm_experts_forward",
            "torchact.hf",
        ),
    ],
)
@pytest.mark.slow
@pytest.mark.costly(2)
def test_a_missing_private_name_gives_an_error_that_names_the_versions(
    package, owner, name, module
):
    script = f"""
        import importlib
        delattr(importlib.import_module({owner!r}), {name!r})
        try:
            import {module}
        except ImportError as error:
            print(error)
    """
    message = run_python("-c", script)
    assert f"{package} {importlib.metadata.version(package)}" in message
    assert f"{package}{SUPPORTED[package]}" in message


@pytest.mark.slow
def test_an_activation_that_transformers_drops_is_not_missed():
    script = """
        import transformers.activations
        del transformers.activations.LaplaceActivation, transformers.activations.XIELUActivation
        import torchact.hf
        print("imported")
    """
    assert run_python("-c", script) == "imported\n"


def test_the_versions_in_the_messages_are_those_that_are_declared():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    declared = {line.partition(";")[0] for lines in extras.values() for line in lines}
    assert {name + versions for name, versions in SUPPORTED.items()} <= declared
