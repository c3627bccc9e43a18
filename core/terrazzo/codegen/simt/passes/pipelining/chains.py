"""Overlapping a loop's chained dots with the work between them, where dots run in the background.

A *late* dot takes a factor that is made from an *early* dot of its trip. If no early dot depends on a late
one, the loop is skewed. For attention, with `s` the scores and `p` their softmax, a trip then is:

    start s[i] = q @ k[i]
    start o = o * scale[i - 1] + p[i - 1] @ v[i - 1]
    wait for s[i]; p[i], scale[i] = softmax(s[i])          # under the second product
    wait for o
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.aliasing import Origins
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.hooks import DotPlan
from terrazzo.codegen.simt.layouts.views import VIEWS
from terrazzo.codegen.simt.passes.pipelining.loops import Loop
from terrazzo.codegen.simt.passes.pipelining.skewing import HEAD, TAIL, Step, skew
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Op, Value, ops
from terrazzo.ir.nodes import all_blocks, reachable, used_values
from terrazzo.passes.dce import must_run, sweep_dead_code

#: These only give a tile another form. The tail does so for itself, so that the loop carries the tile once.
_FORMS = VIEWS | {ops.cast, simt.convert, simt.share}


def overlap_chains(program: Program) -> bool:
    """Runs once the loads are pipelined. Returns whether any loop was skewed."""
    body, origins, found = program.function.body, Origins(program.function), False
    for block in all_blocks(body):
        for op in [x for x in block.ops if x.kind is ops.for_ and _may_skew(x, program.hardware)]:
            loop = Loop(program, origins, block, op)
            if steps := (chain := _Chain(loop)).steps():
                skew(loop, steps, chain.head_state)
                found = True
    sweep_dead_code(body)
    return found


def _may_skew(loop: Op, hardware: Hardware) -> bool:
    """The loop is innermost, and its only effects are those that fill rings and wait for them."""
    (body,) = loop.regions
    effects = {op for op in body.walk() if must_run(op) or op.kind in ops.LOOPS}
    on_rings = (op for op in body.ops if op.kind is simt.commit or (op.kind.buffers and _rings_of(op)))
    return effects <= {op for op in on_rings if not hardware.accesses_memory(op)}


def _rings_of(op: Op) -> list[Op]:
    owners = (simt.owner(value) for value in used_values(op) if simt.is_buffer(value))
    return [owner for owner in owners if owner.kind is simt.ring]


def _is_asynchronous(op: Op) -> bool:
    return isinstance(plan := op.notes.get("plan"), DotPlan) and plan.is_asynchronous


def _fills(op: Op) -> bool:
    return op.kind is simt.commit or (op.kind.buffers is not None and op.kind.buffers.starts == "write")


def _results(some: Iterable[Op]) -> list[Value]:
    return [value for op in some for value in op.results]


class _Chain:
    """Decides each op's stage, and the order of the two stages' ops."""

    def __init__(self, loop: Loop) -> None:
        self._loop, body = loop, loop.body
        dots = [op for op in body.ops if _is_asynchronous(op)]
        self._after_dots = self._downstream(dots, across_trips=False)
        chained = [dot for dot in dots if not self._after_dots.isdisjoint(dot.operands[:2])]
        feeding = reachable((factor for dot in chained for factor in dot.operands[:2]), loop.inputs)
        self._early = [dot for dot in dots if dot.result in feeding]
        self._first = [dot for dot in self._early if dot not in chained]
        self._late = [dot for dot in chained if dot.result not in feeding]
        self._channels = self._find_channels()
        self.head_state: set[Value] = set()

    def _downstream(self, sources: Iterable[Op], across_trips: bool) -> set[Value]:
        loop, carried = self._loop, defaultdict[Value, list[Value]](list)
        for argument, yielded in zip(loop.body.args[1:], loop.body.results, strict=True):
            carried[yielded] += [argument] * across_trips
        return reachable(_results(sources), lambda x: [*_results(loop.users[x]), *carried[x]])

    def _find_channels(self) -> list[list[Op]]:
        """For each set of rings that are filled and awaited together, the ops that do so or read them."""
        body, together = self._loop.body, defaultdict[Op, set[Op]](set)
        rings: dict[Op, list[Op]] = {}
        for op in body.ops:
            if op.kind is simt.commit:
                rings[op] = rings[next(x for x in reversed(rings) if x.kind is simt.copy)]
            elif must_run(op) or not any(map(simt.is_buffer, op.results)):
                rings[op] = _rings_of(op)
            for ring in rings[op] if must_run(op) else ():
                together[ring].update(rings[op])
        sets = dict.fromkeys(frozenset(reachable([x], together.__getitem__)) for x in [*together])
        return [[op for op, own in rings.items() if not each.isdisjoint(own)] for each in sets]

    def steps(self) -> list[Step] | None:
        """None if the loop has no such chain, or cannot be skewed."""
        loop, after_late = self._loop, self._downstream(self._late, across_trips=True)
        if not self._late or not after_late.isdisjoint(_results(self._early)):
            return None
        between = [x for x in self._after_dots - after_late if x.op and x.op.kind not in _FORMS]
        head = loop.sources(between)[0]
        for channel in self._channels:
            stages = {HEAD if op in head else TAIL for op in channel if not must_run(op)} or {TAIL}
            # A ring is awaited before its first reader, and refilled after its last.
            effects = {op: (max if _fills(op) else min)(stages) for op in channel if must_run(op)}
            head.update(op for op, stage in effects.items() if stage == HEAD)
            refilled = (ring for op in effects if _fills(op) for ring in simt.owners(op))
            if len(stages) > 1 and any(ring.attrs["slots"] < 3 for ring in refilled):
                return None  # two slots are read at once, which leaves none to fill
        needed, self.head_state = loop.sources(value for op in head for value in used_values(op))
        head |= needed
        tail = self._tail(head)
        if any(op.kind is simt.share for op in head & tail):
            return None  # a buffer that is no slot cannot outlive its trip
        return self._interleaved([head, tail])

    def _tail(self, head: set[Op]) -> set[Op]:
        """The other ops, and those of `head` that they repeat: all that work on no data, or only rename."""
        loop = self._loop
        reads = (op for op in head if op.kind.reads or op.regions or loop.is_product(op))
        data = self._downstream(reads, across_trips=False)

        def is_repeated(value: Value) -> bool:
            op = value.op
            return op in head and (value not in data or op.kind in VIEWS or simt.is_buffer(value))

        rest = {op for op in loop.body.ops if op not in head}
        used = [value for op in rest for value in used_values(op)]
        found = reachable(used, lambda x: loop.inputs(x) if is_repeated(x) else ())
        return rest | {value.op for value in found if value.op and is_repeated(value)}

    def _interleaved(self, stages: list[set[Op]]) -> list[Step]:
        """The dots start as soon as can be, then the copies, and all other work runs under them."""
        loop, placed = self._loop, dict[Step, None]()
        earlier = defaultdict[Step, list[Op]](list)
        for channel in self._channels:
            for stage, members in enumerate(stages):
                for before, op in itertools.pairwise(x for x in channel if x in members):
                    earlier[Step(stage, op)].append(before)

        def place(stage: int, wanted: Iterable[Op | None]) -> None:
            def pending(some: Iterable[Op | None]) -> list[Op]:
                return [op for op in some if op and op in stages[stage] and Step(stage, op) not in placed]

            def needs(op: Op) -> list[Op]:
                return pending([*(value.op for value in used_values(op)), *earlier[Step(stage, op)]])

            found = sorted(reachable(pending(wanted), needs), key=loop.positions.__getitem__)
            placed.update(dict.fromkeys(Step(stage, op) for op in found))

        dots = {*self._first, *self._late}
        factors = [op for x in self._channels if all(must_run(op) or op in dots for op in x) for op in x]
        # With the waits together, one barrier serves them all.
        for stage in (TAIL, HEAD):
            place(stage, (op for op in factors if must_run(op) and not _fills(op)))
        # Then no work lies between the dots, and a narrowed factor leaves its wide form's registers free.
        operands = (x for dot in self._late for x in dot.operands if x in self._after_dots)
        place(TAIL, (x.op for x in operands if x.op not in self._late))
        place(HEAD, self._first)
        place(TAIL, self._late)
        place(HEAD, factors)
        place(TAIL, factors)
        place(HEAD, loop.body.ops)
        place(TAIL, loop.body.ops)
        return list(placed)
