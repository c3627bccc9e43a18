"""Pointers and masks whose elements follow from the first by known distances: the note `steps`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.emitter.elementwise import each_element
from terrazzo.codegen.simt.emitter.text import KernelText
from terrazzo.ir import Op, OpKind, ops
from terrazzo.ir.types import i32


def _by_steps(
    make: Callable[[KernelText, OpKind, Reg, Reg, int], Reg], context: Context, op: Op
) -> Sequence[Tile]:
    """`make` is given the operands of the first element, and the distance from that."""
    if not (steps := dict(op.notes.get("steps", ()))):
        return each_element(context, op)
    w, (lhs, rhs), result = context.w, context.operands(op), Tile()
    for k in context.offsets(op.result):
        first = k & ~sum(steps) & ~op.notes.get("repeats", 0)
        key = op.kind, lhs[first], rhs[first], sum(step for bit, step in steps.items() if k & bit)
        result[k] = w.remember(key, partial(make, w, *key))
    return [result]


def _pointer(w: KernelText, kind: OpKind, base: Reg, offset: Reg, distance: int) -> Reg:
    """An access adds a constant to its address for free."""
    first = w.remember((kind, base, offset), lambda: w.op(kind, base, offset))
    return w.emit(first.dtype, 1, f"getelementptr i8, {first}, i64 {distance}") if distance else first


def _comparison(w: KernelText, kind: OpKind, lhs: Reg, rhs: Reg, distance: int) -> Reg:
    """`x + 4 < n` is `x - n < -4`, so no element needs a sum of its own."""
    if rhs.known is not None and lhs.dtype.lowest <= rhs.known - distance <= lhs.dtype.highest:
        return w.op(kind, lhs, rhs.known - distance)
    return w.op(kind, w.remember(("gap", lhs, rhs), lambda: _gap(w, lhs, rhs)), constant(-distance, i32))


def _gap(w: KernelText, lhs: Reg, rhs: Reg) -> Reg:
    """`lhs - rhs`, or the nearest i32."""
    gap = w.intrinsic("ssub.sat", lhs, rhs)
    return w.cast(w.op(ops.minimum, w.op(ops.maximum, gap, i32.lowest), i32.highest), i32)


EMITTERS: dict[OpKind, Emitter] = {
    ops.addptr: partial(_by_steps, _pointer),
    **dict.fromkeys((ops.lt, ops.le, ops.eq, ops.ne), partial(_by_steps, _comparison)),
}
