"""CUDA graphs on a CPU: a capture records PyTorch's operators, and a replay runs them again.

As on a GPU, a replay runs no Python, and writes to the tensors that the capture allocated.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchact._core.compat import graphs


def make_alias(x):
    """`x` with a version counter of its own."""
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class FakeGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__:  # no kernel, but what follows runs here and needs valid values
            return result.copy_(args[0]) if "empty_like" in func.__name__ else result
        is_view = (
            func.is_view and tree_leaves(result)[0].untyped_storage() is args[0].untyped_storage()
        )
        if not is_view and torch.Tag.inplace_view not in func.tags:
            tensors = tree_map_only(torch.Tensor, make_alias, (args, kwargs or {}, result))
            self.operations.append((func, *tensors))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.operations:
                values = tree_leaves(func(*args, **kwargs))
                for static, value in zip(tree_leaves(result), values, strict=True):
                    if isinstance(static, torch.Tensor):
                        static.copy_(value)


class FakePool:
    @contextlib.contextmanager
    def capture(self):
        with torch.random.fork_rng([]), FakeGraph() as graph:
            yield graph


def emulate_graphs():
    """A context in which a model on the CPU replays `FakeGraph`s."""
    return mock.patch.multiple(
        graphs,
        GraphPool=FakePool,
        can_replay=lambda x: True,
        get_generator=lambda device: torch.default_generator,
        make_weak_alias=make_alias,
        detect_synchronization=lambda function: function() is not None,
    )
