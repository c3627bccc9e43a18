"""Emit a kernel: its arguments, its control flow, and each step of its schedule.

The function runs one program, and has no Python in it:

    int32 kernel(const void *args, void *scratch, const int32 grid[3], int32 x, int32 y, int32 z)

Each argument starts its own 8 bytes of `args`. The result is 0, or the number of the assertion that failed.
A `z` beyond the grid is for `passes/splitting.py`, and `grid` is then a whole `pool.abi.Grid`.
"""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant, quoted
from terrazzo.ir import Block, Function, Op, OpKind, Value, ops, types
from terrazzo.ir.types import i1, i32, pointer_to, u8
from terrazzo.plugin import DebugSites

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.emit import effects
from terrazzo_cpu.emit.action import ActionEmitter
from terrazzo_cpu.emit.atomics import AtomicEmitter
from terrazzo_cpu.emit.borrowing import borrowing
from terrazzo_cpu.emit.combine import combining_emitter
from terrazzo_cpu.emit.context import Context
from terrazzo_cpu.emit.dot_prefetch import Prefetchers
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.matrix import emit_dot
from terrazzo_cpu.emit.nest import NestEmitter
from terrazzo_cpu.emit.polling import Poller
from terrazzo_cpu.emit.scattered_sums import ScatteredSumsEmitter
from terrazzo_cpu.emit.store import StoreEmitter
from terrazzo_cpu.emit.tail_tracker import TailTracker
from terrazzo_cpu.emit.transpose import TransposeEmitter
from terrazzo_cpu.emit.vectors import VectorWriter, as_pointer_to, get_all, set_all
from terrazzo_cpu.own_ops import float_atomic, meeting_place
from terrazzo_cpu.pool.abi import Grid
from terrazzo_cpu.schedule import make_schedule
from terrazzo_cpu.schedule.steps import Action, Control, Dot, Nest, Scalar, Transpose

_ARGS = Reg(pointer_to(u8), 1, "%args")
_GRID = Reg(pointer_to(i32), 1, "%grid")

_EMITTERS: dict[OpKind, type[ActionEmitter]] = {
    ops.store: StoreEmitter,
    ops.atomic_rmw: AtomicEmitter,
    ops.atomic_cas: AtomicEmitter,
    float_atomic: AtomicEmitter,
    ops.histogram: effects.HistogramEmitter,
    ops.print_: effects.PrintEmitter,
    ops.extern: effects.ExternEmitter,
    ops.clock: effects.ClockEmitter,
    ops.fence: effects.FenceEmitter,
    ops.assert_: effects.AssertEmitter,
    ops.assume: effects.AssumeEmitter,
}


def _emitter_for(action: Action) -> type[ActionEmitter]:
    if action.staging and action.op.kind is not ops.store:
        return ScatteredSumsEmitter
    return _EMITTERS.get(action.op.kind) or combining_emitter(action)


