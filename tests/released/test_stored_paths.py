"""Every path in `STORED_PATHS` loads as pickle would load it."""

import inspect
import io
import pickle
import pkgutil
import zipfile

import pytest
import torch

import torchact
from shared_kernels.arguments.activation import Formula
from shared_kernels.stored_paths import STORED_PATHS
from tests.support.processes import ROOT, run_python

pytestmark = pytest.mark.versions


def pickle_global(path):
    """A pickle of the class or function at `path`."""
    module, _, name = path.rpartition(".")
    return f"c{module}\n{name}\n.".encode()


@pytest.mark.parametrize(("stored", "current"), STORED_PATHS.items())
def test_a_stored_path_loads_and_pickles_again(stored, current):
    loaded = pickle.loads(pickle_global(stored))
    assert inspect.unwrap(loaded) is inspect.unwrap(pkgutil.resolve_name(current))
    assert pickle.loads(pickle.dumps(loaded)) is loaded


def test_no_stub_hides_a_module():
    for path in STORED_PATHS:
        location = ROOT.joinpath(*path.split(".")[:-1])
        assert not location.with_suffix(".py").exists(), path
        assert not (location / "__init__.py").exists(), path


@pytest.mark.parametrize("path", ["shared_kernels.names.Activation", "torchact.rotary.rope"])
def test_a_stored_path_loads_before_any_import_and_without_transformers(path):
    script = f"""
        import pickle, sys
        print(pickle.loads({pickle_global(path)!r}).__name__, "transformers" in sys.modules)
    """
    assert run_python("-c", script).split() == [path.rpartition(".")[2], "False"]


@pytest.mark.parametrize(
    "activation",
    [torchact.Activation("elu", alpha=0.5), torchact.formula.activation(lambda x: x * x)],
    ids=["Activation", "Formula"],
)
def test_weights_only_allows_a_class_under_its_stored_path(activation):
    file, cls = io.BytesIO(), type(activation)
    torch.save(activation, file)
    stored_global = pickle_global(f"shared_kernels.names.{cls.__name__}").removesuffix(b".")
    assert stored_global in zipfile.ZipFile(file).read("archive/data.pkl")
    file.seek(0)
    with torch.serialization.safe_globals([cls]):
        assert torch.load(file, weights_only=True) == activation


@pytest.mark.parametrize("cls", [torchact.Activation, Formula])
def test_inspect_finds_the_source_of_a_class_with_a_stored_path(cls):
    assert f"class {cls.__name__}" in inspect.getsource(cls)
