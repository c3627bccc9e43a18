"""The gamma function and its logarithm, computed in f64."""

from __future__ import annotations

import math

import terrazzo.language as tl
from terrazzo.language.extra._library import basic
from terrazzo.language.extra._library.elementary import sinpi
from terrazzo.language.extra._library.floats import INF, NAN, PI, horner
from terrazzo.language.function import device_function

_SQRT_2_PI = tl.constexpr(math.sqrt(2 * math.pi))
_LOG_SQRT_2_PI = tl.constexpr(math.log(2 * math.pi) / 2)

# fmt: off
#: lgamma(2 + t) / t on [-1/2, 1/2].
_NEAR_TWO = tl.constexpr((
    0.42278433509846713, 0.3224670334241132, -0.06735230105319619, 0.020580808427776928,
    -0.007385551028884396, 0.0028905103314440404, -0.0011927539025979917, 0.0005096695022397244,
    -0.00022315495324240156, 9.945787259047281e-05, -4.4923927036638714e-05, 2.0503966447358343e-05,
    -9.455374484165806e-06, 4.392068001489344e-06, -1.97650104220218e-06, 9.025936079713048e-07,
    -5.789874024164007e-07, 2.956319907742274e-07,
))
#: x times what Stirling's formula lacks of lgamma(x), as a function of 1 / x^2, for x >= 8.5.
_STIRLING = tl.constexpr((
    0.08333333333333322, -0.002777777777542479, 0.0007936506564069027, -0.0005952036448407809,
    0.0008375128896845633, -0.0016621145048226846,
))
# fmt: on


@device_function
def _from_two(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For x in (-1/2, 8.5): `lgamma(2 + t)`, and the factor, or below 1.5 the divisor, from there to x."""
    t = x - tl.where(x < 0.5, 0.0, tl.floor(x + 0.5))
    steps = tl.where(x < 0.5, x * (x + 1), tl.where(x < 1.5, x, 1.0))
    for k in tl.static_range(1, 7):
        steps *= tl.where(x >= k + 1.5, x - k, 1.0)
    return t * horner(t, _NEAR_TWO), steps


@device_function
def _stirling_rest(x: tl.tensor) -> tl.tensor:
    inverse = 1 / x
    return inverse * horner(inverse * inverse, _STIRLING)


@device_function
def lgamma(argument: tl.tensor) -> tl.tensor:
    signed = argument.to(tl.float64)
    reflected = signed <= -0.5
    x = tl.where(reflected, -signed, signed)
    near_two, steps = _from_two(x)
    logarithm = tl.log(tl.where(x < 8.5, tl.abs(steps), x))
    small = near_two + tl.where(x < 1.5, -logarithm, logarithm)
    large = (x - 0.5) * (logarithm - 1) + (_stirling_rest(x) + (_LOG_SQRT_2_PI - 0.5))
    direct = tl.where(x < 8.5, small, large)
    reflection = tl.log(PI / tl.abs(x * sinpi(x))) - direct
    pole = (signed <= 0) & (tl.floor(x) == x)
    return tl.where(pole, INF, tl.where(reflected, reflection, direct)).to(argument.dtype)


@device_function
def tgamma(argument: tl.tensor) -> tl.tensor:
    signed = argument.to(tl.float64)
    reflected = signed <= -0.5
    x = tl.where(reflected, -signed, signed)
    sine = sinpi(x)
    x = tl.where(x > 200.0, 200.0, x)
    near_two, steps = _from_two(x)
    grown = basic.exp(tl.where(x < 8.5, near_two, _stirling_rest(x)))
    # Gamma is kept as two factors, since it overflows before its reflection underflows.
    second = tl.where(x < 8.5, 1.0, basic.pow(x, x * 0.5 - 0.25))
    small = tl.where(x < 1.5, grown / steps, grown * steps)
    first = tl.where(x < 8.5, small, second * basic.exp(-x) * (_SQRT_2_PI * grown))
    reflection = tl.where(sine == 0, NAN, -PI / (x * sine * first) / second)
    return tl.where(reflected, reflection, first * second).to(argument.dtype)
