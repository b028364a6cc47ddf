"""The real kernels on the CPU, in Triton's interpreter, behind either package's public functions.

`TRITON_INTERPRET=1` would change every kernel in the process permanently, so the interpreter is
called directly. Patches make it run the project's inline PTX, round as the GPU does, and reject
any access outside a launch's arrays.
"""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import threading
from types import SimpleNamespace
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.language import core  # noqa: F401  (the interpreter patches the modules that it finds here)
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

import jaxact._core.launcher
from shared_kernels.base.views import View, get_strides
from shared_kernels.random import dropout
from tests.support import lowering
from tests.support.fake_gpu import use_fake_gpu
from tests.support.frameworks import Torch, to_numpy

_LOCK = threading.Lock()
_BUILDER = interpreter.InterpreterBuilder
_TINY = np.finfo(np.float32).tiny
# The overflow checks take a third of the time, and only a debug build reads their results.
_OPTIONS = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
_NUMPY_DTYPES = {
    name: interpreter._get_np_dtype(tl.dtype(name))
    for name in (*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES, *tl.dtype.STANDARD_FP_TYPES)
}
_OUTPUT_CACHE = {}
"""The output bits of each earlier launch, by kernel and arguments."""
_PHILOX_CACHE = {}


def _flush_subnormals(x):
    return np.where(abs(x) < _TINY, np.copysign(0, x), x)


def _upcast_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _reduce_angle(x):
    upcast = x.astype(np.float64)
    return np.where(abs(x) >= 2**17, np.arctan2(np.sin(upcast), np.cos(upcast)), x)


_PTX = {
    "lg2.approx.ftz.f32": lambda x: np.log2(_flush_subnormals(x).astype(np.float64)),
    "sqrt.approx.ftz.f32": lambda x: np.sqrt(_flush_subnormals(x)),
    "rsqrt.approx.ftz.f32": lambda x: 1 / np.sqrt(_flush_subnormals(x).astype(np.float64)),
    "{ .reg .pred small;": _reduce_angle,
    "ex2.approx.ftz.f32": lambda x: _flush_subnormals(np.exp2(x.astype(np.float64))),
    "rcp.approx.ftz.f32": lambda x: _flush_subnormals(1 / _flush_subnormals(x)),
    "shl.b32": _upcast_bfloat16,
    "{ .reg .pred p; setp.ne.b32": lambda x, draw, threshold, is_enabled: np.where(
        (is_enabled != 0) & (draw.astype(np.uint32) >= threshold.astype(np.uint32)), x, 0
    ),
}


def _inline_asm(builder, text, constraints, values, types, is_pure, pack):
    if text.startswith("xor.b32"):
        bits, zero = values
        result = interpreter.TensorHandle(
            (bits.data.view("u2") ^ zero.data).astype("u2").view(bits.data.dtype), bits.dtype
        )
        return SimpleNamespace(get_result=lambda i: result)
    (function,) = [f for start, f in _PTX.items() if text.startswith(start)]
    result = function(*(value.data for value in values)).astype(np.float32)
    return SimpleNamespace(get_result=lambda i: interpreter.TensorHandle(result, tl.float32))


def _cast_value(original, builder, source, target, *rounding):
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        rounded = source.data.astype(ml_dtypes.bfloat16).view(np.uint16)
        return interpreter.TensorHandle(rounded, tl.bfloat16)
    if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        return interpreter.TensorHandle(_upcast_bfloat16(source.data), tl.float32)
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.float16):
        return interpreter.TensorHandle(source.data.astype(np.float16), tl.float16)
    return original(builder, source, target, *rounding)


def _to_fp8(builder, source, target, rounding):
    """Triton's own conversion rounds ties upwards, and mishandles subnormal numbers."""
    assert (source.dtype.scalar, target.scalar) == (tl.float32, tl.float8e4nv)
    rounded = source.data.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return interpreter.TensorHandle(rounded, tl.float8e4nv)


def _fma(builder, a, b, c):
    exact = a.data.astype(np.float64) * b.data + c.data
    return interpreter.TensorHandle(exact.astype(np.float32), tl.float32)


