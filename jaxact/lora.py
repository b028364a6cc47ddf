"""A linear layer with a LoRA adapter."""

from jax import Array
from jax.typing import ArrayLike

from jaxact._core import composites, dispatch
from jaxact._core.arrays import as_array
from jaxact._core.interception import check_no_qwix_rule
from jaxact.keys import Key
from shared_kernels.composites.lora_linear import check_arrays, make_call


def lora_linear(
    x: ArrayLike,
    weight: ArrayLike,
    lora_a: ArrayLike,
    lora_b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    scale: float = 1.0,
    p: float = 0.0,
    training: bool = True,
    key: Key | None = None,
) -> Array:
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

    Example:
        >>> import jaxact, jax.numpy as jnp
        >>> x, weight = jnp.ones((1, 2)), jnp.ones((2, 3))
        >>> lora_a, lora_b = jnp.ones((2, 1)), jnp.ones((1, 3))
        >>> jaxact.lora_linear(x, weight, lora_a, lora_b, scale=0.5)
        Array([[3., 3., 3.]], dtype=float32)
    """
    check_no_qwix_rule("lora_linear")
    inputs = {"x": x, "weight": weight, "lora_a": lora_a, "lora_b": lora_b}
    inputs |= {} if bias is None else {"bias": bias}
    call, arrays = make_call(scale, p, training), {n: as_array(n, a) for n, a in inputs.items()}
    check_arrays(call, arrays, is_transposed=True)  # so that a message shows the caller's shapes
    is_vector = arrays["x"].ndim == 1
    arrays = {name: array if name == "x" else array.T for name, array in arrays.items()}
    arrays["x"] = arrays["x"][None] if is_vector else arrays["x"]
    y: Array = composites.apply(*dispatch.prepare_call(call, arrays, key))[0]
    return y[0] if is_vector else y
