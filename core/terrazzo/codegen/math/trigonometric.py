"""sin, cos and tan, from `|x| = q pi/2 + r`. Of one argument, the three share all but their last ops."""

from __future__ import annotations

import math
from collections.abc import Callable

from terrazzo.codegen.math.floats import (
    bits_of,
    flip_sign,
    fma,
    format_of,
    nearest_integer,
    ordered_two_sum,
    patched,
    polynomial,
    sign_bit,
)
from terrazzo.ir import Expr, ops
from terrazzo.ir.types import f32, f64, i64

# fmt: off
#: (sin r - r) / r^3 as a function of r^2, for |r| < 0.87 in f32, where q may be one off, and 0.786 in f64.
_SIN = {
    f32: (-0.16666645, 0.0083315885, -0.00019443587),
    f64: (
        -0.16666666666666632, 0.008333333333322463, -0.00019841269829824418, 2.7557313692356424e-06,
        -2.505075757777317e-08, 1.5896737242333946e-10,
    ),
}
#: (cos r - 1) / r^2, likewise.
_COS = {
    f32: (-0.5, 0.041666627, -0.0013886489, 2.4347086e-05),
    f64: (
        -0.5, 0.041666666666666595, -0.0013888888888873316, 2.480158728897439e-05, -2.755731420653347e-07,
        2.087570369553893e-09, -1.1358649465055568e-11,
    ),
}
#: pi/2 as a sum of three floats.
_HALF_PI = {
    f32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    f64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
#: The first 1,216 bits of 2/pi.
_TWO_OVER_PI = int(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424d"
    "d2e006492eea09d1921cfe1deb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639"
    "835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b5a0a6d1f6d367ecf27cb09b74f46"
    "3f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7b6bab",
    16,
)
# fmt: on

#: The greatest arguments that three floats of pi/2 can reduce.
_SHORT_RANGE = {f32: 2.0**20, f64: 2.0**40}


def sin(x: Expr) -> Expr:
    return flip_sign(_periodic(abs(x), _sine), sign_bit(x))


def cos(x: Expr) -> Expr:
    return _periodic(abs(x), lambda r, q: _sine(r, q + 1))


def tan(x: Expr) -> Expr:
    return flip_sign(_periodic(abs(x), _tangent), sign_bit(x))


def _sin_and_cos(r: Expr) -> tuple[Expr, Expr]:
    square = r * r
    return r * square * polynomial(square, _SIN[r.dtype]) + r, polynomial(square, (1.0, *_COS[r.dtype]))


def _sine(r: Expr, q: Expr) -> Expr:
    return flip_sign((q & 1).eq(0).where(*_sin_and_cos(r)), (q & 2) << r.dtype.bits - 2)


def _tangent(r: Expr, q: Expr) -> Expr:
    sine, cosine = _sin_and_cos(r)
    even = (q & 1).eq(0)
    return even.where(sine, -cosine) / even.where(cosine, sine)


def _periodic(x: Expr, finish: Callable[[Expr, Expr], Expr]) -> Expr:
    """`finish(r, q)`, for `x` that is not negative. Only the two low bits of q are right."""
    q, word = nearest_integer(x * (2 / math.pi))
    r = x
    for part in _HALF_PI[x.dtype]:
        r = fma(q, -part, r)
    return patched(finish(r, word), x > _SHORT_RANGE[x.dtype], lambda huge: finish(*_reduce_huge(huge)), x)


def _reduce_huge(x: Expr) -> tuple[Expr, Expr]:
    """Payne and Hanek's reduction: `x 2/pi` modulo 4, in fixed point with 126 bits after the point."""
    word = bits_of(x.cast(f64))
    significand = word & (1 << 52) - 1 | 1 << 52
    # x is `significand 2^e`, so the bits of 2/pi that are worth more than 2^(1 - e) add multiples of 4.
    top, middle, bottom = _bits_of_two_over_pi((word >> 52) - (1075 + 2 - 64), format_of(x.dtype).bias)
    partial = significand * middle
    low = partial + significand.apply(ops.mulhi, bottom)
    high = significand * top + significand.apply(ops.mulhi, middle) + (low < partial).cast(low.dtype)

    # Read as signed, the fraction is the distance to the nearest multiple. Each piece converts exactly.
    first = ((high << 2).bitcast(i64) >> 11).cast(f64) * 2.0**-53
    second = ((high & 0x1FF) << 44 | low >> 20).bitcast(i64).cast(f64) * 2.0**-106
    third = (low & 0xFFFFF).bitcast(i64).cast(f64) * 2.0**-126
    turns, error = ordered_two_sum(first, second)
    head, tail, _ = _HALF_PI[f64]
    if x.dtype is f32:
        r = (turns * head).cast(f32)
    else:
        r = fma(turns, head, turns * tail + (error + third) * head)
    return (x < math.inf).where(r, math.nan), (high + (1 << 61) >> 62).cast(bits_of(x).dtype)


def _bits_of_two_over_pi(start: Expr, highest_exponent: int) -> list[Expr]:
    """Three words, from `start` bits into a table that begins 64 bits before the point."""
    table = [_TWO_OVER_PI >> shift & (1 << 64) - 1 for shift in range(1216, -1, -64)]
    words = [start.like(entry) for entry in table[:4]]
    for index in range(1, (highest_exponent + 10) // 64 + 1):
        here = (start >> 6).eq(index)
        words = [here.where(entry, word) for entry, word in zip(table[index : index + 4], words, strict=True)]
    offset = start & 63
    return [words[k] << offset | words[k + 1] >> 1 >> 63 - offset for k in range(3)]
