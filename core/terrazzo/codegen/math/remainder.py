"""The exact remainder of two floats."""

from __future__ import annotations

import math

from terrazzo.codegen.math.floats import binade, flip_sign, fma, format_of, normalize, patched, sign_bit
from terrazzo.ir import Expr, ops


def fmod(x: Expr, y: Expr) -> Expr:
    dividend, divisor = abs(x), abs(y)
    rest = (dividend < divisor).where(dividend, _short_division(dividend, divisor))
    too_long = dividend / divisor > 2.0 ** format_of(x.dtype).mantissa_bits
    needed = too_long & (dividend < math.inf) & (divisor > 0.0)
    return flip_sign(patched(rest, needed, _long_division, dividend, divisor), sign_bit(x))


def _short_division(dividend: Expr, divisor: Expr) -> Expr:
    """Exact while the quotient's whole part fits a float. Rounding can only make it one too great."""
    rest = fma(-(dividend / divisor).apply(ops.trunc), divisor, dividend)
    return (rest < 0.0).where(rest + divisor, rest)


def _long_division(dividend: Expr, divisor: Expr) -> Expr:
    """Short divisions by the divisor times ever smaller powers of two."""
    b, carried = dividend.b, [dividend.value.type]
    significand, _ = normalize(divisor)
    reach = 2.0 ** (1 - format_of(divisor.dtype).mantissa_bits)

    def step(rest: Expr) -> Expr:
        return _short_division(rest, (binade(rest) * reach * significand).maximum(divisor))

    unfinished = b.region(carried, lambda rest: [(divisor <= rest).value])
    body = b.region(carried, lambda rest: [step(Expr(b, rest)).value])
    return Expr(b, *b.create(ops.while_, [dividend.value], [unfinished, body]))
