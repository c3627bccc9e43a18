"""Element types and tile types. Both are interned, so `is` compares them."""

from __future__ import annotations

import enum
import functools
import math
from typing import Any, ClassVar, NamedTuple

Shape = tuple[int, ...]


class Kind(enum.Flag):
    """The classes of element type; a type rule accepts a union of them."""

    BOOL = enum.auto()
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    FLOAT = enum.auto()
    #: 8-bit floats are for storage: they can be moved, cast and given to `dot`, but not added.
    FLOAT8 = enum.auto()
    POINTER = enum.auto()

    INTEGER = SIGNED | UNSIGNED
    BITS = BOOL | INTEGER
    NUMBER = INTEGER | FLOAT
    ANY = BITS | FLOAT | FLOAT8 | POINTER


class FloatFormat(NamedTuple):
    """How a float is encoded. `nan` is the encoding of the NaN that conversions produce."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: float
    nan: int | None
    has_infinity: bool = True
    has_negative_zero: bool = True


class DType:
    """The type of one element."""

    __slots__ = ("bits", "format", "kind", "name", "pointee")
    _by_name: ClassVar[dict[str, DType]] = {}

    def __init__(
        self,
        name: str,
        kind: Kind,
        bits: int,
        format: FloatFormat | None = None,
        pointee: DType | None = None,
    ) -> None:
        self.name = name
        self.kind = kind
        self.bits = bits
        self.format = format
        self.pointee = pointee
        DType._by_name[name] = self

    @staticmethod
    def named(name: str) -> DType:
        """The type printed as `name`, such as `f32` or `*u8`. Raises KeyError."""
        return pointer_to(DType.named(name[1:])) if name.startswith("*") else DType._by_name[name]

    @property
    def bytes(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.format is not None

    @property
    def is_integer(self) -> bool:
        return self.kind is Kind.SIGNED or self.kind is Kind.UNSIGNED

    @property
    def is_signed(self) -> bool:
        return self.kind is Kind.SIGNED

    @property
    def is_pointer(self) -> bool:
        return self.pointee is not None

    @property
    def lowest(self) -> int:
        """The least value of an integer type."""
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int:
        """The greatest value of an integer type."""
        return (1 << self.bits - self.is_signed) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return DType.named, (self.name,)


i1 = DType("i1", Kind.BOOL, 1)
i8, i16, i32, i64 = (DType(f"i{bits}", Kind.SIGNED, bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"u{bits}", Kind.UNSIGNED, bits) for bits in (8, 16, 32, 64))
f16 = DType("f16", Kind.FLOAT, 16, FloatFormat(5, 10, 15, 65504.0, 0x7E00))
bf16 = DType("bf16", Kind.FLOAT, 16, FloatFormat(8, 7, 127, float.fromhex("0x1.fep127"), 0x7FC0))
f32 = DType("f32", Kind.FLOAT, 32, FloatFormat(8, 23, 127, float.fromhex("0x1.fffffep127"), 0x7FC00000))
f64 = DType("f64", Kind.FLOAT, 64, FloatFormat(11, 52, 1023, 1.7976931348623157e308, 0x7FF8 << 48))
f8e5 = DType("f8e5", Kind.FLOAT8, 8, FloatFormat(5, 2, 15, 57344.0, 0x7F))
f8e4nv = DType("f8e4nv", Kind.FLOAT8, 8, FloatFormat(4, 3, 7, 448.0, 0x7F, False))
f8e4b8 = DType("f8e4b8", Kind.FLOAT8, 8, FloatFormat(4, 3, 8, 240.0, 0x80, False, False))
f8e5b16 = DType("f8e5b16", Kind.FLOAT8, 8, FloatFormat(5, 2, 16, 57344.0, 0x80, False, False))
f8e4b15 = DType("f8e4b15", Kind.FLOAT8, 8, FloatFormat(4, 3, 15, 1.75, None, False))


@functools.cache
def pointer_to(pointee: DType) -> DType:
    """The type of a 64-bit address of `pointee` elements in the device's memory."""
    return DType(f"*{pointee.name}", Kind.POINTER, 64, pointee=pointee)


def integer(bits: int, signed: bool = True) -> DType:
    return i1 if bits == 1 else DType.named(f"{'i' if signed else 'u'}{bits}")


class Placement:
    """The memory space that a tile is in, and its layout there. Each subclass is a `record`."""

    #: Any name. A back end's verifier refuses the spaces that it has no passes for.
    space: ClassVar[str]


class Type:
    """A tile of `dtype` elements. A scalar is a tile of shape `()`. A back end may add a `placement`."""

    __slots__ = ("dtype", "placement", "shape", "tile")
    _interned: ClassVar[dict[tuple[DType, Shape, Placement | None], Type]] = {}
    dtype: DType
    shape: Shape
    placement: Placement | None
    #: The same type with no placement. Type rules compare these.
    tile: Type

    def __new__(cls, dtype: DType, shape: Shape = (), placement: Placement | None = None) -> Type:
        known = cls._interned.get((dtype, shape, placement))
        if known is None:
            fresh = super().__new__(cls)
            fresh.dtype, fresh.shape, fresh.placement = dtype, shape, placement
            fresh.tile = fresh if placement is None else Type(dtype, shape)
            known = cls._interned.setdefault((dtype, shape, placement), fresh)
        return known

    def placed(self, placement: Placement | None) -> Type:
        return Type(self.dtype, self.shape, placement)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    def __repr__(self) -> str:
        if self.placement is not None:
            return f"{self.tile} in {self.placement.space}"
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]" if self.shape else self.dtype.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Type, (self.dtype, self.shape, self.placement)
