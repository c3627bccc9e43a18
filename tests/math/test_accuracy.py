"""Each function's error, against SciPy in f64 for f32 and against mpmath for f64."""

import functools
import re
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
import scipy.special as sp
from terrazzo.codegen.math import MATH_RULES
from terrazzo.ir import ops, types
from terrazzo.language.extra import libdevice

MANUAL = Path(__file__).parents[2] / "docs" / "math.md"


def documented_bounds():
    """The manual's table is the one place that holds them."""
    rows = re.findall(r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|", MANUAL.read_text("utf-8"), re.MULTILINE)
    return {name: (float(f32), float(f64)) for names, f32, f64 in rows for name in re.findall(r"\w+", names)}


def sinpi(x):
    within = np.fmod(np.abs(x), 2)
    size = np.sin(np.pi * np.abs(within - np.rint(within)))
    return np.copysign(1, x) * np.where(within > 1, 0.0 - size, size)


def cospi(x):
    within = np.fmod(np.abs(x), 2)
    return np.sin(np.pi * (np.abs(within - 1) - 0.5))


def norm(*sides):
    """NaN goes first, so that only a side that is infinite, and not an overflow, hides it."""
    return functools.reduce(np.hypot, np.sort(sides, axis=0)[::-1])


def reciprocal_norm(*sides):
    return 0.25 / norm(*(side / 4 for side in sides))


def at_infinity(value, function):
    return lambda x: np.where(np.isinf(x), value(x), function(x))


def times_exp(scaled, x):
    return scaled * np.exp(np.abs(x) / 2) * np.exp(np.abs(x) / 2)


def exact_erfcx(x):
    return mp.erfc(x) * mp.exp(x * x) if x < 1e4 else (1 - 1 / (2 * x * x) + 0.75 / x**4) / x / mp.sqrt(mp.pi)


def exact_erfcinv(x):
    if x > 0.5:
        return mp.erfinv(1 - x)
    guess = mp.mpf(sp.erfcinv(max(float(x), 1e-320)))
    for _ in range(4):
        guess += mp.log(mp.erfc(guess) / x) * exact_erfcx(guess) * mp.sqrt(mp.pi) / 2
    return guess


def exact_cbrt(x):
    return mp.sign(x) * mp.cbrt(abs(x))


#: For each name, a reference in f64 that has C's special values, and an exact one for ordinary values.
REFERENCES = {
    "exp": (np.exp, mp.exp),
    "exp2": (np.exp2, lambda x: 2**x),
    "exp10": (lambda x: 10**x, lambda x: 10**x),
    "expm1": (np.expm1, mp.expm1),
    "log": (np.log, mp.log),
    "log2": (np.log2, lambda x: mp.log(x, 2)),
    "log10": (np.log10, mp.log10),
    "log1p": (np.log1p, mp.log1p),
    "pow": (np.power, mp.power),
    "sqrt": (np.sqrt, mp.sqrt),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x)),
    "cbrt": (np.cbrt, exact_cbrt),
    "rcbrt": (lambda x: 1 / np.cbrt(x), lambda x: 1 / exact_cbrt(x)),
    **dict.fromkeys(["hypot", "norm3d", "norm4d"], (norm, lambda *sides: mp.norm(sides))),
    **dict.fromkeys(["rhypot", "rnorm3d", "rnorm4d"], (reciprocal_norm, lambda *sides: 1 / mp.norm(sides))),
    "sin": (np.sin, mp.sin),
    "cos": (np.cos, mp.cos),
    "tan": (np.tan, mp.tan),
    "sinpi": (sinpi, mp.sinpi),
    "cospi": (cospi, mp.cospi),
    "asin": (np.arcsin, mp.asin),
    "acos": (np.arccos, mp.acos),
    "atan": (np.arctan, mp.atan),
    "atan2": (np.arctan2, mp.atan2),
    "sinh": (np.sinh, mp.sinh),
    "cosh": (np.cosh, mp.cosh),
    "tanh": (np.tanh, mp.tanh),
    "asinh": (np.arcsinh, mp.asinh),
    "acosh": (np.arccosh, mp.acosh),
    "atanh": (np.arctanh, mp.atanh),
    "erf": (sp.erf, mp.erf),
    "erfc": (
        lambda x: np.where(x > 20, sp.erfcx(x) * np.exp(-x * x), sp.erfc(x)),
        lambda x: mp.erfc(max(x, -9)),
    ),
    "erfcx": (sp.erfcx, exact_erfcx),
    "erfinv": (lambda x: np.copysign(sp.erfinv(x), x), mp.erfinv),
    "erfcinv": (lambda x: sp.erfcinv(np.where(x == 5e-324, 1e-323, x)) + 0.0, exact_erfcinv),
    "normcdf": (lambda x: np.exp(sp.log_ndtr(x)), lambda x: mp.ncdf(min(x, 20))),
    "normcdfinv": (sp.ndtri, lambda x: -mp.sqrt(2) * exact_erfcinv(2 * x)),
    "lgamma": (
        lambda x: np.where(np.abs(x) < 1e-300, -np.log(np.abs(x)), at_infinity(np.abs, sp.gammaln)(x)),
        lambda x: mp.loggamma(x).real,
    ),
    "tgamma": (
        lambda x: np.where(x < -170, np.exp(sp.gammaln(x)) * np.sign(sinpi(x)), sp.gamma(x)),
        mp.gamma,
    ),
    "j0": (at_infinity(np.zeros_like, sp.j0), functools.partial(mp.besselj, 0)),
    "j1": (at_infinity(lambda x: 1 / x, sp.j1), functools.partial(mp.besselj, 1)),
    "y0": (at_infinity(lambda x: 1 / np.sqrt(x), sp.y0), functools.partial(mp.bessely, 0)),
    "y1": (at_infinity(lambda x: 1 / np.sqrt(x), sp.y1), functools.partial(mp.bessely, 1)),
    "cyl_bessel_i0": (
        at_infinity(np.abs, lambda x: times_exp(sp.i0e(x), x)),
        functools.partial(mp.besseli, 0),
    ),
    "cyl_bessel_i1": (
        at_infinity(np.positive, lambda x: times_exp(np.copysign(sp.i1e(x), x), x)),
        functools.partial(mp.besseli, 1),
    ),
}
IR_TYPES = [(np.float32, types.f32), (np.float64, types.f64)]
OSCILLATING = ("j0", "j1", "y0", "y1")
ARITY = {"pow": 2, "atan2": 2, "hypot": 2, "rhypot": 2, "norm3d": 3, "rnorm3d": 3, "norm4d": 4, "rnorm4d": 4}


