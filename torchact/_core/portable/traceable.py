"""A pass on full tensors, in operations that autograd and the tracers can record."""

from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution import portable
from shared_kernels.random.keys import KeyWords
from torchact._core.runtime.arrays import words_to_tensor


def run_pass(call: Call, arrays: Arrays, key_words: KeyWords = ()) -> Arrays:
    """Return the results of `call` on `arrays` by name. `key_words` is a host dropout key."""
    # Strides steer PyTorch between vector and scalar code, which round differently.
    dense = {name: tensor.contiguous() for name, tensor in arrays.items()}
    return portable.run_portable(call, add_key_array(call, dense, key_words))


def add_key_array(call: Call, arrays: Arrays, key_words: KeyWords) -> Arrays:
    """Return `arrays`, plus the host key `key_words` as the tensor `key` unless it is empty."""
    if not key_words:
        return arrays
    like = next(iter(arrays.values()))
    key = words_to_tensor(like.device, key_words).expand(*like.shape[: call.batch_dims], -1)
    return {**arrays, "key": key}
