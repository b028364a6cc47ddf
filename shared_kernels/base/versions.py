"""The versions of other packages that this release works with, as pyproject.toml declares them."""

import contextlib
import importlib.metadata
from collections.abc import Iterator

from shared_kernels import __version__

SUPPORTED = {
    "flax": ">=0.12.10,<0.13",
    "jax": ">=0.11.2,<0.13",
    "jax-triton": ">=0.3.1,<0.5",
    "torch": ">=2.11,<2.17",
    "transformers": ">=5.17,<5.28",
    "triton": ">=3.6,<3.10",
}


@contextlib.contextmanager
def guard_private_api(package: str) -> Iterator[None]:
    """Turn a failed lookup in `package` into an ImportError that names the supported versions."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"twinact {__version__} does not work with {package} "
            f"{importlib.metadata.version(package)} ({error}). "
            f"Install '{package}{SUPPORTED[package]}', or a later release of twinact."
        ) from error