def yardstick(name, x):
    """Where a function crosses zero again and again, errors are measured against a larger number."""
    if name in OSCILLATING:
        return np.where((np.abs(x) > 0.5) | (name == "y0"), np.minimum(np.abs(x) ** -0.5, 1), 0)
    return np.where(x < 0, 4, 0) if name == "lgamma" else 0


@functools.cache
def reference(name, dtype, operands, count):
    """The arguments, and the result as a sum of two f64 arrays."""
    rough, exact = REFERENCES[name]
    by_mpmath = dtype is np.float64 or name in OSCILLATING
    args = operands(
        dtype, ARITY.get(name, 1), count // (400 if name in OSCILLATING else 40) if by_mpmath else count
    )
    with np.errstate(all="ignore"):
        if name == "pow":  # results all over the range, and whole powers of negative numbers
            # C does not say what a signalling NaN gives.
            x, y = (np.where(np.isnan(arg), dtype("nan"), arg) for arg in args)
            spread = np.linspace(-1.1, 1.1, len(x)) * np.log(np.finfo(dtype).max) / np.log(np.abs(x))
            args = [np.concatenate([x, np.abs(x), x]), np.concatenate([y, spread.astype(dtype), np.rint(y)])]
        wide = [arg.astype(np.float64) for arg in args]
        high, low = rough(*wide), np.zeros(len(wide[0]))
    ordinary = np.isfinite([high, *wide]).all(axis=0) & np.all([high, *wide], axis=0)
    with mp.workdps(25):
        for k in np.flatnonzero(ordinary & by_mpmath):
            value = exact(*(mp.mpf(arg[k]) for arg in wide)).real
            high[k] = value
            low[k] = value - high[k]
    return args, high, low


