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
        0.6297695139034098, -0.41548532216164075, 0.004315721727265971, 0.05089054941573138,
        -0.004030979385448548, -0.0049308304461952645, 0.0007767978092592217, 0.0002961076207274672,
        -7.338756475978914e-05, -9.524684846171127e-06, 3.6508448076528255e-06, 2.4255012633111703e-07,
        -1.2459705409909483e-07, -1.5011383231098783e-08, 5.3358053406780655e-09, 1.3761170629748235e-09,
        -7.581554070983105e-10, 1.4255097848343242e-10, -1.4236804737095218e-11, 7.562900123791668e-13,
        -1.6756092154750417e-14,
    ),
}
# fmt: on


def erf(x: Expr) -> Expr:
    size = at_most(abs(x), _SATURATION[x.dtype])
    inner = size * polynomial(size * size, _INNER[x.dtype]) + size
    root = polynomial(size - 1.0, _OUTER[x.dtype])
    square = root * root
    return flip_sign((size < 1.0).where(inner, 1.0 - square * square), sign_bit(x))
