"""Bessel functions of whole order, computed in f64."""

from __future__ import annotations

from typing import Any

import terrazzo.language as tl
from terrazzo.language.extra._library import basic
from terrazzo.language.extra._library.floats import (
    INF,
    NAN,
    PI,
    exp_in_factors,
    horner,
    isfinite,
    signed_like,
)
from terrazzo.language.function import device_function

# fmt: off
#: Up to x = 5, as functions of x^2 - 12: (J0 - 1) / x^2 and (J1 / x - 1/2) / x^2.
_J0 = tl.constexpr((
    -0.11457716302027583, 0.007714699738928545, -0.00024104353652890578, 4.128028895876959e-06,
    -4.422209383452742e-08, 3.237082108040303e-10, -1.7212999404757983e-12, 6.951054832538731e-15,
    -2.204672192473551e-17, 5.638499429345007e-20, -1.1887879464723393e-22, 2.079808138349283e-25,
))
_J1 = tl.constexpr((
    -0.03799987230781112, 0.0015592635921236934, -3.418503778778251e-05, 4.5051063574106955e-07,
    -3.92789022438796e-09, 2.4271573817131096e-11, -1.1176265525115665e-13, 3.982294223249083e-16,
    -1.1306190891008003e-18, 2.6189079828179296e-21, -5.024111108430845e-24, 5.940354615476368e-27,
))
#: Likewise: Y0 - 2/pi J0 ln x, and (Y1 - 2/pi (J1 ln x - 1/x)) / x.
_Y0 = tl.constexpr((
    0.5002530161709713, -0.03144928473400198, -0.003316993607017524, 0.00020820151084369122,
    -4.71398198019795e-06, 5.921967647942908e-08, -4.822162867416031e-10, 2.772403761841769e-12,
    -1.1896923760272446e-14, 3.9639044625251924e-17, -1.0563764569307422e-19, 2.304694170865993e-22,
    -4.222878875725469e-25, 6.918079608960405e-28,
))
_Y1 = tl.constexpr((
    0.13584065690849523, 0.008356644036389194, -0.0010957559837064435, 3.5083871025559773e-05,
    -5.640441054833897e-07, 5.580516393578729e-09, -3.7717839099011684e-11, 1.8592559866851963e-13,
    -6.994672978376938e-16, 2.076875468275359e-18, -4.995469461754354e-21, 9.954392026308632e-24,
    -1.5882229770138706e-26,
))
#: From x = 5, as functions of 1 / x^2: Hankel's P, and x times his Q, for the orders 0 and 1.
_P0 = tl.constexpr((
    1.0, -0.07031249999957993, 0.11215209823246754, -0.5724998216513008, 6.073083664042562,
    -109.66559755542183, 2950.5029239950545, -102831.36662867345, 3952395.7434422374, -145299588.62718272,
    4626915451.698428, -119615439986.72333, 2390730122907.6343, -35171734651071.723, 356341996244951.7,
    -2212385931624500.5, 6329146868496797.0,
))
_Q0 = tl.constexpr((
    -0.124999999999996, 0.073242187477158, -0.22710796258760427, 1.7276956615282133, -24.36543746511457,
    546.6478295140737, -17221.96034940827, 658697.3843058923, -26227613.756089296, 962100230.978478,
    -29983682950.550568, 752235688665.5468, -14549670832477.6, 207124304877474.38, -2032903788985365.8,
    1.2247522764052576e+16, -3.4061974292390708e+16,
))
_P1 = tl.constexpr((
    1.0, 0.11718749999955527, -0.14419555518332652, 0.6765908962944897, -6.8829007231353145,
    121.22628287277493, -3209.746210270922, 110747.15250557376, -4231510.9037509635, 155035436.1621209,
    -4927200810.620697, 127223506332.2945, -2540766881865.6978, 37358448418333.74, -378345458222951.3,
    2348288566963940.0, -6716355526774393.0,
))
_Q1 = tl.constexpr((
    0.3749999999999958, -0.1025390624758694, 0.27757640519859, -1.9934980947162493, 27.232887123909254,
    -598.8947686408748, 18625.57489997652, -706728.3749097819, 28010168.658444937, -1024761614.3760779,
    31886049458.83679, -799167569181.7329, 15447192753274.809, -219799092799517.1, 2156572269899200.8,
    -1.2989226281236126e+16, 3.611744429810967e+16,
))
#: Up to x = 12, as functions of x^2: (I0 - 1) / x^2 and (2 I1 / x - 1) / x^2.
_I0_NEAR = tl.constexpr((
    0.25, 0.015625000000000003, 0.0004340277777777742, 6.781684027779134e-06, 6.781684027751538e-08,
    4.709502797371585e-10, 2.4028075472311427e-12, 9.385967109702686e-15, 2.896902947844853e-17,
    7.242270590097136e-20, 1.4963098424814585e-22, 2.5981759225031987e-25, 3.838652103430003e-28,
    4.937687925266506e-31, 5.223490373744053e-34, 6.288922454001911e-37, 1.8213585201523215e-40,
    8.06255898521257e-43,
))
_I1_NEAR = tl.constexpr((
    0.12500000000000006, 0.005208333333333254, 0.00010850694444448225, 1.3563368055467666e-06,
    1.1302806714141278e-08, 6.727861128635716e-11, 3.0035094945901305e-13, 1.0428849878091343e-15,
    2.8969102180903483e-18, 6.58372436238209e-21, 1.247180504874735e-23, 1.9955091880767927e-26,
    2.7695840792082746e-29, 3.110234558356592e-32, 4.1094392363840474e-35, 1.0598206016986885e-38,
    5.97552073322387e-41,
))
#: From x = 12, as functions of 1 / x: I0 and I1 times sqrt(x) / e^x.
_I0_FAR = tl.constexpr((
    0.39894228040143265, 0.04986778505034541, 0.028050628938675277, 0.029219460172169632,
    0.044731871198963075, 0.09177193600398577, 0.14272953373997957, 4.954871854334723, -145.77333283223336,
    3642.021087041656, -62548.014976966464, 743108.040250533, -5797555.784167865, 27065939.144532323,
    -60125711.19136956, 24198975.42148125,
))
_I1_FAR = tl.constexpr((
    0.3989422804014327, -0.14960335515066936, -0.04675104836490684, -0.04090721028054829,
    -0.05751768519014197, -0.11163550745442885, -0.20478168029055788, -3.992614598832234, 106.1457675929279,
    -2604.044065401735, 42716.459543260586, -472339.97134402907, 3214592.36613051, -10721002.582088197,
    -1540505.539140873, 80596225.54604481,
))
# fmt: on


