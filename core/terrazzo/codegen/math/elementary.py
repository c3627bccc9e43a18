"""The square root and the roundings to whole numbers, for targets that have no instruction for them."""

from __future__ import annotations

import math

from terrazzo.codegen.math.floats import bits_of, flip_sign, format_of, sign_bit, smallest_normal
from terrazzo.codegen.math.functions import formula_rule
from terrazzo.ir import Expr, OpKind, Type, Value, ops
from terrazzo.ir.types import i32
from terrazzo.passes import Rule


def _nearest_magnitude(x: Expr) -> Expr:
    """The adder does the rounding. From `whole` on, every float is an integer."""
    whole = 2.0 ** format_of(x.dtype).mantissa_bits
    return (abs(x) < whole).where(abs(x) + whole - whole, abs(x))


def _rint(x: Expr) -> Expr:
    return flip_sign(_nearest_magnitude(x), sign_bit(x))


def _trunc(x: Expr) -> Expr:
    nearest = _nearest_magnitude(x)
    return flip_sign((nearest > abs(x)).where(nearest - 1.0, nearest), sign_bit(x))


def _floor(x: Expr) -> Expr:
    nearest = _rint(x)
    return (nearest > x).where(nearest - 1.0, nearest)


def _sqrt(x: Expr) -> Expr:
    """Long division of the significand, a bit at a time, so the result is correctly rounded."""
    b, format = x.b, format_of(x.dtype)
    places = format.mantissa_bits
    denormal = x < smallest_normal(x.dtype)
    word = bits_of(denormal.where(x * 4.0**places, x))
    twice_exponent = (word >> places) + format.bias
    significand = word & (1 << places) - 1 | 1 << places

    def next_bit(_: Value, *state: Value) -> list[Value]:
        rest, root, bit = (Expr(b, value) for value in state)
        trial = root + root + bit
        fits = trial <= rest
        rest, root = fits.where(rest - trial, rest), fits.where(root + bit, root)
        return [(rest << 1).value, root.value, (bit >> 1).value]

    start = [(significand << (twice_exponent & 1) + 1).value, (word & 0).value, word.like(2 << places).value]
    body = b.region([Type(i32), *(value.type for value in start)], next_bit)
    root = Expr(b, b.create(ops.for_, [*(b.const(n, i32) for n in (0, places + 2, 1)), *start], [body])[1])
    # The root has one bit to spare, and is never halfway between two floats.
    positive = ((root + 1 >> 1) + ((twice_exponent >> 1) - 1 << places)).bitcast(x.dtype)
    positive = denormal.where(positive * 2.0**-places, positive)
    return ((x > 0.0) & (x < math.inf)).where(positive, (x < 0.0).where(math.nan, x))


ELEMENTARY_RULES: dict[OpKind, Rule] = {
    ops.rint: formula_rule(_rint),
    ops.trunc: formula_rule(_trunc),
    ops.floor: formula_rule(_floor),
    ops.ceil: formula_rule(lambda x: -_floor(-x)),
    ops.sqrt: formula_rule(_sqrt),
}
