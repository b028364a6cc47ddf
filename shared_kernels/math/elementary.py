"""The operations of a traced formula, on arrays of one shape. docs/formulas.md has their accuracy.

Triton's library of such functions is of no use here. It leaves `ptxas` multiplications to fuse, so
the bits would depend on its version, and its sine needs local memory and float64.
"""

import math
from collections.abc import Callable

from shared_kernels.base.arrays import Array, get_namespace
from shared_kernels.math import primitives
from shared_kernels.math.jit import device_fn, primitive, tl
from shared_kernels.math.primitives import absolute, fma, normal_tail, reciprocal, select


def _framework_op(name: str) -> Callable[[Array], Array]:
    return lambda x: getattr(get_namespace(x).elementary, name)(x)


@device_fn
def add(a: Array, b: Array) -> Array:
    return a + b


@device_fn
def subtract(a: Array, b: Array) -> Array:
    return a - b


@device_fn
def multiply(a: Array, b: Array) -> Array:
    return a * b


@device_fn
def less(a: Array, b: Array) -> Array:
    return a < b


@device_fn
def less_equal(a: Array, b: Array) -> Array:
    return a <= b


@device_fn
def equal(a: Array, b: Array) -> Array:
    return a == b


@device_fn
def logical_and(a: Array, b: Array) -> Array:
    return a & b


@device_fn
def logical_or(a: Array, b: Array) -> Array:
    return a | b


@device_fn
def logical_not(a: Array) -> Array:
    return ~a


