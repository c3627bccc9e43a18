"""Barriers, wherever one thread might touch what another has touched since the last one."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from terrazzo.codegen.simt import forms
from terrazzo.codegen.simt.allocation import shared_bytes
from terrazzo.codegen.simt.coalescing import acts_once
from terrazzo.codegen.simt.layout import Layout
from terrazzo.codegen.simt.origins import Origins
from terrazzo.codegen.simt.swizzle import read_transfer
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.passes import ACCESSES


class _Shared(NamedTuple):
    start: int
    end: int
    writes: bool
    #: A ring, if it is one whose every element only one thread touches.
    private: Op | None = None


class _Global(NamedTuple):
    #: What the pointers may derive from. Different roots are taken not to overlap.
    roots: frozenset[Value]
    #: None once a loop has gone round, and may have given them other values.
    pointers: Value | None
    layout: Layout
    writes: bool
    #: Whether each element has one thread, which then sees its own earlier accesses to it.
    exclusive: bool
    atomic: bool
    #: An atomic on one element stands for the whole program, so its ordering covers every thread.
    acquires: bool
    releases: bool


_Pending = frozenset[_Shared | _Global]


def _conflict(earlier: _Shared | _Global, later: _Shared | _Global) -> bool:
    if isinstance(earlier, _Shared) and isinstance(later, _Shared):
        overlap = earlier.start < later.end and later.start < earlier.end
        same_thread = earlier.private is not None and earlier.private is later.private
        return (earlier.writes or later.writes) and overlap and not same_thread
    if isinstance(earlier, _Shared) or isinstance(later, _Shared):
        return False
    if earlier.layout.size == later.layout.size == 1 and earlier.exclusive and later.exclusive:
        return False  # The first thread makes both.
    if earlier.acquires or later.releases:
        return True
    if earlier.roots.isdisjoint(later.roots) or (earlier.atomic and later.atomic):
        return False
    if earlier.writes and later.writes and not (earlier.atomic or later.atomic):
        return earlier.layout != later.layout  # Like tiles are taken to be the same or disjoint.
    same_thread = earlier.pointers is later.pointers and earlier.exclusive and later.exclusive
    return (earlier.writes or later.writes) and not same_thread


def _in_next_trip(pending: _Pending, loop: Op) -> _Pending:
    """Pointers that the loop makes or carries may then give a thread what another had in this trip."""
    local = {x for region in loop.regions for x in region.args}
    local.update(x for region in loop.regions for op in region.walk() for x in op.results)
    return frozenset(
        x._replace(pointers=None) if isinstance(x, _Global) and x.pointers in local else x for x in pending
    )


def _reads_own(fetch: Op, program: forms.Program) -> bool:
    """Whether each lane reads its own elements, as it does not when whole matrices are loaded."""
    vector, layout = program.buffers[fetch.operands[0]].vector, program.layouts[fetch.result]
    transfer = read_transfer(vector, layout, fetch.attrs["order"], fetch.result.dtype.bytes, program.hardware)
    return transfer.transposed is None


def insert_barriers(program: forms.Program) -> None:
    hazards = _Hazards(program)
    hazards.run(program.function.body, frozenset())
    for block in all_blocks(program.function.body):
        block.ops = [
            each
            for op in block.ops
            for each in ([Op(ops.barrier, (), {}, (), op.span), op] if op in hazards.fenced else [op])
        ]


class _Hazards:
    def __init__(self, program: forms.Program) -> None:
        self._program = program
        self._origins = Origins(program.function)
        self._around: dict[Op, _Pending] = {}
        #: The ops that get a barrier before them.
        self.fenced: set[Op] = set()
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

    def run(self, block: Block, pending: _Pending) -> _Pending:
        for op in block.ops:
            if op.kind is ops.barrier:
                pending = frozenset()
            elif op.kind is ops.if_:
                pending = self.run(op.regions[0], pending) | self.run(op.regions[1], pending)
            elif op.kind is ops.for_ or op.kind is ops.while_:
                pending = self._loop(op, pending)
            elif op.kind in ACCESSES or op in self._program.offsets or self._buffers(op):
                touched = self._touched(op)
                if op in self.fenced or any(_conflict(old, new) for old in pending for new in touched):
                    self.fenced.add(op)
                    pending = frozenset()
                pending = pending.union(self._left(op, touched))
                if op in self._program.offsets and op.kind not in (forms.share, forms.ring):
                    pending = frozenset([self._region_of(op, writes=False)])
        return pending

    def _loop(self, op: Op, pending: _Pending) -> _Pending:
        """Barriers only take away, so what one trip leaves pending covers what any later one does."""
        inside = {each for region in op.regions for inner in region.walk() for each in self._touched(inner)}
        if op in self.fenced or any(_conflict(old, new) for old in pending for new in inside):
            self.fenced.add(op)  # once, and not on every trip
            pending = frozenset()
        for _ in range(1 if op in self._around else 2):
            state = pending | self._around.get(op, frozenset())
            states = [state := self.run(region, state) for region in op.regions]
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
        pointers = copy.operands[0]
        roots, layout = self._origins.roots(pointers), self._program.layouts[pointers]
        return _Global(roots, pointers, layout, False, False, False, False, False)

    def _touched(self, op: Op) -> list[_Shared | _Global]:
        """What must wait for other threads' earlier accesses."""
        program = self._program
        if op.kind in forms.ROLES:
            shared = self._shared(op, forms.ROLES[op.kind].starts)
            return [*shared, self._source_of(op)] if op.kind is forms.copy else shared
        if op.kind in ACCESSES:
            pointers, ordering = op.operands[0], op.attrs.get("ordering")
            layout, roots = program.layouts[pointers], self._origins.roots(pointers)
            exclusive = acts_once(op) or not layout.copy_mask
            orders = [layout.size == 1 and ordering in (name, "acq_rel") for name in ("acquire", "release")]
            return [
                _Global(roots, pointers, layout, op.kind.writes, exclusive, ordering is not None, *orders)
            ]
        if op in program.offsets:
            return [self._region_of(op, writes=True)]
        return self._shared(op, "read")
