"""A loop as the pipeliner sees it: what each load depends on, and how to compute that for a later trip."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.aliasing import Origins
from terrazzo.codegen.simt.analysis.footprints import Footprints
from terrazzo.codegen.simt.editor import Editor, copy_of
from terrazzo.codegen.simt.layouts.views import RENAMINGS
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value, constant_of, ops, types
from terrazzo.ir.nodes import all_ops, reachable, used_values
from terrazzo.passes import ACCESSES
from terrazzo.passes.dce import must_run

#: No load overtakes these: they may be what makes its address valid, or its data ready.
_FENCES = frozenset({ops.barrier, ops.fence, ops.assert_, ops.extern, ops.inline_asm})


def is_fence(op: Op) -> bool:
    """Whether no load may overtake `op`."""
    if op.kind is ops.atomic_rmw or op.kind is ops.atomic_cas:
        return op.result.type.size == 1
    if op.kind is ops.load:
        return op.attrs["volatile"] or op.attrs["cache"] == ".cv"
    return op.kind is ops.while_ or (op.kind in _FENCES and must_run(op))


class Loop:
    """A `for` in `parent`. The pipeliner edits its body, and calls `refresh` after that."""

    def __init__(self, program: Program, origins: Origins, parent: Block, op: Op) -> None:
        self.program, self.parent, self.op, self.body = program, parent, op, op.regions[0]
        self._origins = origins
        inside = list(self.body.walk())
        self._fenced = any(each.kind is ops.for_ or is_fence(each) for each in inside)
        self._stored = [x for each in inside if each.kind.writes for x in _addresses(each)]
        writes = (each for each in inside if program.hardware.accesses_memory(each) and each.kind.writes)
        self._written = dict.fromkeys(origins.roots(each.operands[0]) for each in writes)
        #: The ops that had effects before the pipeliner added its own.
        self.effects = {op for op in self.body.ops if any(map(must_run, all_ops([op])))}
        #: Whether the loop writes nothing that is read ahead, if that needs a test. See `refetching`.
        self.apart: Value | None = None
        self.refresh()

    def refresh(self) -> None:
        self._origins.record(self.op)
        self.positions = {op: k for k, op in enumerate(self.body.ops)}
        self._yields = dict(zip(self.body.args[1:], self.body.results, strict=True))
        self.users: dict[Value, list[Op]] = defaultdict(list)
        for op in self.body.ops:
            for value in dict.fromkeys(used_values(op)):
                self.users[value].append(op)

    def is_product(self, op: Op) -> bool:
        return op.kind in simt.PRODUCTS

    def sources(self, values: Iterable[Value]) -> tuple[set[Op], set[Value]]:
        """The ops of the body and the carried values that `values` depend on, over any number of trips."""
        needed = reachable(values, lambda x: [self._yields[x]] if x in self._yields else self.inputs(x))
        return {x.op for x in needed if x.op and x.op in self.positions}, needed & self._yields.keys()

    def inputs(self, value: Value) -> Iterable[Value]:
        """What the op of `value` uses, if that op is in the body."""
        return used_values(value.op) if value.op and value.op in self.positions else ()

    def feeding_products(self) -> set[Op]:
        products = (op for op in self.body.ops if self.is_product(op))
        return self.sources(value for op in products for value in simt.inputs_of(op))[0]

    def can_advance(self, op: Op) -> bool:
        """Whether `op` is a load that may run, with all that it depends on, before earlier trips end."""
        if self._fenced or not self._is_load(op):
            return False
        needed = self.sources(op.operands)[0]
        return op not in needed and all(map(self._is_repeatable, needed))

    def outermost(self, loads: Sequence[Op]) -> list[Op]:
        """Those of `loads` that do not give the others their addresses."""
        inner = self.sources(value for load in loads for value in load.operands)[0]
        return [load for load in loads if load not in inner]

    def _is_load(self, op: Op) -> bool:
        if not op.kind.reads or op.kind.writes or op.regions or len(op.results) != 1 or self._shares(op):
            return False
        overlaps = self._origins.may_overlap
        if any(overlaps(read, stored) for read in _addresses(op) for stored in self._stored):
            return False
        return None not in self._overlap_tests(op)

    @functools.cached_property
    def _footprints(self) -> Footprints:
        return Footprints(self.op, self._origins, self.program.hardware)

    def _overlap_tests(self, op: Op) -> list[Value | None]:
        """What must hold at run time, if the loop is not to write what `op` reads."""
        if not self.program.hardware.accesses_memory(op) or "unwritten" in op.notes:
            return []
        roots = self._origins.roots(op.operands[0])
        return [self._footprints.apart(roots, written) for written in self._written]

    def guard(self, loads: Sequence[Op]) -> None:
        """Set `apart`, if the loop may write what `loads` read."""
        needed = self.sources(load.result for load in loads)[0]
        tests = [test for op in self.body.ops if op in needed for test in self._overlap_tests(op) if test]
        if tests:
            before, self.apart = self._footprints.finish(tests)
            self.surround(before)

    def _shares(self, op: Op) -> bool:
        return any(simt.is_buffer(value) for value in (*op.operands, *op.results))

    def _is_repeatable(self, op: Op) -> bool:
        if op.kind is ops.load:
            return self._is_load(op)
        return not any(
            each.kind.reads or each.kind.writes or self._shares(each) or self.is_product(each)
            for each in all_ops([op])
        )

    def consumers(self, value: Value, path: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
        """The ops that use a tile's elements, each with the reshapes and permutations on the way."""
        for user in self.users[value]:
            if user.kind in RENAMINGS:
                yield from self.consumers(user.result, (*path, user))
            else:
                yield user, path
        if value in self.body.results:
            yield self.op, path

    def editor(self) -> Editor:
        return Editor(self.program, self.op.span)

    def argument(self, like: Value) -> Value:
        """The body's argument for a new carried value."""
        return Value(like.type.placed(self.program.layout(like).placement()))

    def carry(
        self, initial: Value, argument: Value, following: Value, packing: Sequence[int] | None = None
    ) -> None:
        old, result = self.op, Value(initial.type.placed(self.program.layout(initial).placement(packing)))
        self._become(old.replaced(operands=(*old.operands, initial), results=(*old.results, result)))
        self.body.args.append(argument)
        self.body.results.append(following)

    def keep_rolled(self, most: int) -> None:
        """Unless it has at most so many trips. Unrolling a pipelined loop hides no more latency."""
        start, stop, step = map(constant_of, self.op.operands[:3])
        if start is None or stop is None or step is None or abs(stop - start) > most * abs(step):
            self._become(self.op.noted(rolled=True))

    def _become(self, op: Op) -> None:
        self.parent.ops[self.parent.ops.index(self.op)] = op
        self.op = op

    def surround(self, before: Sequence[Op], after: Sequence[Op] = ()) -> None:
        position = self.parent.ops.index(self.op)
        self.parent.ops[position : position + 1] = [*before, self.op, *after]
        self.refresh()


