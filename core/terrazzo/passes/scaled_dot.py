"""`dot_scaled` without block-scaled hardware: decode the operands, scale them, and call `dot`."""

from __future__ import annotations

import math

from terrazzo.ir import Builder, Expr, Op, Value, ops
from terrazzo.ir.ops.microscaling import factor_dtype, is_nvfp4, packed_axes, scale_of_each, unpacked_shape
from terrazzo.ir.types import DType, f16, f32, i32, u8, u16


def scale_then_dot(b: Builder, op: Op) -> Value:
    lhs, rhs, acc, *scales = op.operands
    dtype, (lhs_axis, rhs_axis) = factor_dtype([lhs.dtype, rhs.dtype]), packed_axes(op.attrs["k_packed"])
    if is_nvfp4(op.operands):
        scales = [b.emit(ops.abs_, b.cast(scale, f32)) for scale in scales]
    lhs_scale, rhs_scale = scale_of_each(scales, op.attrs["scaled"])
    rows, columns = decode(b, lhs, lhs_axis), _transpose(b, decode(b, rhs, rhs_axis))
    rows, columns = _apply_scale(b, rows, lhs_scale, dtype), _apply_scale(b, columns, rhs_scale, dtype)
    return b.emit(ops.dot, rows, _transpose(b, columns), acc)


def _transpose(b: Builder, tile: Value) -> Value:
    *batch, rows, columns = range(len(tile.shape))
    return b.emit(ops.permute, tile, order=(*batch, columns, rows))


def decode(b: Builder, tile: Value, packed_axis: int) -> Value:
    """The elements as f32, before scaling."""
    if tile.dtype is not u8:
        return b.cast(tile, f32)
    packed, pair_axis = Expr(b, tile), len(tile.shape) + 1 + packed_axis
    apart = (*tile.shape[:pair_axis], 1, *tile.shape[pair_axis:])
    halves = [b.reshape(half.value, apart) for half in (packed & 15, packed >> 4)]
    pairs = b.emit(ops.concat, *halves, axis=pair_axis)
    codes = Expr(b, b.reshape(pairs, unpacked_shape(tile.type, packed_axis))).cast(u16)
    # The e2m1 code `s ee m` becomes the f16 `s 000ee m000000000`, which is 2**14 too small, since the
    # exponent's bias is 15 and not 1. So 0b0111, which is 6, becomes 0x0E00, which is 6 * 2**-14.
    return (((codes & 8) << 12 | (codes & 7) << 9).bitcast(f16).cast(f32) * 2.0**14).value


def _apply_scale(b: Builder, tile: Value, scale: Value | None, dtype: DType) -> Value:
    """Multiply each group along the last axis by its scale, and round to `dtype`."""
    if scale is None:
        return b.cast(tile, dtype)
    factor = Expr(b, scale)
    if scale.dtype is u8:
        # e8m0 is the exponent field of an f32, except that 0 means 2**-127, which is the denormal 1 << 22.
        exponent = factor.cast(i32)
        power = (exponent << 23).maximum(1 << 22).bitcast(f32)
        factor = exponent.eq(255).where(math.nan, power)
    groups = Expr(b, b.reshape(tile, (*scale.shape, tile.shape[-1] // scale.shape[-1])))
    scaled = groups * b.reshape(factor.cast(f32).value, (*scale.shape, 1))
    return b.cast(b.reshape(scaled.value, tile.shape), dtype)
