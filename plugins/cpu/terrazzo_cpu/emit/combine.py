"""Actions that reduce or scan, along the lanes of a row or across rows."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, Variable, constant, constants
from terrazzo.ir import ops
from terrazzo.ir.types import i1
from terrazzo.passes import identity_of, single_combiner

from terrazzo_cpu.emit.action import ActionEmitter
from terrazzo_cpu.emit.context import Coord, Index
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.nest import NestEmitter
from terrazzo_cpu.emit.shuffles import fold_each
from terrazzo_cpu.emit.vectors import TRUE, get_all, index, set_all
from terrazzo_cpu.schedule.steps import Action, lane_axis

#: Whose partial results may wait on the stack.
_MOST_ROWS = 256


def combining_emitter(action: Action) -> type[ActionEmitter]:
    if action.op.attrs["axis"] != lane_axis(action.inputs[0].shape):
        return _AcrossRows
    return _RowScan if action.scans_rows else _RowReduction


class _Combining(ActionEmitter):
    def __init__(self, loops: NestEmitter, action: Action) -> None:
        super().__init__(loops, action)
        self.combiner = single_combiner(self.op)
        number = identity_of(self.combiner) if self.combiner else None
        self.identity = None if number is None else constant(number, action.inputs[0].dtype)

    def combine(self, earlier: Sequence[Reg], later: Sequence[Reg]) -> list[Reg]:
        return self.context.combine(self.op, earlier, later)

    def choose(self, condition: Reg, if_true: Sequence[Reg], if_false: Sequence[Reg]) -> list[Reg]:
        pairs = zip(if_true, if_false, strict=True)
        return [self.w.splat(self.w.op(ops.select, condition, a, b), max(a.lanes, b.lanes)) for a, b in pairs]

    def variables(self, lanes: int) -> list[Variable]:
        """One for each operand, holding the identity if there is one."""
        dtypes = [value.dtype for value in self.action.inputs]
        return [self.w.variable(dtype, lanes, self.identity or constant(0, dtype)) for dtype in dtypes]

    def write_results(self, at: Index, results: Sequence[Reg], evaluator: Evaluator) -> None:
        for value, reg in zip(self.op.results, results, strict=True):
            if value.shape:
                place = self.context.place(self.context.schedule.buffers[value], at)
                self.context.write(place, reg, evaluator.lanes, evaluator.valid)
            else:
                self.context.scalars[value] = reg


class _RowReduction(_Combining):
    """Each lane has its own partial result, and they are folded together at the row's end."""

    def __init__(self, loops: NestEmitter, action: Action) -> None:
        super().__init__(loops, action)
        if self.identity is None:
            # With no identity, the first vector that each set of partial results takes must be whole.
            is_whole = loops.size % self.w.row_lanes(loops.size) == 0
            self.max_vectors = (4 if len(action.inputs) == 1 else 2) if is_whole else 1
        self.takes_bands = self.identity is not None and action.inputs[0].dtype is not i1
        self._band: list[list[Variable]] = []
        self._unfolded: Reg | None = None

    def begin_band(self, height: int) -> None:
        self._band = [self.variables(self.loops.lanes) for _ in range(height)]

    def turn_to(self, row: int) -> None:
        self._partials = {self.loops.lanes: self._band[row]}

    def end_band(self) -> None:
        self._so_far = self.w.variable(
            self.action.inputs[0].dtype, len(self._band) * self.loops.lanes
        ).address
        for row, (partial,) in enumerate(self._band):
            self.w.store(self.w.offset(self._so_far, row * self.loops.lanes), partial.get())

    def begin_row(self, row: Index) -> None:
        w, lanes = self.w, self.loops.lanes
        self._partials = {count: self.variables(count) for count in {lanes, self.loops.fast_lanes}}
        self._started = {count: w.variable(i1, initial=constant(False, i1)) for count in self._partials}
        if self._band:
            first = w.op(ops.mul, w.op(ops.and_, row[0].first, len(self._band) - 1), lanes)
            self._partials[lanes][0].set(w.load(w.offset(self._so_far, first), lanes))

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        w, column, valid = self.w, at[self.loops.axis].first, evaluator.valid
        values, partials = self.inputs(evaluator, at), self._partials[evaluator.lanes]
        if self.loops.limit and not fast:
            valid = w.below(column, self.loops.extent, evaluator.lanes)
            if self.combiner and self.combiner.kind is ops.add:
                last = w.op(ops.sub, self.loops.extent, 1)
                count = w.cast(w.op(ops.sub, self.loops.size, last), values[0].dtype)
                values = self.choose(
                    w.below(column, last, evaluator.lanes), values, [w.op(ops.mul, values[0], count)]
                )
        before = get_all(partials)
        after = self.choose(valid, self.combine(before, values), before)
        if self.identity is None:
            started = self._started[evaluator.lanes]
            after = self.choose(started.get(), after, values)
            started.set(TRUE)
        set_all(partials, after)

    def begin_short_rows(self) -> None:
        """Rows are folded together, as many as a vector has lanes. That takes a third of the shuffles."""
        shape, lanes = self.loops.nest.shape, self.loops.lanes
        is_matrix = self.loops.axis == len(shape) - 1 == 1
        if (
            self.identity
            and self.takes_bands
            and is_matrix
            and shape[0] % lanes == 0
            and shape[0] <= _MOST_ROWS
        ):
            self._unfolded = self.w.variable(self.identity.dtype, shape[0] * lanes).address

    def end_short_rows(self, rows: Reg) -> None:
        w, lanes, unfolded = self.w, self.loops.lanes, self._unfolded
        if unfolded is None:
            return
        self._unfolded = None
        with w.count(0, rows, lanes) as first:
            start = w.offset(unfolded, w.op(ops.mul, first, lanes))
            partials = [w.load(w.offset(start, k * lanes), lanes) for k in range(lanes)]
            folded = fold_each(w, partials, lambda low, high: self.combine([low], [high])[0])
            self.write_results((Coord(first, 1),), [folded], Evaluator(self.context, lanes))

    def end_row(self, row: Index) -> None:
        values = self._fold(get_all(self._partials[self.loops.fast_lanes]), self.loops.lanes)
        if self.loops.fast_lanes != self.loops.lanes:
            rest = get_all(self._partials[self.loops.lanes])
            both = self.combine(values, rest)
            if self.identity is None:
                has_fast, has_rest = (
                    self._started[n].get() for n in (self.loops.fast_lanes, self.loops.lanes)
                )
                both = self.choose(has_fast, self.choose(has_rest, both, values), rest)
            values = both
        if self._unfolded:
            first = self.w.op(ops.mul, row[0].first, self.loops.lanes)
            return self.w.store(self.w.offset(self._unfolded, first), values[0])
        self.write_results(
            row[: self.loops.axis] + row[self.loops.axis + 1 :],
            self._fold(values, 1),
            Evaluator(self.context),
        )

    def _fold(self, values: list[Reg], lanes: int) -> list[Reg]:
        while values[0].lanes > lanes:
            values = self.combine(*zip(*map(self.w.halves, values), strict=True))
        return values


