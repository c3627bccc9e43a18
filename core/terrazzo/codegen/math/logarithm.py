"""Logarithms, from `x = (1 + f) 2^e` with `1 + f` between the square roots of 1/2 and 2."""

from __future__ import annotations

import math
from fractions import Fraction

from terrazzo.codegen.math.floats import LN2, LN10, normalize, polynomial, split_constant
from terrazzo.ir import Expr
from terrazzo.ir.types import f32

# fmt: off
#: (ln(1 + f) - f) / f^2 on [-0.293, 0.415], for f32.
_LOG = (-0.4999999, 0.33333948, -0.25001785, 0.19962157, -0.1657003, 0.14916763, -0.14309868, 0.087405376)
#: (2 atanh(s) - 2 s) / s^3 as a function of s^2, for |s| < 0.172 and f64.
_ATANH = (
    0.6666666666666734, 0.39999999999416597, 0.2857142874204916, 0.2222219860181523, 0.18183563071951536,
    0.15314077958059524, 0.14795713735491162,
)
# fmt: on


def split_for_log(x: Expr) -> tuple[Expr, Expr]:
    """f and e, both exact."""
    significand, exponent = normalize(x, math.sqrt(0.5))
    return significand - 1.0, exponent


def with_special_logs(x: Expr, logarithm: Expr) -> Expr:
    """`logarithm`, corrected where `x` is not positive and finite."""
    undefined = x.eq(0.0).where(x.like(-math.inf), math.nan)
    return (x > 0.0).where((x < math.inf).where(logarithm, x), undefined)


def _curvature(f: Expr) -> Expr:
    """`ln(1 + f) - f`."""
    if f.dtype is f32:
        return f * f * polynomial(f, _LOG)
    s, half_square = f / (f + 2.0), f * f * 0.5
    return s * (s * s * polynomial(s * s, _ATANH) + half_square) - half_square


def _natural(f: Expr, e: Expr, rest: Expr) -> Expr:
    head, tail = split_constant(LN2, f.dtype)
    return e * head + (f + (rest + e * tail))


def log(x: Expr) -> Expr:
    f, e = split_for_log(x)
    return with_special_logs(x, _natural(f, e, _curvature(f)))


def log1p(x: Expr) -> Expr:
    """What rounding takes from `1 + x` comes back through the derivative."""
    total = x + 1.0
    f, e = split_for_log(total)
    logarithm = _natural(f, e, _curvature(f) + (x - (total - 1.0)) / total)
    return x.eq(0.0).where(x, with_special_logs(total, logarithm))


def log2(x: Expr) -> Expr:
    """The factor of f is split into a power of two, whose product is exact, and a smaller rest."""
    f, e = split_for_log(x)
    rest = _curvature(f) * float(1 / LN2) + f * float(1 / LN2 - 1)
    return with_special_logs(x, e + (f + rest))


def log10(x: Expr) -> Expr:
    f, e = split_for_log(x)
    head, tail = split_constant(LN2 / LN10, x.dtype)
    rest = _curvature(f) * float(1 / LN10) + (f * float(1 / LN10 - Fraction(1, 2)) + e * tail)
    return with_special_logs(x, e * head + (f * 0.5 + rest))
