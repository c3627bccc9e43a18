"""The parts of a float, and the helpers that the other topics share."""

from __future__ import annotations

import math
from typing import Any

import terrazzo.language as tl
from terrazzo.language.extra._library import basic
from terrazzo.language.function import device_function

INF = tl.constexpr(math.inf)
NAN = tl.constexpr(math.nan)
PI = tl.constexpr(math.pi)
LN2 = tl.constexpr(math.log(2))
E_32 = tl.constexpr(math.exp(32))


@device_function
def horner(x: tl.tensor, coefficients: Any) -> tl.tensor:
    """A polynomial, with the constant term first."""
    total = x * coefficients[-1] + coefficients[-2]
    for k in tl.static_range(len(coefficients) - 3, -1, -1):
        total = total * x + coefficients[k]
    return total


@device_function
def horner_by_type(x: tl.tensor, for_f32: Any, for_f64: Any) -> tl.tensor:
    return horner(x, for_f64 if x.dtype.is_fp64() else for_f32)


@device_function
def exp_in_factors(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two factors of e^x, which stay finite a little longer than it does."""
    huge = x > 80.0
    return basic.exp(tl.where(huge, x - 32.0, x)), tl.where(huge, E_32, tl.full((), 1.0, x.dtype))


@device_function
def as_word(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64 if x.dtype.is_fp64() else tl.int32, bitcast=True)


@device_function
def is_negative(x: tl.tensor) -> tl.tensor:
    """Whether the sign bit is set, as it is in -0.0."""
    return as_word(x) < 0


@device_function
def signed_like(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`x`, negated where `y` is negative."""
    return (as_word(x) ^ as_word(y) ^ as_word(tl.abs(y))).to(x.dtype, bitcast=True)


@device_function
def copysign(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return signed_like(tl.abs(x), y)


@device_function
def signbit(x: tl.tensor) -> tl.tensor:
    return is_negative(x).to(tl.int32)


@device_function
def isnan(x: tl.tensor) -> tl.tensor:
    return x != x


@device_function
def isinf(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) == INF


@device_function
def isfinite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INF


@device_function
def split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """m and an int32 e with `x = m 2^e` and `1 <= |m| < 2`. A zero, an infinity or a NaN is its own m."""
    digits: tl.constexpr = x.dtype.fp_mantissa_width
    bias: tl.constexpr = x.dtype.exponent_bias
    denormal = as_word(tl.abs(x)) >> digits == 0
    word = as_word(tl.abs(tl.where(denormal, x * 2.0**digits, x)))
    significand = (word & (1 << digits) - 1 | bias << digits).to(x.dtype, bitcast=True)
    exponent = (word >> digits).to(tl.int32) - tl.where(denormal, bias + digits, bias)
    return tl.where(isfinite(x) & (x != 0), signed_like(significand, x), x), exponent


@device_function
def power_of_two(exponent: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    """2 to the power of an exponent that a normal float can have."""
    field = (exponent + dtype.exponent_bias).to(tl.int64 if dtype.is_fp64() else tl.int32)
    return (field << dtype.fp_mantissa_width).to(dtype, bitcast=True)


@device_function
def ldexp(x: tl.tensor, n: tl.tensor) -> tl.tensor:
    """`x 2^n`. The power is applied in two halves, and only the second product rounds."""
    reach: tl.constexpr = 2 * x.dtype.exponent_bias - 2
    significand, exponent = split(x)
    exponent += tl.minimum(tl.maximum(n, -4096), 4096)
    exponent = tl.minimum(tl.maximum(exponent, -reach), reach)
    half = exponent >> 1
    return significand * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


@device_function
def ilogb(x: tl.tensor) -> tl.tensor:
    exponent = tl.where(isinf(x), 0x7FFFFFFF, split(x)[1])
    return tl.where(tl.abs(x) > 0, exponent, -0x80000000)


@device_function
def logb(x: tl.tensor) -> tl.tensor:
    return tl.where(x == 0, -INF, tl.where(isfinite(x), split(x)[1].to(x.dtype), tl.abs(x)))


@device_function
def neighbour(x: tl.tensor, upward: tl.tensor) -> tl.tensor:
    """The next float above or below `x`."""
    away = (as_word(tl.abs(x)) + 1).to(x.dtype, bitcast=True)
    closer = (as_word(x) - 1).to(x.dtype, bitcast=True)
    return tl.where((x == 0) | (upward == (x > 0)), tl.where(upward, away, -away), closer)


@device_function
def nextafter(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(isnan(x) | isnan(y), NAN, tl.where(x == y, y, neighbour(x, y > x)))


@device_function
def fdim(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(x <= y, 0.0, x - y)


@device_function
def saturate(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, tl.where(x < 1, x, 1.0), 0.0)


@device_function
def round_away(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number, and ties away from zero. Adding 0.5 would round the number below it up."""
    below_half = 0.5 - 2.0 ** -(x.dtype.fp_mantissa_width + 2)
    return signed_like(tl.floor(tl.abs(x) + below_half), x)


@device_function
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """What is left when the quotient is rounded to nearest even. Each difference here is exact."""
    divisor = tl.abs(y)
    rest = basic.fmod(tl.abs(x), 2 * divisor)
    once = rest - divisor
    rest = tl.where(rest <= -once, rest, tl.where(once < divisor - once, once, once - divisor))
    return signed_like(rest, x)
