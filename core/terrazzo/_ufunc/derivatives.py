"""Partial derivatives. A rule is given a result and its operands, and returns one for each operand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from terrazzo import language as tl
from terrazzo.ir import OpKind, ops
from terrazzo.language.extra import libdevice

Rule = Callable[..., tuple[Any, ...]]
lib: Any = libdevice  # its functions are made on first use, which a type checker cannot follow

_LN2, _LN10 = math.log(2), math.log(10)
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


def _flat(result: Any, x: Any) -> tuple[Any, ...]:
    return (0,)


def _sign(x: Any) -> Any:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _extreme(result: Any, a: Any, b: Any) -> tuple[Any, ...]:
    """Equal operands share, as in torch."""
    first = tl.where(a == b, 0.5, (a == result).to(a.dtype))
    return first, 1 - first


def _clamp(result: Any, x: Any, low: Any, high: Any) -> tuple[Any, ...]:
    """At a bound all goes to `x`, as in torch."""
    return (low <= x) & (x <= high), (x < low) & (low < high), (x > high) | (low > high)


def _power(result: Any, base: Any, exponent: Any) -> tuple[Any, ...]:
    by_base = tl.where(exponent == 0, 0.0, exponent * lib.pow(base, exponent - 1))
    return by_base, tl.where((base == 0) & (exponent >= 0), 0.0, result * tl.log(base))


def _remainder(result: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return 1, lib.rint((result - a) / b)


def _atan2(result: Any, y: Any, x: Any) -> tuple[Any, ...]:
    square = x * x + y * y
    return tl.where(square == 0, 0.0, x / square), tl.where(square == 0, 0.0, -y / square)


def _first_order(zeroth: Callable[..., Any]) -> Rule:
    """For a Bessel function that is finite at zero."""
    return lambda r, x: (tl.where(x == 0, 0.5, zeroth(x) - r / x),)


OF_OPS: dict[OpKind, Rule] = {
    ops.add: lambda r, a, b: (1, 1),
    ops.sub: lambda r, a, b: (1, -1),
    ops.neg: lambda r, x: (-1,),
    ops.mul: lambda r, a, b: (b, a),
    ops.fma: lambda r, a, b, c: (b, a, 1),
    ops.div: lambda r, a, b: (1 / b, -r / b),
    ops.rem: _remainder,
    ops.abs_: lambda r, x: (_sign(x),),
    ops.minimum: _extreme,
    ops.maximum: _extreme,
    ops.cast: lambda r, x: (1,),
    ops.hint: lambda r, x: (1,),
    **dict.fromkeys((ops.floor, ops.ceil, ops.trunc, ops.rint), _flat),
    ops.sqrt: lambda r, x: (0.5 / r,),
    ops.rsqrt: lambda r, x: (-0.5 * r * r * r,),
    ops.pow_: _power,
    ops.exp: lambda r, x: (r,),
    ops.exp2: lambda r, x: (r * _LN2,),
    ops.expm1: lambda r, x: (lib.exp(x),),
    ops.log: lambda r, x: (1 / x,),
    ops.log2: lambda r, x: (1 / (x * _LN2),),
    ops.log10: lambda r, x: (1 / (x * _LN10),),
    ops.log1p: lambda r, x: (1 / (1 + x),),
    ops.sin: lambda r, x: (tl.cos(x),),
    ops.cos: lambda r, x: (-tl.sin(x),),
    ops.tan: lambda r, x: (1 + r * r,),
    ops.tanh: lambda r, x: (1 - r * r,),
    ops.erf: lambda r, x: (_ERF_SLOPE * tl.exp(-x * x),),
}

#: The library's functions whose own code must not be differentiated: it works on bits, or splits at a point
#: where the function is smooth, or overflows where the function does not.
OF_FUNCTIONS: dict[str, Rule] = {
    "sigmoid": lambda r, x: (r * (1 - r),),
    "clamp": _clamp,
    "copysign": lambda r, x, y: (_sign(x) * _sign(r), 0),
    "ldexp": lambda r, x, n: (lib.ldexp(tl.full((), 1, x.dtype), n), 0),
    "logb": _flat,
    "round_away": _flat,
    "neighbour": lambda r, x, upward: (1, 0),
    "nextafter": lambda r, x, y: (1, 0),
    "remainder": _remainder,
    "asin": lambda r, x: (tl.rsqrt(1 - x * x),),
    "acos": lambda r, x: (-tl.rsqrt(1 - x * x),),
    "atan": lambda r, x: (1 / (1 + x * x),),
    "atan2": _atan2,
    "sinpi": lambda r, x: (math.pi * lib.cospi(x),),
    "cospi": lambda r, x: (-math.pi * lib.sinpi(x),),
    "sinh": lambda r, x: (lib.cosh(x),),
    "cosh": lambda r, x: (lib.sinh(x),),
    "asinh": lambda r, x: (lib.rhypot(x, 1.0),),
    "acosh": lambda r, x: (tl.rsqrt(x - 1) * tl.rsqrt(x + 1),),
    "atanh": lambda r, x: (1 / (1 - x * x),),
    "cbrt": lambda r, x: (1 / (3 * r * r),),
    "norm": lambda r, *sides: tuple(tl.where(r == 0, 0.0, side / r) for side in sides),
    "reciprocal_norm": lambda r, *sides: tuple(-side * r * r * r for side in sides),
    "erfc": lambda r, x: (-_ERF_SLOPE * lib.exp(-x * x),),
    "erfcx": lambda r, x: (2 * x * r - _ERF_SLOPE,),
    "erfinv": lambda r, x: (lib.exp(r * r) / _ERF_SLOPE,),
    "erfcinv": lambda r, x: (-lib.exp(r * r) / _ERF_SLOPE,),
    "normcdf": lambda r, x: (_NORMAL_PEAK * lib.exp(-0.5 * x * x),),
    "normcdfinv": lambda r, x: (lib.exp(0.5 * r * r) / _NORMAL_PEAK,),
    "j0": lambda r, x: (-lib.j1(x),),
    "j1": _first_order(lib.j0),
    "y0": lambda r, x: (-lib.y1(x),),
    "y1": lambda r, x: (lib.y0(x) - r / x,),
    "i0": lambda r, x: (lib.cyl_bessel_i1(x),),
    "i1": _first_order(lib.cyl_bessel_i0),
}
