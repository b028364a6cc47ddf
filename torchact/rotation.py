"""Rotary position embedding, alone or after the norm of each head."""

from torch import Tensor

from shared_kernels.base.scalars import REQUIRED
from shared_kernels.families.rotary import calls
from shared_kernels.families.rotary.options import Pairs
from torchact._core.dispatch import apply
from torchact._core.interop import fx


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, pairs: Pairs = REQUIRED, rotary_dim: int | None = None
) -> Tensor:
    """Apply rotary position embedding (RoPE) to queries or keys.

        y = x * cos + rotate_pairs(x) * sin

    The columns of `x` form pairs, and `rotate_pairs` turns each pair `(a, b)` into `(-b, a)`. So
    each pair is rotated by the angle whose cosine and sine are in the *tables* `cos` and `sin`. The
    result meets the same accuracy bound as the norms.

    Args:
        x: The input, of shape `(..., D)`, where D is the width of one attention head.
        cos, sin: The tables. Their leading axes broadcast against those of `x`: for `x` of shape
            `(batch, S, heads, D)` they are `(S, 1, D)`. Without `rotary_dim`, their last axis must
            have size D. With it, the size is R for one entry per column, or R/2 for one entry per
            pair. With one entry per column, the two entries of a pair may differ. A table that
            needs a gradient gets one.
        pairs: `"halves"` pairs column `i` with column `i + R/2`, as in Llama, Qwen and GPT-NeoX.
            `"interleaved"` pairs each even column with the next one, as in GPT-J. There is no
            default, because the wrong choice gives wrong results without an error.
        rotary_dim: R, the even number of leading columns that are rotated. The others pass through
            unchanged. By default, all D columns are rotated.

    Returns:
        An array of the shape and dtype of `x`.

    In PyTorch:
        A dense tensor whose leading axes are permuted, such as a `(B, H, S, D)` view of a
        `(B, S, H, D)` tensor, is read in place, and its result has the same strides. All other
        results are contiguous.

    Example:
        >>> import torch, torchact
        >>> x = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
        >>> cos, sin = torch.zeros((1, 4)), torch.ones((1, 4))  # a quarter turn
        >>> torchact.rope(x, cos, sin, pairs="halves")
        tensor([[-3., -4.,  1.,  2.]])
        >>> torchact.rope(x, cos, sin, pairs="interleaved")
        tensor([[-2.,  1., -4.,  3.]])
    """
    if fx.has_proxy(x, cos, sin):
        return fx.record_call(rope, locals())
    call = calls.rope_call(pairs)
    return apply(call, calls.name_arrays(call, x, cos, sin, rotary_dim))[0]


def rms_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    eps: float = REQUIRED,
    pairs: Pairs = REQUIRED,
    weight_offset: float = 0.0,
    rotary_dim: int | None = None,
) -> Tensor:
    """Normalise each attention head and then rotate it, in one kernel.

        y = rope(rms_norm(x, weight), cos, sin)

    Nothing is rounded between the two steps. The norm covers all D columns of `x`, even if
    `rotary_dim` rotates fewer. `weight` has shape `(D,)` or is None, and `eps` and `weight_offset`
    are as for `rms_norm`. The other arguments and the result are as for `rope`.

    Example:
        >>> import torch, torchact
        >>> x, weight = torch.tensor([[1.0, 7.0]]), torch.ones(2)
        >>> cos, sin = torch.zeros((1, 2)), torch.ones((1, 2))  # a quarter turn
        >>> torchact.rms_norm_rope(x, weight, cos, sin, eps=1e-6, pairs="halves")
        tensor([[-1.4000,  0.2000]])
    """
    if fx.has_proxy(x, weight, cos, sin):
        return fx.record_call(rms_norm_rope, locals())
    call = calls.norm_rope_call(pairs, eps, weight_offset)
    return apply(call, calls.name_arrays(call, x, cos, sin, rotary_dim, weight))[0]
