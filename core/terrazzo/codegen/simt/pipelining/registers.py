"""Prefetching into registers: each trip loads what the next one uses, and the loop carries it there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from terrazzo.codegen.simt.pipelining.loops import Lookahead, Loop
from terrazzo.ir import Op, Value

#: The share of a thread's registers that the loop's carried values may fill. The rest is for its work.
_CARRIED_SHARE = 0.8


def prefetch(loop: Loop, loads: Sequence[Op]) -> list[Op]:
    """Returns the loads that now give these their addresses."""
    loads = _affordable(loop, loads)
    if not loads:
        return []
    ahead = Lookahead(loop, loads, 1)
    (firsts,) = ([trip.load(load) for load in loads] for trip in ahead.first_trips())

    # Once a tile has been used, its registers are free for the next.
    refills: dict[int, list[Op]] = defaultdict(list)
    for load in loads:
        users = [loop.positions.get(user, 0) for user, _ in loop.consumers(load.result)]
        refills[max([loop.positions[load], *users])].append(load)
    trip, following = ahead.later_trip(), {}
    for position, op in enumerate(loop.body.ops):
        if op not in loads:
            ahead.inside.ops.append(op)
        following |= {load: trip.load(load) for load in refills[position]}
    for load, first in zip(loads, firsts, strict=True):
        load.result.op = None
        loop.carry(first, load.result, following[load])
    ahead.finish(trip)
    return trip.lookups


def _affordable(loop: Loop, loads: Sequence[Op]) -> list[Op]:
    """As many as fit. A load that waits is better than one that spills."""
    program = loop.program

    def words(value: Value, together: int) -> int:
        return len(program.layouts[value].offsets) // together * -(-value.dtype.bytes * together // 4)

    room = program.hardware.registers * _CARRIED_SHARE - sum(words(x, 1) for x in loop.body.args)
    chosen = []
    for load in loads:
        if (needed := words(load.result, 1 << len(program.vectors[load]))) <= max(room, 2):
            chosen.append(load)
            room -= needed
    return chosen
