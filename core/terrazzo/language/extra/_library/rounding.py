"""Arithmetic and conversions in each rounding mode: "rn" nearest, "rz" toward zero, "rd" down and "ru" up.

Each computes the nearest result and the sign of what it lacks, and steps to a neighbour if need be.
"""

from __future__ import annotations

import terrazzo.language as tl
from terrazzo.language.extra._library import basic
from terrazzo.language.extra._library.floats import isfinite, ldexp, neighbour, round_away, split
from terrazzo.language.function import device_function


@device_function
def _direct(nearest: tl.tensor, lack: tl.tensor, mode: str) -> tl.tensor:
    """`lack` has the sign of the exact result less `nearest`, and is zero or NaN if they are equal."""
    if mode == "rn":
        return nearest
    upward = lack > 0
    if mode == "rz":
        wrong = (upward & (nearest < 0)) | ((lack < 0) & (nearest > 0))
    else:
        wrong = upward if mode == "ru" else lack < 0
    return tl.where(wrong, neighbour(nearest, upward), nearest)


@device_function
def _rounded_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Written as an fma, so that it is not fused with a later sum."""
    return tl.fma(x, y, -tl.zeros(x.shape, x.dtype))


@device_function
def add(x: tl.tensor, y: tl.tensor, mode: str) -> tl.tensor:
    """Written as an fma, so that it is not fused with a product that made an operand."""
    one = tl.full((), 1.0, x.dtype)
    # A sum that cancels is -0.0 when rounding down.
    total = -tl.fma(-x, one, -y) if mode == "rd" else tl.fma(x, one, y)
    swap = tl.abs(x) < tl.abs(y)
    return _direct(total, (tl.where(swap, y, x) - total) + tl.where(swap, x, y), mode)


@device_function
def sub(x: tl.tensor, y: tl.tensor, mode: str) -> tl.tensor:
    return add(x, -y, mode)


@device_function
def mul(x: tl.tensor, y: tl.tensor, mode: str) -> tl.tensor:
    product = _rounded_product(x, y)
    (a, a_exponent), (b, b_exponent) = split(x), split(y)
    return _direct(product, tl.fma(a, b, -ldexp(product, -a_exponent - b_exponent)), mode)


@device_function
def div(x: tl.tensor, y: tl.tensor, mode: str) -> tl.tensor:
    quotient = basic.div(x, y)
    (a, a_exponent), (b, b_exponent) = split(x), split(y)
    return _direct(quotient, tl.fma(-ldexp(quotient, b_exponent - a_exponent), b, a) * b, mode)


@device_function
def rcp(x: tl.tensor, mode: str) -> tl.tensor:
    return div(tl.full(x.shape, 1.0, x.dtype), x, mode)


@device_function
def sqrt(x: tl.tensor, mode: str) -> tl.tensor:
    root = basic.sqrt(x)
    a, exponent = split(root)
    return _direct(root, tl.fma(-a, a, ldexp(x, -2 * exponent)), mode)


@device_function
def rsqrt_rn(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x.to(tl.float64)).to(x.dtype)


@device_function
def _two_sum(x: tl.tensor, y: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


@device_function
def fma(x: tl.tensor, y: tl.tensor, z: tl.tensor, mode: str) -> tl.tensor:
    """The error comes from Boldo and Muller's exact sums, on operands scaled to lie near one."""
    nearest = -tl.fma(-x, y, -z) if mode == "rd" else tl.fma(x, y, z)
    digits: tl.constexpr = x.dtype.fp_mantissa_width
    (a, a_exponent), (b, b_exponent), (c, c_exponent) = split(x), split(y), split(z)
    exponent = a_exponent + b_exponent
    lead = c_exponent - exponent
    product = _rounded_product(a, b)
    inner, inner_low = _two_sum(ldexp(c, tl.maximum(lead, -3 * digits)), tl.fma(a, b, -product))
    outer, outer_low = _two_sum(product, inner)
    lack = (outer - ldexp(nearest, -exponent)) + outer_low + inner_low
    lack = tl.where(((lead > digits + 8) & (z != 0)) | (product == 0), product, lack)
    return _direct(nearest, tl.where(isfinite(product) & isfinite(z), lack, 0.0), mode)


@device_function
def to_float(x: tl.tensor, dtype: tl.dtype, mode: str) -> tl.tensor:
    """Convert an integer or a wider float, in a rounding mode."""
    nearest = x.to(dtype)
    back = nearest.to(x.dtype)
    lack = (back < x).to(tl.int32) - (back > x).to(tl.int32)
    if x.dtype.is_int():
        # The way back saturates where the greatest integers were rounded up.
        lack = tl.where(nearest >= 2.0 ** (x.dtype.int_bitwidth - x.dtype.is_int_signed()), -1, lack)
    return _direct(nearest, lack, mode)


@device_function
def to_integer(x: tl.tensor, dtype: tl.dtype, mode: str) -> tl.tensor:
    """Saturates, and gives an unsigned result's bits as a signed integer. "ra" rounds ties away."""
    if mode == "rn":
        x = basic.rint(x)
    elif mode == "ra":
        x = round_away(x)
    elif mode != "rz":
        x = tl.floor(x) if mode == "rd" else tl.ceil(x)
    return x.to(dtype).to(tl.int64 if dtype.int_bitwidth == 64 else tl.int32)
