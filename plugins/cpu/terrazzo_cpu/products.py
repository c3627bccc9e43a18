"""How a chip multiplies matrices: its block of registers, and its instructions for narrow operands."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from terrazzo.ir import Builder, DType, Expr, Op, Trait, Type, Value, define, numerics, ops, types
from terrazzo.ir.numerics import Array
from terrazzo.ir.types import bf16, f32, i8, i16, i32, u8

from terrazzo_cpu.chips import Chip

#: A tile is transposed in registers if both axes are multiples of this.
TRANSPOSE_BLOCK = 4
#: A product of no more rows than this is thin.
THIN_ROWS = 16


class RegisterBlock(NamedTuple):
    """The part of a product that is summed at once: `rows` by `vectors` registers of `lanes` elements."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @staticmethod
    def choose(chip: Chip, result: Type) -> RegisterBlock:
        """Leaves registers for a row of the right operand, an element of the left, and a product."""
        lanes = chip.vector_bytes // result.dtype.bytes
        vectors = chip.vector_registers // 8
        while vectors > 1 and (vectors // 2) * lanes >= result.shape[-1]:
            vectors //= 2
        return RegisterBlock(min((chip.vector_registers - vectors - 2) // vectors, 8), vectors, lanes)


class PackedProduct(NamedTuple):
    """An instruction that multiplies the parts of two 32-bit lanes, and adds all the products to a third."""

    left: DType
    right: DType
    total: DType
    #: LLVM's name for it, by the bytes in a vector.
    intrinsics: dict[int, str]
    #: If not, it only sums the products.
    accumulates: bool = True
    #: Whether it takes denormals for zero, among its operands and its results.
    flushes: bool = False
    #: AMX's instruction that does the same for whole tiles.
    tile_instruction: str = ""

    @property
    def terms(self) -> int:
        return 4 // self.left.bytes


PACKED_PRODUCTS = {
    "pmaddwd": PackedProduct(
        i16,
        i16,
        i32,
        {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"},
        False,
    ),
    "vpdpbusd": PackedProduct(u8, i8, i32, {64: "x86.avx512.vpdpbusd.512"}, tile_instruction="tdpbusd"),
    "vdpbf16ps": PackedProduct(
        bf16, bf16, f32, {64: "x86.avx512bf16.dpbf16ps.512"}, flushes=True, tile_instruction="tdpbf16ps"
    ),
    "sdot": PackedProduct(i8, i8, i32, {16: "aarch64.neon.sdot.v4i32.v16i8"}),
}


@define(lambda op: op.operands[2].type, Trait.NONE, name="cpu.packed_dot")
def packed_dot(left: Array, right: Array, acc: Array, *, instruction: str) -> Array:
    """`dot` in which each i32 of `right` holds neighbours along the summed axis, lowest first."""
    product = PACKED_PRODUCTS[instruction]
    parts = np.ascontiguousarray(right).view(numerics.numpy_dtype(product.right))
    parts = parts.reshape(*right.shape, product.terms)
    rows = np.swapaxes(parts, -1, -2).reshape(*right.shape[:-2], -1, right.shape[-1])
    wide_left = numerics.convert(left, product.left, product.total)
    return acc + np.matmul(wide_left, numerics.convert(rows, product.right, product.total))


DOTS = (ops.dot, packed_dot)


def _transposed_words_type(op: Op) -> Type:
    (matrix,) = op.operands
    return Type(i32, (matrix.shape[1] * matrix.dtype.bytes // 4, matrix.shape[0]))


@define(_transposed_words_type, name="cpu.transposed_words")
def transposed_words(matrix: Array) -> Array:
    """The transpose of a matrix whose rows are read as i32, and so the packed form of its own transpose."""
    return np.ascontiguousarray(matrix).view(np.int32).T


def may_be_thin(dot: Op, chip: Chip, has_bounded_rows: bool) -> bool:
    *batch, rows, columns = dot.result.shape
    is_plain = dot.kind is ops.dot and not batch and columns * dot.result.dtype.bytes % chip.vector_bytes == 0
    return is_plain and (rows <= THIN_ROWS or has_bounded_rows)


def pack_operands(b: Builder, dot: Op, chip: Chip) -> Value | None:
    left, right, acc = (Expr(b, operand) for operand in dot.operands)
    depth = left.value.shape[-1]
    for name in chip.packed_products:
        product = PACKED_PRODUCTS[name]
        moved = left.dtype is i8 and product.left is u8
        fits = (moved or _holds(product.left, left.dtype)) and _holds(product.right, right.dtype)
        if fits and acc.dtype is product.total and depth % product.terms == 0:
            break
    else:
        return None

    packed = _packed(right, product)
    if moved:
        # Adding 128 makes the left operand unsigned. A row of 128s times the right one is what that adds.
        left, shape = left.bitcast(u8) ^ 128, (*left.value.shape[:-2], 1)
        row, zeros = b.const(128, u8, (*shape, depth)), b.const(0, i32, (*shape, acc.value.shape[-1]))
        acc -= b.emit(packed_dot, row, packed.value, zeros, instruction=name)
    return b.emit(packed_dot, left.cast(product.left).value, packed.value, acc.value, instruction=name)


def _packed(right: Expr, product: PackedProduct) -> Expr:
    b, (*batch, depth, columns) = right.b, right.value.shape
    bits, size = product.right.bits, depth // product.terms
    if (permute := right.value.defined_by(ops.permute)) and not (batch or (size | columns) % TRANSPOSE_BLOCK):
        return Expr(b, b.emit(transposed_words, b.cast(permute.operands[0], product.right)))
    packed = Expr(b, b.const(0, i32))
    for term in range(product.terms):
        rows = b.emit(ops.slice_, right.value, axis=len(batch), start=term, size=size, step=product.terms)
        word = Expr(b, rows).cast(product.right).bitcast(types.integer(bits, signed=False)).cast(i32)
        packed |= word << term * bits
    return packed


def _holds(wide: DType, narrow: DType) -> bool:
    if wide.is_float or narrow.is_float:
        return wide is narrow
    return narrow.bits == 8 and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
