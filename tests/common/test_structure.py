"""The rules that keep the packages easy to follow."""

import ast
import collections
import graphlib
import re

import pytest

from shared_kernels.base.family import FAMILIES
from tests.support.processes import ROOT

PACKAGES = ("shared_kernels", "jaxact", "torchact")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}
LAYERS = {
    "shared_kernels": ". < base < math < formulas, random < execution < tiling, arguments"
    " < families < composites",
    "torchact/_core": "compat < runtime < cuda, portable < autograd < interop < .",
    "torchact/hf": "analysis < rewrite < transforms < . < cli",
}
"""The subdirectories of each directory, from the lowest layer up. "." is the directory itself."""
MAX_FILES = 16


def imported(module):
    """The project's modules that `module` imports, at the top or inside a function."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            full = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if name in MODULES else node.module for name in full}
    return names & set(MODULES)


def test_imports_run_one_way():
    graph = {module: imported(module) for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle
    for module, names in graph.items():
        assert {name.split(".")[0] for name in names} <= {"shared_kernels", module.split(".")[0]}


def test_no_family_imports_a_composite():
    families = [module for module in MODULES if ".families" in module]
    assert families
    for module in families:
        assert not [name for name in imported(module) if ".composites" in name], module


def get_directory(module):
    return MODULES[module].parent.relative_to(ROOT).as_posix()


def get_directory_imports():
    """Each import between two directories, except by a package's `__init__` or a `__main__`."""
    return [
        (module, name)
        for module in MODULES.keys() - PACKAGES
        if not module.endswith("__main__")
        for name in imported(module)
        if get_directory(name) != get_directory(module)
    ]


def test_no_two_directories_import_each_other():
    graph = collections.defaultdict(set)
    for module, name in get_directory_imports():
        graph[get_directory(module)].add(get_directory(name))
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the directories


@pytest.mark.parametrize("parent", LAYERS)
def test_directories_import_only_lower_layers(parent):
    layers = LAYERS[parent].split(" < ")
    ranks = {name: rank for rank, layer in enumerate(layers) for name in layer.split(", ")}
    directories = {
        module: (*path.parent.relative_to(ROOT / parent).parts, ".")[0]
        for module, path in MODULES.items()
        if path.is_relative_to(ROOT / parent)
    }
    assert set(directories.values()) == set(ranks)
    for module, name in get_directory_imports():
        source, target = directories.get(module), directories.get(name)
        if source and target and source != target:
            assert ranks[target] < ranks[source], f"{module} imports {name}"


def test_no_directory_has_too_many_files():
    counts = collections.Counter(map(get_directory, MODULES))
    assert not {name: n for name, n in counts.items() if n > MAX_FILES and name not in PACKAGES}


def test_the_glue_names_no_family():
    glue = [module for module in MODULES if "._core" in module]
    assert glue
    for module in glue:
        assert not [name for name in imported(module) if ".families" in name]
        assert not [name for name in imported(module) if "shared_kernels.composites" in name]
        text = MODULES[module].read_text(encoding="utf-8")
        assert not re.findall(rf"\b({'|'.join(FAMILIES)})\b", text), module
