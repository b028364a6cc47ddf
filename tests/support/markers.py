"""Skip conditions that mirror the environment markers in pyproject.toml."""

import sys

import pytest

linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="Triton and Liger-Kernel are installed on Linux only"
)
needs_onnxruntime = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="onnxruntime has no build for Python 3.15"
)
