"""Internal: the kernels and logic that `jaxact` and `torchact` share.

Nothing here is public API, and any name may change between releases. The package imports neither
JAX nor PyTorch, and works without Triton.
"""

from shared_kernels import stored_paths as stored_paths

__version__ = "0.4.0"
