"""A linear layer whose matmuls run in 8 bits."""

from collections.abc import Sequence

from torch import Tensor

from shared_kernels.base.arrays import as_matrix
from shared_kernels.base.family import Call
from shared_kernels.composites.fp8_linear import FP8_LINEAR, Options
from torchact._core import composites, dispatch
from torchact._core.compat import dispatcher, tensor_types
from torchact._core.interop import fx, jagged
from torchact._core.runtime.matmul import FP8_MULTIPLE, undo_transpose


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer whose three matmuls run on 8-bit operands.

        y = x @ weight + bias      # with weight.T in PyTorch

    Before each matmul, forward and backward, both operands are rounded to float8 e4m3. Each of
    their vectors along the summed axis is first divided by a *scale*: the least power of two that
    brings it within ±448. The scales come from the values at hand, so there is no state. A matmul
    of normal random numbers is then about 4% off. [Train in fp8](fp8.md) says when that pays.

    Results and gradients have the dtype of `x`, and the backward pass saves `x` in 8 bits. The
    gradient of `bias` is summed without rounding. A vector with a NaN or an infinity gives no
    finite result. There are no second derivatives and no forward mode.

    On a GPU it needs bfloat16 and sm_89 or later, and raises otherwise. The portable path makes the
    same casts on any device, and also takes float16 and float32.

    Args:
        x: The input, of shape `(..., K)`.
        weight: The matrix, in the dtype of `x`, laid out as in the framework's linear layers:
            `(K, N)` in JAX and `(N, K)` in PyTorch.
        bias: An array of shape `(N,)`, or None.

    Returns:
        An array of shape `(..., N)`.

    In PyTorch:
        Under autocast, all three arguments are converted to its dtype, as for `F.linear`. Under
        `torch.func` and `torch.export`, the values are the same but `x` is saved in 16 bits.

    Example:
        >>> import torch, torchact
        >>> x = torch.tensor([[17.0, 2.0]], dtype=torch.bfloat16)  # in 8 bits, 17 becomes 16
        >>> torchact.fp8_linear(x, torch.ones((1, 2), dtype=torch.bfloat16))
        tensor([[18.]], dtype=torch.bfloat16)
    """
    if fx.has_proxy(x, weight, bias):
        return fx.record_call(fp8_linear, locals())
    return fp8_linear_siblings(x, [weight], [bias])[0]


def fp8_linear_siblings(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """Return `fp8_linear(x, weight, bias)` for each weight and bias. Internal.

    `x` is cast once and saved once. In eager mode, the backward pass skips an unused output.
    """
    if jagged.is_jagged(x):
        raise TypeError("x is a jagged tensor, and fp8_linear needs a dense one; pass its values()")
    suffixes = ("", *[f"{index}" for index in range(1, len(weights))])
    named_weights = {f"weight{s}": weight for s, weight in zip(suffixes, weights, strict=True)}
    named_biases = {f"bias{s}": bias for s, bias in zip(suffixes, biases, strict=True)}
    operands = dispatch.autocast_operands(x=x, **named_weights)
    call = Call(FP8_LINEAR, Options(1, FP8_MULTIPLE, suffixes))
    call, arrays = dispatch.prepare_call(call, {**operands, **named_biases})

    inputs = {**operands, "x": as_matrix(operands["x"])}
    layouts = {name: undo_transpose(operands[name]) for name in named_weights}
    if all(is_transposed for is_transposed, _ in layouts.values()):
        call = call.replace(options=Options(0, FP8_MULTIPLE, suffixes))
        inputs.update({name: weight for name, (_, weight) in layouts.items()})
    cast_biases = {n: arrays[n].to(inputs["x"].dtype) for n in named_biases if n in arrays}
    if cast_biases and tensor_types.is_dtensor(x):  # each shard of a split sum would add the bias
        unbiased = zip(composites.apply(call, inputs), named_biases, strict=True)
        outputs = [y.add(cast_biases[name]) if name in cast_biases else y for y, name in unbiased]
    else:
        outputs = [*composites.apply(call, {**inputs, **cast_biases})]
    return tuple([dispatcher.reshape_result(y, (*x.shape[:-1], y.shape[-1])) for y in outputs])
