"""Inverse circular functions, hyperbolic functions, roots and norms."""

from __future__ import annotations

import terrazzo.language as tl
from terrazzo.language.extra._library import basic
from terrazzo.language.extra._library.floats import (
    E_32,
    INF,
    LN2,
    NAN,
    PI,
    exp_in_factors,
    horner_by_type,
    is_negative,
    isfinite,
    power_of_two,
    signed_like,
    split,
)
from terrazzo.language.function import device_function

# fmt: off
#: (atan x - x) / x^3 as a function of x^2, for x in [0, 1].
_ATAN_F32 = tl.constexpr((
    -0.33333153, 0.19993769, -0.14211024, 0.10665892, -0.07551989, 0.04320933, -0.01636643, 0.0029203282,
))
_ATAN_F64 = tl.constexpr((
    -0.3333333333333186, 0.19999999999755183, -0.14285714271341196, 0.11111110678882614, -0.09090901237125927,
    0.07692212945649486, -0.06665860456699904, 0.058773081973668206, -0.0523923446259114,
    0.046739534349847324, -0.04092645940448353, 0.03406793116036311, -0.025826941152577703,
    0.016978168226767003, -0.00918465013608724, 0.003856020168952527, -0.0011640871655682378,
    0.0002230256047204187, -2.025886012614983e-05,
))
#: (asin x - x) / x^3 as a function of x^2, for x in [0, 1/2].
_ASIN_F32 = tl.constexpr((0.16666754, 0.07495253, 0.04547591, 0.024152815, 0.042210512))
_ASIN_F64 = tl.constexpr((
    0.16666666666665383, 0.07500000000342932, 0.04464285682356002, 0.030381959328425336, 0.022371753585266888,
    0.017359770236874947, 0.01388460654828683, 0.012173229218641769, 0.006511058734354746,
    0.019573371218044613, -0.016293271821756213, 0.031958438975052336,
))
#: sin(pi x) / x - 3 as a function of x^2, for x in [0, 1/4].
_SINPI_F32 = tl.constexpr((0.14159264, -5.1677055, 2.5496554, -0.58774793))
_SINPI_F64 = tl.constexpr((
    0.14159265358979323, -5.167712780049953, 2.550164039873179, -0.5992645289261891, 0.08214586875204674,
    -0.0073700152357962425, 0.0004614963313669331,
))
#: (cos(pi x) - 1) / x^2, likewise.
_COSPI_F32 = tl.constexpr((-4.934802, 4.0586963, -1.3347335, 0.22869734))
_COSPI_F64 = tl.constexpr((
    -4.934802200544679, 4.058712126416665, -1.3352627688430898, 0.2353306297621278, -0.025806875175636894,
    0.0019293401869302828, -0.00010298040673509651,
))
# fmt: on


@device_function
def _atan_to_one(x: tl.tensor) -> tl.tensor:
    return x * x * x * horner_by_type(x * x, _ATAN_F32, _ATAN_F64) + x


