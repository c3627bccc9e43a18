"""What a body is given for a complex element: two floats, with the operators of arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo import language as tl
from terrazzo._ufunc.derivatives import lib
from terrazzo.language.builtins.core import current_semantic
from terrazzo.language.values import composite


class Complex(composite):
    """A real operand is not made complex first, so it costs half as much and `inf * 0` never arises."""

    def __init__(self, real: tl.tensor, imag: tl.tensor) -> None:
        self.real, self.imag = real, imag

    @classmethod
    def of(cls, real: Any, imag: Any = 0.0) -> Complex:
        """Python's `complex`, for tensors."""
        semantic = current_semantic("complex")
        parts = semantic.promote(real, imag, 0.0)[:2]
        return cls(*(part if part.dtype.is_fp64() else part.to(tl.float32) for part in parts))

    def _parts(self) -> Sequence[Any]:
        return self.real, self.imag

    def _with_parts(self, parts: Sequence[Any]) -> Complex:
        return Complex(*parts)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    conj = conjugate

    def __pos__(self) -> Complex:
        return self

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __abs__(self) -> tl.tensor:
        return lib.hypot(self.real, self.imag)

    def __add__(self, other: Any) -> Complex:
        if is_complex(other):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex.of(self.real + other, self.imag)

    def __sub__(self, other: Any) -> Complex:
        if is_complex(other):
            return Complex(self.real - other.real, self.imag - other.imag)
        return Complex.of(self.real - other, self.imag)

    def __rsub__(self, other: Any) -> Complex:
        real, imag = parts_of(other)  # negating would put `1 - z` on the other side of a branch cut
        return Complex.of(real - self.real, imag - self.imag)

    def __mul__(self, other: Any) -> Complex:
        if is_complex(other):
            a, b, c, d = self.real, self.imag, other.real, other.imag
            return Complex(a * c - b * d, a * d + b * c)
        return Complex(self.real * other, self.imag * other)

    def __truediv__(self, other: Any) -> Complex:
        if is_complex(other):
            return _quotient(self, self._like(other))
        return Complex(self.real / other, self.imag / other)

    def __rtruediv__(self, other: Any) -> Complex:
        return _quotient(self._like(other), self)

    def __eq__(self, other: object) -> Any:
        real, imag = parts_of(other)
        return (self.real == real) & (self.imag == imag)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __bool__(self) -> bool:
        raise TypeError("a complex number cannot be a condition; compare it with 0")

    __radd__, __rmul__ = __add__, __mul__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"complex{2 * self.real.dtype.primitive_bitwidth}"

    def _like(self, other: Any) -> Complex:
        return Complex(*current_semantic("/").promote(*parts_of(other), self.real)[:2])


def is_complex(value: Any) -> bool:
    return isinstance(value, Complex | complex)


def parts_of(value: Any) -> tuple[Any, Any]:
    return (value.real, value.imag) if is_complex(value) else (value, 0.0)


def _quotient(top: Complex, bottom: Complex) -> Complex:
    """Smith's method, which squares nothing and so neither overflows nor underflows on the way."""
    flat = tl.abs(bottom.real) >= tl.abs(bottom.imag)
    # Multiplying both by -i makes the divisor's real part the larger.
    a, b = tl.where(flat, top.real, top.imag), tl.where(flat, top.imag, -top.real)
    c, d = tl.where(flat, bottom.real, bottom.imag), tl.where(flat, bottom.imag, -bottom.real)
    ratio = tl.where(c == 0, 0.0, tl.div_rn(d, c))
    divisor = tl.where(c == 0, 0.0, c + d * ratio)
    return Complex(tl.div_rn(a + b * ratio, divisor), tl.div_rn(b - a * ratio, divisor))