@device_function
def _far(x: tl.tensor, order: int) -> tuple[tl.tensor, tl.tensor]:
    """J and Y from x = 5."""
    inverse = 1 / x
    p = horner(inverse * inverse, _P1 if order else _P0)
    q = horner(inverse * inverse, _Q1 if order else _Q0) * inverse
    # The cosine and sine of the phase x - (2 order + 1) pi/4, times sqrt(2).
    total, difference = tl.sin(x) + tl.cos(x), tl.sin(x) - tl.cos(x)
    cosine, sine = (difference, -total) if order else (total, difference)
    scale = PI**-0.5 / basic.sqrt(x)
    first, second = scale * (p * cosine - q * sine), scale * (p * sine + q * cosine)
    return tl.where(x == INF, 0.0, first), tl.where(x == INF, 0.0, second)


@device_function
def _near_j0(x: tl.tensor) -> tl.tensor:
    return x * x * horner(x * x - 12, _J0) + 1


@device_function
def _near_j1(x: tl.tensor) -> tl.tensor:
    return x * (x * x * horner(x * x - 12, _J1) + 0.5)


@device_function
def j0(argument: tl.tensor) -> tl.tensor:
    x = tl.abs(argument).to(tl.float64)
    return tl.where(x < 5, _near_j0(x), _far(x, 0)[0]).to(argument.dtype)


@device_function
def j1(argument: tl.tensor) -> tl.tensor:
    x = tl.abs(argument).to(tl.float64)
    return signed_like(tl.where(x < 5, _near_j1(x), _far(x, 1)[0]).to(argument.dtype), argument)


@device_function
def y0(argument: tl.tensor) -> tl.tensor:
    x = argument.to(tl.float64)
    near = 2 / PI * tl.log(x) * _near_j0(x) + horner(x * x - 12, _Y0)
    return tl.where(x < 5, near, _far(x, 0)[1]).to(argument.dtype)


@device_function
def y1(argument: tl.tensor) -> tl.tensor:
    x = argument.to(tl.float64)
    near = 2 / PI * tl.log(x) * _near_j1(x) + x * horner(x * x - 12, _Y1) - 2 / PI / x
    return tl.where(x == 0, -INF, tl.where(x < 5, near, _far(x, 1)[1])).to(argument.dtype)


@device_function
def _climb(n: tl.tensor, x: tl.tensor, current: tl.tensor, following: tl.tensor) -> tl.tensor:
    """The order n, from the orders 0 and 1. An overflow stays as it is."""
    for k in range(n):
        after = 2 * tl.cast(k + 1, tl.float64) / x * following - current
        current, following = following, tl.where(isfinite(following), after, following)
    return current


@device_function
def _one_jn(n: tl.tensor, x: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Climbing is stable up to the order x. Beyond it, a continued fraction gives each next ratio."""
    stable = tl.minimum(n, x.to(tl.int32))
    value = _climb(stable, x, first, second)
    if stable < n:
        ratio = tl.full((), 0.0, tl.float64)
        for k in range(n.to(tl.int64) + 24 + tl.sqrt(40.0 * n).to(tl.int64), stable, -1):
            ratio = x / (2 * tl.cast(k, tl.float64) - x * ratio)
            value = tl.where(k <= n, value * ratio, value)
    return value


@device_function
def jn(n: tl.tensor, argument: tl.tensor) -> tl.tensor:
    x = tl.abs(argument).to(tl.float64)
    value = tl.map_elementwise(_one_jn, n, x, j0(x), j1(x)).to(argument.dtype)
    return tl.where(n < 0, NAN, tl.where(n & 1 == 1, signed_like(value, argument), value))


@device_function
def yn(n: tl.tensor, argument: tl.tensor) -> tl.tensor:
    x = argument.to(tl.float64)
    return tl.where(n < 0, NAN, tl.map_elementwise(_climb, n, x, y0(x), y1(x))).to(argument.dtype)


@device_function
def _modified(x: tl.tensor, near: tl.tensor, far_terms: Any) -> tl.tensor:
    grown, factor = exp_in_factors(x)
    far = grown * (horner(1 / x, far_terms) / basic.sqrt(x)) * factor
    return tl.where(x < 12, near, tl.where(x == INF, x, far))


@device_function
def i0(argument: tl.tensor) -> tl.tensor:
    x = tl.abs(argument).to(tl.float64)
    return _modified(x, x * x * horner(x * x, _I0_NEAR) + 1, _I0_FAR).to(argument.dtype)


@device_function
def i1(argument: tl.tensor) -> tl.tensor:
    x = tl.abs(argument).to(tl.float64)
    value = _modified(x, (x * x * horner(x * x, _I1_NEAR) + 1) * 0.5 * x, _I1_FAR)
    return signed_like(value.to(argument.dtype), argument)
