"""Emit one loop nest.

The body is written twice. The fast one assumes that every guard holds and every lane is inside every bound:
it has no masks, and takes several vectors at once. The careful one assumes nothing, and takes what is left:
the ends of rows, rows that are masked out, and tiles whose indices wrap. Where a nest must go on
beyond its masks, a third and very short body takes the part of a row that touches no memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from terrazzo.codegen.llvm import Reg, Variable
from terrazzo.ir import Op, Value, constant_of, ops
from terrazzo.ir.types import f32, i64
from terrazzo.passes import Bound, MaskBounds, Strided

from terrazzo_cpu.emit.context import ORIGIN, Context, Coord, Index
from terrazzo_cpu.emit.evaluate import Assumptions, Evaluator
from terrazzo_cpu.emit.vectors import TRUE, index
from terrazzo_cpu.schedule.steps import Nest, lane_axis

#: How many vectors the fast body takes at once, by the most ops that it may then have.
_UNROLLING = ((48, 4), (100, 2))
_SHORT_BODY = 24


class NestEmitter:
    """A nest that only fills buffers. Subclasses add an action, through the methods at the end."""

    #: The most lanes, and the most vectors at once, that the action can take.
    max_lanes = 64
    max_vectors = 4

    def __init__(self, context: Context, nest: Nest) -> None:
        self.context = context
        self.w = context.w
        self.nest = nest
        self.axis = lane_axis(nest.shape)
        self.size = nest.shape[self.axis] if nest.shape else 1
        self.loads = [op for value in nest.computed if (op := value.defined_by(ops.load))]
        self.has_fast_body = True

    def emit(self) -> None:
        self._find_assumptions()
        self._choose_lanes()
        self.begin()
        #: Where the loop over a row ends. With a bound, the last element stands for all that follow.
        self.extent = index(self.size)
        if self.nest.bound:
            stop = self.stop_of(self.nest.bound, self.size)
            self.extent = self.w.op(ops.minimum, self.w.op(ops.add, stop, int(self.needs_tail())), self.size)
        with self._rows() as row:
            self.begin_row(row)
            self._emit_row(row)
            self._fill_tails(row)
            self.end_row(row)
        self.end()

    def _find_assumptions(self) -> None:
        self.conditions: dict[Value, None] = {}
        self.bounds: dict[Bound, None] = {}
        #: Whether some access is not known to be along a row.
        self._scattered = False
        for access in self.accesses():
            mask, pointer = MaskBounds.of(access.operands[-1]), Strided.of(access.operands[0])
            self.bounds.update(dict.fromkeys(mask.bounds))
            self.conditions.update(dict.fromkeys(mask.conditions))
            if pointer and pointer.guard:
                self.conditions[pointer.guard] = None
            self._scattered |= pointer is None or constant_of(pointer.strides[self.axis]) not in (0, 1)
        if self.nest.bound:
            self.bounds[self.nest.bound._replace(axis=self.axis)] = None
        self.conditions.update((bound.guard, None) for bound in self.bounds if bound.guard)

    def _choose_lanes(self) -> None:
        nest = self.nest
        most = min(self.max_lanes, 1 << self.size.bit_length() - 1)
        for keep in nest.keeps:
            if keep.buffer.panel and self.axis == len(nest.shape) - 1:
                most = min(most, keep.buffer.panel & -keep.buffer.panel)
        self.lanes = min(self.w.native_lanes(f32), most)
        values = (*nest.computed, *nest.inputs[1:2], *(keep.value for keep in nest.keeps))
        weight = len(nest.computed) * (4 if any(value.dtype.bits == 64 for value in values) else 1)
        vectors = 1 if self._scattered else next((count for limit, count in _UNROLLING if weight <= limit), 1)
        self.fast_lanes = min(self.lanes * min(vectors, self.max_vectors), most)

    def stop_of(self, bound: Bound, size: int) -> Reg:
        """The index from which the mask is surely false."""
        stop = self.w.cast(self.context.scalars[bound.stop], i64)
        return self.w.op(ops.select, self.context.scalars[bound.guard], stop, size) if bound.guard else stop

    @contextlib.contextmanager
    def _rows(self) -> Iterator[Index]:
        with contextlib.ExitStack() as loops:
            yield tuple(
                ORIGIN
                if axis == self.axis
                else Coord(loops.enter_context(self.w.count(0, self.rows_along(axis))))
                for axis in range(len(self.nest.shape))
            )

    def at(self, row: Index, column: Reg, lanes: int) -> Index:
        return (*row[: self.axis], Coord(column, int(lanes > 1)), *row[self.axis + 1 :]) if row else ()

    def _emit_row(self, row: Index) -> None:
        w = self.w
        if self.size == 1:
            self._body(row, Evaluator(self.context, 1, self.nest.computed))
            return
        column = w.variable(i64, initial=index(0))
        if not self.has_fast_body:
            self._careful_steps(row, column, self.extent)
            return
        start, stop = self._fast_range(row)
        live = self._live_extent(row)
        if start.known == 0:
            self._fast_steps(row, column, stop)
            if stop.known != self.size or self.size % self.fast_lanes:
                self._careful_steps(row, column, live)
        else:
            with w.repeat(lambda: w.op(ops.lt, column.get(), live)):
                inside = w.op(ops.le, start, column.get())
                self._fast_steps(row, column, w.op(ops.select, inside, stop, 0))
                self._careful_steps(
                    row, column, w.op(ops.select, inside, live, w.op(ops.minimum, start, live))
                )
        if live is not self.extent:
            self._careful_steps(row, column, self.extent, Assumptions(masked_out=True))

    def _live_extent(self, row: Index) -> Reg:
        """The column from which no access has a live lane, if there can be many such columns."""
        w, masks = self.w, [MaskBounds.of(access.operands[-1]).bounds for access in self.accesses()]
        skipped = self.nest.bound and all(bound.axis == self.axis for bound in self.bounds)
        if (
            skipped
            or not (masks and all(masks) and self.needs_tail())
            or len(self.nest.computed) > _SHORT_BODY
        ):
            return self.extent
        live = index(0)
        for bounds in masks:
            end = self.extent
            for bound in bounds:
                stop = self.stop_of(bound, self.nest.shape[bound.axis])
                if bound.axis != self.axis:
                    stop = w.op(ops.select, w.op(ops.lt, row[bound.axis].first, stop), end, 0)
                end = w.op(ops.minimum, end, stop)
            live = w.op(ops.maximum, live, end)
        return live

    def _fast_range(self, row: Index) -> tuple[Reg, Reg]:
        """The columns of this row for which the assumptions hold."""
        w, scalars = self.w, self.context.scalars
        holds = w.both(self.may_be_fast(), *(scalars[condition] for condition in self.conditions))
        start, stop = index(0), index(self.size)
        for bound in self.bounds:
            first, end = w.cast(scalars[bound.start], i64), w.cast(scalars[bound.stop], i64)
            if bound.axis == self.axis:
                start, stop = w.op(ops.maximum, start, first), w.op(ops.minimum, stop, end)
            else:
                position = row[bound.axis].first
                after_start = TRUE if first.known == 0 else w.op(ops.le, first, position)
                holds = w.both(holds, after_start, w.op(ops.lt, position, end))
        if start.known != 0 and any(keep.buffer.panel for keep in self.nest.keeps):
            # A step must not straddle two panels.
            start = w.op(ops.and_, w.op(ops.add, start, self.fast_lanes - 1), -self.fast_lanes)
        return start, w.op(ops.select, holds, stop, 0)

    def _fast_steps(self, row: Index, column: Variable, stop: Reg) -> None:
        w, lanes = self.w, self.fast_lanes
        last = w.op(ops.sub, stop, lanes)
        with w.repeat(lambda: w.op(ops.le, column.get(), last)):
            at = self.at(row, current := column.get(), lanes)
            assumed = Assumptions(set(self.conditions), {(b.start, b.stop, at[b.axis]) for b in self.bounds})
            self._body(at, Evaluator(self.context, lanes, self.nest.computed, TRUE, assumed), fast=True)
            column.set(w.op(ops.add, current, lanes))

    def _careful_steps(
        self, row: Index, column: Variable, stop: Reg, assumed: Assumptions | None = None
    ) -> None:
        w, lanes = self.w, self.lanes
        with w.repeat(lambda: w.op(ops.lt, column.get(), stop)):
            current = column.get()
            valid = w.below(current, index(self.size), lanes) if self.size % lanes else TRUE
            self._body(
                self.at(row, current, lanes),
                Evaluator(self.context, lanes, self.nest.computed, valid, assumed),
            )
            column.set(w.op(ops.add, current, lanes))

    def _body(self, at: Index, evaluator: Evaluator, fast: bool = False) -> None:
        # Everything is read before anything is written, since a keep may overwrite what it is made from.
        kept = [evaluator.get(keep.value, at) for keep in self.nest.keeps]
        self.act(evaluator, at, fast)
        for (_, buffer, origin), reg in zip(self.nest.keeps, kept, strict=True):
            place = self.context.place(buffer, at)
            place = place._replace(pointer=self.w.offset(place.pointer, origin))
            self.context.write(place, reg, evaluator.lanes, evaluator.valid)

    def _fill_tails(self, row: Index) -> None:
        w, context, lanes = self.w, self.context, self.lanes
        for _, buffer, origin in self.nest.keeps if self.nest.bound else ():
            if buffer.needs_tail:
                start = context.place(buffer, self.at(row, index(0), lanes))
                start = start._replace(pointer=w.offset(start.pointer, origin))
                last = w.load(w.offset(start.pointer, w.op(ops.sub, self.extent, 1)))
                done = w.op(ops.and_, w.op(ops.add, self.extent, lanes - 1), -lanes)
                with w.count(done, self.size, lanes) as column:
                    valid = w.below(column, index(self.size), lanes) if self.size % lanes else TRUE
                    w.store_row(w.offset(start.pointer, column), w.splat(last, lanes), valid)

    def inputs(self, evaluator: Evaluator, at: Index) -> list[Reg]:
        return [self.w.splat(evaluator.get(value, at), evaluator.lanes) for value in self.nest.inputs]

    def accesses(self) -> Sequence[Op]:
        """The loads and stores whose masks and guards the fast body assumes."""
        return self.loads if self.nest.shape else ()

    def rows_along(self, axis: int) -> Reg:
        return index(self.nest.shape[axis])

    def needs_tail(self) -> bool:
        """Whether the first element beyond the nest's bound matters."""
        return True

    def may_be_fast(self) -> Reg:
        return TRUE

    def begin(self) -> None: ...

    def begin_row(self, row: Index) -> None: ...

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None: ...

    def end_row(self, row: Index) -> None: ...

    def end(self) -> None: ...
