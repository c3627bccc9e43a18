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

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.aliasing import Origins, Roots
from terrazzo.codegen.simt.analysis.coalescing import acts_once
from terrazzo.codegen.simt.analysis.footprints import Footprints, ModularFootprints
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts.layout import Layout
from terrazzo.codegen.simt.layouts.swizzle import read_transfer
from terrazzo.codegen.simt.passes.allocation import shared_bytes
from terrazzo.codegen.simt.program import Program
from terrazzo.errors import Span
from terrazzo.ir import Block, Op, Value, constant_of, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.passes import ACCESSES

_ORDERINGS = "acquire", "release"


class _Shared(NamedTuple):
    start: int
    end: int
    writes: bool
    #: The ring, if each of its elements is only ever touched by one thread.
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
    #: Whether it reads only what its loop does not write.
    unwritten: bool = False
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
    """Mark the pointers that vary, since the next trip may give a thread what another had in this one."""
    varying = {x for region in loop.regions for x in region.args}
    for op in (op for region in loop.regions for op in region.walk()):
        if op.regions or op.kind.reads or op.kind.writes or not varying.isdisjoint(op.operands):
            varying.update(op.results, *(region.args for region in op.regions))
    return frozenset(
        x._replace(moved=True) if isinstance(x, _Global) and x.pointers in varying else x for x in pending
    )


class _Exemptions:
    """The conflicts within an innermost `for` that a test can rule out, and the tests that were relied on."""

    def __init__(self, loop: Op, origins: Origins, hardware: Hardware) -> None:
        self._loop, self._origins, self._hardware = loop, origins, hardware
        self.tests: list[Value] = []
        #: While set, the tests are taken to have failed.
        self.failed = False

    @functools.cached_property
    def footprints(self) -> Footprints:
        return ModularFootprints(self._loop, self._origins, self._hardware)

    def covers(self, earlier: _Global, later: _Global) -> bool:
        if earlier.unwritten or later.unwritten:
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


def _reads_own(fetch: Op, program: Program) -> bool:
    """Whether each lane reads its own elements, which it does not with `load_matrices` (`ldmatrix`)."""
    vector, layout = simt.buffer_layout(fetch.operands[0]).vector, program.layout(fetch.result)
    transfer = read_transfer(vector, layout, fetch.attrs["order"], fetch.result.dtype.bytes, program.hardware)
    return transfer.transposed is None


def insert_barriers(program: Program) -> None:
    hazards = _Hazards(program)
    # Warps that meet in each trip anyway lose little by meeting again, and the tests are long.
    if untested := {
        loop for loop, each in hazards.exemptions.items() if each.tests and hazards.meet_in(loop)
    }:
        hazards = _Hazards(program, untested)
    before = {op: [Op(ops.barrier, (), {}, (), op.span)] for op in hazards.fenced}
    for loop, exemptions in hazards.exemptions.items():
        if exemptions.tests and (fenced := hazards.fenced_on_overlap(loop)):
            test, apart = exemptions.footprints.finish(exemptions.tests)
            before[loop] = [*test, *before.get(loop, ())]
            before.update((op, [_barrier_unless(apart, op.span)]) for op in fenced)
    for block in all_blocks(program.function.body):
        block.ops = [each for op in block.ops for each in (*before.get(op, ()), op)]


def _barrier_unless(condition: Value, span: Span | None) -> Op:
    otherwise = Block()
    otherwise.ops = [Op(ops.barrier, (), {}, (), span)]
    return Op(ops.if_, (condition,), {}, (Block(), otherwise), span)


