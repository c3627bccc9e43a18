"""Functions of floats. The transcendental ones are computed in f64 and rounded."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from terrazzo.ir import numerics
from terrazzo.ir.nodes import Op
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import check_region, common_shape, same
from terrazzo.ir.table import Machine, OpKind, Trait, define, require
from terrazzo.ir.types import Kind, Type, f64, i1


def _unary(name: str, function: Callable[[Array], Array]) -> OpKind:
    def meaning(value: Array, *, op: Op) -> Array:
        return numerics.convert(function(np.asarray(value, np.float64)), f64, op.result.dtype)

    return define(same(Kind.FLOAT), Trait.ELEMENTWISE, name=name)(meaning)


floor = _unary("floor", np.floor)
ceil = _unary("ceil", np.ceil)
trunc = _unary("trunc", np.trunc)
rint = _unary("rint", np.rint)
rsqrt = _unary("rsqrt", lambda value: 1 / np.sqrt(value))
exp2 = _unary("exp2", np.exp2)
expm1 = _unary("expm1", np.expm1)
log = _unary("log", np.log)
log2 = _unary("log2", np.log2)
log10 = _unary("log10", np.log10)
log1p = _unary("log1p", np.log1p)
sin = _unary("sin", np.sin)
cos = _unary("cos", np.cos)
tan = _unary("tan", np.tan)
tanh = _unary("tanh", np.tanh)
erf = _unary("erf", np.vectorize(math.erf, otypes=[np.float64]))


@define(same(Kind.FLOAT), Trait.ELEMENTWISE)
def exp(value: Array, *, approximate: bool = False, op: Op) -> Array:
    """`approximate` allows `exp2(value * log2(e))` in f32, whose error grows by an ulp for each unit."""
    return numerics.convert(np.exp(np.asarray(value, np.float64)), f64, op.result.dtype)


@define(same(Kind.FLOAT), Trait.ELEMENTWISE)
def pow_(base: Array, exponent: Array, *, op: Op) -> Array:
    """With the special cases of C's `pow`."""
    # NumPy takes a square root for a lone exponent of 0.5, which differs at -0.0 and -inf.
    base, exponent = np.asarray(base, np.float64), np.asarray(exponent, np.float64)
    base = np.where((exponent == 0.5) & (np.isinf(base) | (base == 0)), np.abs(base), base)
    return numerics.convert(np.power(base, exponent), f64, op.result.dtype)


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


def _patch_type(op: Op) -> Type:
    value, needed, *inputs = op.operands
    common_shape(op)
    require(op, needed.dtype is i1 and inputs, "needs an i1 and at least one input after the value")
    check_region(op, op.regions[0], [Type(each.dtype) for each in inputs], [Type(value.dtype)])
    return value.type


@define(_patch_type, Trait.ELEMENTWISE, regions=1)
def patch(value: Array, needed: Array, *inputs: Array, op: Op, machine: Machine) -> Array:
    """`value`, but where `needed` is true what the region makes of that element of `inputs`.

    The region is the long path for a rare case. It works on scalars, uses no value from outside itself
    other than constants, and may loop. It must not run for other elements, where it might never end.
    """
    patched, needed = np.array(value), np.asarray(needed)
    if needed.any():
        (patched[needed],) = machine.run_lanes(op.regions[0], [np.asarray(each)[needed] for each in inputs])
    return patched
