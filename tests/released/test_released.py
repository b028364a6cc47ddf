"""What users saved with each release still loads, and gives the results that it gave then."""

import itertools
import json
import pickle
import re
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from tests.hf.spies import fused_calls
from tests.released import models, uses
from tests.support.frameworks import assert_close
from tests.support.processes import ROOT

pytestmark = pytest.mark.versions
RELEASED_ROLES = {
    *("projection", "biased", "activation", "dropout", "norm", "biased branch", "dropped branch"),
    "mlp",  # only release 0.2.0 stores this one
}


FILES, RESULTS, SCHEMAS, SAVED_BY = {}, {}, [], {}
for path in sorted(Path(__file__).parent.glob("*.zip")):
    with zipfile.ZipFile(path) as archive:
        inputs, results = (pickle.loads(archive.read(name)) for name in ("inputs", "results"))
        FILES |= {name: (archive.read(name), inputs) for name in results}
        SAVED_BY |= dict.fromkeys(results, path.stem.partition("-torch")[2])
        SCHEMAS += json.loads(archive.read("schemas")).items()
        RESULTS |= results
OPERATOR_CALLS = [path for path in RESULTS if path.startswith("operator_call/")]
BACKBONES = [path for path in RESULTS if path.startswith("patched_backbone/")]


def check(path, **options):
    if path.startswith("program/") and torch.__version__ < SAVED_BY[path]:
        pytest.skip(
            f"exported by PyTorch {SAVED_BY[path]}, whose format older versions cannot read"
        )
    results = uses.use(path, *FILES[path], **options)
    for actual, expected in zip(results, RESULTS[path], strict=True):
        assert actual.dtype == expected.dtype
        if expected.dtype.kind == "f":
            assert_close(actual, expected)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("path", [path for path in RESULTS if path not in OPERATOR_CALLS])
def test_artefact(path):
    check(path)


@pytest.mark.parametrize("path", [path for path in BACKBONES if "-0.1.0-" not in path])
def test_a_stored_backbone_is_still_fused(path):
    """Release 0.1.0 left some of these models alone; `patched_model` checks those that it fused."""
    assert fused_calls(uses.use, path, *FILES[path])


def test_each_release_stores_each_backbone():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    releases = re.findall(r"(?m)^## (\d+\.\d+\.\d+)$", changelog)
    stored = {tuple(path.split("-")[1:]) for path in BACKBONES}
    assert stored == set(itertools.product(releases, models.BUILDERS))


def test_the_stored_backbones_hold_every_role():
    stored_roles = set()

    def record_roles(stock, roles, switches):
        stored_roles.update(role for _, role in roles)
        return object.__new__(stock)

    with mock.patch("torchact.hf.fusing._patched", record_roles):
        for path in BACKBONES:
            uses.load_model(path.partition("/")[2], FILES[path][0])
    assert stored_roles == RELEASED_ROLES


@pytest.mark.parametrize("path", OPERATOR_CALLS)
def test_operator_call(pt_all, path):
    check(path, device=pt_all.device)


@pytest.mark.parametrize(("name", "schema"), sorted(set(SCHEMAS)))
def test_schema(name, schema):
    assert uses.schemas()[name] == schema