@device_function
def atan(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    angle = _atan_to_one(tl.where(size > 1, 1 / size, size))
    return signed_like(tl.where(size > 1, PI / 2 - angle, angle), x)


@device_function
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    rise, run = tl.abs(y), tl.abs(x)
    steep = rise > run
    slope = tl.where(steep, run, rise) / tl.where(steep, rise, run)
    angle = _atan_to_one(tl.where(rise == run, (rise > 0).to(x.dtype), slope))
    left = is_negative(x)
    angle = tl.where(steep, PI / 2 + tl.where(left, angle, -angle), tl.where(left, PI - angle, angle))
    return signed_like(angle, y)


@device_function
def _reduced_asin(size: tl.tensor) -> tl.tensor:
    """`asin(size)` up to 1/2, and beyond that half of `acos(size)`."""
    square = tl.where(size > 0.5, (1 - size) * 0.5, size * size)
    sine = tl.where(size > 0.5, basic.sqrt(square), size)
    return sine * square * horner_by_type(square, _ASIN_F32, _ASIN_F64) + sine


@device_function
def asin(x: tl.tensor) -> tl.tensor:
    angle = _reduced_asin(tl.abs(x))
    return signed_like(tl.where(tl.abs(x) > 0.5, PI / 2 - 2 * angle, angle), x)


@device_function
def acos(x: tl.tensor) -> tl.tensor:
    angle = _reduced_asin(tl.abs(x))
    return tl.where(x > 0.5, 2 * angle, tl.where(x < -0.5, PI - 2 * angle, PI / 2 - signed_like(angle, x)))


@device_function
def _half_turn_sine(size: tl.tensor, quarter_turns: int) -> tl.tensor:
    """`sin(pi size + quarter_turns pi/2)`, with positive zeros. The reduction is exact."""
    within = size - 2 * tl.floor(size * 0.5)
    nearest = basic.rint(2 * within)
    r = within - nearest * 0.5
    sine = r * horner_by_type(r * r, _SINPI_F32, _SINPI_F64) + r + 2 * r
    cosine = r * r * horner_by_type(r * r, _COSPI_F32, _COSPI_F64) + 1
    quadrant = nearest.to(tl.int32) + quarter_turns
    value = tl.where(quadrant & 1 == 0, sine, cosine)
    return tl.where(quadrant & 2 == 0, value, 0.0 - value)


@device_function
def sinpi(x: tl.tensor) -> tl.tensor:
    return signed_like(_half_turn_sine(tl.abs(x), 0), x)


@device_function
def cospi(x: tl.tensor) -> tl.tensor:
    return _half_turn_sine(tl.abs(x), 1)


@device_function
def sinh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    huge = size > 80.0
    grown = basic.expm1(tl.where(huge, size - 32.0, size))
    return signed_like(tl.where(huge, grown * (E_32 / 2), (grown + grown / (grown + 1)) * 0.5), x)


@device_function
def cosh(x: tl.tensor) -> tl.tensor:
    grown, factor = exp_in_factors(tl.abs(x))
    return grown * (factor * 0.5) + 0.5 / grown


@device_function
def asinh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    huge = size > 2.0**60
    excess = size + size * size / (1 + basic.sqrt(1 + size * size))
    logarithm = basic.log1p(tl.where(huge, size, excess))
    return signed_like(tl.where(huge, logarithm + LN2, logarithm), x)


@device_function
def acosh(x: tl.tensor) -> tl.tensor:
    huge = x > 2.0**60
    above = x - 1
    logarithm = basic.log1p(tl.where(huge, x, above + basic.sqrt(above * above + 2 * above)))
    return tl.where(x < 1, NAN, tl.where(huge, logarithm + LN2, logarithm))


@device_function
def atanh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    half = 0.5 * basic.log1p(2 * (size + size * size / (1 - size)))
    return tl.where(size > 1, NAN, signed_like(half, x))


@device_function
def exp10(x: tl.tensor) -> tl.tensor:
    return basic.pow(tl.full(x.shape, 10.0, x.dtype), x)


@device_function
def whole_power(x: tl.tensor, n: tl.tensor) -> tl.tensor:
    """In f64, which holds an int32 exponent, and so whether it is odd."""
    return basic.pow(x.to(tl.float64), n.to(tl.float64)).to(x.dtype)


@device_function
def cbrt(x: tl.tensor) -> tl.tensor:
    """A guess from the logarithm, and one step of Newton's method with a nearly exact residual."""
    significand, exponent = split(tl.abs(x))
    third = (exponent + 1200) // 3 - 400
    cube = significand * power_of_two(exponent - 3 * third, x.dtype)
    guess = tl.exp2(tl.log2(cube) * (1 / 3))
    square = guess * guess
    residual = tl.fma(square, guess, -cube) + tl.fma(guess, guess, -square) * guess
    root = (guess - residual / (3 * square)) * power_of_two(third, x.dtype)
    return tl.where(isfinite(x) & (x != 0), signed_like(root, x), x)


@device_function
def rcbrt(x: tl.tensor) -> tl.tensor:
    return 1 / cbrt(x)


@device_function
def _scaled_norm(sides: tuple[tl.tensor, ...]) -> tuple[tl.tensor, tl.tensor]:
    """The norm times a power of two that keeps the squares in range, and that power."""
    longest = tl.abs(sides[0])
    for k in tl.static_range(1, len(sides)):
        longest = tl.maximum(longest, tl.abs(sides[k]))
    edge: tl.constexpr = 2.0 ** (longest.dtype.exponent_bias // 3)
    one = tl.full((), 1.0, longest.dtype)
    scale = tl.where(longest > edge, one / edge**2, tl.where(longest < 1 / edge, one * edge**2, one))
    total = (sides[0] * scale) * (sides[0] * scale)
    for k in tl.static_range(1, len(sides)):
        total += (sides[k] * scale) * (sides[k] * scale)
    return tl.where(longest == INF, longest, basic.sqrt(total)), scale


@device_function
def norm(*sides: tl.tensor) -> tl.tensor:
    length, scale = _scaled_norm(sides)
    return length / scale


@device_function
def reciprocal_norm(*sides: tl.tensor) -> tl.tensor:
    length, scale = _scaled_norm(sides)
    return scale / length
