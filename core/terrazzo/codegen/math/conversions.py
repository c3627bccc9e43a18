"""Casts of 16-bit and 8-bit floats, and casts that round toward zero, from ops that every target has.

Every route passes through f32, which holds each narrow float exactly. A wider source is first rounded
to odd, so that the result is rounded only once.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from terrazzo.codegen.math.floats import binade, bits_of, flip_sign, format_of, sign_bit, smallest_normal
from terrazzo.ir import Builder, DType, Expr, Kind, Op, OpKind, Value, ops, types
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32, f64, i8, i16, u16, u32
from terrazzo.passes import Rule

#: The source, the target and the rounding of a cast. An exact cast is listed as "rtne".
Cast = tuple[DType, DType, str]

_F32 = format_of(f32)


def conversion_rules(native: Collection[Cast] = ()) -> dict[OpKind, Rule]:
    """Rules that leave the `native` casts, and those among integers, f32 and f64 that round to nearest.

    Other casts use the native ones where they can, so `{(f16, f32, "rtne"), (f32, f16, "rtne")}` also
    serves f64 to f16 and f16 to i32.
    """

    def rule(b: Builder, op: Op) -> Value | None:
        x, target, rounding = Expr(b, op.operands[0]), op.result.dtype, op.attrs["rounding"]
        if rounding == "rtz" and _holds(target, x.dtype):
            return x.cast(target).value
        ordinary = rounding == "rtne" and not (_is_narrow(x.dtype) or _is_narrow(target))
        if ordinary or (x.dtype, target, rounding) in native:
            return None
        return _convert(x, target, rounding, native).value

    return {ops.cast: rule}


CONVERSION_RULES = conversion_rules()


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one float type is a value of another."""
    return narrow.is_float and wide.bits > narrow.bits


def _convert(x: Expr, target: DType, rounding: str, native: Collection[Cast]) -> Expr:
    """One step of the route. The casts that it builds come back to the rule."""
    source = x.dtype
    if source is f8e5 and (target is f16 or (f16, target, "rtne") in native):
        return (bits_of(x).cast(u16) << 8).bitcast(f16).cast(target)
    if source is f8e4nv and target is f32 and (f16, f32, "rtne") in native:
        return _e4m3_as_f16(x).cast(f32) * 256
    if target is f32:
        return _truncate_f64(x) if source is f64 else _from_bf16(x) if source is bf16 else _decode(x)
    if source is f32:
        return _to_bf16(x, rounding) if target is bf16 else _encode(x, target, rounding)
    if source is f64:
        x = _f64_to_odd(x) if rounding == "rtne" else x.apply(ops.cast, dtype=f32, rounding="rtz")
    elif source.is_integer and source.bits >= 32 and target is bf16:
        # Other targets overflow long before f32 has to round.
        return _integer_to_odd(x).cast(target)
    elif _holds(target, source) and target is bf16:
        return _upper_half(bits_of(x.cast(f32)))
    return x.cast(f32).apply(ops.cast, dtype=target, rounding=rounding)


def _truncate_f64(x: Expr) -> Expr:
    nearest = x.cast(f32)
    overshot = abs(nearest.cast(f64)) > abs(x)
    return (bits_of(nearest) - overshot.cast(u32)).bitcast(f32)


def _f64_to_odd(x: Expr) -> Expr:
    inexact = x.cast(f32).cast(f64).ne(x)
    return (bits_of(_truncate_f64(x)) | inexact.cast(u32)).bitcast(f32)


def _integer_to_odd(n: Expr) -> Expr:
    """As a float of the same width, with the low bits that might not fit folded into one sticky bit.

    f32 may lose the low 8 bits of an i32, so 0x12345601 becomes 0x12345700, and 0x12345600 stays.
    """
    dtype = f32 if n.dtype.bits == 32 else f64
    digits = format_of(dtype).mantissa_bits + 1
    low = (1 << n.dtype.bits - digits) - 1
    folded = (n | (n & low) + low) & ~low
    nearest = n.cast(dtype)
    return (abs(nearest) < 2.0**digits).where(nearest, folded.cast(dtype))


def _from_bf16(x: Expr) -> Expr:
    return (bits_of(x).cast(u32) << 16).bitcast(f32)


def _e4m3_as_f16(x: Expr) -> Expr:
    """A 256th of its value. The exponent's top bit starts as the sign, and ends up set only in a NaN."""
    code = (x.bitcast(i8).cast(i16) << 7).bitcast(u16)
    return (code ^ (code + 0x80) & 0x4000).bitcast(f16)


def _upper_half(word: Expr) -> Expr:
    return (word >> 16).cast(u16).bitcast(bf16)


def _to_bf16(x: Expr, rounding: str) -> Expr:
    """Ties go to even: 0x3F808000 + 0x7FFF gives 0x3F80, and 0x3F818000 + 0x8000 gives 0x3F82."""
    word = bits_of(x)
    if rounding == "rtne":
        word = word + 0x7FFF + (word >> 16 & 1)
    return _upper_half(x.ne(x).where(0x7FC00000, word))


def _decode(x: Expr) -> Expr:
    """To f32, without arithmetic on denormals, which is slow on some chips."""
    format, width = format_of(x.dtype), x.dtype.bits
    code = bits_of(x).cast(u32)
    sign = 1 << width - 1
    fields = ((code & sign - 1) << _F32.mantissa_bits - format.mantissa_bits).bitcast(types.i32)
    step = 1 << _F32.mantissa_bits
    normal = fields + (_F32.bias - format.bias) * step
    denormal = (normal + step).bitcast(f32) - smallest_normal(x.dtype)
    magnitude = (fields < step).where(denormal, normal.bitcast(f32))
    if format.has_infinity:
        finite = fields < ((1 << format.exponent_bits) - 1) * step
        magnitude = finite.where(magnitude, (fields | 0x7F800000).bitcast(f32))
    elif format.nan is not None:
        is_nan = (code & sign - 1 if format.has_negative_zero else code).eq(format.nan)
        magnitude = is_nan.where(math.nan, magnitude)
    return flip_sign(magnitude, (code & sign) << 32 - width)


def _encode(x: Expr, dtype: DType, rounding: str) -> Expr:
    """From f32. The float adder does the rounding, of denormals too."""
    format = format_of(dtype)
    dropped = _F32.mantissa_bits - format.mantissa_bits
    overflows = dtype.kind is Kind.FLOAT
    infinity = 2.0 ** (format.bias + 1)
    magnitude = abs(x).minimum(infinity if overflows and rounding == "rtne" else format.largest)
    if overflows and rounding == "rtz":
        magnitude = abs(x).eq(math.inf).where(infinity, magnitude)

    least = x.like(smallest_normal(dtype))
    scale = bits_of(binade(magnitude).maximum(least))
    # The last place of this number is worth as much as the last place of the result.
    shifter = (scale + (dropped << _F32.mantissa_bits)).bitcast(f32)
    shifted = magnitude + shifter
    code = (scale - bits_of(least) >> dropped) + (bits_of(shifted) - bits_of(shifter))
    if rounding == "rtz":
        code = code - (shifted - shifter > magnitude).cast(u32)

    signed = code | sign_bit(x) >> 32 - dtype.bits
    if not format.has_negative_zero:
        signed = code.eq(0).where(code, signed)
    # A format with no NaN takes its largest value, which `minimum` has chosen already.
    code = x.ne(x).where(code if format.nan is None else format.nan, signed)
    return code.cast(types.integer(dtype.bits, signed=False)).bitcast(dtype)
