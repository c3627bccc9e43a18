"""erf from two polynomials and no exponential."""

from __future__ import annotations

from terrazzo.codegen.math.floats import at_most, flip_sign, polynomial, sign_bit
from terrazzo.ir import Expr
from terrazzo.ir.types import f32, f64

#: Beyond this, erf rounds to one.
_SATURATION = {f32: 3.92, f64: 6.0}

# fmt: off
#: erf(x) / x - 1 as a function of x^2, for x in [0, 1].
_INNER = {
    f32: (0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163),
    f64: (
        0.12837916709551256, -0.3761263890318335, 0.11283791670937163, -0.026866170641983912,
        0.005223977596839241, -0.000854832548445802, 0.00012055280302406552, -1.4924458318434651e-05,
        1.644401458943807e-06, -1.618259452573558e-07, 1.3609112658964393e-08, -7.590773224428328e-10,
    ),
}
#: erfc(x)^(1/4) as a function of x - 1, from 1 to saturation, fitted for the absolute error of erf.
_OUTER = {
    f32: (
        0.62976956, -0.41549036, 0.004394854, 0.05044351, -0.0028487898, -0.006570591, 0.0020151301,
        -0.00019139344,
    ),
    f64: (
        0.6297695139034098, -0.41548532216164097, 0.004315721727289995, 0.050890549414994025,
        -0.004030979375026856, -0.00493083052918102, 0.000776798225075497, 0.000296106216240021,
        -7.338421714786954e-05, -9.530495327698825e-06, 3.658349705026876e-06, 2.35233124822157e-07,
        -1.1916777306349899e-07, -1.808549202700805e-08, 6.659873321133548e-09, 9.465566406518822e-10,
        -6.551552582916906e-10, 1.248862472556356e-10, -1.2191033613556927e-11, 6.131924134643295e-13,
        -1.2196856148718968e-14,
    ),
}
# fmt: on


def erf(x: Expr) -> Expr:
    size = at_most(abs(x), _SATURATION[x.dtype])
    inner = size * polynomial(size * size, _INNER[x.dtype]) + size
    root = polynomial(size - 1.0, _OUTER[x.dtype])
    square = root * root
    return flip_sign((size < 1.0).where(inner, 1.0 - square * square), sign_bit(x))
