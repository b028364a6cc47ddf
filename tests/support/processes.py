"""Running Python in a subprocess."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def get_python_path():
    """`PYTHONPATH` for a subprocess: the checkout, and a `sitecustomize` that shortens its run."""
    paths = str(ROOT), str(ROOT / "tests/support/startup"), os.environ.get("PYTHONPATH")
    return os.pathsep.join(filter(None, paths))


def run_python(*arguments, timeout=600, **environment):
    """Run Python in the checkout and return what it prints. None unsets a variable."""
    merged = {**os.environ, "PYTHONPATH": get_python_path(), **environment}
    result = subprocess.run(
        [sys.executable, *map(textwrap.dedent, arguments)],
        env={name: value for name, value in merged.items() if value is not None},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout
