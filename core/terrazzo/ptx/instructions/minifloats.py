"""The float formats of 8 bits and fewer, in integer arithmetic, so that a target needs no type for them."""

from __future__ import annotations

from terrazzo.ir import Expr
from terrazzo.ir.types import FloatFormat, f8e4nv, f8e5, f32, i32, u32
from terrazzo.ptx.words import bits_of

assert f8e4nv.format is not None and f8e5.format is not None
FORMATS = {
    "e4m3": f8e4nv.format,
    "e5m2": f8e5.format,
    "e3m2": FloatFormat(3, 2, 3, 28.0, None, has_infinity=False),
    "e2m3": FloatFormat(2, 3, 1, 7.5, None, has_infinity=False),
    "e2m1": FloatFormat(2, 1, 1, 6.0, None, has_infinity=False),
}
_INFINITY = 0x7F800000


def encode(x: Expr, format: FloatFormat) -> Expr:
    """The code of the finite number nearest to an f32, as a u32. NaN gives all ones but the sign."""
    width, dropped = format.exponent_bits + format.mantissa_bits, 23 - format.mantissa_bits
    magnitude = (abs(x) < format.largest).where(abs(x), format.largest)
    word = bits_of(magnitude) - (127 - format.bias << 23)
    normal = word + (1 << dropped - 1) - 1 + (word >> dropped & 1) >> dropped
    # Floats near `anchor` are as far apart as the format's subnormal numbers, so the sum rounds to those.
    anchor = x.like(2.0 ** (1 - format.bias + dropped))
    subnormal = bits_of(magnitude + anchor) - bits_of(anchor)
    code = (magnitude < 2.0 ** (1 - format.bias)).where(subnormal, normal) | bits_of(x) >> 31 << width
    return x.ne(x).where((1 << width) - 1, code)


def decode(code: Expr, format: FloatFormat) -> Expr:
    """The f32 that the low bits of a u32 stand for."""
    width, digits = format.exponent_bits + format.mantissa_bits, format.mantissa_bits
    magnitude = code & (1 << width) - 1
    normal = (magnitude << 23 - digits) + (127 - format.bias << 23)
    subnormal = bits_of(magnitude.bitcast(i32).cast(f32) * 2.0 ** (1 - format.bias - digits))
    word = (magnitude < 1 << digits).where(subnormal, normal)
    if format.nan is not None:
        beyond = word | _INFINITY if format.has_infinity else word.like(0x7FFFFFFF)
        word = (word.bitcast(f32) > format.largest).where(beyond, word)
    return (word | code >> width << 31).bitcast(f32)


def encode_scale(x: Expr, rounds_up: bool, saturates: bool) -> Expr:
    """The `ue8m0` code of an f32's magnitude: `k` stands for 2 ** (k - 127), and 255 for NaN."""
    word = bits_of(abs(x))
    # 2 ** -127 is subnormal in f32, and has the code 0.
    code = (word <= 1 << 22).where(0, word + (1 << 23) - 1 >> 23) if rounds_up else word >> 23
    return x.ne(x).where(255, code.minimum(254) if saturates else code)


def decode_scale(code: Expr) -> Expr:
    code = code.cast(u32) & 0xFF
    return code.eq(255).where(0x7FFFFFFF, (code << 23).maximum(1 << 22)).bitcast(f32)
