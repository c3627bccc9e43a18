"""The ops that only the CPU's passes make."""

from __future__ import annotations

from typing import Any

import numpy as np
from terrazzo.ir import DType, Op, Shape, Trait, Type, define, numerics, ops
from terrazzo.ir.numerics import Array
from terrazzo.ir.types import bf16, i32, integer, pointer_to, u8

from terrazzo_cpu.products import PACKED_PRODUCTS


@define(lambda op: op.operands[2].type, Trait.NONE, name="cpu.packed_dot")
def packed_dot(left: Array, right: Array, acc: Array, *, instruction: str) -> Array:
    """`dot` in which each i32 of `right` holds neighbours along the summed axis, lowest first."""
    product = PACKED_PRODUCTS[instruction]
    parts = np.ascontiguousarray(right).view(numerics.numpy_dtype(product.right))
    parts = parts.reshape(*right.shape, product.terms)
    rows = np.swapaxes(parts, -1, -2).reshape(*right.shape[:-2], -1, right.shape[-1])
    wide_left = numerics.convert(left, product.left, product.total)
    return acc + np.matmul(wide_left, numerics.convert(rows, product.right, product.total))


def _transposed_words_type(op: Op) -> Type:
    (matrix,) = op.operands
    return Type(i32, (matrix.shape[1] * matrix.dtype.bytes // 4, matrix.shape[0]))


@define(_transposed_words_type, name="cpu.transposed_words")
def transposed_words(matrix: Array) -> Array:
    """The transpose of a matrix whose rows are read as i32, and so the packed form of its own transpose."""
    return np.ascontiguousarray(matrix).view(np.int32).T


@define(lambda op: op.operands[1].type, Trait.READS | Trait.WRITES, name="cpu.float_atomic", regions=1)
def float_atomic(
    pointer: Array, value: Array, mask: Array, *, update: str, ordering: str, scope: str, op: Op, machine: Any
) -> Array:
    """`atomic_rmw`, with a region that makes the new element from the old one and the value."""
    return ops.atomic_rmw.meaning(pointer, value, mask, update=update, op=op, machine=machine)


@define(lambda op: Type(bf16, op.operands[0].shape), Trait.ELEMENTWISE, name="cpu.upper_half")
def upper_half(word: Array) -> Array:
    """The bf16 in the upper half of a u32."""
    return np.asarray(word >> 16, np.uint16).view(numerics.numpy_dtype(bf16))


def _pair_type(op: Op) -> Type:
    return Type(integer(2 * op.operands[0].dtype.bits, signed=False), op.operands[0].shape)


@define(_pair_type, Trait.ELEMENTWISE, name="cpu.pair")
def pair(first: Array, second: Array) -> Array:
    """The integer whose bytes in memory are those of both."""
    return np.stack([first, second], -1).view(f"u{2 * first.itemsize}")[..., 0]


@define(lambda op: Type(op.attrs["dtype"], op.attrs["shape"]), name="cpu.unpaired")
def unpaired(pairs: Array, *, dtype: DType, shape: Shape) -> Array:
    """The bytes of a tile, as one of twice as many elements."""
    return np.ascontiguousarray(pairs).view(numerics.numpy_dtype(dtype)).reshape(shape)


@define(lambda op: op.operands[0].type, Trait.ELEMENTWISE, name="cpu.ldexp")
def ldexp(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent` in f32, rounded once, for a whole `exponent`."""
    return np.asarray(x * np.exp2(exponent, dtype=np.float64), np.float32)


@define(lambda op: Type(pointer_to(u8)), Trait.READS, name="cpu.meeting_place")
def meeting_place() -> Array:
    """The memory that the turns of a split program share. There is none for a program that runs whole."""
    return np.zeros((), np.uint64)


DOTS = (ops.dot, packed_dot)
#: The accesses whose second operand is a value that only their live lanes use.
WRITES = (ops.store, ops.atomic_rmw, float_atomic)
