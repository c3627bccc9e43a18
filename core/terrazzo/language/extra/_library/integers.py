"""Functions of 32-bit and 64-bit integers, and of the bits of floats."""

from __future__ import annotations

import terrazzo.language as tl
from terrazzo.language.function import device_function


@device_function
def _unsigned(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint64 if x.dtype.primitive_bitwidth == 64 else tl.uint32, bitcast=True)


@device_function
def popc(x: tl.tensor) -> tl.tensor:
    width: tl.constexpr = x.dtype.int_bitwidth
    ones: tl.constexpr = (1 << width) - 1
    counts = _unsigned(x)
    counts -= counts >> 1 & ones // 3
    counts = (counts & ones // 5) + (counts >> 2 & ones // 5)
    counts = counts + (counts >> 4) & ones // 17
    return (counts * (ones // 255) >> width - 8).to(tl.int32)


@device_function
def clz(x: tl.tensor) -> tl.tensor:
    smeared = _unsigned(x)
    for k in tl.static_range(6 if x.dtype.int_bitwidth == 64 else 5):
        smeared |= smeared >> (1 << k)
    return popc(~smeared)


@device_function
def ffs(x: tl.tensor) -> tl.tensor:
    return tl.where(x == 0, 0, popc(x ^ x - 1))


@device_function
def brev(x: tl.tensor) -> tl.tensor:
    """Swaps neighbouring bits, then pairs, and so on up to halves."""
    ones: tl.constexpr = (1 << x.dtype.int_bitwidth) - 1
    word = _unsigned(x)
    for k in tl.static_range(6 if x.dtype.int_bitwidth == 64 else 5):
        lower = tl.full((), ones // ((1 << (1 << k)) + 1), word.dtype)
        word = (word & lower) << (1 << k) | word >> (1 << k) & lower
    return word.to(x.dtype)


@device_function
def byte_perm(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four low nibbles picks one of the eight bytes."""
    source = _unsigned(from_halves(high, low))
    picked = tl.zeros(low.shape, tl.int32)
    for k in tl.static_range(4):
        picked |= (source >> ((selector >> 4 * k & 7) * 8).to(tl.uint64) & 0xFF).to(tl.int32) << 8 * k
    return picked


@device_function
def mul24(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x << 8 >> 8) * (y << 8 >> 8)


@device_function
def sad(x: tl.tensor, y: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.where(x < y, y - x, x - y) + addend.to(x.dtype)


@device_function
def hadd(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x & y) + ((x ^ y) >> 1)


@device_function
def rhadd(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x | y) - ((x ^ y) >> 1)


@device_function
def reinterpret(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    return x.to(dtype, bitcast=True)


@device_function
def from_halves(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """The f64 with these words."""
    return (high.to(tl.uint64) << 32 | _unsigned(low).to(tl.uint64)).to(tl.float64, bitcast=True)


@device_function
def half_of(x: tl.tensor, shift: int) -> tl.tensor:
    return (_unsigned(x) >> shift).to(tl.int32)


@device_function
def rcp64h(x: tl.tensor) -> tl.tensor:
    """A reciprocal that reads and writes only the upper word."""
    zero = tl.zeros(x.shape, tl.int32)
    return from_halves(half_of(1 / from_halves(half_of(x, 32), zero), 32), zero)