def _dot(builder, a, b, accumulator, precision, *_):
    """Accumulate in index order for any tile shape. TensorFloat-32 truncates its operands."""

    def get_operand(handle):
        if handle.dtype.scalar == tl.bfloat16:
            return _upcast_bfloat16(handle.data)
        is_tf32 = handle.dtype.scalar == tl.float32 and precision.name == "TF32"
        return (
            (handle.data.view("i4") & -0x2000).view("f4") if is_tf32 else handle.data.astype("f4")
        )

    sums = accumulator.data.copy()
    for column, row in zip(get_operand(a).T, get_operand(b), strict=True):
        sums += column[:, None] * row
    return interpreter.TensorHandle(sums, tl.float32)


def _get_numpy_dtype(original, dtype):
    """`original(dtype)` from a table, which Triton would rebuild for every value."""
    name = dtype.scalar.name
    return _NUMPY_DTYPES[name] if name in _NUMPY_DTYPES else original(dtype)


def _get_cached_words(original, key, row, group):
    """Cache Philox, which takes a third of a dropout kernel's time. Most tests reuse a key."""
    if not isinstance(row, tl.tensor):  # another thread is tracing the portable path
        return original(key, row, group)
    cache_key = tuple((str(word.type), word.handle.data.tobytes()) for word in (*key, row, group))
    if cache_key not in _PHILOX_CACHE:
        _PHILOX_CACHE[cache_key] = original(key, row, group)
    return _PHILOX_CACHE[cache_key]


