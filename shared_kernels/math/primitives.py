"""The operations that device functions are made of: a Triton body and a host body each.

The Triton bodies take float32 and hold the project's only inline PTX. Kernels compile with
floating-point fusion off, so a multiply-add is fused exactly where `fma` says so. `upcast` and
`zero_unless` serve only the kernels and have no host body.

The host bodies take float32 or float64, and second derivatives differentiate through them. They
therefore all treat 0 as positive: each side of a `select(x < 0, ...)` is then a smooth function up
to and including 0, where the frameworks' own `abs` and `maximum` have derivatives of 0 or 1/2.
"""

import math
from collections.abc import Callable

from shared_kernels.base.arrays import Array, get_namespace
from shared_kernels.math.jit import device_fn, primitive, tl


def _with_override(name: str, host: Callable[..., Array]) -> Callable[..., Array]:
    """Return a function that calls the namespace's override of `name`, or else `host`."""
    return lambda x, *others: (getattr(get_namespace(x), name) or host)(x, *others)


@primitive(host=lambda condition, a, b: get_namespace(condition).where(condition, a, b))
def select(condition: Array, a: Array, b: Array) -> Array:
    """`a` where `condition` holds, else `b`. At least one of the two is an array."""
    return tl.where(condition, a, b)


@primitive(host=_with_override("absolute", lambda x: select(x < 0, -x, x)))
def absolute(x: Array) -> Array:
    """|x|."""
    return tl.abs(x)


@primitive(host=_with_override("clamp_max", lambda x, bound: select(x > bound, bound, x)))
def clamp_max(x: Array, bound: float) -> Array:
    """min(x, bound), keeping NaN."""
    return tl.minimum(x, tl.full((), bound, tl.float32), tl.PropagateNan.ALL)


@primitive(host=_with_override("clamp_min", lambda x, bound: select(x < bound, bound, x)))
def clamp_min(x: Array, bound: float) -> Array:
    """max(x, bound), keeping NaN."""
    return tl.maximum(x, tl.full((), bound, tl.float32), tl.PropagateNan.ALL)


@device_fn
def clamp(x: Array, low: float, high: float) -> Array:
    """Return `x` clamped to [low, high], propagating NaN."""
    return clamp_max(clamp_min(x, low), high)


@primitive(host=_with_override("full_like", lambda x, value: select(x > math.inf, x, value)))
def full_like(x: Array, value: float) -> Array:
    """`value` in the shape and dtype of `x`."""
    return tl.full(x.shape, value, tl.float32)


@primitive(host=lambda a, b, c: a * b + c if type(a) is float else get_namespace(a).fma(a, b, c))
def fma(a: Array, b: Array, c: Array) -> Array:
    """a·b + c, rounded once on the GPU."""
    return tl.fma(a, tl.cast(b, tl.float32), tl.cast(c, tl.float32))


@primitive(host=lambda x: 1 / x)
def reciprocal(x: Array) -> Array:
    """1 / x within 1 ulp, in one instruction."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@primitive(host=lambda x: 2**x)
def exp2(x: Array) -> Array:
    """2^x within 2 ulp, in one instruction. Results below 2^-126 are 0."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@primitive(host=lambda x, rate: get_namespace(x).exp(rate * x))
def exp(x: Array, rate: float) -> Array:
    """e^(rate·x). The rate shares one multiplication, and one rounding, with the change of base."""
    return exp2(x * (rate * math.log2(math.e)))


@primitive(host=lambda x, rate: get_namespace(x).expm1(rate * x))
def expm1(x: Array, rate: float) -> Array:
    """e^(rate·x) - 1, by Taylor's series where the subtraction would cancel."""
    z = x * rate
    series = fma(fma(fma(fma(fma(z, 1 / 720, 1 / 120), z, 1 / 24), z, 1 / 6), z, 1 / 2), z, 1.0)
    return select(absolute(z) < 0.3, series * z, exp(x, rate) - 1)


