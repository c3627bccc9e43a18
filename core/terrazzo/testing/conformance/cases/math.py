"""Functions of floats."""

import math

import numpy as np

from terrazzo.testing.conformance.catalog import parametrize

FUNCTIONS = {
    **{
        name: getattr(np, name)
        for name in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "floor", "ceil")
    },
    "sqrt_rn": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@parametrize(("type", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14), (np.float16, 2e-3)])
def test_functions_of_floats(check, rng, type, tolerance):
    x = rng.uniform(0.1, 5, 19).astype(type)
    expected = tuple(function(x.astype(np.float64)).astype(type) for function in FUNCTIONS.values())
    code = ", ".join(f"tl.{name}(x)" for name in FUNCTIONS if name != "sigmoid") + ", x.sigmoid().to(x.dtype)"
    check(code, expected, rtol=tolerance, atol=tolerance, x=x)


def test_precise_operations_round_once(check, rng):
    x, y = rng.uniform(1, 2, (2, 16)).astype(np.float32)
    residue = (x.astype(np.float64) * y - x * y).astype(np.float32)
    code = "tl.div_rn(x, y), tl.fdiv(x, y, ieee_rounding=True), tl.math.sqrt_rn(x), tl.fma(x, y, -p)"
    check(code, (x / y, x / y, np.sqrt(x), residue), x=x, y=y, p=x * y)
    check("tl.fdiv(x, y)", x / y, rtol=3e-7, x=x, y=y)


def test_libdevice_functions_that_are_ops(check, rng):
    x = rng.uniform(0.1, 1.5, 16).astype(np.float32)
    names = ("exp", "expm1", "log10", "log1p", "tan", "tanh", "rint", "trunc")
    code = ", ".join([*(f"tl.extra.libdevice.{name}(x)" for name in names), "tl.extra.libdevice.pow(x, x)"])
    check(code, (*(getattr(np, name)(x) for name in names), x**x), rtol=1e-6, x=x)


@parametrize("type", [np.float32, np.float64])
def test_special_values(check, type):
    x = np.array([0, -0.0, 1, -1, -2.5, 3.5, 1e-30, -1e30, 1e30, np.inf, -np.inf, np.nan], type)
    names = ("exp", "log", "sqrt", "floor", "ceil", "erf")
    with np.errstate(all="ignore"):
        expected = tuple(FUNCTIONS[name](x.astype(np.float64)).astype(type) for name in names)
    check(", ".join(f"tl.{name}(x)" for name in names), expected, rtol=1e-6, x=x)
