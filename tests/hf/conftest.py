import contextlib
import functools
from unittest import mock

import pytest

import torchact
from tests.hf.user_code import define as define
from torchact.hf.analysis import source


@pytest.fixture(autouse=True, scope="package")
def _cache_all_parsed_files():
    """The tests alternate between more models than `_parse_file`'s cache has room for."""
    with mock.patch.object(source, "_parse_file", functools.cache(source._parse_file.__wrapped__)):
        yield


@pytest.fixture(autouse=True)
def _reach_the_fused_steps(request):
    """Where there are no kernels, a patched model runs stock's operations outside `portable()`."""
    has_kernels = request.node.get_closest_marker("cuda") or "interpreter" in request.node.name
    is_outside = has_kernels or request.node.get_closest_marker("outside_portable")
    with contextlib.nullcontext() if is_outside else torchact.portable():
        yield
