"""What counts as a dropout key, and how `fold_in` derives one key from another."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from shared_kernels.base.arrays import Array
from shared_kernels.math.jit import device_fn

KeyWords = tuple[int, ...]

_FORMS = "an integer in [0, 2**64), a JAX key, or an array of two or four 32-bit words"


def check_key_array(shape: Sequence[int], dtype: str) -> None:
    """Check the `shape` and `dtype` of a key array, whose values may be on the device."""
    if "int" not in dtype or (len(shape) > 0 and not dtype.endswith(("32", "64"))):
        raise TypeError(f"key has dtype {dtype}; it must be {_FORMS}")
    if tuple(shape) not in ((), (2,), (4,)):
        raise ValueError(f"key has shape {tuple(shape)}; it must be {_FORMS}")


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def host_words(key: Any) -> KeyWords:
    """Check a `key` in host memory, and return it as two or four unsigned 32-bit words."""
    if not isinstance(key, int) and hasattr(type(key), "tolist"):
        check_key_array(key.shape, str(key.dtype))
        key = key.tolist()
    if _is_integer(key):
        if not 0 <= key < 2**64:
            raise ValueError(f"key is {key}; it must be {_FORMS}")
        return key // 2**32, key % 2**32
    if type(key).__name__ in ("Rngs", "RngStream"):
        raise TypeError(f"key is an {type(key).__name__}; draw a key from it, as in rngs.dropout()")
    if not isinstance(key, (list, tuple)) or not all(_is_integer(word) for word in key):
        raise TypeError(f"key is {key!r}; it must be {_FORMS}")
    if len(key) not in (2, 4) or not all(-(2**31) <= word < 2**32 for word in key):
        raise ValueError(f"key is {key!r}; it must be {_FORMS}")
    return tuple(int(word) % 2**32 for word in key)


def to_int32(word: int) -> int:
    """The int32 with the same bits as an unsigned word."""
    return (word + 2**31) % 2**32 - 2**31


def check_counter_array(shape: Sequence[int], dtype: str) -> None:
    """Check an array given as the `n` of `fold_in`."""
    if "int" not in dtype or len(shape) > 0:
        raise TypeError(f"n has dtype {dtype} and shape {tuple(shape)}; it must be one integer")


def host_counter(n: Any) -> int:
    """Check the counter `n` of `fold_in` in host memory, and return it as an integer."""
    if not isinstance(n, int) and hasattr(type(n), "tolist"):
        check_counter_array(n.shape, str(n.dtype))
        n = n.tolist()
    if not _is_integer(n):
        raise TypeError(f"n is {n!r}; it must be one integer")
    if not 0 <= n < 2**32:
        raise ValueError(f"n is {n}; it must be in [0, 2**32)")
    return n  # type: ignore[no-any-return]


@device_fn
def _threefry_round(x0: Array, x1: Array, bits: int) -> tuple[Array, Array]:
    x0 = (x0 + x1) & 0xFFFFFFFF
    return x0, x0 ^ (((x1 << bits) & 0xFFFFFFFF) | (x1 >> (32 - bits)))


@device_fn
def _threefry(x0: Array, x1: Array, k0: Array, k1: Array, step: int) -> tuple[Array, Array]:
    x0, x1 = (x0 + k0) & 0xFFFFFFFF, (x1 + k1 + step) & 0xFFFFFFFF
    if step < 5:
        x0, x1 = _threefry_round(x0, x1, 17 if step % 2 else 13)
        x0, x1 = _threefry_round(x0, x1, 29 if step % 2 else 15)
        x0, x1 = _threefry_round(x0, x1, 16 if step % 2 else 26)
        x0, x1 = _threefry_round(x0, x1, 24 if step % 2 else 6)
        x0, x1 = _threefry(x0, x1, k1, k0 ^ k1 ^ 0x1BD11BDA, step + 1)
    return x0, x1


@device_fn
def fold_words(w0: Array, w1: Array, n: Array) -> tuple[Array, Array]:
    """The words of `jax.random.fold_in`: Threefry-2x32-20 of the counter (0, n).

    It takes unsigned words held in Python integers or int64 arrays.
    """
    return _threefry(n * 0, n, w0, w1, 0)
