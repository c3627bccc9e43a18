"""Actions that are not arithmetic: histograms, printing, assertions and external calls."""

from __future__ import annotations

from terrazzo.codegen import printing
from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.llvm.systems import calls_of
from terrazzo.ir import ops
from terrazzo.ir.types import i32, i64, u64

from terrazzo_cpu.emit.action import ActionEmitter
from terrazzo_cpu.emit.context import Index
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.vectors import TRUE

PROGRAM_ID = [Reg(i32, 1, f"%program{axis}") for axis in range(3)]


class SerialEmitter(ActionEmitter):
    """Takes one element at a time."""

    max_lanes = 1
    has_fast_body = False

    def set_result(self, at: Index, reg: Reg, valid: Reg = TRUE) -> None:
        if at:
            place = self.context.place(self.context.schedule.buffers[self.op.result], at)
            self.context.write(place, reg, reg.lanes, valid)
        else:
            self.context.scalars[self.op.result] = reg


class HistogramEmitter(SerialEmitter):
    def begin(self) -> None:
        self._counts = self.context.start_of(self.context.schedule.buffers[self.op.result])
        with self.w.count(0, self.op.attrs["bins"]) as bin:
            self.w.store(self.w.offset(self._counts, bin), constant(0, i32))

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        w, (value, mask) = self.w, self.inputs(evaluator, at)
        bin = w.cast(w.cast(value, i64), u64)
        with w.when(w.both(mask, w.op(ops.lt, bin, self.op.attrs["bins"]))):
            count = w.offset(self._counts, bin)
            w.store(count, w.op(ops.add, w.load(count), 1))


class PrintEmitter(SerialEmitter):
    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        w, op = self.w, self.op
        args = [*PROGRAM_ID, *(w.cast(coord.first, i32) for coord in at)]
        if self.action.inputs:
            (element,) = self.inputs(evaluator, at)
            format, number = printing.element_line(w, op, self.action.operand, self.loops.nest.shape, element)
            args.append(number)
        else:
            format = printing.bare_line(op)
        calls_of(w.chip.system).print(w, format, args)


class ExternEmitter(SerialEmitter):
    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        self.set_result(
            at, self.w.call(self.op.attrs["symbol"], self.op.result.dtype, 1, *self.inputs(evaluator, at))
        )


class ClockEmitter(SerialEmitter):
    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        self.set_result(at, calls_of(self.w.chip.system).clock(self.w))


class FenceEmitter(SerialEmitter):
    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        self.w.do("fence seq_cst")


class AssertEmitter(ActionEmitter):
    def begin(self) -> None:
        self._number = constant(self.context.sites.add(self.op), i32)

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        w = self.w
        fails = w.both(w.op(ops.xor, evaluator.get(self.action.inputs[0], at), True), evaluator.valid)
        with w.when(w.any_of(fails), likely=False):
            w.leave(self._number)


class AssumeEmitter(SerialEmitter):
    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        self.w.call_void("llvm.assume", *self.inputs(evaluator, at))
