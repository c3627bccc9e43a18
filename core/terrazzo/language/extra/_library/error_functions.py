"""erfc, its relatives and their inverses."""

from __future__ import annotations

import math

import terrazzo.language as tl
from terrazzo.language.extra._library import basic
from terrazzo.language.extra._library.floats import INF, horner_by_type, signed_like
from terrazzo.language.function import device_function

_SQRT_2 = tl.constexpr(math.sqrt(2))

# fmt: off
#: (1 + 2 x) erfcx(x) - 1 as a function of (x - k) / (x + k), for all x >= 0. k is 2 for f32 and 4 for f64.
_ERFCX_F32 = tl.constexpr((
    0.2769784, -0.09276383, -0.1660317, 0.16405119, -0.054207075, -0.00802974, 0.0086754635, 0.0012435629,
    -0.0013800294, -0.00038506437, 0.00015451892, 7.347996e-05,
))
_ERFCX_F64 = tl.constexpr((
    0.23299511862555253, -0.13962111684056214, 0.015379652102612058, 0.06809705425465414,
    -0.10103906603591245, 0.09373283499949639, -0.06633036581969336, 0.037167515521664134,
    -0.016197733985835523, 0.00503197010044605, -0.0007577736884440546, -0.00019925728029555946,
    0.00015062304700330203, -2.4397397258656875e-05, -1.1225013956862044e-05, 5.706007514768847e-06,
    2.979137895079666e-07, -8.20429205928636e-07, 7.122409588355136e-08, 1.05874030360383e-07,
    -1.6400254179503414e-08, -1.2161875902260207e-08, 1.5787994654549644e-09, 8.991486356569408e-10,
))
#: erfinv(x) / x as a function of w - 3, for w = -ln(1 - x^2) up to 6.
_CENTRE_F32 = tl.constexpr((
    1.6235421, 0.24163042, -0.0057384726, -0.0008362331, 0.00019535366, -1.2685353e-05, -1.8399666e-06,
    4.440224e-07, -1.0895178e-08, -5.2175806e-09, 3.2265546e-10,
))
_CENTRE_F64 = tl.constexpr((
    1.6235420064648298, 0.24163040416615827, -0.005738135221003389, -0.0008361817769089431,
    0.0001950613244025257, -1.2716422640355823e-05, -1.7480020776273785e-06, 4.49985428247712e-07,
    -2.3688742977499733e-08, -5.4671814299417596e-09, 1.1108059849359897e-09, -3.1424298852776856e-11,
    -1.7331277911436458e-11, 2.6985648405090647e-12, 6.754352873925463e-15, -5.284741827762686e-14,
    6.26443530619533e-15, 2.6318066698391053e-16, -1.5641561468104777e-16, 1.3768061945858777e-17,
    1.7559788082451595e-18, -4.331317326710277e-19, -4.478692601311829e-21, 5.169946569439105e-21,
))
#: erfinv(x) / sqrt(w) as a function of w^(-1/4) - 3/8, from w = 6 to where 1 - x is the least denormal.
_TAIL_F32 = tl.constexpr((
    0.9817143, -0.142761, -0.29356322, 0.20804265, 1.0577804, 0.086138666, -1.3696835, 5.7748666, -18.371645,
))
_TAIL_F64 = tl.constexpr((
    0.9817143064388435, -0.14276083365227432, -0.2935331629564899, 0.2077768349070558, 1.048069895604091,
    0.19141888825387496, -1.0484957483892083, -0.8421951384311795, 0.0023925385961016707, 2.4082492575714554,
    1.5875311193599306, -10.897369548326276, -95.2125927162056, 1791.8829501184427, 13761.749865549202,
    -264080.5027883426, -1535587.1328846791, 27996451.872618668, 118496265.65871555, -2312822354.848184,
    -8008909237.89335, 131163215952.17273, 363721136414.73206, -5396082612989.334, -9983214398242.154,
    166281473771984.3, 125420175980985.83, -3793999504722831.0, 1475831053764539.8, 6.095112158364894e+16,
    -9.403778374696832e+16, -6.169320877535567e+17, 1.7816563167199496e+18, 2.7796891520111944e+18,
    -1.6380233106224714e+19, 8.691843668766759e+18, 5.653129275759272e+19, -1.135758021315627e+20,
    6.7207753191877845e+19,
))
# fmt: on


@device_function
def _positive_erfcx(x: tl.tensor) -> tl.tensor:
    k: tl.constexpr = 4.0 if x.dtype.is_fp64() else 2.0
    mapped = tl.where(x < k, 2 * x / (x + k) - 1, 1 - 2 * k / (x + k))
    return (0.5 * horner_by_type(mapped, _ERFCX_F32, _ERFCX_F64) + 0.5) / (x + 0.5)


@device_function
def _times_gaussian(factor: tl.tensor, size: tl.tensor, rate: float) -> tl.tensor:
    """`factor exp(rate size^2)`, with the rounding error of the square put back. `rate` is a power of two."""
    size = tl.where(size > 40.0, 40.0, size)
    square = size * size
    return (factor + factor * (tl.fma(size, size, -square) * rate)) * basic.exp(square * rate)


@device_function
def erfc(x: tl.tensor) -> tl.tensor:
    tail = _times_gaussian(_positive_erfcx(tl.abs(x)), tl.abs(x), -1.0)
    return tl.where(x < 0, 2 - tail, tail)


@device_function
def erfcx(x: tl.tensor) -> tl.tensor:
    mirrored = _positive_erfcx(tl.abs(x))
    return tl.where(x < 0, _times_gaussian(tl.full((), 2.0, x.dtype), -x, 1.0) - mirrored, mirrored)


@device_function
def normcdf(x: tl.tensor) -> tl.tensor:
    tail = _times_gaussian(0.5 * _positive_erfcx(tl.abs(x) * (_SQRT_2 / 2)), tl.abs(x), -0.5)
    return tl.where(x > 0, 1 - tail, tail)


@device_function
def _invert(x: tl.tensor, complement: tl.tensor) -> tl.tensor:
    """`erfinv(x)`, given `1 - |x|` too, which may have more digits."""
    w = -tl.log(complement * (2 - complement))
    root = basic.sqrt(w)
    centre = x * horner_by_type(w - 3, _CENTRE_F32, _CENTRE_F64)
    tail = root * horner_by_type(tl.rsqrt(root) - 0.375, _TAIL_F32, _TAIL_F64)
    return tl.where(w < 6, centre, signed_like(tl.where(w == INF, w, tail), x))


@device_function
def erfinv(x: tl.tensor) -> tl.tensor:
    return _invert(x, 1 - tl.abs(x))


@device_function
def erfcinv(x: tl.tensor) -> tl.tensor:
    return _invert(1 - x, tl.where(x > 1, 2 - x, x))


@device_function
def normcdfinv(x: tl.tensor) -> tl.tensor:
    return _SQRT_2 * _invert(2 * x - 1, 2 * tl.where(x > 0.5, 1 - x, x))
