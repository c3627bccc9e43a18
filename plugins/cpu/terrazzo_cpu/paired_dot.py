"""Products of 8-bit integers, two terms of the sum to a lane, as x86 multiplies pairs of 16-bit integers."""

from __future__ import annotations

import numpy as np
from terrazzo.ir import Builder, Expr, Op, Trait, Value, define, ops
from terrazzo.ir.numerics import Array
from terrazzo.ir.types import i32


@define(lambda op: op.operands[2].type, Trait.NONE, name="cpu.paired_dot")
def paired_dot(left: Array, right: Array, acc: Array) -> Array:
    """`dot` of i32 tiles in which each element holds two i16 that are neighbours along the summed axis."""
    for shift in (0, 16):
        acc = acc + np.matmul(*((tile >> shift).astype(np.int16).astype(np.int32) for tile in (left, right)))
    return acc


def pair_operands(b: Builder, dot: Op) -> Value | None:
    left, right, acc = dot.operands
    depth, last = left.shape[-1], len(left.shape) - 1
    if acc.dtype is not i32 or left.dtype.bits != 8 or right.dtype.bits != 8 or depth % 2:
        return None

    def paired(tile: Value, axis: int) -> Value:
        even, odd = (
            Expr(b, b.emit(ops.slice_, tile, axis=axis, start=start, size=depth // 2, step=2)).cast(i32)
            for start in (0, 1)
        )
        return ((even & 0xFFFF) | (odd << 16)).value

    return b.emit(paired_dot, paired(left, last), paired(right, last - 1), acc)
