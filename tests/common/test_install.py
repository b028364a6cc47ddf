"""What the project declares about its installation agrees with what is tested."""

import ast
import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.processes import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
README = (ROOT / "README.md").read_text(encoding="utf-8")


def read_version_set(name):
    """The Python version and the pins, by package, of tools/versions/`name`.txt."""
    header, *pins = (ROOT / f"tools/versions/{name}.txt").read_text().splitlines()
    return header.removeprefix("# python "), dict(pin.split("==") for pin in pins)


def select_requirements(lines, python_version):
    """The requirements among `lines` that apply on Linux with `python_version`."""
    environment = {"python_version": python_version, "sys_platform": "linux"}
    requirements = [Requirement(line) for line in lines if isinstance(line, str)]
    return [r for r in requirements if not r.marker or r.marker.evaluate(environment)]


def test_the_declared_python_versions_are_the_tested_ones():
    oldest, newest = (read_version_set(name)[0] for name in ("oldest", "newest"))
    assert (ROOT / ".python-version").read_text() == f"{newest}\n"
    assert PYPROJECT["project"]["requires-python"] == f">={oldest}"
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        claimed = re.findall(r"Python (\S+) or newer", path.read_text(encoding="utf-8"))
        assert set(claimed) <= {oldest}, path


def test_ci_runs_the_test_command_of_the_readme():
    assert "\nmake test\n" in README
    script = (ROOT / ".ci/run").read_text()
    assert re.search(r"(?m)^make test( \|\| .*)?$", script)


@pytest.mark.parametrize(("python_version", "expected"), [("3.12", True), ("3.15", False)])
def test_onnxruntime_is_required_only_where_it_has_a_build(python_version, expected):
    requirements = select_requirements(PYPROJECT["dependency-groups"]["test"], python_version)
    assert ("onnxruntime" in {requirement.name for requirement in requirements}) == expected


@pytest.mark.parametrize("version_set", ["oldest", "newest"])
@pytest.mark.parametrize("extra", PYPROJECT["project"]["optional-dependencies"])
@pytest.mark.versions
def test_an_extra_accepts_every_tested_version(extra, version_set):
    """Otherwise installing `extra` would replace a package that works."""
    python_version, pins = read_version_set(version_set)
    lines = PYPROJECT["project"]["optional-dependencies"][extra]
    for requirement in select_requirements(lines, python_version):
        if requirement.specifier:
            assert pins[requirement.name] in requirement.specifier, requirement


def test_no_extra_excludes_a_patch_release():
    """A patch release of jax comes with its own CUDA plugin, which a downgrade leaves unusable."""
    for lines in PYPROJECT["project"]["optional-dependencies"].values():
        for line in lines:
            for bound in Requirement(line).specifier:
                is_minor_limit = bound.operator == "<" and bound.version.count(".") == 1
                assert bound.operator == ">=" or is_minor_limit, line


def test_the_readme_claims_no_gpu_that_triton_does_not_support():
    (capability,) = re.findall(r"\(sm_(\d+)\) or later", README)
    assert int(capability) >= 80


def find_error_skips(path):
    """The lines of `path` that turn an exception, a failed import included, into a skip."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and node.attr == "importorskip":
            yield node.lineno
        if isinstance(node, ast.ExceptHandler) and "pytest.skip(" in ast.unparse(node):
            yield node.lineno


def test_only_a_missing_pretrained_model_turns_an_error_into_a_skip():
    paths = [path for path in (ROOT / "tests").rglob("*.py") if any(find_error_skips(path))]
    assert paths == [ROOT / "tests/support/hub.py"]