def _get_last_offset(tensor):
    """The offset in bytes of the last element of `tensor`."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.itemsize * sum((size - 1) * stride for size, stride in axes)


def _check_bounds(tensors, pointers, mask, stored=()):
    """Return the accessed addresses, each of which must be in `tensors` or in an array `stored`."""
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    in_bounds = np.zeros(addresses.shape, bool)
    for tensor in tensors:
        start = tensor.data_ptr()
        in_bounds |= (addresses >= start) & (addresses <= start + _get_last_offset(tensor))
    if stored and not in_bounds.all():
        in_bounds |= np.isin(addresses, np.concatenate(stored))
    assert in_bounds.all(), "the kernel accessed memory out of bounds"
    return addresses


def _make_patches(inputs, outputs):
    load, store = _BUILDER.create_masked_load, _BUILDER.create_masked_store
    patch_tensor, stored = interpreter._patch_lang_tensor, []

    def checked_load(builder, pointers, mask, other, *args, **kwargs):
        _check_bounds(inputs, pointers, mask, stored)  # an output, only once it is written
        if other is None and pointers.get_element_ty() == tl.float32:  # undefined, so load NaN
            other = interpreter.TensorHandle(np.full(pointers.data.shape, np.nan, "f4"), tl.float32)
        return load(builder, pointers, mask, other, *args, **kwargs)

    def checked_store(builder, pointers, values, mask, *args, **kwargs):
        stored.append(_check_bounds(outputs, pointers, mask))
        return store(builder, pointers, values, mask, *args, **kwargs)

    def patch_index(tensor, scope):  # Triton 3.6 takes int() of a vector, which NumPy 2.5 refuses
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    yield mock.patch.multiple(
        interpreter,
        _patch_lang_tensor=patch_index,
        _get_np_dtype=functools.partial(_get_numpy_dtype, interpreter._get_np_dtype),
    )
    yield mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS)
    get_words = functools.partial(_get_cached_words, dropout.group_words.fn)
    yield mock.patch.object(dropout.group_words, "fn", get_words)
    yield mock.patch.object(JITFunction, "__call__", lambda self, *a, **k: self.fn(*a, **k))
    yield mock.patch.multiple(
        _BUILDER,
        create_inline_asm=_inline_asm,
        cast_impl=functools.partialmethod(functools.partial(_cast_value, _BUILDER.cast_impl)),
        create_dot=_dot,
        create_fma=_fma,
        create_fp_to_fp=_to_fp8,
        create_masked_load=checked_load,
        create_masked_store=checked_store,
    )


def _view_bits(tensor):
    """A writable view that autograd and dispatch modes do not see."""
    if not tensor.numel():
        return np.empty(0)
    size = tensor.itemsize
    memory = (ctypes.c_char * (_get_last_offset(tensor) + size)).from_address(tensor.data_ptr())
    return np.ndarray(tensor.shape, f"u{size}", memory, strides=[size * s for s in tensor.stride()])


def _get_fingerprint(argument):
    """A hashable summary of everything that a kernel can read from `argument`."""
    if not isinstance(argument, torch.Tensor):
        return repr(argument)
    layout = argument.dtype, argument.shape, argument.stride(), argument.data_ptr() % 64
    return layout, hashlib.sha256(_view_bits(argument).tobytes()).digest()


def _interpret(launch, arguments):
    """Run a launch on CPU tensors and integers, its outputs among them.

    The interpreter is deterministic, so a launch whose arguments are bitwise equal to those of an
    earlier one gets its outputs from `_OUTPUT_CACHE`.
    """
    count = len(launch.get_inputs())
    groups = arguments[:count], arguments[count:]
    inputs, outputs = ([t for t in group if isinstance(t, torch.Tensor)] for group in groups)
    outputs = inputs[:1] if launch.in_place else outputs
    # The repr is needed because -0.0 == 0.0, and the values because names may repeat.
    constants = *launch.constants.values(), repr(launch.constants)
    key = launch.kernel.fn, launch.grid, constants, *map(_get_fingerprint, arguments)
    if key in _OUTPUT_CACHE:
        for tensor, bits in zip(outputs, _OUTPUT_CACHE[key], strict=True):
            _view_bits(tensor)[...] = bits
    else:
        _run_programs(launch, arguments, inputs, outputs)
        _OUTPUT_CACHE[key] = [_view_bits(tensor).copy() for tensor in outputs]


def _run_programs(launch, arguments, inputs, outputs):
    with _LOCK, contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        for patch in _make_patches(inputs, outputs):
            stack.enter_context(patch)
        stack.callback(interpreter._patch_lang(_interpret).restore)
        values = list(map(interpreter._implicit_cvt, arguments))
        interpreter.interpreter_builder.set_grid_dim(*launch.grid)
        for index in np.ndindex(*launch.grid):
            interpreter.interpreter_builder.set_grid_idx(*index)
            launch.kernel.fn(*values, **launch.constants)


def _allocate_poisoned(shape, strides, dtype):
    """A tensor filled with NaN, or -1 for integers, so that a test detects unwritten elements."""
    poison = torch.nan if dtype.is_floating_point else -1
    return torch.empty_strided(shape, strides, dtype=dtype).fill_(poison)


def _compile_kernel(launch, examples):
    def convert_argument(argument, example):
        if example is None or isinstance(example, int):
            return argument
        if not argument:  # a null pointer, which has only a type
            return torch.empty(0, dtype=getattr(example, "dtype", example))
        was_aligned = isinstance(example, torch.dtype) or example.data_ptr() % 16 == 0
        assert argument % 16 == 0 or not was_aligned, "the kernel was compiled for aligned memory"
        return argument.tensor

    return lambda grid, *arguments: _interpret(
        launch._replace(grid=grid), [*map(convert_argument, arguments, examples)]
    )


def _launch_from_jax(launch, inputs, outputs):
    def run_on_host(*arrays):
        tensors = iter(map(Torch("cpu").array, arrays))
        results = [
            _allocate_poisoned(
                out.shape, get_strides(View(out.shape, "")), getattr(torch, str(out.dtype))
            )
            for out in outputs
        ]
        arguments = [a if isinstance(a, int) else next(tensors) for a in inputs]
        _interpret(launch, arguments + results)
        return list(map(to_numpy, arguments[:1] if launch.in_place else results))

    return jax.pure_callback(run_on_host, outputs, *(a for a in inputs if not isinstance(a, int)))


@contextlib.contextmanager
def kernels_on_cpu(package):
    if package == "torch":
        with use_fake_gpu(_compile_kernel, _allocate_poisoned):
            yield
        return
    with (
        lowering.lower_per_shard(jaxact._core.launcher.run_on_cuda),
        mock.patch.object(jaxact._core.launcher, "launch_kernel", _launch_from_jax),
    ):
        yield
