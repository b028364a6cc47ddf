"""Chunks of logits that are small enough for a test to have several."""

import functools
from unittest import mock

from shared_kernels.families.cross_entropy import calls
from shared_kernels.families.cross_entropy.options import Options


def limit_chunk_bytes(size):
    """A context in which a head computes its logits in chunks of `size` bytes."""
    return mock.patch.object(calls, "Options", functools.partial(Options, chunk_bytes=size))
