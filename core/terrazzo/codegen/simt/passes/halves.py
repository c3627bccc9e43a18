"""Arithmetic that a kernel does in f32 between a widening and a narrowing cast, done on the halves."""

from __future__ import annotations

from collections.abc import Collection

from terrazzo.ir import Builder, DType, Op, Value, constant_of, ops
from terrazzo.ir.numerics import to_array, to_number
from terrazzo.ir.types import f32

#: f32 has over twice the digits, so rounding one of these to f32 first makes no difference.
_ROUNDED = (ops.add, ops.sub, ops.mul)
#: These give one of their operands, but for its sign.
_EXACT = (ops.neg, ops.abs_, ops.minimum, ops.maximum, ops.select, ops.broadcast)
_DEEPEST = 3


def narrow_arithmetic(halves: Collection[DType], b: Builder, cast: Op) -> Value | None:
    """A rule for casts: `(x.to(f32) * y.to(f32)).to(f16)` is `x * y`."""
    dtype, op = cast.result.dtype, cast.operands[0].op
    if (
        dtype not in halves
        or op is None
        or cast.operands[0].dtype is not f32
        or cast.attrs["rounding"] != "rtne"
    ):
        return None
    if op.kind in (*_ROUNDED, *_EXACT) and _has_halves(op, dtype, _DEEPEST):
        return _narrowed(b, op.result, dtype)
    return None


def _has_halves(op: Op, dtype: DType, depth: int) -> bool:
    return all(_is_half(x, dtype, depth) for x in op.operands if x.dtype is f32)


def _is_half(value: Value, dtype: DType, depth: int) -> bool:
    """Whether `dtype` holds each of its numbers exactly."""
    if (number := constant_of(value)) is not None:
        return to_number(to_array(number, dtype), dtype) == number
    if (op := value.op) is None or op.kind is ops.cast:
        return op is not None and op.operands[0].dtype is dtype
    return depth > 0 and op.kind in _EXACT and _has_halves(op, dtype, depth - 1)


def _narrowed(b: Builder, value: Value, dtype: DType) -> Value:
    if (op := value.op) is None or value.dtype is not f32:
        return value
    if (number := constant_of(value)) is not None:
        return b.const(number, dtype, value.shape)
    if op.kind is ops.cast:
        return op.operands[0]
    return b.emit(op.kind, *(_narrowed(b, x, dtype) for x in op.operands), **op.attrs)
