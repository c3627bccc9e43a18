"""exp, exp2, expm1 and tanh: take out a power of two, and approximate what is left."""

from __future__ import annotations

from terrazzo.codegen.math.floats import (
    LN2,
    at_least,
    at_most,
    bits_of,
    flip_sign,
    format_of,
    nearest_integer,
    polynomial,
    power_of_two,
    sign_bit,
    split_constant,
)
from terrazzo.ir import Expr, OpKind
from terrazzo.ir.types import f32, f64

# fmt: off
#: (e^r - 1 - r) / r^2 on [-ln 2, ln 2].
_EXP = {
    f32: (0.50000036, 0.16666616, 0.041661203, 0.008335971, 0.0014105368, 0.00019629224),
    f64: (
        0.4999999999999993, 0.16666666666666938, 0.041666666666702164, 0.008333333333269717,
        0.0013888888883566161, 0.00019841269892912792, 2.4801590835815818e-05, 2.7557300612447987e-06,
        2.7556156691860186e-07, 2.50550379978982e-08, 2.106244290158795e-09, 1.5935429171210805e-10,
    ),
}
#: (2^r - 1) / r on [-1, 1]. It gives 2^r exactly at both ends, and so exp2 of every integer is exact.
_EXP2 = {
    f32: (0.69314724, 0.24022669, 0.05550367, 0.00961684, 0.0013341451, 0.00015645793, 1.4932891e-05),
    f64: (
        0.6931471805599453, 0.2402265069591003, 0.055504108664822825, 0.009618129107637386,
        0.001333355814630978, 0.00015403530387186158, 1.5252733847554105e-05, 1.3215488727012071e-06,
        1.0178078711605672e-07, 7.054609452683417e-09, 4.446080663721364e-10, 2.590828081813669e-11,
        1.3581670150015674e-12,
    ),
}
#: (e^r - 1 - r) / r^2 on [-ln 2 / 2, ln 2 / 2].
_EXPM1 = {
    f32: (0.49999997, 0.16666546, 0.041667435, 0.008366265, 0.0013870675),
    f64: (
        0.5000000000000006, 0.1666666666666664, 0.0416666666665758, 0.008333333333364557,
        0.0013888888931585526, 0.00019841269762278752, 2.4801505357010357e-05, 2.755737548744875e-06,
        2.762599254583872e-07, 2.506242351832817e-08,
    ),
}
# fmt: on


def exp(x: Expr) -> Expr:
    """`e^r 2^k 2^k`. Two equal factors reach the denormals and infinity, and only one has to be made."""
    bias = format_of(x.dtype).bias
    step = 2 * LN2
    # At the lower bound 2^k is zero, so -inf costs no underflow, which is slow on some chips.
    x = at_most(at_least(x, float(-bias * step)), float(bias * step))
    k, word = nearest_integer(x * float(1 / step), bias)
    head, tail = split_constant(step, x.dtype)
    root = power_of_two(word, x.dtype)
    return exp_near_zero(k * -tail + (k * -head + x)) * root * root


def exp_near_zero(r: Expr) -> Expr:
    return polynomial(r, (1.0, 1.0, *_EXP[r.dtype]))


def exp2(x: Expr) -> Expr:
    format = format_of(x.dtype)
    x = at_most(at_least(x, -2.0 * format.bias), 2.0 * format.bias)
    # The last place of the sum is worth two, so its low bits hold k for the even number 2 k nearest to x.
    shifter = 3.0 * 2.0**format.mantissa_bits + 2 * format.bias
    shifted = x + shifter
    root = power_of_two(bits_of(shifted), x.dtype)
    return polynomial(x - (shifted - shifter), (1.0, *_EXP2[x.dtype])) * root * root


def exp_by_ldexp(ldexp: OpKind, x: Expr) -> Expr:
    """For f32. One instruction reaches the denormals and infinity, so the polynomial has half the range."""
    n, _ = nearest_integer((bounded := at_most(x, 89.0)) * float(1 / LN2))
    head, tail = split_constant(LN2, f32)
    near_one = polynomial(n * -tail + (n * -head + bounded), (1.0, 1.0, *_EXPM1[f32]))
    return (x < -104.0).where(0.0, near_one.apply(ldexp, n))


def exp2_by_ldexp(ldexp: OpKind, x: Expr) -> Expr:
    n, _ = nearest_integer(bounded := at_most(x, 128.0))
    coefficients = [each * float(LN2) ** power for power, each in enumerate((1.0, 1.0, *_EXPM1[f32]))]
    return (x < -151.0).where(0.0, polynomial(bounded - n, coefficients).apply(ldexp, n))


def _expm1_parts(x: Expr, shift: int = 0) -> tuple[Expr, Expr]:
    """p and `s 2^shift`, where s is a power of two and `e^x = s (1 + p)`."""
    n, word = nearest_integer(x * float(1 / LN2), format_of(x.dtype).bias + shift)
    head, tail = split_constant(LN2, x.dtype)
    r = n * -tail + (n * -head + x)
    return r * r * polynomial(r, _EXPM1[x.dtype]) + r, power_of_two(word, x.dtype)


def expm1(x: Expr) -> Expr:
    """Half of the result is computed first, since s alone may overflow when the result does not."""
    bounded = at_most(at_least(x, -40.0), (format_of(x.dtype).bias + 1.25) * float(LN2))
    p, half = _expm1_parts(bounded, -1)
    return (abs(x) < 2.0**-60).where(x, (half * p + (half - 0.5)) * 2.0)


def tanh(x: Expr) -> Expr:
    """`m / (m + 2)` for `m = expm1(2 |x|)`."""
    p, s = _expm1_parts(at_most(abs(x), 20.0) * 2.0)
    m = s * p + (s - 1.0)
    return flip_sign(m / (m + 2.0), sign_bit(x))
