"""Prefetching into registers: each trip loads what the next one uses, and the loop carries it there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.passes.pipelining.loops import Lookahead, Loop, Trip
from terrazzo.ir import Block, Op, Value, constant_of, ops

#: The share of a thread's registers that the loop's carried values may fill. The rest is for its work.
_CARRIED_SHARE = 0.8


def prefetch(loop: Loop, loads: Sequence[Op]) -> list[Op]:
    """Run `loads` one trip ahead. Returns the loads that give them their addresses, which may follow."""
    loads = _affordable(loop, loads)
    if not loads:
        return []
    shared = _share_first(loop, loads)
    ahead = Lookahead(loop, loads, 1)
    (firsts,) = ([trip.load(load) for load in loads] for trip in ahead.first_trips())

    # Once a tile has been used, its registers are free for the next.
    refills: dict[int, list[Op]] = defaultdict(list)
    for load in loads:
        users = [loop.positions.get(user, 0) for user, _ in loop.consumers(load.result)]
        refills[max([shared - 1, 0, *users])].append(load)
    trip, following = ahead.later_trip(), dict[Op, Value]()
    for position, op in enumerate(loop.body.ops):
        if op not in loads:
            ahead.inside.ops.append(op)
        if due := refills[position]:
            following.update(zip(due, _reload(ahead.inside, trip, due), strict=True))
    for load, first in zip(loads, firsts, strict=True):
        load.result.op = None
        loop.carry(first, load.result, following[load], load.notes["vector"])
    ahead.finish(trip)
    return trip.lookups


def _reload(e: Editor, trip: Trip, loads: Sequence[Op]) -> Sequence[Value]:
    """The next trip's tiles. If no load has a mask, one branch round them all is cheaper than masks."""
    if not all(constant_of(load.operands[-1]) for load in loads):
        return [trip.load(load) for load in loads]
    taken, skipped = Block(), Block()
    taken.ops = [trip.unplaced(load) for load in loads]
    taken.results, skipped.results = ([load.result for load in each] for each in (taken.ops, loads))
    packed = [e.program.layout(load.result).placement(load.notes["vector"]) for load in loads]
    e.ops.append(branch := Op(ops.if_, (trip.live,), {}, (taken, skipped), e.span, packed))
    return branch.results


def _share_first(loop: Loop, loads: Sequence[Op]) -> int:
    """Tiles that go straight to shared memory go there together, so that one pair of barriers serves all.

    Returns how many ops now come first for that.
    """
    first = {
        op: None
        for load in loads
        for user, path in loop.consumers(load.result)
        if user.kind is simt.share
        for op in (*path, user)
    }
    loop.body.ops = [*first, *(op for op in loop.body.ops if op not in first)]
    loop.refresh()
    return len(first)


def _affordable(loop: Loop, loads: Sequence[Op]) -> list[Op]:
    """The loads whose tiles fit in the spare registers. A load that waits is better than one that spills."""
    program = loop.program

    def words(value: Value, together: int) -> int:
        return len(program.layout(value).offsets) // together * -(-value.dtype.bytes * together // 4)

    room = program.hardware.registers * _CARRIED_SHARE - sum(words(x, 1) for x in loop.body.args)
    passing = [op for op in loop.body.ops if loop.is_product(op) and op.result not in loop.body.results]
    room -= sum(words(op.result, 1) for op in passing)
    chosen = []
    for load in loads:
        if (needed := words(load.result, 1 << len(load.notes["vector"]))) <= max(room, 2):
            chosen.append(load)
            room -= needed
    return chosen
