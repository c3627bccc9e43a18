"""Emit one loop nest.

The body is written twice. The fast one assumes that every guard holds, every lane is inside every bound, and
every address is within a run: it has no masks, and takes several vectors at once. The careful one assumes
nothing, and takes what is left: the ends of rows and runs, rows that are masked out, and tiles whose indices
wrap. `row` says which runs where. Tiles of short rows, and strides that turn out not to be 1, get fast bodies
of their own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Op, Value, constant_of, ops
from terrazzo.ir.types import i64
from terrazzo.passes import Bound, MaskBounds, Strided

from terrazzo_cpu.emit import prefetch
from terrazzo_cpu.emit.action import ActionEmitter
from terrazzo_cpu.emit.bands import band_height, emit_band
from terrazzo_cpu.emit.context import ORIGIN, Context, Coord, Index
from terrazzo_cpu.emit.division import waits_for_divider
from terrazzo_cpu.emit.evaluate import Assumptions, Evaluator
from terrazzo_cpu.emit.row import RowEmitter
from terrazzo_cpu.emit.run_lengths import divisions_in, within
from terrazzo_cpu.emit.vectors import TRUE, index
from terrazzo_cpu.schedule.lane_strides import (
    lane_stride,
    likely_unit_stride,
    piecewise_guards,
    run_stride,
    stride_along,
)
from terrazzo_cpu.schedule.short_rows import has_short_rows, masks_short_rows
from terrazzo_cpu.schedule.steps import Action, Nest, lane_axis

#: How many vectors the fast body takes at once, by the most ops that it may then have.
_UNROLLING = ((80, 4), (160, 2))


class NestEmitter:
    def __init__(
        self,
        context: Context,
        nest: Nest,
        emitter_for: Callable[[Action], type[ActionEmitter]] = lambda action: ActionEmitter,
        limit: Reg | None = None,
    ) -> None:
        """`limit` is the column from which each row's elements are all the same: see `schedule.tails`."""
        self.context = context
        self.w = context.w
        self.nest = nest
        self.limit = limit
        self.axis = lane_axis(nest.shape)
        self.size = nest.shape[self.axis] if nest.shape else 1
        self.accesses = [*nest.loads, *(store.op for store in nest.stores)] if nest.shape else []
        #: Whether masked stores are the nest's only effect, so that it may skip what they mask out.
        self.only_stores = not nest.outputs and all(a.scans_rows or a in nest.stores for a in nest.actions)
        self._others = [
            emitter_for(action)(self, action) for action in nest.actions if action not in nest.stores
        ]
        self._stores = [emitter_for(action)(self, action) for action in nest.stores[:1]]
        self.actions = self._others + self._stores
        self._find_assumptions()
        self._choose_lanes()
        self._plan_short_runs()

    def emit(self) -> None:
        w = self.w
        for action in self.actions:
            action.begin()
        extents = self.context.extents(self.nest, self.nest.shape)
        #: Where the loop over a row ends. With a limit, the last element stands for all that follow.
        self.extent = self._wanted_columns = extents[self.axis] if extents else index(1)
        if self.limit:
            self.extent = w.op(ops.minimum, w.op(ops.add, self.limit, int(not self.only_stores)), self.extent)
        if self.only_stores and self.nest.stores:
            live = zip(*(self.live_extents(store.op) for store in self.nest.stores), strict=True)
            extents = list(map(w.greatest, live))
        self._emit_rows(extents)
        for action in self.actions:
            action.end()

    def _emit_rows(self, extents: list[Reg]) -> None:
        w = self.w
        with contextlib.ExitStack() as loops:
            if self._has_short_rows():
                masks = masks_short_rows(self.nest, w.chip)
                bounds = [bound for bound in self.bounds if not (masks and bound.axis == self.axis)]
                if (is_all_fast := self._is_all_fast(bounds)).known:
                    return self._emit_short_rows(extents, bounds)
                otherwise = loops.enter_context(w.when(is_all_fast))
                self._emit_short_rows(extents, bounds)
                otherwise()
            first = done = index(0)
            if (height := band_height(self)) > 1:
                first = loops.enter_context(w.count(0, extents[0], height))
                done, extents[0] = emit_band(self, first, height), w.op(ops.add, first, height)
            with self.rows(extents, first) as row, self._acting_on(row):
                if self.size == 1:
                    self.body(row, Evaluator(self.context, 1, self.nest.computed))
                else:
                    RowEmitter(self, row, done).emit()

    def _emit_short_rows(self, extents: list[Reg], bounds: list[Bound]) -> None:
        for action in self.actions:
            action.begin_short_rows()
        with self.rows(extents) as row, self._acting_on(row):
            prefetch.fetch(self, prefetch.rows_ahead(self, row), index(0))
            at, ones = self.at(row, index(0), self.size), [*self._run_guards, *self.unit_strides]
            self.fast_body(at, self.size, {}, ones, bounds=bounds)
        for action in self.actions:
            action.end_short_rows(extents[0])

    @contextlib.contextmanager
    def _acting_on(self, row: Index) -> Iterator[None]:
        for action in self.actions:
            action.begin_row(row)
        yield
        for action in self.actions:
            action.end_row(row)

    def _has_short_rows(self) -> bool:
        can = len(self._run_guards) == len(self.run_strides) and all(a.has_fast_body for a in self.actions)
        return can and self.size == self.fast_lanes and has_short_rows(self.nest, self.w.chip)

    def _is_all_fast(self, bounds: list[Bound]) -> Reg:
        w, shape = self.w, self.nest.shape
        tests = [self.has_unit_strides(), *(self.context.scalars[guard] for guard in self._run_guards)]
        for row in ([0] * len(shape), [size - 1 for size in shape]):
            start, stop = self.fast_range(tuple(Coord(index(position)) for position in row), bounds)
            tests += [w.op(ops.eq, start, 0), w.op(ops.le, self.size, stop)]
        return w.both(*tests)

    def _find_assumptions(self) -> None:
        self._conditions: dict[Value, None] = {}
        #: The lane strides that are likely to be 1.
        self.unit_strides: dict[Value, None] = {}
        self.bounds: dict[Bound, None] = {}
        #: The pointers that are followed run by run.
        self.run_strides: dict[Value, int] = {}
        for access in self.accesses:
            pointer, mask = access.operands[0], MaskBounds.of(access.operands[-1])
            self.bounds.update(dict.fromkeys(mask.bounds))
            self._conditions.update(dict.fromkeys(mask.conditions))
            if (stride := run_stride(pointer, self.context.schedule.recomputed)) is not None:
                self.run_strides[pointer] = stride
            elif (strided := Strided.of(pointer)) and strided.guard:
                self._conditions[strided.guard] = None
            if unit_stride := likely_unit_stride(pointer):
                self.unit_strides[unit_stride] = None
        #: Those under which they are strided after all.
        self._run_guards = [each.guard for each in map(Strided.of, self.run_strides) if each and each.guard]
        if len(own := [limit for limit in self.nest.tail or () if isinstance(limit, Bound)]) == 1:
            self.bounds[own[0]._replace(axis=self.axis)] = None
        if self.run_strides:  # a guard that holds only within one period would fail in most tiles
            masks = (access.operands[-1] for access in self.accesses)
            doubtful = piecewise_guards(masks, self.context.schedule.recomputed)
            self.bounds = {bound: None for bound in self.bounds if bound.guard not in doubtful}
        self._conditions.update((bound.guard, None) for bound in self.bounds if bound.guard)

    def _choose_lanes(self) -> None:
        nest, recomputed = self.nest, self.context.schedule.recomputed
        most = min([1 << self.size.bit_length() - 1, *(action.max_lanes for action in self.actions)])
        for output in nest.outputs:
            if output.buffer.panel and self.axis == len(nest.shape) - 1:
                most = min(most, output.buffer.panel & -output.buffer.panel)
        self.lanes = self.w.row_lanes(most)
        values = [*nest.computed, *(store.inputs[1] for store in nest.stores)]
        values += [output.value for output in nest.outputs]
        weight = len(nest.computed) * (4 if any(value.dtype.bits == 64 for value in values) else 1)
        vectors = [next((count for limit, count in _UNROLLING if weight <= limit), 1)]
        vectors += [action.max_vectors for action in self.actions]
        if any(lane_stride(access.operands[0], recomputed) not in (0, 1) for access in self.accesses):
            vectors = [1]
        self.fast_lanes = min(self.lanes * min(vectors), most)

    def _plan_short_runs(self) -> None:
        """Where periods end within fast steps, much of a row would be left to the careful body."""
        recomputed, nest = self.context.schedule.recomputed, self.nest
        divisions = divisions_in(self.run_strides, self.axis, recomputed)
        periods = [constant_of(each.op.operands[1]) for each in divisions if each.op]
        buffers = [*nest.reads, *(output.buffer for output in nest.outputs)]
        can_start_anywhere = not any(buffer.panel or buffer.borrowed for buffer in buffers)
        self.has_partial_steps = (
            any(period is None or period % self.fast_lanes for period in periods)
            and can_start_anywhere
            and all(action.takes_any_lanes for action in self.actions)
        )
        #: The quotients and remainders that are followed run by run too.
        self.run_terms = {x: stride_along(x, self.axis, recomputed) or 0 for x in divisions}

    def live_extents(self, access: Op) -> list[Reg]:
        """Along each axis, the index from which an access is surely masked out."""
        extents = [index(size) for size in self.nest.shape]
        for bound in MaskBounds.of(access.operands[-1]).bounds:
            stop = self.context.stop_of(bound, self.nest.shape[bound.axis])
            extents[bound.axis] = self.w.op(ops.minimum, extents[bound.axis], stop)
        return extents

    @contextlib.contextmanager
    def rows(self, extents: Sequence[Reg], first: Reg | int = 0) -> Iterator[Index]:
        with contextlib.ExitStack() as loops:
            counters = {
                axis: Coord(loops.enter_context(self.w.count(first, extent)))
                for axis, extent in enumerate(extents)
                if axis != self.axis
            }
            yield tuple(
                counters.get(k, ORIGIN) if size > 1 else ORIGIN for k, size in enumerate(self.nest.shape)
            )

    def at(self, row: Index, column: Reg, lanes: int) -> Index:
        return (*row[: self.axis], Coord(column, int(lanes > 1)), *row[self.axis + 1 :]) if row else ()

    def fast_range(self, row: Index, bounds: Iterable[Bound] | None = None) -> tuple[Reg, Reg]:
        """The columns of this row for which the assumptions hold, or those with only some of the bounds."""
        w, scalars = self.w, self.context.scalars
        holds = w.both(*(a.may_be_fast() for a in self.actions), *(scalars[c] for c in self._conditions))
        start, stop = index(0), self._wanted_columns
        stop = w.op(ops.minimum, stop, self.limit) if self.limit else stop
        for bound in self.bounds if bounds is None else bounds:
            first, end = w.cast(scalars[bound.start], i64), w.cast(scalars[bound.stop], i64)
            if bound.axis == self.axis:
                start, stop = w.op(ops.maximum, start, first), w.op(ops.minimum, stop, end)
            else:
                position = row[bound.axis].first
                after_start = TRUE if first.known == 0 else w.op(ops.le, first, position)
                holds = w.both(holds, after_start, w.op(ops.lt, position, end))
        return start, w.op(ops.select, holds, stop, 0)

    def has_unit_strides(self) -> Reg:
        return self.w.both(*(self.w.op(ops.eq, self.context.scalars[x], 1) for x in self.unit_strides))

    def fast_body(
        self,
        at: Index,
        lanes: int,
        origins: dict[Value, Reg],
        ones: Iterable[Value] = (),
        valid: Reg = TRUE,
        bounds: Iterable[Bound] | None = None,
    ) -> None:
        """`origins` has what each run would be in column 0, were it to reach back that far.

        `ones` are more scalars that are known to be 1, or true.
        """
        w, strides = self.w, self.run_strides | self.run_terms
        intervals = {(b.start, b.stop, at[b.axis]) for b in (self.bounds if bounds is None else bounds)}
        assumed = Assumptions({*self._conditions, *ones}, intervals)
        assumed.waits_for_divider = valid is TRUE and waits_for_divider(self.nest, w.chip)
        for value, origin in origins.items():
            first = w.advance(origin, w.op(ops.mul, at[self.axis].first, strides[value]))
            assumed.runs[value, at if value in self.run_strides else within(value, at)] = (
                first,
                strides[value],
            )
        self.body(at, Evaluator(self.context, lanes, self.nest.computed, valid, assumed), fast=True)

    def body(self, at: Index, evaluator: Evaluator, fast: bool = False) -> None:
        # Everything is read before anything is written, since an output may replace what it is made from.
        for action in self._others:
            action.act(evaluator, at, fast)
        kept = [evaluator.get(output.value, at) for output in self.nest.outputs]
        for action in self._stores:
            action.act(evaluator, at, fast)
        for (_, buffer, origin), reg in zip(self.nest.outputs, kept, strict=True):
            place = self.context.place(buffer, at)
            place = place._replace(pointer=self.w.offset(place.pointer, origin))
            self.context.write(place, reg, evaluator.lanes, evaluator.valid)
