"""An exact `fma` for targets that have none, and so never fuse a product with a sum."""

from __future__ import annotations

import math

from terrazzo.codegen.math.floats import (
    flip_sign,
    format_of,
    nearest_integer,
    normalize,
    patched,
    scaled_in_halves,
    sign_bit,
    sum_to_odd,
    two_sum,
)
from terrazzo.codegen.math.narrow import fma_in_f64
from terrazzo.ir import Builder, Expr, Op, OpKind, Value, constant_of, ops
from terrazzo.ir.types import f64
from terrazzo.passes import Rule


def _soft_fma(b: Builder, op: Op) -> Value:
    lhs, rhs, addend = (Expr(b, value) for value in op.operands)
    known = constant_of(addend.value)
    if (known == 0 and math.copysign(1, known) < 0) or constant_of(rhs.value) == 1:
        return (lhs * rhs + addend).value
    return _fma_f64(lhs, rhs, addend).value if op.result.dtype is f64 else fma_in_f64(b, op)


SOFT_FMA_RULES: dict[OpKind, Rule] = {ops.fma: _soft_fma}


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """Veltkamp's split into two floats of 26 bits."""
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _terms(lhs: Expr, rhs: Expr, addend: Expr) -> tuple[Expr, Expr]:
    """Two floats whose sum rounds as the fma does, unless the range is left (Boldo and Melquiond)."""
    (a, a_low), (b, b_low), product = _halves(lhs), _halves(rhs), lhs * rhs
    product_low = a * b - product + a * b_low + a_low * b + a_low * b_low
    total, total_low = two_sum(addend, product)
    return total, sum_to_odd(total_low, product_low)


def _fma_f64(lhs: Expr, rhs: Expr, addend: Expr) -> Expr:
    total, rest = _terms(lhs, rhs, addend)
    result = total + rest
    finite_factors = (abs(lhs) < math.inf) & (abs(rhs) < math.inf)
    ordinary = finite_factors & (abs(addend) < math.inf) & lhs.ne(0.0) & rhs.ne(0.0)
    # The product of finite factors must not overflow against an infinite addend.
    special = (finite_factors & abs(addend).eq(math.inf)).where(addend, lhs * rhs + addend)
    in_range = (abs(lhs * rhs) > 2.0**-900) & (abs(result) < math.inf)
    return patched(ordinary.where(result, special), ordinary & ~in_range, _rescaled, lhs, rhs, addend)


def _scale(x: Expr, exponent: Expr) -> Expr:
    """`x 2^exponent` for a moderate `x`, rounded once."""
    bias = format_of(f64).bias
    _, word = nearest_integer(exponent.maximum(-1500.0).minimum(1500.0), 2 * bias)
    return scaled_in_halves(x, word)


def _signed_parts(x: Expr) -> tuple[Expr, Expr]:
    significand, exponent = normalize(abs(x))
    return flip_sign(significand, sign_bit(x)), exponent


def _rescaled(lhs: Expr, rhs: Expr, addend: Expr) -> Expr:
    """For finite operands of any size and factors that are not zero: work near one, and scale back."""
    (a, a_exponent), (b, b_exponent), (c, c_exponent) = map(_signed_parts, (lhs, rhs, addend))
    exponent = a_exponent + b_exponent
    lead = c_exponent - exponent
    # An addend far below the product only breaks ties, whatever its size.
    c = addend.eq(0.0).where(addend, _scale(c, lead.maximum(-200.0)))
    total, error = two_sum(*_terms(a, b, c))

    # A denormal result is rounded a second time. If that is a tie, the first error decides it.
    moved = abs(total - _scale(_scale(total, exponent), -exponent))
    tie = moved.eq(_scale(total.like(1.0), -1075.0 - exponent)) & error.ne(0.0)
    nudged = flip_sign(abs(total) + flip_sign(moved, sign_bit(error) ^ sign_bit(total)), sign_bit(total))
    return ((lead > 60.0) & addend.ne(0.0)).where(addend, _scale(tie.where(nudged, total), exponent))
