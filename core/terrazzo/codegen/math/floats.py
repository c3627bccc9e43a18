"""The parts of a float, and the small exact steps that the other modules share.

A back end may or may not fuse a `mul` with the `add` that follows, so every formula in this package holds
either way. Where it matters, `fma` and `rounded_product` say which is meant.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from terrazzo.ir import DType, Expr, Type, ops, types
from terrazzo.ir.expr import Operand
from terrazzo.ir.types import FloatFormat

LN2 = Fraction("0.6931471805599453094172321214581765680755")
LN10 = Fraction("2.3025850929940456840179914546843642076011")


def format_of(dtype: DType) -> FloatFormat:
    assert dtype.format is not None
    return dtype.format


def smallest_normal(dtype: DType) -> float:
    return 2.0 ** (1 - format_of(dtype).bias)


def bits_of(x: Expr) -> Expr:
    return x.bitcast(types.integer(x.dtype.bits, signed=False))


def sign_bit(x: Expr) -> Expr:
    return bits_of(x) & 1 << x.dtype.bits - 1


def flip_sign(x: Expr, sign: Expr) -> Expr:
    """`x`, negated where `sign`, which has no other bit set, has the sign bit."""
    return (bits_of(x) ^ sign).bitcast(x.dtype)


def binade(x: Expr) -> Expr:
    """The greatest power of two that is at most `abs(x)`, or zero for a denormal."""
    return (bits_of(x) & bits_of(x.like(math.inf))).bitcast(x.dtype)


def at_least(x: Expr, bound: float) -> Expr:
    """Unlike `maximum`, this keeps a NaN."""
    return (x < bound).where(bound, x)


def at_most(x: Expr, bound: float) -> Expr:
    return (x > bound).where(bound, x)


def split_constant(constant: Fraction, dtype: DType) -> tuple[float, float]:
    """A head so short that its product with any exponent of `dtype` is exact, and the rest."""
    format = format_of(dtype)
    unit = 2.0 ** (math.frexp(constant)[1] - format.mantissa_bits + format.exponent_bits)
    head = math.floor(constant / unit) * unit
    return head, float(constant - Fraction(head))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def nearest_integer(x: Expr, offset: int = 0) -> tuple[Expr, Expr]:
    """A small `x` rounded to an integer n, and a word whose low bits hold `n + offset`.

    Adding a number whose last place is worth one does both at once. In f32, 5.3 + 1.5 * 2^23 has the bits
    0x4B400005, and taking 1.5 * 2^23 away again leaves 5.0.
    """
    shifter = 1.5 * 2.0 ** format_of(x.dtype).mantissa_bits + offset
    shifted = x + shifter
    return shifted - shifter, bits_of(shifted)


def power_of_two(biased_exponent: Expr, dtype: DType) -> Expr:
    """The float whose sign and exponent fields are the low bits of the word."""
    return (biased_exponent << format_of(dtype).mantissa_bits).bitcast(dtype)


def scaled_in_halves(x: Expr, word: Expr) -> Expr:
    """`x 2^n`, where the low bits of `word` hold n plus twice the bias. One factor could overflow."""
    return x * power_of_two(word >> 1, x.dtype) * power_of_two(word - (word >> 1), x.dtype)


def normalize(x: Expr, lowest: float = 1.0) -> tuple[Expr, Expr]:
    """Floats m in [lowest, 2 lowest) and e with `x = m 2^e`, for a positive finite `x`, denormal or not."""
    format = format_of(x.dtype)
    whole = 2.0**format.mantissa_bits
    denormal = x < smallest_normal(x.dtype)
    start = bits_of(x.like(lowest))
    word = bits_of(denormal.where(x * whole, x)) + (bits_of(x.like(1.0)) - start)
    significand = ((word & int(whole) - 1) + start).bitcast(x.dtype)
    # Not every chip converts 64-bit integers, so the field is read as the low bits of a float.
    field = (word >> format.mantissa_bits | bits_of(x.like(whole))).bitcast(x.dtype)
    zero = whole + format.bias
    return significand, field - denormal.where(x.like(zero + format.mantissa_bits), zero)


def fma(lhs: Expr, rhs: Operand, addend: Operand) -> Expr:
    return lhs.apply(ops.fma, rhs, addend)


def rounded_product(lhs: Expr, rhs: Operand) -> Expr:
    """A product that no back end fuses with a later sum."""
    return fma(lhs, rhs, -0.0)


def two_product(lhs: Expr, rhs: Operand) -> tuple[Expr, Expr]:
    """The rounded product and its exact error."""
    product = rounded_product(lhs, rhs)
    return product, fma(lhs, rhs, -product)


def two_sum(lhs: Expr, rhs: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and its exact error."""
    total = lhs + rhs
    part = total - lhs
    return total, (lhs - (total - part)) + (rhs - part)


def ordered_two_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """`two_sum`, where the first is zero or has at least the exponent of the second."""
    total = larger + smaller
    return total, (larger - total) + smaller


def sum_to_odd(lhs: Expr, rhs: Expr) -> Expr:
    """The sum, with its last bit set if it is inexact. Rounding that to fewer bits rounds only once."""
    return to_odd(*two_sum(lhs, rhs))


def to_odd(total: Expr, error: Expr) -> Expr:
    """`total + error` rounded to odd, where `total` is that sum rounded to nearest."""
    word = bits_of(total)
    overshot = (word ^ bits_of(error)) >> total.dtype.bits - 1
    return (abs(error) > 0.0).where((word - overshot | 1).bitcast(total.dtype), total)


def patched(value: Expr, needed: Expr, replace: Callable[..., Expr], *inputs: Expr) -> Expr:
    """`value`, but `replace(*inputs)`, one element at a time, where `needed` is true."""
    b, shape = value.b, value.value.shape
    region = b.region(
        [Type(each.dtype) for each in inputs], lambda *args: [replace(*(Expr(b, arg) for arg in args)).value]
    )
    operands = [b.broadcast(each.value, shape) for each in (value, needed, *inputs)]
    return Expr(b, *b.create(ops.patch, operands, [region]))
