"""Let several threads share the loop of a program that is alone in its grid.

A kernel that deals out rows by `program_id` is launched with a program for each multiprocessor, and a library
that knows of none launches one. The pool then calls the kernel several times, with a z beyond the grid that
says which `Turn` it is. Each call makes the loads before the loop, and then does this:

| Turn | Work |
|---|---|
| The scout | Tests that the trips are independent, and leaves the number of chunks. With none it does all. |
| Each chunk | Runs its trips, and leaves its sums. |
| The last | Adds up those sums, and does what follows the loop. |

The chunks depend on the number of trips alone, so the sums are the same for any number of threads.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from terrazzo.ir import Block, Builder, Expr, Function, Op, Type, Value, constant_of, ops
from terrazzo.ir.nodes import all_ops, reachable
from terrazzo.ir.types import i1, i64, pointer_to
from terrazzo.passes import Copier, copy_function, find_users, remove_dead_code

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.own_ops import meeting_place
from terrazzo_cpu.passes.independence import are_independent, can_inspect, is_plain_access
from terrazzo_cpu.pool.abi import Turn
from terrazzo_cpu.schedule.steps import dense_strides

_MOST_CHUNKS, _FEWEST_TRIPS = 32, 64
#: The test takes time with the square of the first, and each chunk keeps up to the second in bytes.
_MOST_ACCESSES, _MOST_SUMS = 16, 1 << 18


@dataclasses.dataclass(eq=False, repr=False)
class _Loop:
    op: Op
    earlier_loads: list[Op]
    #: By their positions among the carried values: what each counter gains in a trip, and the sums.
    counters: dict[int, Value]
    sums: list[int]

    @property
    def offsets(self) -> list[int]:
        """Of each sum in a chunk's bytes, and then of their end."""
        sizes = (-(-self.op.results[k].type.bytes // CACHE_LINE) * CACHE_LINE for k in self.sums)
        return [*itertools.accumulate(sizes, initial=0)]


def split_loop(function: Function) -> Function:
    """The attribute `meeting_bytes` says that the kernel takes turns, and how much memory they share."""
    if (loop := _loop_of_jobs(function)) is None:
        return function
    attrs = function.attrs | {"meeting_bytes": CACHE_LINE + _MOST_CHUNKS * loop.offsets[-1]}
    split = copy_function(function, lambda b: _Splitter(b, loop))
    return dataclasses.replace(remove_dead_code(split), attrs=attrs)


def _loop_of_jobs(function: Function) -> _Loop | None:
    before = [*itertools.takewhile(lambda op: op.kind is not ops.for_, function.body.ops)]
    if len(before) == len(function.body.ops):
        return None
    op = function.body.ops[len(before)]
    accesses = [each for each in op.regions[0].walk() if each.kind.reads or each.kind.writes]
    if not any(each.kind is ops.store for each in accesses) or len(accesses) > _MOST_ACCESSES:
        return None
    bounds = reachable(op.operands[:3], lambda value: value.op.operands if value.op else ())
    earlier = [each for each in all_ops(before) if each.kind.reads or each.kind.writes]
    only_loads = all(each in before and each.kind is ops.load and is_plain_access(each) for each in earlier)
    if not (only_loads and any(value.defined_by(ops.program_id) for value in bounds) and can_inspect(op)):
        return None
    loop, (body,), users = _Loop(op, earlier, {}, []), op.regions, find_users(op.regions[0])
    for position, (arg, result) in enumerate(zip(body.args[1:], body.results, strict=True)):
        step = result.op
        if step is None or step.kind not in (ops.add, ops.addptr) or step.operands.count(arg) != 1:
            return None
        term = step.operands[step.operands[0] is arg]
        is_invariant = term.op not in body.ops and term not in body.args
        if is_invariant and not (arg.shape or arg.dtype.is_float) and arg.dtype is result.dtype:
            loop.counters[position] = term
        elif step.kind is ops.add and users[arg] == [step] and users[result] == [None]:
            loop.sums.append(position)
        else:
            return None
    return loop if loop.offsets[-1] <= _MOST_SUMS else None


class _Splitter(Copier):
    def __init__(self, builder: Builder, loop: _Loop) -> None:
        super().__init__(builder)
        self._loop = loop
        self._z, depth = (Expr(builder, builder.emit(x, axis=2)) for x in (ops.program_id, ops.num_programs))
        #: Unless the program runs whole, as it always does in a larger grid.
        self._takes_turns = self._z >= depth

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.program_id and op.attrs["axis"] == 2:
            return [self._takes_turns.where(0, self._z).value]
        return super().copy_op(op)

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        if self._loop.op not in block.ops:
            return super().inline(block, args)
        before, after = Block(()), Block(())
        before.ops, after.ops = block.ops[: (at := block.ops.index(self._loop.op))], block.ops[at + 1 :]
        self.copies.update(zip(block.args, args, strict=True))
        self.inline(before, ())
        self.b.span = self._loop.op.span
        trips, chunks = self._count()
        number = (self._z - Turn.FIRST_CHUNK).cast(i64)
        is_whole, is_last = chunks.eq(0), number.eq(chunks)
        results = self._run_trips(trips, chunks, number, is_whole | is_last)

        def finish() -> None:
            totals = self._add_chunks(results, is_whole.where(0, chunks))
            self.copies.update(zip(self._loop.op.results, totals, strict=True))
            self.inline(after, ())

        def leave_sums() -> None:
            for position, place in zip(self._loop.sums, self._places(number), strict=True):
                everywhere = self.b.const(True, i1, place.shape)
                self.b.create(ops.store, [place, results[position], everywhere])

        self._branch(is_whole | is_last, finish, lambda: self._branch(number >= 0, leave_sums))
        return []

    def _count(self) -> tuple[Expr, Expr]:
        """The trips and the chunks. A program that runs whole has no chunks."""
        b, (start, stop, step) = self.b, (Expr(self.b, x) for x in self.lookup(self._loop.op.operands[:3]))
        distance, stride = stop.cast(i64) - start.cast(i64), step.cast(i64)
        trips = ((start < stop) & (stride > 0)).where((distance - 1) / stride + 1, 0)
        none, always = b.const(0, i64), b.const(True, i1)

        def where_kept() -> Value:
            return b.bitcast(b.emit(meeting_place), pointer_to(i64))

        def inspect() -> list[Value]:
            holds = are_independent(self, self._loop.op, self._loop.earlier_loads)
            chunks = holds.where((trips / _FEWEST_TRIPS).minimum(_MOST_CHUNKS), 0)
            b.create(ops.store, [where_kept(), chunks.value, always])
            return [chunks.value]

        def in_turn() -> list[Value]:
            is_due = self._z.eq(Turn.SCOUT) & (trips >= 2 * _FEWEST_TRIPS)
            return self._branch(is_due, inspect, lambda: [b.emit(ops.load, where_kept(), none, always)])

        return trips, Expr(b, *self._branch(self._takes_turns, in_turn, lambda: [none]))

    def _run_trips(self, trips: Expr, chunks: Expr, number: Expr, keeps_sums: Expr) -> list[Value]:
        """The scout's share is empty and at the start, and the last turn's is empty and at the end."""
        b, loop = self.b, self._loop
        start, stop, step, *carried = (Expr(b, x) for x in self.lookup(loop.op.operands))
        first, end = (trips * k.maximum(0).minimum(chunks) / chunks.maximum(1) for k in (number, number + 1))

        def index_at(trip: Expr) -> Expr:
            return trip.eq(trips).where(stop, start + trip.cast(step.dtype) * step)

        for position, term in loop.counters.items():
            counter, amount = carried[position], Expr(b, *self.lookup([term]))
            if counter.dtype.is_pointer:
                carried[position] = counter.apply(ops.addptr, first * amount.cast(i64))
            else:
                carried[position] = counter + first.cast(amount.dtype) * amount
        for position in loop.sums:
            if constant_of((initial := carried[position]).value) != 0:
                carried[position] = keeps_sums.where(initial, -0.0 if initial.dtype.is_float else 0)
        bounds = chunks.eq(0).where(start, index_at(first)), chunks.eq(0).where(stop, index_at(end)), step
        operands = [each.value for each in (*bounds, *carried)]
        return [*b.create(ops.for_, operands, [self.copy_region(loop.op.regions[0])], **loop.op.attrs)]

    def _add_chunks(self, results: Sequence[Value], chunks: Expr) -> list[Value]:
        b, sums = self.b, [results[position] for position in self._loop.sums]

        def add(number: Value, *totals: Value) -> Iterable[Value]:
            for total, place in zip(totals, self._places(Expr(b, number)), strict=True):
                zero, everywhere = b.const(0, total.dtype, total.shape), b.const(True, i1, total.shape)
                yield b.emit(ops.add, total, b.emit(ops.load, place, zero, everywhere))

        region = b.region([Type(i64), *(total.type for total in sums)], add)
        totals = b.create(ops.for_, [b.const(0, i64), chunks.value, b.const(1, i64), *sums], [region])
        replaced = dict(zip(self._loop.sums, totals, strict=True))
        return [replaced.get(position, result) for position, result in enumerate(results)]

    def _places(self, number: Expr) -> Iterable[Value]:
        """The pointers to each of a chunk's sums."""
        b, offsets = self.b, self._loop.offsets
        start = Expr(b, b.emit(meeting_place)).apply(ops.addptr, number * offsets[-1] + CACHE_LINE)
        for position, offset in zip(self._loop.sums, offsets, strict=False):
            type = self._loop.op.results[position].type
            first = b.bitcast(b.emit(ops.addptr, start.value, b.const(offset, i64)), pointer_to(type.dtype))
            strides = [b.const(stride, i64) for stride in dense_strides(type.shape)]
            yield b.emit(ops.strided, first, *strides, shape=type.shape) if strides else first

    def _branch(self, condition: Expr, *fills: Callable[[], Iterable[Value] | None]) -> list[Value]:
        regions = [self.b.region((), lambda fill=fill: fill() or ()) for fill in (*fills, tuple)[:2]]
        return [*self.b.create(ops.if_, [condition.value], regions)]
