"""Go along one row of a nest, in as many fast steps as its bounds and runs allow.

| Step | Takes |
|---|---|
| Fast | Several whole vectors, within every bound and one run |
| Partial | Under the same assumptions, one vector or less. Only a nest with short runs has these. |
| Careful | Any aligned vector |
| Masked out | An aligned vector that touches no memory, where the nest must go on beyond its masks |
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Value, ops
from terrazzo.ir.types import i64
from terrazzo.passes import Bound, MaskBounds

from terrazzo_cpu.emit import prefetch
from terrazzo_cpu.emit.context import Index
from terrazzo_cpu.emit.evaluate import Assumptions, Evaluator
from terrazzo_cpu.emit.run_lengths import measure_runs
from terrazzo_cpu.emit.vectors import TRUE, index
from terrazzo_cpu.schedule.short_rows import SHORT_BODY

if TYPE_CHECKING:
    from terrazzo_cpu.emit.nest import NestEmitter

#: Fewer elements than this are gathered with their neighbours.
_SHORTEST_RUN = 4


class RowEmitter:
    def __init__(self, loops: NestEmitter, row: Index, first_column: Reg) -> None:
        self._loops, self._w, self._row = loops, loops.w, row
        self._column = loops.w.variable(i64, initial=first_column)

    def emit(self) -> None:
        loops, w = self._loops, self._w
        if not all(action.has_fast_body for action in loops.actions):
            return self._careful_steps(loops.extent)
        start, stop = loops.fast_range(self._row)
        live = self._live_extent()
        if start.known == 0 and not loops.run_strides:
            self._fast_steps(stop, {})
            if stop.known != loops.size or loops.size % loops.fast_lanes:
                self._careful_steps(live)
        else:
            with w.repeat_rotated(lambda: w.op(ops.lt, self._column.get(), live)):
                self._emit_run(start, stop, live)
        if live is not loops.extent:
            self._careful_steps(loops.extent, Assumptions(masked_out=True))

    def _emit_run(self, start: Reg, stop: Reg, end: Reg) -> None:
        """Go up to `start`, or else to the end of the shortest run."""
        loops, w, current = self._loops, self._w, self._column.get()
        strides = loops.run_strides | loops.run_terms
        at = loops.at(self._row, current, 2)
        firsts, length = measure_runs(loops.context, loops.run_strides, at, loops.run_terms)
        origins = {
            value: w.advance(first, w.op(ops.mul, current, -stride))
            for first, (value, stride) in zip(firsts, strides.items(), strict=True)
        }
        end = w.op(ops.minimum, end, w.op(ops.add, current, length))
        if any(output.buffer.panel for output in loops.nest.outputs):
            # A step must not straddle two panels.
            start = w.op(ops.add, w.op(ops.maximum, start, current), loops.fast_lanes - 1)
            start = w.op(ops.and_, start, -loops.fast_lanes)
        inside = w.op(ops.le, start, current)
        stop = w.op(ops.select, inside, w.op(ops.minimum, stop, end), 0)
        self._fast_steps(stop, origins)
        if loops.has_partial_steps:
            self._partial_steps(w.op(ops.select, w.op(ops.le, _SHORTEST_RUN, length), stop, 0), origins)
        self._careful_steps(w.op(ops.select, inside, end, w.op(ops.minimum, start, end)))

    def _live_extent(self) -> Reg:
        """The column from which no access has a live lane, if there can be many such columns."""
        loops, w, nest = self._loops, self._w, self._loops.nest
        masks = [MaskBounds.of(access.operands[-1]).bounds for access in loops.accesses]
        bounded = nest.tail and all(isinstance(limit, Bound) for limit in nest.tail)
        skipped = bounded and all(bound.axis == loops.axis for bound in loops.bounds)
        if skipped or loops.only_stores or not (masks and all(masks)) or len(nest.computed) > SHORT_BODY:
            return loops.extent
        live = index(0)
        for bounds in masks:
            end = loops.extent
            for bound in bounds:
                stop = loops.context.stop_of(bound, nest.shape[bound.axis])
                if bound.axis != loops.axis:
                    stop = w.op(ops.select, w.op(ops.lt, self._row[bound.axis].first, stop), end, 0)
                end = w.op(ops.minimum, end, stop)
            live = w.op(ops.maximum, live, end)
        return live

    def _fast_steps(self, stop: Reg, origins: dict[Value, Reg]) -> None:
        loops, w, column = self._loops, self._w, self._column

        def steps(lanes: int, ones: Iterable[Value], ahead: list[Reg]) -> None:
            last = w.op(ops.sub, stop, lanes)
            with w.repeat_rotated(lambda: w.op(ops.le, column.get(), last)):
                prefetch.fetch(loops, ahead, current := column.get())
                loops.fast_body(loops.at(self._row, current, lanes), lanes, origins, ones)
                column.set(w.op(ops.add, current, lanes))

        with contextlib.ExitStack() as branch:
            if loops.unit_strides:
                otherwise = branch.enter_context(w.when(w.op(ops.xor, loops.has_unit_strides(), True)))
                steps(loops.lanes, (), [])
                otherwise()
            steps(loops.fast_lanes, loops.unit_strides, prefetch.rows_ahead(loops, self._row))

    def _partial_steps(self, stop: Reg, origins: dict[Value, Reg]) -> None:
        loops, w, lanes = self._loops, self._w, self._loops.lanes
        with w.repeat_rotated(lambda: w.op(ops.lt, self._column.get(), stop)):
            current = self._column.get()
            loops.fast_body(
                loops.at(self._row, current, lanes), lanes, origins, (), w.below(current, stop, lanes)
            )
            self._column.set(w.op(ops.minimum, w.op(ops.add, current, lanes), stop))

    def _careful_steps(self, stop: Reg, assumed: Assumptions | None = None) -> None:
        loops, w, lanes = self._loops, self._w, self._loops.lanes
        with w.repeat_rotated(lambda: w.op(ops.lt, self._column.get(), stop)):
            current, valid = self._column.get(), TRUE
            if loops.has_partial_steps:  # which may have left off within a vector
                done, current = current, w.op(ops.and_, current, -lanes)
                valid = w.op(ops.xor, w.below(current, done, lanes), True)
            if loops.size % lanes:
                valid = w.both(valid, w.below(current, index(loops.size), lanes))
            evaluator = Evaluator(loops.context, lanes, loops.nest.computed, valid, assumed)
            loops.body(loops.at(self._row, current, lanes), evaluator)
            self._column.set(w.op(ops.add, current, lanes))
