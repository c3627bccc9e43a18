"""Barriers, wherever one thread might touch what another has touched since the last one.

So a program's accesses take effect in its own order, whichever arguments overlap. Within a loop, a barrier
that only overlap calls for is skipped if a test of the loop's `footprints` rules that out.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from terrazzo.codegen.simt import forms
from terrazzo.codegen.simt.allocation import shared_bytes
from terrazzo.codegen.simt.coalescing import acts_once
from terrazzo.codegen.simt.footprints import Footprints
from terrazzo.codegen.simt.layout import Layout
from terrazzo.codegen.simt.origins import Origins, Roots
from terrazzo.codegen.simt.swizzle import read_transfer
from terrazzo.errors import Span
from terrazzo.ir import Block, Op, Value, constant_of, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.passes import ACCESSES

_LOOPS = (ops.for_, ops.while_)


class _Shared(NamedTuple):
    start: int
    end: int
    writes: bool
    #: A ring, if it is one whose every element only one thread touches.
    private: Op | None = None


class _Global(NamedTuple):
    roots: Roots
    pointers: Value
    writes: bool
    #: Whether only one thread touches each address, and then sees its own earlier accesses to it.
    exclusive: bool = False
    #: An atomic on one element stands for the whole program, so its ordering covers every thread.
    acquires: bool = False
    releases: bool = False
    #: Whether a loop has since gone round, and may have given `pointers` other values.
    moved: bool = False


_Pending = frozenset[_Shared | _Global]


def _shared_conflict(earlier: _Shared, later: _Shared) -> bool:
    overlap = earlier.start < later.end and later.start < earlier.end
    same_thread = earlier.private is not None and earlier.private is later.private
    return (earlier.writes or later.writes) and overlap and not same_thread


def _by_first_thread(access: _Global) -> bool:
    return access.exclusive and access.pointers.type.size == 1


def _synchronises(earlier: _Global, later: _Global) -> bool:
    return (earlier.acquires or later.releases) and not (
        _by_first_thread(earlier) and _by_first_thread(later)
    )


def _global_conflict(earlier: _Global, later: _Global) -> bool:
    if not (earlier.writes or later.writes) or (_by_first_thread(earlier) and _by_first_thread(later)):
        return False
    return earlier.moved or not (earlier.pointers is later.pointers and earlier.exclusive and later.exclusive)


def _in_next_trip(pending: _Pending, loop: Op) -> _Pending:
    """Pointers that change with the trip may then give a thread what another had in this one."""
    varying = {x for region in loop.regions for x in region.args}
    for op in (op for region in loop.regions for op in region.walk()):
        if op.regions or op.kind.reads or op.kind.writes or not varying.isdisjoint(op.operands):
            varying.update(op.results, *(region.args for region in op.regions))
    return frozenset(
        x._replace(moved=True) if isinstance(x, _Global) and x.pointers in varying else x for x in pending
    )


class _Exemptions:
    """The conflicts within an innermost `for` that a test can rule out, and the tests that were relied on."""

    def __init__(self, loop: Op, origins: Origins, unwritten: Roots) -> None:
        self._loop, self._origins, self._unwritten = loop, origins, unwritten
        self.tests: list[Value] = []
        #: While set, the tests are taken to have failed.
        self.failed = False

    @functools.cached_property
    def footprints(self) -> Footprints:
        return Footprints(self._loop, self._origins)

    def covers(self, earlier: _Global, later: _Global) -> bool:
        if any(not x.writes and x.roots <= self._unwritten for x in (earlier, later)):
            return True
        if self.failed:
            return False
        test = None
        if earlier.roots.isdisjoint(later.roots):
            test = self.footprints.apart(earlier.roots, later.roots)
        elif earlier.moved and earlier.pointers is later.pointers:
            test = self.footprints.advances(later.pointers)
        if test is None or constant_of(test) is False:
            return False
        self.tests.append(test)
        return True


def _reads_own(fetch: Op, program: forms.Program) -> bool:
    """Whether each lane reads its own elements, as it does not when whole matrices are loaded."""
    vector, layout = program.buffers[fetch.operands[0]].vector, program.layouts[fetch.result]
    transfer = read_transfer(vector, layout, fetch.attrs["order"], fetch.result.dtype.bytes, program.hardware)
    return transfer.transposed is None


def insert_barriers(program: forms.Program) -> None:
    hazards = _Hazards(program)
    hazards.run(program.function.body, frozenset())
    before = {op: [Op(ops.barrier, (), {}, (), op.span)] for op in hazards.fenced}
    for loop, exemptions in hazards.exemptions.items():
        if exemptions.tests and (fenced := hazards.fenced_on_overlap(loop)):
            test, apart = exemptions.footprints.finish(exemptions.tests, program)
            before[loop] = [*test, *before.get(loop, ())]
            before.update((op, [_barrier_unless(apart, op.span)]) for op in fenced)
    for block in all_blocks(program.function.body):
        block.ops = [each for op in block.ops for each in (*before.get(op, ()), op)]


def _barrier_unless(condition: Value, span: Span | None) -> Op:
    otherwise = Block()
    otherwise.ops = [Op(ops.barrier, (), {}, (), span)]
    return Op(ops.if_, (condition,), {}, (Block(), otherwise), span)


class _Hazards:
    def __init__(self, program: forms.Program) -> None:
        self._program = program
        self._origins = Origins(program.function)
        self._around: dict[Op, _Pending] = {}
        accesses = (op for op in program.function.body.walk() if op.kind in (*ACCESSES, forms.copy))
        self._numbers = {op.operands[0]: number for number, op in enumerate(accesses)}
        #: The ops that get a barrier before them.
        self.fenced: set[Op] = set()
        self.exemptions = {
            op: _Exemptions(op, self._origins, program.unwritten.get(op, frozenset()))
            for op in program.function.body.walk()
            if op.kind is ops.for_ and not any(x.kind in _LOOPS for x in op.regions[0].walk())
        }
        #: For each ring, the copies into it.
        self._copies: dict[Op, list[Op]] = defaultdict(list)
        self._private = self._find_private()

    def _find_private(self) -> set[Op]:
        program, layouts = self._program, defaultdict[Op, set[Layout | None]](set)
        for op in program.function.body.walk():
            if op.kind is forms.copy:
                self._copies[forms.owner(op.operands[1])].append(op)
                layouts[forms.owner(op.operands[1])].add(program.layouts[op.operands[0]])
            elif op.kind is forms.fetch and op.operands[0].defined_by(forms.slot) and _reads_own(op, program):
                layouts[forms.owner(op.operands[0])].add(program.layouts[op.result])
            elif op.kind is not forms.slot and op.kind is not forms.wait:
                for buffer in (x for x in op.operands if x in program.buffers):
                    layouts[forms.owner(buffer)].add(None)
        return {
            ring for ring, (layout, *rest) in layouts.items() if layout and not rest and not layout.copy_mask
        }

    def run(self, block: Block, pending: _Pending, exemptions: _Exemptions | None = None) -> _Pending:
        for op in block.ops:
            if op.kind is ops.barrier:
                pending = frozenset()
            elif op.kind is ops.if_:
                taken, skipped = (self.run(region, pending, exemptions) for region in op.regions)
                pending = taken | skipped
            elif op.kind in _LOOPS:
                pending = self._loop(op, pending)
            elif op.kind in ACCESSES or op in self._program.offsets or self._buffers(op):
                touched = self._touched(op)
                pending = self._fence(op, pending, touched, exemptions).union(self._left(op, touched))
                if op in self._program.offsets and op.kind not in (forms.share, forms.ring):
                    pending = frozenset([self._region_of(op, writes=False)])
        return pending

    def fenced_on_overlap(self, loop: Op) -> set[Op]:
        """After `run`: the further ops that need a barrier if the loop's tests fail."""
        always, self.exemptions[loop].failed = set(self.fenced), True
        self._around.pop(loop)
        self._loop(loop, frozenset())
        return self.fenced - always

    def _fence(
        self, op: Op, pending: _Pending, touched: Iterable[_Shared | _Global], exemptions: _Exemptions | None
    ) -> _Pending:
        """Give `op` a barrier if it needs one, and return what is then still pending."""
        crossing = []
        for old, new in itertools.product(pending, touched):
            if isinstance(old, _Shared) and isinstance(new, _Shared) and _shared_conflict(old, new):
                self.fenced.add(op)
            elif isinstance(old, _Global) and isinstance(new, _Global):
                if _synchronises(old, new):
                    self.fenced.add(op)
                elif _global_conflict(old, new):
                    crossing.append((old, new))
        # In the program's order, or the tests would differ from one compilation to the next.
        crossing.sort(key=lambda pair: [(self._numbers[x.pointers], x.writes, x.moved) for x in pair])
        if op in self.fenced or not all(exemptions and exemptions.covers(*pair) for pair in crossing):
            self.fenced.add(op)
            return frozenset()
        return pending

    def _loop(self, op: Op, pending: _Pending) -> _Pending:
        """Barriers only take away, so what one trip leaves pending covers what any later one does."""
        inside = {each for region in op.regions for inner in region.walk() for each in self._touched(inner)}
        pending = self._fence(op, pending, inside, None)  # once, and not on every trip
        for _ in range(1 if op in self._around else 2):
            state = pending | self._around.get(op, frozenset())
            states = [state := self.run(region, state, self.exemptions.get(op)) for region in op.regions]
            self._around[op] = _in_next_trip(states[-1], op)
        return states[0] if op.kind is ops.while_ else pending | states[0]

    def _region_of(self, op: Op, writes: bool) -> _Shared:
        start = self._program.offsets[op]
        return _Shared(
            start, start + shared_bytes(op, self._program), writes, op if op in self._private else None
        )

    def _buffers(self, op: Op) -> list[Op]:
        return [forms.owner(x) for x in op.operands if x in self._program.buffers]

    def _shared(self, op: Op, access: str) -> list[_Shared | _Global]:
        return [self._region_of(owner, access == "write") for owner in self._buffers(op) if access]

    def _left(self, op: Op, touched: list[_Shared | _Global]) -> list[_Shared | _Global]:
        """What other threads' later accesses must wait for."""
        if op.kind not in forms.ROLES:
            return touched
        left = self._shared(op, forms.ROLES[op.kind].ends)
        if op.kind is forms.wait:
            left += [self._source_of(copy) for ring in self._buffers(op) for copy in self._copies[ring]]
        return left

    def _source_of(self, copy: Op) -> _Global:
        return _Global(self._origins.roots(copy.operands[0]), copy.operands[0], writes=False)

    def _touched(self, op: Op) -> list[_Shared | _Global]:
        """What must wait for other threads' earlier accesses."""
        program = self._program
        if op.kind in forms.ROLES:
            shared = self._shared(op, forms.ROLES[op.kind].starts)
            return [*shared, self._source_of(op)] if op.kind is forms.copy else shared
        if op.kind in ACCESSES:
            pointers, ordering = op.operands[0], op.attrs.get("ordering")
            layout, roots = program.layouts[pointers], self._origins.roots(pointers)
            exclusive = op in program.distinct and (acts_once(op) or not layout.copy_mask)
            orders = [layout.size == 1 and ordering in (name, "acq_rel") for name in ("acquire", "release")]
            return [_Global(roots, pointers, op.kind.writes, exclusive, *orders)]
        if op in program.offsets:
            return [self._region_of(op, writes=True)]
        return self._shared(op, "read")
