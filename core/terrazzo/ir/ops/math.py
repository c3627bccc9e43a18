"""Functions of floats. The transcendental ones are computed in f64 and rounded."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from terrazzo.ir import numerics
from terrazzo.ir.nodes import Op
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import same
from terrazzo.ir.table import OpKind, Trait, define
from terrazzo.ir.types import Kind, f64


def _unary(name: str, function: Callable[[Array], Array]) -> OpKind:
    def meaning(value: Array, *, op: Op) -> Array:
        return numerics.convert(function(np.asarray(value, np.float64)), f64, op.result.dtype)

    return define(same(Kind.FLOAT), Trait.ELEMENTWISE, name=name)(meaning)


floor = _unary("floor", np.floor)
ceil = _unary("ceil", np.ceil)
trunc = _unary("trunc", np.trunc)
rint = _unary("rint", np.rint)
rsqrt = _unary("rsqrt", lambda value: 1 / np.sqrt(value))
exp = _unary("exp", np.exp)
exp2 = _unary("exp2", np.exp2)
log = _unary("log", np.log)
log2 = _unary("log2", np.log2)
sin = _unary("sin", np.sin)
cos = _unary("cos", np.cos)
erf = _unary("erf", np.vectorize(math.erf, otypes=[np.float64]))


@define(same(Kind.FLOAT), Trait.ELEMENTWISE)
def sqrt(value: Array, *, approximate: bool = False) -> Array:
    """Correctly rounded, unless `approximate` allows 2 ulp."""
    return np.sqrt(value)


@define(same(Kind.FLOAT), Trait.ELEMENTWISE)
def fma(lhs: Array, rhs: Array, addend: Array, *, op: Op) -> Array:
    """`lhs * rhs + addend`, rounded once."""
    if op.result.dtype is f64:
        return np.vectorize(_exact_fma, otypes=[np.float64])(lhs, rhs, addend)
    product = np.asarray(lhs, np.float64) * np.asarray(rhs, np.float64)
    addend = np.asarray(addend, np.float64)
    total = product + addend
    # Round the f64 sum to odd, so that rounding it again to the narrow type is harmless.
    part = total - product
    error = (product - (total - part)) + (addend - part)
    inexact_and_even = np.isfinite(total) & (error != 0) & (np.asarray(total).view(np.int64) & 1 == 0)
    odd = np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)
    return numerics.convert(odd, f64, op.result.dtype)


def _exact_fma(lhs: float, rhs: float, addend: float) -> float:
    if not (math.isfinite(lhs) and math.isfinite(rhs)) or lhs == 0 or rhs == 0:
        return lhs * rhs + addend
    if not math.isfinite(addend):
        return addend
    exact = Fraction(lhs) * Fraction(rhs) + Fraction(addend)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
