"""Casts between f32 and bf16, which are most of the arithmetic in a kernel on bf16.

These take fewer instructions than the portable ones, since a CPU keeps the payloads of NaNs.
"""

from __future__ import annotations

from terrazzo.ir import Builder, Expr, Op, Value, constant_of, ops
from terrazzo.ir.types import bf16, f32, u32

from terrazzo_cpu.own_ops import upper_half

_UPPER_BITS, _QUIET_NAN = 0xFFFF0000, 0x7FC00000
#: A NaN that these give is one of their operands, or else has no payload.
_KEEP_PAYLOADS = (ops.add, ops.sub, ops.mul, ops.div, ops.neg, ops.minimum, ops.maximum, ops.broadcast)
_DEEPEST_OPERAND = 5


def cast_bfloat(b: Builder, cast: Op) -> Value | None:
    (source,), target = cast.operands, cast.result.dtype
    if target is f32 and (rounding := source.defined_by(upper_half)):
        return (Expr(b, rounding.operands[0]) & _UPPER_BITS).bitcast(f32).value
    if (source.dtype, target, cast.attrs["rounding"]) != (f32, bf16, "rtne"):
        return None
    x = Expr(b, source)
    word = x.bitcast(u32)
    # The last bit that is kept goes into the lowest, where it decides a tie and nothing else.
    rounded = (word | word >> 16 & 1) + 0x7FFF
    if not _has_short_payloads(source):  # rounding might carry out of one
        rounded = x.ne(x).where(_QUIET_NAN, rounded)
    return b.emit(upper_half, rounded.value)


def _has_short_payloads(value: Value, depth: int = _DEEPEST_OPERAND) -> bool:
    """Whether the lower half of each NaN is surely zero, as it is in one that comes from a bf16."""
    op = value.op
    if op is None or not depth:
        return False
    if op.kind is ops.bitcast and (word := op.operands[0].op):
        number = constant_of(word.operands[-1]) if word.operands else None
        return (word.kind, number) in ((ops.shl, 16), (ops.and_, _UPPER_BITS))
    floats = op.operands[1:] if op.kind is ops.select else op.operands
    keeps = op.kind in (*_KEEP_PAYLOADS, ops.select, ops.const)
    return keeps and all(_has_short_payloads(each, depth - 1) for each in floats)