@device_fn
def normal_density(a: Array) -> Array:
    """φ(a), the density of the standard normal distribution."""
    return exp(a * a, -0.5) * (1 / math.sqrt(2 * math.pi))


@device_fn
def scaled_tail(a: Array) -> Array:
    """Φ(-a)·exp(a²/2) for a ≥ 0, by a polynomial from tools/fit_normal_tail.py.

    It is off by at most 2.7e-7 for a < 3.2, and 7e-6 up to 13.
    """
    t = reciprocal(fma(a, 0.34375, 1.0))
    p = fma(t, 0.044508643, -0.19361167)
    p = fma(p, t, 0.24243306)
    p = fma(p, t, -0.014065634)
    p = fma(p, t, 0.1507029)
    p = fma(p, t, 0.1326197)
    p = fma(p, t, 0.13741288)
    return p * t


@primitive(host=lambda a: 0.5 * get_namespace(a).erfc(a * math.sqrt(0.5)))
def normal_tail(a: Array) -> Array:
    """Φ(-a) for a ≥ 0, accurate relative to its own size.

    With dropout on, the kernel is instruction-bound, and `tl.erf` takes too many.
    """
    scaled = scaled_tail(a)
    return exp(a * a, -0.5) * scaled


@device_fn
def fast_normal_tail(a: Array) -> Array:
    """Φ(-a) for 0 ≤ a ≤ 14, good enough for 16-bit results, in 9 instructions instead of 13.

    The polynomial comes from tools/fit_normal_tail.py and is worth 0.06 ulp. At 14 the result is 0.
    """
    p = fma(a, 4.5106166e-08, -2.5706108e-06)
    p = fma(p, a, 6.33818e-05)
    p = fma(p, a, -0.0008975545)
    p = fma(p, a, 0.008237622)
    p = fma(p, a, -0.05314204)
    p = fma(p, a, -0.45953968)
    p = fma(p, a, -1.1507317)
    return exp2(fma(p, a, -1.0000392))


@device_fn
def upcast(x: Array, PAIRS: bool) -> Array:
    """Return `x` as float32. Left to `ptxas`, a bfloat16 pair takes three instructions, not two.

    PAIRS says that each thread holds neighbouring elements.
    """
    if PAIRS and x.dtype == tl.bfloat16:
        asm: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(asm, "=r,=r,r", [x], tl.float32, True, 2)
    else:
        return x.to(tl.float32)


@device_fn
def opaque_copy(x: Array, zero: Array) -> Array:
    """A copy of a 16-bit tile, made by way of a `zero` that the compiler cannot tell is 0.

    Otherwise it upcasts a tile once and holds the result for all uses, in twice the registers.
    """
    if x.dtype.primitive_bitwidth == 16:
        asm: tl.constexpr = "xor.b32 $0, $1, $2;"
        return tl.inline_asm_elementwise(asm, "=r,r,r,r", [x, zero], x.dtype, True, 2)
    else:
        return x


@device_fn
def zero_unless(x: Array, draw: Array, threshold: Array, enabled: Array) -> Array:
    """`x` where `enabled` is not 0 and `draw >= threshold` as unsigned words, else 0.

    It is two instructions. Left to LLVM it becomes four: the condition splits into two selects,
    which then move past the rounding to 16 bits and have to unpack the pairs again.
    """
    asm: tl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $4, 0; setp.ge.and.u32 p, $2, $3, p; "
        "selp.f32 $0, $1, 0f00000000, p; }"
    )
    operands = [x, draw, threshold, enabled]
    return tl.inline_asm_elementwise(asm, "=f,f,r,r,r", operands, tl.float32, True, 1)


@primitive(host=lambda word, factor: get_namespace(word).multiply_wide(word, factor))
def multiply_wide(word: Array, factor: int) -> tuple[Array, Array]:
    """The high and low words of an unsigned 32 × 32-bit product: one `mul.wide.u32`."""
    product = word.to(tl.uint64) * factor
    return (product >> 32).to(tl.uint32), product.to(tl.uint32)
