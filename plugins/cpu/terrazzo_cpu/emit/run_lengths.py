"""Find where a run of evenly spaced addresses starts, and how long it is: see `schedule.lane_strides`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Container, Iterable, Iterator

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Value, ops
from terrazzo.ir.types import i64
from terrazzo.passes import Strided

from terrazzo_cpu.emit.context import ORIGIN, Context, Index
from terrazzo_cpu.emit.evaluate import Assumptions, Evaluator
from terrazzo_cpu.emit.vectors import get_all, index, set_all
from terrazzo_cpu.schedule.lane_strides import stride_along

#: Longer than any row. A 64-bit dividend must be this far from wrapping.
_ENDLESS = 1 << 60


def measure_runs(
    context: Context, pointers: Collection[Value], at: Index, terms: Iterable[Value] = ()
) -> tuple[list[Reg], Reg]:
    """The pointers and then the `terms` at one index, and how many elements from there keep to their strides.

    That is at least one. The terms are among `divisions_in` the pointers.
    """
    w = context.w
    guards = {x: strided.guard for x in pointers if (strided := Strided.of(x)) and strided.guard}
    results = [w.variable(value.dtype) for value in (*pointers, *terms)] + [w.variable(i64)]

    def measure(trusted: Collection[Value]) -> None:
        measurer, evaluator = _Measurer(context), Evaluator(context, assumed=Assumptions({*guards.values()}))
        addresses = [evaluator.get(x, at) if x in trusted else measurer.measure(x, at) for x in pointers]
        numbers = [measurer.evaluator.get(term, within(term, at)) for term in terms]
        set_all(results, [*addresses, *numbers, measurer.length])

    with contextlib.ExitStack() as branch:
        if guards:
            otherwise = branch.enter_context(w.when(w.both(*(context.scalars[x] for x in guards.values()))))
            measure(guards)
            otherwise()
        measure(())
    *firsts, length = get_all(results)
    return firsts, length


def divisions_in(pointers: Iterable[Value], axis: int, recomputed: Container[Value]) -> list[Value]:
    """The quotients and remainders along the lanes that a run of these pointers has within one period."""
    found: dict[Value, None] = {}

    @functools.cache
    def visit(value: Value, rank: int) -> None:
        op = value.op
        if op is None or value not in recomputed or len(value.shape) != rank or value.shape[axis] == 1:
            return
        if op.kind in (ops.div, ops.rem) and stride_along(op.operands[0], axis, recomputed):
            found[value] = None
        if op.kind is ops.guarded:
            visit(op.operands[2], rank)
        elif op.kind is ops.broadcast or (op.kind.elementwise and op.kind is not ops.select):
            for operand in op.operands:
                visit(operand, rank)

    for pointer in pointers:
        visit(pointer, len(pointer.shape))
    return [*found]


def within(value: Value, at: Index) -> Index:
    """The index of the element that is broadcast to `at`."""
    return tuple(ORIGIN if size == 1 else coord for size, coord in zip(value.shape, at, strict=True))


class _Measurer:
    """Pointers that share their divisions, as those of a stencil do, are measured with each done once."""

    def __init__(self, context: Context) -> None:
        self.evaluator, self._seen = Evaluator(context), set[tuple[Value, Index]]()
        self.length = index(_ENDLESS)

    def measure(self, pointer: Value, at: Index) -> Reg:
        for limit in _limits(self.evaluator, pointer, at, self._seen):
            self.length = self.evaluator.w.op(ops.minimum, self.length, limit)
        return self.evaluator.get(pointer, at)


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