class _Hazards:
    def __init__(self, program: Program, untested: Iterable[Op] = ()) -> None:
        self._program = program
        self._origins = Origins(program.function)
        self._around: dict[Op, _Pending] = {}
        accesses = (op for op in program.function.body.walk() if op.kind in (*ACCESSES, simt.copy))
        self._numbers = {op.operands[0]: number for number, op in enumerate(accesses)}
        #: The ops that get a barrier before them.
        self.fenced: set[Op] = set()
        self.exemptions = {
            op: _Exemptions(op, self._origins, program.hardware)
            for op in program.function.body.walk()
            if op.kind is ops.for_ and not any(x.kind in ops.LOOPS for x in op.regions[0].walk())
        }
        #: For each ring, the copies into it.
        self._copies: dict[Op, list[Op]] = defaultdict(list)
        self._private = self._find_private()
        for loop in untested:
            self.exemptions[loop].failed = True
        self.run(program.function.body, frozenset())

    def _find_private(self) -> set[Op]:
        program, layouts = self._program, defaultdict[Op, set[Layout | None]](set)
        for op in program.function.body.walk():
            if op.kind is simt.copy:
                self._copies[simt.owner(op.operands[1])].append(op)
                layouts[simt.owner(op.operands[1])].add(program.layout(op.operands[0]))
            elif op.kind is simt.fetch and op.operands[0].defined_by(simt.slot) and _reads_own(op, program):
                layouts[simt.owner(op.operands[0])].add(program.layout(op.result))
            elif op.kind is not simt.slot and op.kind is not simt.wait:
                for owner in simt.owners(op):
                    layouts[owner].add(None)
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
            elif op.kind in ops.LOOPS:
                pending = self._loop(op, pending)
            elif op.kind in ACCESSES or "offset" in op.notes or simt.owners(op):
                touched = self._touched(op)
                pending = self._fence(op, pending, touched, exemptions).union(self._left(op, touched))
                if "offset" in op.notes and op.kind not in (simt.share, simt.ring):
                    pending = frozenset([self._region_of(op, writes=False)])
        return pending

    def meet_in(self, loop: Op) -> bool:
        """Whether each trip has a barrier, even if the loop's tests pass."""
        return any(op in self.fenced or op.kind is ops.barrier for op in loop.regions[0].ops)

    def fenced_on_overlap(self, loop: Op) -> set[Op]:
        """The further ops that need a barrier if the loop's tests fail."""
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
        """Two rounds are enough: a barrier only removes pending accesses, so no later trip leaves more."""
        inside = {each for region in op.regions for inner in region.walk() for each in self._touched(inner)}
        pending = self._fence(op, pending, inside, None)  # once, and not on every trip
        for _ in range(1 if op in self._around else 2):
            state = pending | self._around.get(op, frozenset())
            states = [state := self.run(region, state, self.exemptions.get(op)) for region in op.regions]
            self._around[op] = _in_next_trip(states[-1], op)
        return states[0] if op.kind is ops.while_ else pending | states[0]

    def _region_of(self, op: Op, writes: bool) -> _Shared:
        start = op.notes["offset"]
        return _Shared(
            start, start + shared_bytes(op, self._program), writes, op if op in self._private else None
        )

    def _shared(self, op: Op, access: str) -> list[_Shared | _Global]:
        return [self._region_of(owner, access == "write") for owner in simt.owners(op) if access]

    def _left(self, op: Op, touched: list[_Shared | _Global]) -> list[_Shared | _Global]:
        """What other threads' later accesses must wait for."""
        if op.kind.buffers is None:
            return touched
        left = self._shared(op, op.kind.buffers.ends)
        if op.kind is simt.wait:
            left += [self._source_of(copy) for ring in simt.owners(op) for copy in self._copies[ring]]
        return left

    def _source_of(self, copy: Op) -> _Global:
        pointers = copy.operands[0]
        return _Global(self._origins.roots(pointers), pointers, False, unwritten="unwritten" in copy.notes)

    def _touched(self, op: Op) -> list[_Shared | _Global]:
        """What must wait for other threads' earlier accesses."""
        program = self._program
        if op.kind.buffers is not None:
            shared = self._shared(op, op.kind.buffers.starts)
            return [*shared, self._source_of(op)] if op.kind is simt.copy else shared
        if op.kind in ACCESSES:
            pointers, ordering = op.operands[0], op.attrs.get("ordering")
            layout, roots = program.layout(pointers), self._origins.roots(pointers)
            exclusive = "distinct" in op.notes and (acts_once(op) or not layout.copy_mask)
            acquires, releases = (layout.size == 1 and ordering in (name, "acq_rel") for name in _ORDERINGS)
            unwritten = "unwritten" in op.notes
            return [_Global(roots, pointers, op.kind.writes, exclusive, acquires, releases, unwritten)]
        if "offset" in op.notes:
            return [self._region_of(op, writes=True)]
        return self._shared(op, "read")
