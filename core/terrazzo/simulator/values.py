"""LLVM's types, and their values as NumPy arrays whose first axis is the thread.

A scalar has the shape `(threads,)`, a vector `(threads, count)`, and a struct or array is a tuple of values.
Integers and pointers are unsigned, and `i1` is bool. No value is ever changed in place.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

Array = Any
Value = Any  # an array, or a tuple of values

#: Every byte of a value that LLVM leaves undefined: not zero, so that code which relies on one is wrong.
UNDEFINED_BYTE = 0xCD


@dataclass(frozen=True, eq=False)
class Type:
    """`kind` is "void", "int", "float", "pointer" or "aggregate". A vector is a scalar with a `count`."""

    kind: str
    #: The width of one element, and how NumPy holds it.
    bits: int = 0
    dtype: Any = None
    count: int | None = None
    space: int = 0
    fields: tuple[Type, ...] = ()
    packed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.count is None else (self.count,)

    @functools.cached_property
    def stored_bytes(self) -> int:
        """What a load or a store touches."""
        return self.offsets[-1] if self.kind == "aggregate" else -(-self.bits * (self.count or 1) // 8)

    @functools.cached_property
    def alignment(self) -> int:
        if self.kind == "aggregate":
            return 1 if self.packed else max((field.alignment for field in self.fields), default=1)
        return 1 << (self.stored_bytes - 1).bit_length()

    @functools.cached_property
    def size(self) -> int:
        """The distance between two in an array."""
        return round_up(self.stored_bytes, self.alignment)

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where each field starts, and where the last ends."""
        starts, end = [], 0
        for field in self.fields:
            starts.append(end if self.packed else round_up(end, field.alignment))
            end = starts[-1] + field.size
        return [*starts, end]

    @functools.cached_property
    def fills_dtype(self) -> bool:
        """Whether the array's bytes are the value's bytes in memory. Not so for `i1`, `i24` or `i128`."""
        return self.dtype is not None and self.bits <= 64 and self.bits == 8 * self.dtype.itemsize


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@functools.cache
def integer(bits: int) -> Type:
    size = 1 << (-(-bits // 8) - 1).bit_length()
    return Type("int", bits, np.dtype(bool if bits == 1 else object if bits > 64 else f"u{size}"))


@functools.cache
def pointer(space: int, bits: int) -> Type:
    return Type("pointer", bits, np.dtype("u4" if bits == 32 else "u8"), space=space)


@functools.cache
def vector(element: Type, count: int | None) -> Type:
    return Type(element.kind, element.bits, element.dtype, count, element.space)


@functools.cache
def aggregate(fields: tuple[Type, ...], packed: bool = False) -> Type:
    return Type("aggregate", fields=fields, packed=packed)


VOID = Type("void")
FLOATS = {
    "half": Type("float", 16, np.dtype(np.float16)),
    "bfloat": Type("float", 16, np.dtype(ml_dtypes.bfloat16)),
    "float": Type("float", 32, np.dtype(np.float32)),
    "double": Type("float", 64, np.dtype(np.float64)),
}
_SIGNED = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def signed(array: Array) -> Array:
    """The same bits as signed integers."""
    return array.view(_SIGNED[array.itemsize])


def unsigned(array: Array) -> Array:
    """The same bits as unsigned integers."""
    return array.view(_UNSIGNED[array.itemsize])


def reinterpret(array: Array, dtype: Any) -> Array:
    """Each thread's bytes as a row of `dtype`, lowest first."""
    return np.ascontiguousarray(array).reshape(len(array), -1).view(dtype)


class CustomValue:
    """What a model may return in place of an array, such as a register that is still being written."""

    def choose(self, condition: Array, chosen: Value, other: Value) -> Value:
        """`choose`, where this is one of the two values. The engine merges diverged threads with it."""
        raise NotImplementedError


def choose(condition: Array, chosen: Value, other: Value) -> Value:
    """`np.where` for any values, with a condition for each thread or for each element."""
    if type(chosen) is tuple:
        return tuple([choose(condition, a, b) for a, b in zip(chosen, other, strict=True)])
    if isinstance(custom := chosen, CustomValue) or isinstance(custom := other, CustomValue):
        return custom.choose(condition, chosen, other)
    if condition.ndim < max(chosen.ndim, other.ndim):
        condition = condition[:, None]
    return np.where(condition, chosen, other)


def filled(type: Type, threads: int, byte: int) -> Value:
    if type.kind == "aggregate":
        return tuple(filled(field, threads, byte) for field in type.fields)
    if type.kind == "pointer" and type.bits > 64:  # opaque, and of whatever shape its models give it
        return np.zeros((threads, 1), np.uint8)
    return from_bytes(np.full((threads, type.stored_bytes), byte, np.uint8), type)


def to_bytes(value: Value, type: Type) -> Array:
    """The value as it lies in memory, a row for each thread."""
    if type.fills_dtype:
        return reinterpret(value, np.uint8)
    if type.kind == "aggregate":
        parts = [to_bytes(part, field) for part, field in zip(value, type.fields, strict=True)]
        data = np.zeros((len(parts[0]), type.stored_bytes), np.uint8)
        for part, offset in zip(parts, type.offsets, strict=False):
            data[:, offset : offset + part.shape[1]] = part
        return data
    if type.dtype == object:
        text = b"".join(int(number).to_bytes(-(-type.bits // 8), "little") for number in value.flat)
        elements = np.frombuffer(text, np.uint8).reshape(value.size, -1)
    else:
        elements = reinterpret(value.reshape(-1), np.uint8)
    bits = np.unpackbits(elements, axis=1, count=type.bits, bitorder="little")
    return np.packbits(bits.reshape(len(value), -1), axis=1, bitorder="little")


def from_bytes(data: Array, type: Type) -> Value:
    threads = len(data)
    if type.fills_dtype:
        return np.ascontiguousarray(data).view(type.dtype).reshape(threads, *type.shape)
    if type.kind == "aggregate":
        places = zip(type.fields, type.offsets, strict=False)
        return tuple(from_bytes(data[:, at : at + field.stored_bytes], field) for field, at in places)
    bits = np.unpackbits(data, axis=1, count=type.bits * (type.count or 1), bitorder="little")
    elements = np.packbits(bits.reshape(-1, type.bits), axis=1, bitorder="little")
    if type.dtype == object:
        flat = np.array([int.from_bytes(row.tobytes(), "little") for row in elements], object)
    else:
        flat = np.pad(elements, ((0, 0), (0, type.dtype.itemsize - elements.shape[1]))).view(type.dtype)
    return flat.reshape(threads, *type.shape)
