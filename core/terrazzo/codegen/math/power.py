"""pow, as the exponential of a logarithm that carries more digits than the result."""

from __future__ import annotations

import math
from fractions import Fraction

from terrazzo.codegen.math.exponential import exp_near_zero
from terrazzo.codegen.math.floats import (
    LN2,
    at_least,
    at_most,
    flip_sign,
    fma,
    format_of,
    nearest_integer,
    normalize,
    ordered_two_sum,
    polynomial,
    power_of_two,
    scaled_in_halves,
    sign_bit,
    split_constant,
    two_product,
)
from terrazzo.codegen.math.logarithm import split_for_log, with_special_logs
from terrazzo.ir import Expr, constant_of, ops
from terrazzo.ir.types import f32, f64

# fmt: off
#: 2 atanh(s) / (s ln 2) as a function of s^2, for |s| < 0.172, to 37 bits.
_LOG2 = (2.8853900817900864, 0.9617966733417279, 0.5770835849653672, 0.4116727193697087, 0.34073009578888863)
#: (2^r - 1) / r on [-1/2, 1/2], to 28 bits.
_EXP2 = (
    0.6931471807045442, 0.24022651066573486, 0.055504103659569065, 0.009618038130638636,
    0.0013333935081101449, 0.00015466756697502977, 1.519615103310344e-05,
)
#: (2 atanh(s) - 2 s - 2 s^3 / 3) / s^5 as a function of s^2, for |s| < 0.172, to 66 bits of atanh.
_ATANH = (
    0.40000000000002256, 0.2857142857009957, 0.22222222519926746, 0.1818178436659567, 0.1538675736184724,
    0.132568169179143, 0.1319633729854484,
)
# fmt: on


def pow_(x: Expr, y: Expr) -> Expr:
    if (known := constant_of(y.value)) in (1.0, 2.0):
        return x if known == 1.0 else x * x
    if known == 3.0:
        return x * x * x
    magnitude = (_positive_f32 if x.dtype is f32 else _positive_f64)(abs(x), y)
    whole = y.apply(ops.trunc).eq(y)
    odd = whole & (y * 0.5).apply(ops.trunc).ne(y * 0.5)
    power = flip_sign(magnitude, odd.where(sign_bit(x), 0))
    power = ((x < 0.0) & (x > -math.inf) & ~whole).where(math.nan, power)
    return (y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & abs(y).eq(math.inf))).where(1.0, power)


def _positive_f32(x: Expr, y: Expr) -> Expr:
    """In f64, so the final cast sees to overflow and denormals."""
    significand, e = normalize(x, math.sqrt(0.5))
    m = significand.cast(f64)
    s = (m - 1.0) / (m + 1.0)
    logarithm = s * polynomial(s * s, _LOG2) + with_special_logs(x, e).cast(f64)
    t = at_most(at_least(logarithm * y.cast(f64), -200.0), 200.0)
    n, word = nearest_integer(t, format_of(f64).bias)
    return (polynomial(t - n, (1.0, *_EXP2)) * power_of_two(word, f64)).cast(f32)


def _log_pair(x: Expr) -> tuple[Expr, Expr]:
    """ln x to about 64 bits, as a sum of two floats."""
    f, e = split_for_log(x)
    divisor, divisor_low = ordered_two_sum(f.like(2.0), f)
    s = f / divisor
    s_low = (fma(-s, divisor, f) - s * divisor_low) / divisor
    square, square_low = two_product(s, s)
    cube, cube_low = two_product(square, s)
    third, third_low = two_product(cube, 2 / 3)
    third_low = (
        third_low + (cube_low + square_low * s) * (2 / 3) + cube * float(Fraction(2, 3) - Fraction(2 / 3))
    )
    rest = (
        cube * square * polynomial(square, _ATANH) + s_low * polynomial(square, (2.0, 2.0, 2.0)) + third_low
    )

    head, tail = split_constant(LN2, f64)
    series, series_low = ordered_two_sum(s * 2.0, third)
    total, total_low = ordered_two_sum(e * head, series)
    return ordered_two_sum(total, total_low + (series_low + rest + e * tail))


def _positive_f64(x: Expr, y: Expr) -> Expr:
    logarithm, logarithm_low = _log_pair(x)
    t, t_low = two_product(with_special_logs(x, logarithm), y)
    t_low = (abs(t) < 1000.0).where(logarithm_low * y + t_low, 0.0)
    t = at_most(at_least(t, -1000.0), 1000.0)

    bias = format_of(f64).bias
    n, word = nearest_integer(t * float(1 / LN2), 2 * bias)
    head, tail = split_constant(LN2, f64)
    r = (n * -head + t) + (n * -tail + t_low)
    return scaled_in_halves(exp_near_zero(r), word)
