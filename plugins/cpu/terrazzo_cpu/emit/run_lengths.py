"""Find where a run of evenly spaced addresses starts, and how long it is: see `schedule.lane_strides`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Value, ops
from terrazzo.ir.types import i64
from terrazzo.passes import Strided

from terrazzo_cpu.emit.context import Context, Index
from terrazzo_cpu.emit.evaluate import Assumptions, Evaluator
from terrazzo_cpu.emit.vectors import index
from terrazzo_cpu.schedule.lane_strides import stride_along

#: Longer than any row. A 64-bit dividend must be this far from wrapping.
_ENDLESS = 1 << 60


def measure_runs(context: Context, pointers: Iterable[Value], at: Index) -> tuple[list[Reg], Reg]:
    """Their addresses at one index, and how many elements from there, at least one, keep to their strides."""
    w, shared, addresses, lengths = context.w, _Measurer(context), [], []
    for pointer in pointers:
        if (strided := Strided.of(pointer)) is None or strided.guard is None:
            addresses.append(shared.measure(pointer, at))
            continue
        address, length = w.variable(pointer.dtype), w.variable(i64, initial=index(_ENDLESS))
        with w.when(context.scalars[strided.guard]) as otherwise:
            address.set(Evaluator(context, assumed=Assumptions({strided.guard})).get(pointer, at))
            otherwise()
            address.set((own := _Measurer(context)).measure(pointer, at))
            length.set(own.length)
        addresses.append(address.get())
        lengths.append(length.get())
    return addresses, functools.reduce(functools.partial(w.op, ops.minimum), lengths, shared.length)


class _Measurer:
    """Pointers that share their divisions, as those of a stencil do, are measured with each done once."""

    def __init__(self, context: Context) -> None:
        self._evaluator, self._seen = Evaluator(context), set[tuple[Value, Index]]()
        self.length = index(_ENDLESS)

    def measure(self, pointer: Value, at: Index) -> Reg:
        for limit in _limits(self._evaluator, pointer, at, self._seen):
            self.length = self._evaluator.w.op(ops.minimum, self.length, limit)
        return self._evaluator.get(pointer, at)


def _limits(evaluator: Evaluator, value: Value, at: Index, seen: set[tuple[Value, Index]]) -> Iterator[Reg]:
    """Upper bounds on a run's length.

    A run ends where an int32 term wraps before it is widened, or where a dividend reaches a multiple of its
    divisor: `offsets % 100`, from the offset 230, has a run of 70. A sum that wraps keeps its stride.
    """
    op, recomputed = value.op, evaluator.context.schedule.recomputed
    axis = next((k for k, size in enumerate(value.shape) if at[k].step and size > 1), None)
    if op is None or axis is None or (value, at) in seen:
        return
    seen.add((value, at))
    if view := evaluator.look_through(op, at):
        yield from _limits(evaluator, *view, seen)
        return
    for operand in op.operands:
        yield from _limits(evaluator, operand, at, seen)
    widens = op.kind is ops.addptr or (op.kind is ops.cast and op.operands[0].dtype.bits < value.dtype.bits)
    if not widens and op.kind not in (ops.div, ops.rem):
        return
    w, term = evaluator.w, op.operands[op.kind is ops.addptr]
    if not (step := stride_along(term, axis, recomputed)):
        return
    number = w.cast(evaluator.get(term, at), i64)
    if term.dtype.bits < 64:
        room = (term.dtype.highest, number) if step > 0 else (number, term.dtype.lowest)
        yield w.op(ops.add, _divided(evaluator, w.op(ops.sub, *room), abs(step)), 1)
    if not widens:
        dividend, divisor = (evaluator.get(operand, at) for operand in op.operands)
        period, phase = w.cast(divisor, i64), w.cast(w.op(ops.rem, dividend, divisor), i64)
        left = w.op(ops.add, _divided(evaluator, w.op(ops.sub, w.op(ops.sub, period, phase), 1), step), 1)
        ordinary = w.both(w.op(ops.le, 0, number), w.op(ops.lt, number, _ENDLESS), w.op(ops.lt, 0, period))
        yield w.op(ops.select, ordinary, left, 1)


def _divided(evaluator: Evaluator, distance: Reg, step: int) -> Reg:
    return distance if step == 1 else evaluator.w.instruction("udiv", distance, index(step))
