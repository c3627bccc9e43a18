"""Give each `dot` operands of the types that a micro-kernel takes: packed in words, or else widened."""

from __future__ import annotations

from terrazzo.ir import Builder, DType, Expr, Op, Value, ops, types
from terrazzo.ir.types import f32, f64, i8, i32, u8

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.own_ops import packed_dot, transposed_words
from terrazzo_cpu.products import PACKED_PRODUCTS, TRANSPOSE_BLOCK, PackedProduct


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


def widen_operands(b: Builder, op: Op) -> Value | None:
    """The micro-kernel takes one type, of 32 bits or more. The casts happen as the operands are packed."""
    left, right, acc = (Expr(b, operand) for operand in op.operands)
    if left.dtype is right.dtype is acc.dtype and acc.dtype.bits >= 32:
        return None

    def product(dtype: DType, start: Expr) -> Expr:
        operands = _cast_before_permute(left, dtype), right.cast(dtype).value
        return Expr(b, b.emit(ops.dot, *operands, start.cast(dtype).value)).cast(acc.dtype)

    if acc.dtype.is_float:
        return product(f64 if f64 in (left.dtype, right.dtype, acc.dtype) else f32, acc).value
    largest = max(left.dtype.highest, -left.dtype.lowest) * max(right.dtype.highest, -right.dtype.lowest)
    if largest * left.value.shape[-1] <= 1 << 24:
        # Every partial sum is exact in f32, where a multiply and an add are one instruction.
        return (acc + product(f32, Expr(b, b.const(0, f32, op.result.shape)))).value
    return product(acc.dtype if acc.dtype.bits >= 32 else i32, acc).value


def _cast_before_permute(tile: Expr, dtype: DType) -> Value:
    """A left operand is read in any order, and so is never really transposed."""
    if permute := tile.value.defined_by(ops.permute):
        return tile.b.emit(ops.permute, tile.b.cast(permute.operands[0], dtype), **permute.attrs)
    return tile.cast(dtype).value
