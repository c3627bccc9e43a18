"""How each element type is held in NumPy, and what converting between two of them means."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from terrazzo.ir import types
from terrazzo.ir.types import DType, Kind

Array = Any  # a NumPy array or scalar
Number = bool | int | float

_ML_DTYPES = {
    types.bf16: "bfloat16",
    types.f8e5: "float8_e5m2",
    types.f8e4nv: "float8_e4m3fn",
    types.f8e4b8: "float8_e4m3fnuz",
    types.f8e5b16: "float8_e5m2fnuz",
}


@functools.cache
def numpy_dtype(dtype: DType) -> Any:
    """Pointers are held as addresses, and f8e4b15, which NumPy lacks, as its encoding."""
    if dtype in _ML_DTYPES:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, _ML_DTYPES[dtype]))
    special = {types.i1: "?", types.f8e4b15: "u1"}
    return np.dtype("u8" if dtype.is_pointer else special.get(dtype) or f"{dtype.name[0]}{dtype.bytes}")


def to_array(number: Number, dtype: DType) -> Array:
    """The 0-d array for a Python number: integers wrap, and floats round to nearest even."""
    if dtype.is_float:
        return _round_float(np.asarray(number, np.float64), dtype, "rtne")
    return np.asarray(wrap(int(number), dtype), numpy_dtype(dtype))


def to_number(array: Array, dtype: DType) -> Number:
    return (_widen(array, dtype) if dtype.is_float else array).item()


def wrap(number: int, dtype: DType) -> int:
    """The value of an integer type that is congruent to `number`."""
    return (number - dtype.lowest) % (1 << dtype.bits) + dtype.lowest


def convert(array: Array, source: DType, target: DType, rounding: str = "rtne") -> Array:
    """The meaning of the `cast` op."""
    array = np.asarray(array)
    if _is_native(source, target, rounding):
        return array.astype(numpy_dtype(target))
    if source.is_float:
        array = _widen(array, source)
    if target is types.i1:
        return array != 0
    if not target.is_float:
        return _saturate(array, target) if source.is_float else array.astype(numpy_dtype(target))
    if source.is_float:
        return _round_float(array, target, rounding)
    if target.bits >= 32:
        return array.astype(numpy_dtype(target))
    return _round_float(_sticky_float(array), target, "rtne")


def _is_native(source: DType, target: DType, rounding: str) -> bool:
    """Whether `astype` converts between these floats as `cast` must. It takes f64 to bf16 in two steps."""
    floats = source.kind is Kind.FLOAT and target.kind is Kind.FLOAT and rounding == "rtne"
    return floats and (target.bits >= 32 or source is types.f32)


def _widen(array: Array, dtype: DType) -> Array:
    if dtype is not types.f8e4b15:
        return array.astype(np.float64)
    # The same exponent bias as f16, with one exponent bit fewer.
    bits = np.asarray(array, np.uint16)
    return np.asarray((bits & 0x80) << 8 | (bits & 0x7F) << 7, np.uint16).view(np.float16).astype(np.float64)


def _sticky_float(integers: Array) -> Array:
    """Integers as f64, with the bits that do not fit folded into one, so that they round only once."""
    if integers.dtype.itemsize < 8:
        return integers.astype(np.float64)
    low = integers & 0x7FF
    sticky = (integers - low) | np.where(low != 0, 0x800, 0).astype(integers.dtype)
    return np.where(np.abs(integers.astype(np.float64)) < 2.0**53, integers, sticky).astype(np.float64)


def _saturate(floats: Array, dtype: DType) -> Array:
    whole = np.trunc(np.where(np.isnan(floats), 0.0, floats))
    too_high = whole >= float(dtype.highest + 1)
    inside = np.maximum(np.where(too_high, 0.0, whole), float(dtype.lowest)).astype(numpy_dtype(dtype))
    return np.where(too_high, np.asarray(dtype.highest, inside.dtype), inside)


def last_place(x: Array, least_exponent: int, mantissa_bits: int) -> Array:
    """What the last bit of each number is worth in a format. It is finite even where the number is not."""
    # C leaves the exponent of an infinity or a NaN unspecified, and on Windows it may be anything.
    exponent = np.minimum(np.maximum(np.frexp(x)[1], least_exponent + 1), 1024)
    return np.ldexp(1.0, exponent - (1 + mantissa_bits))


def _round_float(wide: Array, dtype: DType, rounding: str) -> Array:
    if dtype is types.f64:
        return wide
    format = dtype.format
    assert format is not None
    with np.errstate(all="ignore"):
        spacing = last_place(wide, 1 - format.bias, format.mantissa_bits)
        rounded = (np.rint if rounding == "rtne" else np.trunc)(wide / spacing) * spacing
        clamped = np.clip(rounded, -format.largest, format.largest)
        if dtype.kind is Kind.FLOAT8:
            rounded = clamped
        elif rounding == "rtz":
            rounded = np.where(np.isinf(wide), wide, clamped)
        if dtype is types.f8e4b15:
            finite = np.where(np.isnan(rounded), format.largest, rounded)
            bits = np.asarray(finite, np.float16).view(np.uint16)
            return np.asarray(bits >> 8 & 0x80 | bits >> 7 & 0x7F, np.uint8)
        return np.asarray(rounded).astype(numpy_dtype(dtype))
