"""Floating-point arithmetic that rounds once, in any of IEEE 754's modes: "rn", "rz", "rm" or "rp"."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from terrazzo.ir.numerics import last_place
from terrazzo.simulator.values import Array, signed, unsigned

_F64 = np.dtype(np.float64)


def round_to(wide: Array, dtype: Any, mode: str = "rn", mantissa_bits: int | None = None) -> Array:
    """Round f64 to a narrower type, or to fewer bits than that has. The mode "rna" rounds ties outwards."""
    if dtype == _F64 or (mode == "rn" and dtype in (np.float32, np.float16) and mantissa_bits is None):
        return wide.astype(dtype)
    format = ml_dtypes.finfo(dtype)
    bits = format.nmant if mantissa_bits is None else mantissa_bits
    spacing = last_place(wide, format.minexp, bits)
    rounded = round_to_integer(wide / spacing, mode) * spacing
    if mode in ("rz", "rm", "rp"):
        largest = math.ldexp(
            math.floor(math.frexp(float(format.max))[0] * (2 << bits)), format.maxexp - bits - 1
        )
        low, high = -math.inf if mode == "rm" else -largest, math.inf if mode == "rp" else largest
        rounded = np.where(np.isinf(wide), wide, np.clip(rounded, low, high))
    return rounded.astype(dtype)


def round_to_integer(x: Array, mode: str) -> Array:
    if mode == "rna":
        whole = np.trunc(x)
        return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)
    return {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}[mode](x)


def from_integer(integers: Array, dtype: Any, mode: str = "rn") -> Array:
    if mode == "rn" and dtype in (np.float32, np.float64):
        return integers.astype(dtype)
    if integers.itemsize < 8:
        return round_to(integers.astype(_F64), dtype, mode)
    if dtype == _F64:
        return _by_fractions(lambda number: number, integers.astype(_F64), mode, integers)
    low = integers & integers.dtype.type(0xFFFFFFFF)
    return round_to(_sum_to_odd((integers - low).astype(_F64), low.astype(_F64)), dtype, mode)


def to_integer(x: Array, bits: int, is_signed: bool) -> Array:
    """Towards zero, saturating, with NaN as zero: what GPUs do. The result is 64 bits wide."""
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed else (0, (1 << bits) - 1)
    wide, dtype = x.astype(_F64), np.int64 if is_signed else np.uint64
    over = wide >= float(high + 1)
    inside = np.maximum(np.where(over | np.isnan(wide), 0.0, wide), float(low))
    return np.where(over, dtype(high), inside.astype(dtype))


def fma(a: Array, b: Array, c: Array, mode: str = "rn") -> Array:
    if a.dtype == _F64:
        return _by_fractions(lambda a, b, c: a * b + c, _rough_fma(a, b, c, mode), mode, a, b, c)
    product, addend = a.astype(_F64) * b.astype(_F64), c.astype(_F64)
    total = product + addend
    # Rounding twice can go wrong only where the first rounding left a long run of zeros.
    if np.count_nonzero(unsigned(total) << np.uint64(36)) < total.size:
        total = -_sum_to_odd(-product, -addend) if mode == "rm" else _sum_to_odd(product, addend)
    return round_to(total, a.dtype, mode)


def _rough_fma(a: Array, b: Array, c: Array, mode: str) -> Array:
    """Right where an operand is not finite, and in the sign of a zero."""
    product = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), 0.0, a * b)
    return -(-product - c) if mode == "rm" else product + c


def add(a: Array, b: Array, mode: str = "rn") -> Array:
    return a + b if mode == "rn" else fma(a, np.ones_like(a), b, mode)


def multiply(a: Array, b: Array, mode: str = "rn") -> Array:
    return a * b if mode == "rn" else fma(a, b, np.full_like(a, 0.0 if mode == "rm" else -0.0), mode)


def divide(a: Array, b: Array, mode: str = "rn") -> Array:
    if mode == "rn":
        return a / b
    if a.dtype == _F64:
        return _by_fractions(lambda a, b: a / b if b else 0, a / b, mode, a, b)
    return round_to(a.astype(_F64) / b.astype(_F64), a.dtype, mode)


def sqrt(x: Array, mode: str = "rn") -> Array:
    def root(square: Fraction) -> Fraction:
        scaled = int(abs(square) * 4**1200) * (square > 0)
        whole = math.isqrt(scaled)
        return Fraction(2 * whole + (whole * whole < scaled), 2**1201)

    if mode == "rn":
        return np.sqrt(x)
    if x.dtype == _F64:
        return _by_fractions(root, np.sqrt(x), mode, x)
    return round_to(np.sqrt(x.astype(_F64)), x.dtype, mode)


def minimum(a: Array, b: Array, propagate_nan: bool = False) -> Array:
    """-0 is less than +0."""
    result = np.minimum(a, b) if propagate_nan else np.fmin(a, b)
    return np.where(a == b, (unsigned(a) | unsigned(b)).view(a.dtype), result)


def maximum(a: Array, b: Array, propagate_nan: bool = False) -> Array:
    result = np.maximum(a, b) if propagate_nan else np.fmax(a, b)
    return np.where(a == b, (unsigned(a) & unsigned(b)).view(a.dtype), result)


def flush(x: Array) -> Array:
    """Subnormal numbers become zeros of the same sign."""
    return np.where(np.abs(x) < ml_dtypes.finfo(x.dtype).tiny, x * x.dtype.type(0), x)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """The sum of two f64, with its last bit set if it is inexact, so that rounding it again is harmless."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    inexact = (error != 0) & np.isfinite(total)
    bits = signed(total)
    return np.where(inexact, (bits - ((error < 0) != (total < 0))) | 1, bits).view(_F64)


def _by_fractions(exact: Callable[..., Any], rough: Array, mode: str, *operands: Array) -> Array:
    """An f64 operation, for which NumPy has nothing wider. `rough` serves for zeros, infinities and NaNs."""
    result = rough.ravel().tolist()
    for index, numbers in enumerate(zip(*(operand.ravel().tolist() for operand in operands), strict=True)):
        if not all(map(math.isfinite, numbers)) or not (value := exact(*map(Fraction, numbers))):
            continue
        try:
            nearest = float(value)
        except OverflowError:
            nearest = math.inf if value > 0 else -math.inf
        down, up = mode == "rm" or (mode == "rz" and value > 0), mode == "rp" or (mode == "rz" and value < 0)
        if (down and nearest > value) or (up and nearest < value):
            nearest = math.nextafter(nearest, -math.inf if down else math.inf)
        result[index] = nearest
    return np.array(result, _F64).reshape(rough.shape)
