"""A linear layer with a LoRA adapter."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shared_kernels.base.arrays import as_matrix
from shared_kernels.base.family import Arrays, Call
from shared_kernels.composites.lora_linear import make_call
from shared_kernels.random.keys import KeyWords
from torchact._core import composites, dispatch
from torchact._core.compat import dispatcher, tensor_types
from torchact._core.interop import fx, jagged
from torchact.keys import Key


def lora_linear(
    x: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
) -> Tensor:
    """Apply a linear layer with a LoRA adapter, and dropout on the adapter's input.

        y = x @ weight + bias + scale * dropout(x, p) @ lora_a @ lora_b    # with .T in PyTorch

    The matmuls accumulate into one result, in both passes. The mask is that of `dropout` with the
    same key, and neither it nor the dropped input is stored. A `weight` that needs no gradient
    costs no matmul for one. Most matmuls are the framework's own, so the results of the two
    packages are close but not equal in every bit.

    The adapter may be float32 beside a 16-bit `x`. It is then multiplied in the dtype of `x`, and
    its gradients are accumulated and returned in float32.

    Args:
        x: The input, of shape `(..., K)`.
        weight: The base matrix, in the dtype of `x`, laid out as in the framework's linear layers:
            `(K, N)` in JAX and `(N, K)` in PyTorch.
        lora_a: The down projection, with a rank R from 1 to 256: `(K, R)` in JAX and `(R, K)` in
            PyTorch.
        lora_b: The up projection: `(R, N)` in JAX and `(N, R)` in PyTorch.
        bias: An array of shape `(N,)`, or None.
        scale: The factor on the adapter's term, such as `alpha / R`. It is a Python number.
        p, training, key: Dropout of the adapter's input, as for `dropout`.

    Returns:
        An array of shape `(..., N)`, in the dtype of `x`.

    In PyTorch:
        Under autocast, the matmuls run in its dtype, as for `F.linear`. For PEFT's layers, use
        `hf.patch`.

    Example:
        >>> import torch, torchact
        >>> x, weight = torch.ones((1, 2)), torch.ones((3, 2))
        >>> lora_a, lora_b = torch.ones((1, 2)), torch.ones((3, 1))
        >>> torchact.lora_linear(x, weight, lora_a, lora_b, scale=0.5)
        tensor([[3., 3., 3.]])
    """
    if fx.has_proxy(x, weight, lora_a, lora_b, bias, key):
        return fx.record_call(lora_linear, locals())
    matrices = {"weight": weight, "lora_a": lora_a, "lora_b": lora_b}
    for name, matrix in matrices.items():
        dispatch.check_tensor(name, matrix, x if isinstance(x, Tensor) else matrix)
    return lora_linear_siblings(x, [{**matrices, "bias": bias}], scale, p, training, key)[0]


def lora_linear_siblings(
    x: Tensor,
    projections: Sequence[Mapping[str, Tensor | None]],
    scale: float,
    p: float,
    training: bool = True,
    key: Key | None = None,
) -> list[Tensor]:
    """Return `lora_linear(x, **projection)` for each of `projections`, of one rank. Internal.

    Each adapter has its own mask. A projection without a weight gives only its adapter's term.
    """
    if jagged.is_jagged(x):
        raise TypeError(
            "x is a jagged tensor, and lora_linear needs a dense one; pass its values()"
        )
    call, arrays, adapters = make_call(scale, p, training, len(projections)), {"x": x}, {}
    for s, projection in zip(call.options.suffixes, projections, strict=True):
        for name, tensor in projection.items():
            # The composite casts float32 adapters itself, so that their gradients stay in float32.
            if name.startswith("lora") and getattr(tensor, "dtype", None) == torch.float32:
                adapters[name + s] = tensor
            elif tensor is not None:
                arrays[name + s] = tensor
    call, arrays = dispatch.prepare_call(call, {**dispatch.autocast_operands(**arrays), **adapters})
    arrays, key_words = dispatch.with_key(call, arrays, key)
    if tensor_types.is_dtensor(x):  # each shard of a split sum would add the bias
        biases = [arrays.pop(f"bias{s}", None) for s in call.options.suffixes]
        pairs = zip(_run_composite(call, arrays, key_words), biases, strict=True)
        return [y if bias is None else y + bias.to(y.dtype) for y, bias in pairs]
    return _run_composite(call, arrays, key_words)


def _run_composite(call: Call, arrays: Arrays, key_words: KeyWords) -> list[Tensor]:
    """`x` becomes a matrix once, and not for each matmul. A DTensor keeps its sharded axes."""
    x = arrays["x"]
    if x.ndim == 2 or (x.ndim > 2 and tensor_types.is_dtensor(x)):
        return [*composites.apply(call, arrays, key_words)]
    outputs = composites.apply(call, {**arrays, "x": as_matrix(x)}, key_words)
    return [dispatcher.reshape_result(y, (*x.shape[:-1], y.shape[1])) for y in outputs]