class KernelEmitter:
    def __init__(self, function: Function, chip: Chip, contract: bool, sites: DebugSites) -> None:
        self._function = function
        self.w = VectorWriter(chip, contract)
        schedule = make_schedule(function, chip)
        self.context = Context(self.w, schedule, self._emit_block, sites)
        self._tails = TailTracker(self.context)
        self._poller = Poller(self.w)
        loops = [op.regions[-1] for op in function.body.walk() if op.kind in ops.LOOPS]
        self._prefetchers = {
            step: Prefetchers.of(self.context, step)
            for body in loops
            for step in schedule.steps[body]
            if isinstance(step, Dot)
        }

    def emit(self, symbol: str) -> str:
        w, body = self.w, self._function.body
        args = []
        for position, arg in enumerate(body.args):
            loaded = w.load(as_pointer_to(w.offset(_ARGS, 8 * position), arg.dtype))
            args.append(w.cast(loaded, i1) if arg.dtype is i1 else loaded)
        self._emit_block(body, args)
        w.do("ret i32 0")
        program_id = ", ".join(map(str, effects.PROGRAM_ID))
        parameters = f"ptr noalias %args, ptr noalias align 64 %scratch, ptr noalias %grid, {program_id}"
        bits = 8 * w.chip.vector_bytes
        attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        return self._poller.definitions + w.module(f"define i32 @{quoted(symbol)}({parameters}) {attributes}")

    def _emit_block(self, block: Block, args: Sequence[Reg]) -> list[Reg]:
        """Takes and returns the scalars only: tiles are in their buffers."""
        context = self.context
        context.scalars.update(zip(_scalars(block.args), args, strict=True))
        self._tails.receive(block.args)
        for step in context.schedule.steps[block]:
            limit = None if isinstance(step, Control) else self._tails.begin(step)
            if isinstance(step, Scalar):
                context.scalars[step.op.result] = self._scalar(step.op)
            elif isinstance(step, Nest):
                with borrowing(context, step):
                    NestEmitter(context, step, _emitter_for, limit).emit()
            elif isinstance(step, Dot):
                emit_dot(context, step, self._prefetchers.get(step, Prefetchers((), ())))
            elif isinstance(step, Transpose):
                TransposeEmitter(context, step).emit()
            elif isinstance(step, Control):
                self._control(step.op)
        return [context.scalars[value] for value in _scalars(block.results)]

    def _scalar(self, op: Op) -> Reg:
        if op.kind is ops.program_id:
            return effects.PROGRAM_ID[op.attrs["axis"]]
        if op.kind is ops.num_programs:
            return self.w.load(self.w.offset(_GRID, op.attrs["axis"]))
        if op.kind is meeting_place:
            place = self.w.offset(as_pointer_to(_GRID, u8), Grid.meeting_place.offset)
            return self.w.load(as_pointer_to(place, op.result.dtype))
        return Evaluator(self.context).compute(op, ())

    def _control(self, op: Op) -> None:
        w, scalars = self.w, self.context.scalars
        operands = [scalars[value] for value in _scalars(op.operands)]
        results = [w.variable(value.dtype) for value in _scalars(op.results)]
        if op.kind is ops.if_:
            with w.when(operands[0]) as otherwise:
                set_all(results, self._emit_block(op.regions[0], ()))
                otherwise()
                set_all(results, self._emit_block(op.regions[1], ()))
        elif op.kind is ops.while_:
            set_all(results, operands)
            self._poller.enter(op)
            with w.repeat(lambda: self._emit_block(op.regions[0], get_all(results))[0]):
                self._poller.count_trip(op)
                set_all(results, self._emit_block(op.regions[1], get_all(results)))
        else:
            start, stop, step, *initial = operands
            set_all(results, initial)
            # Counting trips down cannot overflow, as comparing the index with `stop` could.
            index, trips = w.variable(start.dtype, initial=start), self._trip_count(start, stop, step)
            left = w.variable(trips.dtype, initial=trips)
            with w.repeat(lambda: w.op(ops.ne, left.get(), 0)):
                self._poller.count_trip(op)
                set_all(results, self._emit_block(op.regions[0], get_all([index, *results])))
                index.set(w.op(ops.add, index.get(), step))
                left.set(w.op(ops.sub, left.get(), 1))
        scalars.update(zip(_scalars(op.results), get_all(results), strict=True))
        self._tails.receive(op.results)

    def _trip_count(self, start: Reg, stop: Reg, step: Reg) -> Reg:
        w, unsigned = self.w, types.integer(start.dtype.bits, signed=False)
        down = w.op(ops.lt, step, 0)
        low, high = w.op(ops.select, down, stop, start), w.op(ops.select, down, start, stop)
        distance = w.cast(w.op(ops.sub, high, low), unsigned)
        stride = w.cast(w.op(ops.select, down, w.op(ops.sub, 0, step), step), unsigned)
        trips = w.op(ops.add, w.op(ops.div, w.op(ops.sub, distance, 1), stride), 1)
        return w.op(
            ops.select, w.both(w.op(ops.lt, low, high), w.op(ops.ne, step, 0)), trips, constant(0, unsigned)
        )


def _scalars(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if not value.shape]