class _RowScan(_Combining):
    """Scans each vector in registers, then combines it with the total of those before it."""

    max_vectors = 1

    def begin_row(self, row: Index) -> None:
        self._totals = self.variables(1)

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        w, lanes, values = self.w, evaluator.lanes, self.inputs(evaluator, at)
        distance = 1
        while distance < lanes:
            # The upper half of each group of lanes takes in the last lane of the lower half.
            takes = [bool(lane & distance) for lane in range(lanes)]
            sources = [lane // distance * distance - 1 if takes[lane] else lane for lane in range(lanes)]
            earlier = [w.shuffle(value, sources) for value in values]
            values = self.choose(constants(takes, i1), self.combine(earlier, values), values)
            distance *= 2
        totals, last = get_all(self._totals), [w.lane(value, lanes - 1) for value in values]
        results, totals = self.combine(totals, values), self.combine(totals, last)
        if self.identity is None:
            first = w.op(ops.eq, at[self.loops.axis].first, 0)
            results, totals = self.choose(first, values, results), self.choose(first, last, totals)
        set_all(self._totals, totals)
        for value, reg in zip(self.op.results, results, strict=True):
            evaluator.define(value, at, reg)


class _AcrossRows(_Combining):
    """Combines each row with the result for the rows before it, which is in the result's buffer."""

    takes_bands = takes_any_lanes = True

    def __init__(self, loops: NestEmitter, action: Action) -> None:
        super().__init__(loops, action)
        self._is_matrix_sum = (
            self.op.kind is ops.reduce
            and loops.axis == len(loops.nest.shape) - 1 == 1
            and bool(self.identity)
        )
        self._totals: list[Variable] = []

    def begin_short_rows(self) -> None:
        """The result stays in registers, as the way through memory would take three times as long."""
        self._totals = self.variables(self.loops.size) if self._is_matrix_sum else []

    def end_short_rows(self, rows: Reg) -> None:
        if self._totals:
            self.write_results(
                (Coord(index(0), 1),), get_all(self._totals), Evaluator(self.context, self.loops.size)
            )
        self._totals = []

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        w, context, axis = self.w, self.context, self.op.attrs["axis"]
        values, position = self.inputs(evaluator, at), at[axis].first
        if self._totals:
            return set_all(self._totals, self.combine(get_all(self._totals), values))
        if self.op.kind is ops.reduce:
            target = previous = at[:axis] + at[axis + 1 :]
        else:
            before = Coord(w.op(ops.maximum, w.op(ops.sub, position, 1), 0))
            target, previous = at, (*at[:axis], before, *at[axis + 1 :])
        buffers = [context.schedule.buffers[result] for result in self.op.results]
        so_far = [
            context.read(buffer, context.place(buffer, previous), evaluator.lanes) for buffer in buffers
        ]
        first = w.op(ops.eq, position, 0)
        # In the first row the buffer holds rubbish, which a combiner with a slow path must not see.
        so_far = so_far if self.combiner else self.choose(first, values, so_far)
        self.write_results(target, self.choose(first, values, self.combine(so_far, values)), evaluator)
