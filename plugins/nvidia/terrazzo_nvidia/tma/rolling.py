"""The first loads of a pipeline as a loop, so that their fallbacks are not written once for each stage."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor, copy_of
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Type, Value, is_pure, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.ir.types import i32
from terrazzo.passes.dce import sweep_dead_code

from terrazzo_nvidia.tma import ops as tma


def roll_starts(program: Program) -> None:
    """A run of `start_loads` becomes a loop if it repeats itself ring by ring, and has a fallback."""
    body = program.function.body
    if not any(op.kind is tma.fallback for op in body.walk()):
        return
    for block in list(all_blocks(body)):
        runs = itertools.groupby(block.ops, lambda op: op.kind is tma.start_loads or _is_inert(op))
        block.ops = [op for _, run in runs for op in _rolled(program, [*run])]
    sweep_dead_code(body)


def _is_inert(op: Op) -> bool:
    return op.kind is simt.slot or (is_pure(op) and not any(map(simt.is_buffer, (*op.operands, *op.results))))


def _rolled(program: Program, run: list[Op]) -> list[Op]:
    starts = [op for op in run if op.kind is tma.start_loads]
    if not any(value.defined_by(tma.fallback) for op in starts for value in op.operands):
        return run
    if any(tma.is_by_rows(box[1:]) for op in starts for box in tma.boxes_in(op.operands[2:])):
        return run  # only scalars are chosen by the trip
    rings = [(simt.owner(op.operands[0]), op.notes) for op in starts]
    period = len({ring for ring, _ in rings})
    trips = len(starts) // period
    if trips < 2 or rings != rings[:period] * trips:
        return run
    region = Block([Type(i32)])
    around, inside = Editor(program, starts[0].span), Editor(program, starts[0].span)
    merger = _Merger(inside, region.args[0])
    for first in range(period):
        inside.ops.append(merger.op(starts[first::period]))
    region.ops, bounds = inside.ops, tuple(map(around.const, (0, trips, 1)))
    loop = Op(ops.for_, bounds, {"hints": ()}, (region,), around.span, (), {"rolled": True})
    return [*(op for op in run if op not in starts), *around.ops, loop]


class _Merger:
    """Makes one op that is each of several in turn. They are copies of an op, and differ in what they use."""

    def __init__(self, e: Editor, trip: Value) -> None:
        self._e, self._trip = e, trip
        self._merged: dict[tuple[Value, ...], Value] = {}

    def op(self, versions: Sequence[Op]) -> Op:
        regions = list(map(self._region, zip(*(x.regions for x in versions), strict=True)))
        new = copy_of(versions[0], self._values(x.operands for x in versions), regions)
        self._define((x.results for x in versions), new.results)
        return new

    def _region(self, versions: Sequence[Block]) -> Block:
        new = Block(arg.type for arg in versions[0].args)
        self._define((x.args for x in versions), new.args)
        new.ops = list(map(self.op, zip(*(x.ops for x in versions), strict=True)))
        new.results = self._values(x.results for x in versions)
        return new

    def _define(self, lists: Iterable[Sequence[Value]], values: Sequence[Value]) -> None:
        self._merged.update(zip(zip(*lists, strict=True), values, strict=True))

    def _values(self, lists: Iterable[Sequence[Value]]) -> list[Value]:
        return list(map(self._value, zip(*lists, strict=True)))

    def _value(self, versions: tuple[Value, ...]) -> Value:
        e, chosen = self._e, versions[0]
        if versions in self._merged or len(set(versions)) == 1:
            return self._merged.get(versions, chosen)
        if chosen.op and chosen.op.kind in (simt.slot, tma.fallback):
            e.ops.append(self.op([x.op for x in versions if x.op]))
            return self._merged[versions]
        for number, value in enumerate(versions[1:], 1):
            chosen = e.scalar(ops.select, e.scalar(ops.eq, self._trip, number), value, chosen)
        return self._merged.setdefault(versions, chosen)