def _addresses(op: Op) -> list[Value]:
    return [x for x in op.operands[: 1 if op.kind in ACCESSES else None] if x.dtype.is_pointer]


class Trip:
    """A later iteration of the loop, which may never run. Its values are computed on demand."""

    def __init__(self, loop: Loop, e: Editor, index: Value, live: Value, state: dict[Value, Value]) -> None:
        self._loop, self._e = loop, e
        self._carried = list(state)
        self._copies = {loop.body.args[0]: index, **state}
        #: Whether its loads are to be made: the loop will run it, and they may run early.
        self.live = live
        #: The loads that were needed for other loads' addresses.
        self.lookups: list[Op] = []

    def values(self, values: Sequence[Value]) -> list[Value]:
        positions, known = self._loop.positions, self._copies
        missing = reachable(values, lambda x: () if x in known else self._loop.inputs(x)) - known.keys()
        needed = {x.op for x in missing if x.op and x.op in positions}
        for op in sorted(needed, key=positions.__getitem__):
            new = self._guarded(op)
            self._copies.update(zip(op.results, new.results, strict=True))
            if op.kind is ops.load:
                self.lookups.append(new)
        return [self._copies.get(value, value) for value in values]

    def next_state(self) -> dict[Value, Value]:
        body = self._loop.body
        yielded = [body.results[body.args.index(argument) - 1] for argument in self._carried]
        return dict(zip(self._carried, self.values(yielded), strict=True))

    def unplaced(self, load: Op) -> Op:
        """`load` with this trip's operands, in no block, for an `AsyncCopy` to do the work of."""
        return copy_of(self._noted(load), self.values(load.operands))

    def load(self, load: Op) -> Value:
        self.values(load.operands)
        return self._guarded(load).result

    def _guarded(self, op: Op) -> Op:
        """A copy that reads nothing in a trip that is not run."""
        e = self._e
        operands = [self._copies.get(value, value) for value in op.operands]
        if op.kind is ops.load:
            operands[-1] = e.masked(operands[-1], self.live)
        return e.clone(self._noted(op), operands, self._copies)

    def _noted(self, op: Op) -> Op:
        """An access that the loop's writes need no ordering with, as it is made only if they are `apart`."""
        if self._loop.apart is None or not self._loop.program.hardware.accesses_memory(op):
            return op
        return copy_of(op, op.operands).noted(unwritten=True)