def worst_error(name, actual, args, high, low):
    """In units of the result's last place. A wrong special value, or sign of zero, is infinitely wrong."""
    with np.errstate(all="ignore"):
        nearest = high.astype(actual.dtype)
        size = np.fmax(np.abs(nearest), yardstick(name, args[0])).astype(actual.dtype)
        ulp = np.spacing(np.minimum(size, np.nextafter(np.finfo(actual.dtype).max, 0, dtype=actual.dtype)))
        errors = np.abs((actual - high) - low) / ulp
    errors[np.isnan(errors) | ((nearest == 0) & (np.signbit(actual) != np.signbit(nearest)))] = np.inf
    errors[(np.isinf(nearest) & (actual == nearest)) | (np.isnan(nearest) & np.isnan(actual))] = 0
    k = errors.argmax()
    return errors[k], f"{name}{tuple(arg[k].item() for arg in args)} gave {actual[k]!r}, not {nearest[k]!r}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_error_is_within_the_documented_bound(call, operands, name, dtype):
    args, high, low = reference(name, dtype, operands, 4000)
    error, where = worst_error(name, call(getattr(libdevice, name), *args), args, high, low)
    assert error <= documented_bounds()[name][dtype is np.float64], where


@pytest.mark.parametrize(("dtype", "type"), IR_TYPES, ids=["f32", "f64"])
@pytest.mark.parametrize("kind", [kind for kind in MATH_RULES if kind is not ops.rem], ids=str)
def test_rules_keep_the_bound_without_a_back_end(lowered, operands, kind, dtype, type):
    args, high, low = reference(kind.name, dtype, operands, 4000)
    actual, _ = lowered(MATH_RULES, lambda x, *rest: x.apply(kind, *rest), [type] * len(args), type, *args)
    error, where = worst_error(kind.name, actual, args, high, low)
    assert error <= documented_bounds()[kind.name][dtype is np.float64], where


@pytest.mark.parametrize(("dtype", "type"), IR_TYPES, ids=["f32", "f64"])
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_reduction_near_multiples_of_half_pi(lowered, name, dtype, type):
    """The last ones are those of all f32 and of all f64 that come nearest to a multiple."""
    hardest = np.ldexp(16367173.0, 72) if dtype is np.float32 else np.ldexp(6381956970095103.0, 797)
    x = np.append(np.rint(1.3 ** np.arange(120)) * (np.pi / 2), hardest).astype(dtype)
    with mp.workdps(25):
        exact = [REFERENCES[name][1](mp.mpf(float(each))) for each in x]
        high, low = np.array([(float(value), float(value - float(value))) for value in exact]).T
    actual, _ = lowered(MATH_RULES, lambda x: x.apply(getattr(ops, name)), [type], type, x)
    error, where = worst_error(name, actual, [x], high, low)
    assert error <= documented_bounds()[name][dtype is np.float64], where


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_of_two_are_exact(call, dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(dtype(1), exponents)
    np.testing.assert_array_equal(call(libdevice.exp2, exponents.astype(dtype)), powers)
    np.testing.assert_array_equal(call(libdevice.log2, powers), exponents)
    np.testing.assert_array_equal(
        call(libdevice.pow, np.full_like(powers, 2), exponents.astype(dtype)), powers
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_results_are_exact(call, dtype):
    n = np.arange(1, 11, dtype=dtype)
    np.testing.assert_array_equal(call(libdevice.log10, (10 ** np.arange(1, 11)).astype(dtype)), n)
    np.testing.assert_array_equal(call(libdevice.cbrt, n * n * n), n)
    bases, exponents = (each.ravel() for each in np.meshgrid(np.arange(-10, 11), np.arange(8)))
    powers = call(libdevice.pow, bases.astype(dtype), exponents.astype(dtype))
    np.testing.assert_array_equal(powers, bases**exponents)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_sigmoids_reach_one_and_never_pass_it(call, name, dtype):
    values = call(getattr(libdevice, name), np.linspace(2, 30, 4000, dtype=dtype))
    assert values.max() == values[-1] == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "expected"), [("jn", sp.jv), ("yn", sp.yn)])
def test_bessel_of_any_order(call, name, expected, dtype):
    orders, x = np.meshgrid(
        [0, 1, 2, 3, 7, 20, 60], [-2.5, 0, 1e-3, 0.7, 2.404825, 6.9, 21.5, 59, 300, np.nan]
    )
    orders, x = orders.ravel().astype(np.int32), x.ravel().astype(dtype)
    with np.errstate(over="ignore"):
        wanted = expected(orders, x.astype(np.float64)).astype(dtype)
    tolerance = 1e-6 if dtype is np.float32 else 1e-12
    actual = call(getattr(libdevice, name), orders, x)
    for region, atol in (orders > x, np.finfo(dtype).tiny), (~(orders > x), tolerance / 100):
        np.testing.assert_allclose(actual[region], wanted[region], rtol=tolerance, atol=atol)
