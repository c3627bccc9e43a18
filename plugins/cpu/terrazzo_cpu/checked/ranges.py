"""Bounds on a tile of addresses that is a sum of smaller tiles, such as gathered rows plus columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from terrazzo.ir import Builder, Expr, OpKind, Type, Value, ops
from terrazzo.ir.types import i32, i64

_MAX_DEPTH = 6
#: Sums of terms within this cannot wrap.
_ROOM = 1 << 52


def fold(kind: OpKind, tile: Expr) -> Expr:
    """All of a tile's elements, combined."""
    b, value = tile.b, tile.value
    while value.shape:
        combine = b.region([Type(value.dtype)] * 2, lambda lhs, rhs: [b.emit(kind, lhs, rhs)])
        (value,) = b.create(ops.reduce, [value], [combine], axis=0)
    return Expr(b, value)


class Range(NamedTuple):
    """If `sound`, every element lies between the two bounds and no int32 on the way to it has wrapped."""

    lowest: Expr
    highest: Expr
    sound: Expr
    #: The number of elements in the largest term.
    cost: int


def range_of(
    b: Builder, value: Value, forms: Callable[[Value], tuple[Value, Value]], depth: int = 0
) -> Range:
    """`forms` gives a value's copy in the builder's function, and its exact form."""
    op = value.op if value.shape and depth < _MAX_DEPTH else None
    if op and op.kind is ops.broadcast:
        return range_of(b, op.operands[0], forms, depth + 1)
    if op and (op.kind is ops.addptr or (op.kind is ops.add and value.dtype in (i32, i64))):
        lhs, rhs = (range_of(b, operand, forms, depth + 1) for operand in op.operands)
        scale = value.dtype.pointee.bytes if value.dtype.pointee else 1
        lowest, highest = lhs.lowest + rhs.lowest * scale, lhs.highest + rhs.highest * scale
        sound = lhs.sound & rhs.sound
        if value.dtype is i32:
            sound &= (lowest >= i32.lowest) & (highest <= i32.highest)
        return Range(lowest, highest, sound, max(lhs.cost, rhs.cost))
    actual, exact = (Expr(b, (b.bitcast if x.dtype.is_pointer else b.cast)(x, i64)) for x in forms(value))
    lowest, highest = fold(ops.minimum, actual), fold(ops.maximum, actual.eq(exact).where(actual, _ROOM))
    return Range(lowest, highest, (lowest > -_ROOM) & (highest < _ROOM), value.type.size)