@primitive(host=lambda a, b: select((b < a) | (b != b), b, a))
def minimum(a: Array, b: Array) -> Array:
    """Return the smaller of `a` and `b`, propagating NaN."""
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@primitive(host=lambda a, b: select((a < b) | (b != b), b, a))
def maximum(a: Array, b: Array) -> Array:
    """Return the larger of `a` and `b`, propagating NaN."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@primitive(host=lambda x: get_namespace(x).exp(x))
def exp(x: Array) -> Array:
    return primitives.exp(x, 1.0)


@primitive(host=lambda x: get_namespace(x).expm1(x))
def expm1(x: Array) -> Array:
    return primitives.expm1(x, 1.0)


@primitive(host=_framework_op("sqrt"))
def sqrt(x: Array) -> Array:
    asm: tl.constexpr = "sqrt.approx.ftz.f32 $0, $1;"
    return tl.inline_asm_elementwise(asm, "=f,f", [x], tl.float32, True, 1)


@primitive(host=_framework_op("rsqrt"))
def rsqrt(x: Array) -> Array:
    asm: tl.constexpr = "rsqrt.approx.ftz.f32 $0, $1;"
    return tl.inline_asm_elementwise(asm, "=f,f", [x], tl.float32, True, 1)


@device_fn
def _logarithm(x: Array, x_minus_1: Array) -> Array:
    """Return log x. `x_minus_1` feeds a series for 1/2 < x < 2, where `lg2` loses accuracy.

    The instruction's error bound there is only absolute.
    """
    lg2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    s = x_minus_1 * reciprocal(x_minus_1 + 2)  # log x is 2·atanh s
    t = s * s
    series = fma(fma(fma(fma(fma(t, 2 / 13, 2 / 11), t, 2 / 9), t, 2 / 7), t, 2 / 5), t, 2 / 3)
    return select((x > 0.5) & (x < 2), fma(series, t, 2.0) * s, lg2 * math.log(2))


@primitive(host=_framework_op("log"))
def log(x: Array) -> Array:
    return _logarithm(x, x - 1)


@primitive(host=_framework_op("log1p"))
def log1p(x: Array) -> Array:
    return _logarithm(x + 1, x)


@device_fn
def _reduce_angle(x: Array) -> Array:
    """Return `x` if |x| < 2¹⁷, and else the same angle within [-π, π].

    With x = m·2^e, the fraction of a turn is m times the 64 bits of 1/2π from bit e on, modulo 2⁶⁴.
    A PTX shift by 64 or more, or by a negative amount, gives 0. Threads with a small x jump over
    it all, which Triton has no way to say.
    """
    asm: tl.constexpr = (
        "{ .reg .pred small; .reg .b32 bits, e, n, low, high; .reg .b64 w, part; .reg .f32 a, b; "
        "mov.f32 a, $1; abs.f32 b, a; setp.ltu.f32 small, b, 0f48000000; @small bra DONE; "
        "mov.b32 bits, $1; bfe.u32 e, bits, 23, 8; "
        "sub.u32 n, e, 142; shl.b64 w, 0x0028be60db939105, n; "
        "sub.u32 n, 206, e; shr.u64 part, 0x4a7f09d5f47d4d37, n; or.b64 w, w, part; "
        "sub.u32 n, e, 206; shl.b64 part, 0x4a7f09d5f47d4d37, n; or.b64 w, w, part; "
        "sub.u32 n, 270, e; shr.u64 part, 0x7036d8a5664f10e4, n; or.b64 w, w, part; "
        "and.b32 n, bits, 0x7fffff; or.b32 n, n, 0x800000; cvt.u64.u32 part, n; "
        "mul.lo.u64 w, w, part; mov.b64 {low, high}, w; "
        # From 2⁻³² turns to radians, in two parts so that it is rounded once.
        "and.b32 low, high, 0xff; sub.s32 high, high, low; "
        "cvt.rn.f32.s32 a, high; cvt.rn.f32.s32 b, low; mul.rn.f32 b, b, 0f30C90FDB; "
        "fma.rn.f32 b, a, 0fA43BBD2E, b; fma.rn.f32 a, a, 0f30C90FDB, b; "
        # The sign of x, and NaN for an infinity.
        "copysign.f32 b, $1, 0f3F800000; mul.rn.f32 a, a, b; fma.rn.f32 a, $1, 0f00000000, a; "
        "DONE: mov.f32 $0, a; }"
    )
    return tl.inline_asm_elementwise(asm, "=f,f", [x], tl.float32, True, 1)


@device_fn
def _sine(x: Array, rounded: Array, half_turns: Array) -> Array:
    """sin(x - half_turns·π), negated if the last bit of `rounded` is set."""
    r = fma(half_turns, -3.1415927410125732, x)
    r = fma(half_turns, 3.4302490200117637e-15, fma(half_turns, 8.742277657347586e-08, r))
    t = r * r
    p = fma(fma(fma(t, 2.6318462e-06, -1.9821830e-04), t, 8.3332353e-03), t, -0.16666666)
    bits = fma(p * t, r, r).to(tl.int32, bitcast=True)
    return (bits ^ (rounded.to(tl.int32, bitcast=True) << 31)).to(tl.float32, bitcast=True)


@primitive(host=_framework_op("sin"))
def sin(x: Array) -> Array:
    x = _reduce_angle(x)
    rounded = fma(x, 1 / math.pi, 12582912.0)  # from 1.5·2²³ on, one ulp is 1
    return _sine(x, rounded, rounded - 12582912.0)


@primitive(host=_framework_op("cos"))
def cos(x: Array) -> Array:
    x = _reduce_angle(x)
    rounded = fma(x, 1 / math.pi, 0.5) + 12582912.0
    return _sine(x, rounded, (rounded - 12582912.0) - 0.5)


@primitive(host=_framework_op("erf"))
def erf(x: Array) -> Array:
    t, a = x * x, absolute(x)
    series = fma(fma(fma(fma(fma(t, -1 / 1320, 1 / 216), t, -1 / 42), t, 0.1), t, -1 / 3), t, 1.0)
    large = fma(normal_tail(a * math.sqrt(2)), -2.0, 1.0)
    return select(a < 0.5, series * (x * (2 / math.sqrt(math.pi))), select(x < 0, -large, large))


@device_fn
def normal_cdf(x: Array) -> Array:
    """Φ(x), which unlike `1 + erf` stays accurate in the left tail."""
    tail = normal_tail(absolute(x))
    return select(x < 0, tail, 1 - tail)


@primitive(host=lambda a, b: a**b)
def power(a: Array, b: Array) -> Array:
    """a^b, which for a negative `a` needs an integer `b`."""
    magnitude = select((b == 0) | (a == 1), 1.0, exp(b * log(absolute(a))))
    signed = select(tl.floor(b * 0.5) == b * 0.5, magnitude, -magnitude)
    return select(a < 0, select(tl.floor(b) == b, signed, math.nan), magnitude)
