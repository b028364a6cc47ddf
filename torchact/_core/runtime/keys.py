"""Dropout keys for PyTorch: words on the host, or an int32 tensor of them on a device."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from shared_kernels.base.arrays import dtype_of
from shared_kernels.random import keys
from shared_kernels.random.keys import KeyWords
from torchact._core.compat import driver, dynamo, tensor_types, tracing
from torchact._core.runtime.arrays import words_to_tensor


def is_readable(value: Any) -> bool:
    """Whether `value` can be read on the host at no cost, and without hiding it from a tracer."""
    if not isinstance(value, Tensor):
        return True
    return value.is_cpu and tracing.is_eager() and type(value) in tensor_types.PLAIN


def host_words(key: Any) -> KeyWords:
    """Return `key`, for which `is_readable` is true, as unsigned 32-bit words."""
    if not isinstance(key, (int, Tensor)) and str(getattr(key, "dtype", "")).startswith("key<"):
        key = sys.modules["jax"].random.key_data(key)
    return keys.host_words(key)


def device_words(key: Tensor, device: torch.device) -> Tensor:
    """Return the tensor `key` as int32 words on `device`, without a device sync."""
    if key.device != device and not key.is_cpu:
        raise ValueError(f"key is on {key.device}; it must be on {device}, like x, or on the CPU")
    keys.check_key_array(key.shape, dtype_of(key))
    if key.ndim == 0:
        low = key.long()
        key = torch.stack([low >> 32 if key.dtype.itemsize == 8 else low * 0, low])
    # Viewing costs no launch, but has no batching rule.
    viewable = key.dtype == torch.uint32 and not tracing.is_transformed()
    return (key.view(torch.int32) if viewable else key.int()).to(device).contiguous()


def resolve_key(key: Any, like: Tensor, is_eager: bool = False) -> KeyWords | Tensor:
    """Return `key` as host words, or as a tensor on the device of `like`. Draw one for None.

    `is_eager` says that `like` is known to be a plain tensor in an eager call.
    """
    if key is None:
        if is_eager and like.is_cuda and not driver.is_capturing():
            return _next_words(like.get_device())
        return generate_key(like)
    key = key.full_tensor() if tensor_types.is_dtensor(key) else key
    return host_words(key) if is_readable(key) else device_words(key, like.device)


def generate_key(like: Tensor) -> KeyWords | Tensor:
    """A key from PyTorch's generator for the device of `like`."""
    if tensor_types.is_dtensor(like):
        from torch.distributed.tensor import DTensor, Shard

        # Ranks may be seeded differently, so all take the first one's.
        mesh = like.device_mesh  # type: ignore[attr-defined]
        draws = DTensor.from_local(_draw_key(like.device)[None], mesh, [Shard(0)] * mesh.ndim)
        return draws.full_tensor()[0]
    is_real = like.is_cuda and type(like) in tensor_types.PLAIN
    if is_real and not tracing.is_rng_traced() and not driver.is_capturing():
        return _next_words(like.get_device())
    return _draw_key(like.device)


def _next_words(device: int) -> KeyWords:
    """Advance the generator of GPU `device` as a random kernel would, and hash its state to a key.

    This launches nothing. With the seed itself as the key, our Philox counters could collide with
    PyTorch's.
    """
    generator = torch.cuda.default_generators[device]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    mixed = generator.initial_seed() * 0x9E3779B97F4A7C15 + (offset + 1) * 0xD1342543DE82EF95
    return mixed >> 32 & 0xFFFFFFFF, mixed & 0xFFFFFFFF


def _draw_key(device: torch.device) -> Tensor:
    """Draw a key on `device` with a random operator, which tracers and `vmap` can handle."""
    if is_dynamo_compiling():
        return _compiled_draw(device)
    is_traced = torch.compiler.is_compiling() or tracing.has_transforms()
    if is_traced or device.type != "cuda" or driver.is_capturing():
        return _random_words(device)
    return _DRAW_KEY(torch.empty(1, device=device))


def _compiled_draw(device: torch.device) -> Tensor:
    """Draw a key on `device` under `torch.compile`.

    Inductor numbers its seeds before scheduling, so a reentrant checkpoint gets the same keys from
    its two graphs. Draws by a custom operator would be cheaper, but could be reordered.
    """
    if not dynamo.has_memory_budget():
        return _random_words(device)
    # To meet a budget, the compiler draws Inductor's seeds again in the backward pass. For a
    # custom operator in a checkpoint, it restores the generator first.
    key: Tensor = checkpoint(_DRAW_KEY, torch.empty(1, device=device), use_reentrant=False)
    return key


def _random_words(device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


@torch.library.custom_op(
    "torchact::draw_key", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def _draw_like(fresh: Tensor) -> Tensor:
    """The key that an eager call would draw, so that a selective checkpoint changes no mask.

    The new tensor `fresh` gives the device, and keeps the compiler from merging two draws.
    """
    if fresh.is_cuda and not driver.is_capturing():
        return words_to_tensor(fresh.device, _next_words(fresh.get_device()))
    return _random_words(fresh.device)


_draw_like.register_fake(lambda fresh: fresh.new_empty(2, dtype=torch.int32))
_DRAW_KEY: Callable[[Tensor], Tensor] = torch.ops.torchact.draw_key.default
