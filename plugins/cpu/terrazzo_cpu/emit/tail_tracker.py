"""Follow at run time how much of each row of a buffer has been written: see `schedule.tails`."""

from __future__ import annotations

import math
from collections.abc import Iterable

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Value, ops
from terrazzo.ir.types import i64
from terrazzo.passes import Bound

from terrazzo_cpu.emit.context import Context
from terrazzo_cpu.emit.vectors import TRUE, index
from terrazzo_cpu.schedule.steps import Buffer, Nest, Step


class TailTracker:
    """Make it at the start of the kernel. A limit is the column where a tail starts, or else the row's size.

    A row is written up to the end of the vector that holds that column.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._written = {buffer: context.w.variable(i64) for buffer in context.schedule.short}
        self._carried: dict[Value, Reg] = {}

    def receive(self, values: Iterable[Value]) -> None:
        """Call this where a region's arguments, or the results of a loop or a branch, come to be."""
        schedule = self._context.schedule
        for value in values:
            if value in schedule.carried_tails:
                self._carried[value] = self._written[schedule.buffers[value].root].get()

    def begin(self, step: Step) -> Reg | None:
        """Make sure of all that `step` reads, and return its limit if it has one."""
        context, limit = self._context, None
        if isinstance(step, Nest) and step.tail is not None:
            limits = [
                context.stop_of(each, step.shape[-1]) if isinstance(each, Bound) else self._carried[each]
                for each in step.tail
            ]
            limit = context.w.greatest(limits or [index(0)])
        for buffer, whole in step.extends.items():
            self._extend(buffer, index(buffer.type.shape[-1]) if whole or limit is None else limit)
        kept = [output.buffer for output in step.outputs] if isinstance(step, Nest) else []
        for buffer in step.writes:
            if buffer.root in self._written:
                short = limit if buffer in kept else None
                self._written[buffer.root].set(short or index(buffer.type.shape[-1]))
        return limit

    def _extend(self, buffer: Buffer, limit: Reg) -> None:
        w, (*rows, size) = self._context.w, buffer.type.shape
        lanes, written = w.row_lanes(size), self._written[buffer].get()
        with w.when(w.op(ops.lt, written, limit)):
            done = w.op(ops.and_, w.op(ops.add, written, lanes), -lanes)
            stop = w.op(ops.minimum, w.op(ops.add, limit, 1), size)
            with w.count(0, math.prod(rows) * size, size) as first:
                row = w.offset(self._context.start_of(buffer), first)
                tail = w.splat(w.load(w.offset(row, written)), lanes)
                with w.count(done, stop, lanes) as column:
                    valid = w.below(column, index(size), lanes) if size % lanes else TRUE
                    w.store_row(w.offset(row, column), tail, valid)
            self._written[buffer].set(limit)
