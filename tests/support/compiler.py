"""Making Dynamo behave without a GPU as it does with one."""

import importlib.util
import sys
from unittest import mock

import torch.utils._triton


def enable_triton_in_dynamo():
    """A context in which Dynamo treats a Triton function as a kernel, and refuses to call it."""
    original, is_installed = torch.utils._triton.has_triton, importlib.util.find_spec("triton")

    def has_triton(*args, **kwargs):
        is_dynamo = sys._getframe(1).f_globals["__name__"] == "torch._dynamo.variables.builder"
        return bool(is_dynamo and is_installed) or original(*args, **kwargs)

    return mock.patch.object(torch.utils._triton, "has_triton", has_triton)
