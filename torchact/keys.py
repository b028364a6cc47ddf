"""Deriving one dropout key from another."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shared_kernels.base.arrays import dtype_of
from shared_kernels.execution import fold_in as kernel
from shared_kernels.execution import launch
from shared_kernels.random import keys
from torchact._core.cuda import launch_cache
from torchact._core.cuda.launcher import BoundPlan
from torchact._core.interop import fx
from torchact._core.runtime.arrays import words_to_tensor
from torchact._core.runtime.device import has_kernels
from torchact._core.runtime.keys import device_words, host_words, is_readable


class _ForeignArray(Protocol):
    def tolist(self) -> Any: ...


type Key = int | Tensor | Sequence[int] | _ForeignArray


def fold_in(key: Key, n: int | Tensor) -> Tensor:
    """Derive a new dropout key from `key` and the number `n`, such as a step or a layer.

    Equal keys give equal masks, so give every call its own: `fold_in(fold_in(seed, step), layer)`.
    Under DDP, FSDP and `shard_map`, each process or shard numbers its rows from 0. There, fold in
    its rank too, or all of them drop the same elements.

    Args:
        key: A key is two or four 32-bit words. It can be given as an integer in `[0, 2**64)`, as an
            integer array of shape `()`, as a JAX key (typed or raw, threefry or rbg), or as an
            array or list of the words. Below `2**32`, the integer `s` is the same key as
            `jax.random.key(s)`. The range of a key in device memory is not checked. Every `key=`
            argument takes these forms.
        n: An integer in `[0, 2**32)`. It may be an array of shape `()`, also on a device.

    Returns:
        The new key, which has the same words in both packages. The first two are those that
        `jax.random.fold_in` gives for a threefry key, and any others are unchanged.

    In PyTorch:
        The result is a uint32 tensor. It is on the CPU, unless `key` or `n` is on another device,
        where it is then computed.

    Example:
        >>> import torchact
        >>> seed, step, layer = 0, 100, 3
        >>> torchact.fold_in(torchact.fold_in(seed, step), layer)
        tensor([2514295053,  394389405], dtype=torch.uint32)
    """
    if fx.has_proxy(key, n):
        return fx.record_call(fold_in, locals())
    if is_readable(key) and is_readable(n) and not torch.compiler.is_compiling():
        w0, w1, *rest = host_words(key)
        words = [*keys.fold_words(w0, w1, keys.host_counter(n)), *rest]
        return torch.tensor(words, dtype=torch.uint32, device="cpu")

    devices = [value.device for value in (key, n) if isinstance(value, Tensor) and not value.is_cpu]
    device = devices[0] if devices else torch.device("cpu")
    if is_readable(n):
        n = words_to_tensor(device, (keys.host_counter(n),))[0]
    assert isinstance(n, Tensor)
    keys.check_counter_array(n.shape, dtype_of(n))
    if isinstance(key, Tensor) and not is_readable(key):
        on_device = device_words(key, device)
    else:
        on_device = words_to_tensor(device, host_words(key))
    folded: Tensor = _fold_in(on_device, n.to(device))
    return folded


def _fold_portably(key: Tensor, n: Tensor) -> Tensor:
    words = (key.long() & 0xFFFFFFFF).unbind(-1)
    folded = (*keys.fold_words(words[0], words[1], n.long() & 0xFFFFFFFF), *words[2:])
    return torch.stack(torch.broadcast_tensors(*folded), -1).int().view(torch.uint32)


@torch.library.custom_op("torchact::fold_in", mutates_args=())
def _fold_in(key: Tensor, n: Tensor) -> Tensor:
    if not has_kernels(key):
        return _fold_portably(key, n)
    if (launches := launch_cache.get("fold_in", (key, n))) is None:
        launch.require_triton("torch")
        launches = BoundPlan(kernel.plan_fold_in(len(key)), {"key": key, "n": n}, ["folded"])
        launch_cache.put("fold_in", (key, n), launches)
    folded: Tensor = launches((key, n), ())[0]
    return folded.view(torch.uint32)


def _fold_in_batched(info: Any, axes: Any, key: Tensor, n: Tensor) -> tuple[Tensor, int]:
    key = key if axes[0] is None else key.movedim(axes[0], 0)
    return _fold_portably(key, n), 0


_fold_in.register_fake(lambda key, n: key.new_empty(key.shape, dtype=torch.uint32))
_fold_in.register_vmap(_fold_in_batched)
