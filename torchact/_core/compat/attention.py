"""PyTorch's variable-length flash attention.

`torch.nn.attention.varlen.varlen_attn` wraps the same operator, but has no dropout.
"""

import torch
from torch import Tensor

from shared_kernels.base.versions import guard_private_api

with guard_private_api("torch"):
    _flash_attention = torch.ops.aten._flash_attention_forward.default


def supports_varlen(query: Tensor, key: Tensor, value: Tensor, p: float) -> bool:
    """Whether `run_varlen` takes these `(1, heads, tokens, head_dim)` tensors, with dropout `p`."""
    if not query.is_cuda or query.shape[-1] % 8:
        return False
    # Some GPUs limit `head_dim` only where there is a backward pass.
    query, key, value = (x.detach().requires_grad_() for x in (query, key, value))
    cuda = torch.backends.cuda
    with torch.enable_grad():
        return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, p, True, True))


def run_varlen(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, max_length: int,
    window: tuple[int, int], p: float, scale: float | None,
) -> Tensor:  # fmt: skip
    """Attention within each of the sequences that start at `offsets`, on `(tokens, heads, dim)`.

    `window` has the number of earlier and of later keys that a query sees, or -1 for all.
    """
    outputs: list[Tensor] = _flash_attention(
        query, key, value, offsets, offsets, max_length, max_length, p, window == (-1, 0), False,
        scale=scale, window_size_left=window[0], window_size_right=window[1],
    )  # fmt: skip
    return outputs[0]