class Lookahead:
    """Runs what `loads` depend on `distance` trips early. The loop carries a second state for that."""

    def __init__(self, loop: Loop, loads: Sequence[Op], distance: int) -> None:
        self._loop, self._distance = loop, distance
        #: For the ops that go before the loop, and for those that go into its body.
        self.before, self.inside = loop.editor(), loop.editor()
        carried = loop.sources(value for load in loads for value in load.operands)[1]
        entering = zip(loop.body.args[1:], loop.op.operands[3:], strict=True)
        self._state = {argument: initial for argument, initial in entering if argument in carried}

        e, (start, stop, step) = self.before, loop.op.operands[:3]
        self._unsigned = types.integer(step.dtype.bits, signed=False)
        self._up = e.scalar(ops.lt, 0, step)
        descends = e.scalar(ops.and_, e.scalar(ops.lt, step, 0), e.scalar(ops.lt, stop, start))
        self._enters = e.scalar(ops.select, self._up, e.scalar(ops.lt, start, stop), descends)
        stride = self._magnitude(e, e.const(0, step.dtype), step)
        #: How far the index moves in so many trips. It saturates, and is then further than any loop goes.
        self._reaches = [e.const(0, self._unsigned)]
        for _ in range(distance):
            reach = e.scalar(ops.add, self._reaches[-1], stride)
            self._reaches.append(
                e.scalar(ops.select, e.scalar(ops.lt, reach, stride), self._unsigned.highest, reach)
            )

    def _magnitude(self, e: Editor, first: Value, last: Value) -> Value:
        span = e.scalar(ops.select, self._up, e.scalar(ops.sub, last, first), e.scalar(ops.sub, first, last))
        return span if span.dtype is self._unsigned else e.scalar(ops.cast, span, dtype=self._unsigned)

    def _later(self, e: Editor, index: Value, trips: int) -> tuple[Value, Value]:
        """The index so many trips on, and whether that trip is `live` if the one with `index` is run."""
        stop, step = self._loop.op.operands[1:3]
        live = e.scalar(ops.lt, self._reaches[trips], self._magnitude(e, index, stop))
        live = live if self._loop.apart is None else e.scalar(ops.and_, live, self._loop.apart)
        return e.scalar(ops.add, index, e.scalar(ops.mul, step, trips)), live

    def first_trips(self) -> Iterator[Trip]:
        e = self.before
        for number in range(self._distance):
            index, live = self._later(e, self._loop.op.operands[0], number)
            trip = Trip(self._loop, e, index, e.scalar(ops.and_, self._enters, live), self._state)
            yield trip
            self._state = trip.next_state()

    def later_trip(self) -> Trip:
        """In the body, after `first_trips`."""
        self._arguments = {old: self._loop.argument(old) for old in self._state}
        index, live = self._later(self.inside, self._loop.body.args[0], self._distance)
        return Trip(self._loop, self.inside, index, live, self._arguments)

    def finish(self, trip: Trip, after: Sequence[Op] = ()) -> None:
        """Make the ops of `inside` the loop's body."""
        for old, following in trip.next_state().items():
            self._loop.carry(self._state[old], self._arguments[old], following)
        self._loop.body.ops = self.inside.ops
        self._loop.surround(self.before.ops, after)
