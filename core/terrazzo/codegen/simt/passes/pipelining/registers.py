"""Prefetching into registers: each trip loads what the next one uses, and the loop carries it there."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor, copy_of
from terrazzo.codegen.simt.passes.pipelining.loops import Lookahead, Loop, Trip
from terrazzo.codegen.simt.passes.pipelining.refetching import refetch, refetch_sites
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Placement, Value, constant_of, ops

#: The share of a thread's registers that the loop's carried values may fill. The rest is for its work.
_CARRIED_SHARE = 0.8


def prefetch(loop: Loop, loads: Sequence[Op]) -> list[Op]:
    """Run `loads` one trip ahead. Returns the loads that give them their addresses, which may follow."""
    loads = _affordable(loop, loads)
    if not loads:
        return []
    loads = list(tiles := _add_refetches(loop, loads))
    shared = _share_first(loop, tiles.values())
    ahead = Lookahead(loop, loads, 1)
    (firsts,) = ([trip.load(load) for load in loads] for trip in ahead.first_trips())

    # Once a tile has been used, its registers are free for the next.
    refills: dict[int, list[Op]] = defaultdict(list)
    for load, tile in tiles.items():
        users = [loop.positions.get(user, 0) for user, _ in loop.consumers(tile)]
        refills[max([shared[tile], *users])].append(load)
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


def _add_refetches(loop: Loop, loads: Sequence[Op]) -> dict[Op, Value]:
    """The loads to run ahead, each with the tile that the body uses: its own, or that of a `refetch`."""
    tiles, body = {load: load.result for load in loads}, list(loop.body.ops)
    for site, due in reversed(refetch_sites(loop, loads).items()):
        early = [copy_of(load, load.operands) for load in due]
        prefetched, packed = [load.result for load in early], _packed(loop.program, due)
        branch = refetch(loop, site, functools.partial(_load_now, due), prefetched, packed)
        for load, new in zip(due, early, strict=True):
            body[loop.positions[load]], tiles[new] = new, tiles.pop(load)
        for load, result in zip(due, branch.results, strict=True):
            load.result.type = result.type
        body.insert(site, branch.replaced(results=tuple(load.result for load in due)))
    loop.body.ops = body
    loop.refresh()
    return tiles


def _load_now(loads: Sequence[Op], _: Editor, trip: Trip) -> list[Value]:
    return [trip.load(load) for load in loads]


def _packed(program: Program, loads: Sequence[Op]) -> list[Placement | None]:
    return [program.layout(load.result).placement(load.notes["vector"]) for load in loads]


def _reload(e: Editor, trip: Trip, loads: Sequence[Op]) -> Sequence[Value]:
    """The next trip's tiles. If no load has a mask, one branch round them all is cheaper than masks."""
    if not all(constant_of(load.operands[-1]) for load in loads):
        return [trip.load(load) for load in loads]
    taken, skipped = Block(), Block()
    taken.ops = [trip.unplaced(load) for load in loads]
    taken.results, skipped.results = ([load.result for load in each] for each in (taken.ops, loads))
    e.ops.append(branch := Op(ops.if_, (trip.live,), {}, (taken, skipped), e.span, _packed(e.program, loads)))
    return branch.results


def _share_first(loop: Loop, tiles: Collection[Value]) -> dict[Value, int]:
    """Tiles that go straight to shared memory go there together, so that one pair of barriers serves all.

    That is at the start of the trip, or after their refetch. Returns the position at which each has gone.
    """
    following: dict[Op | None, dict[Op, None]] = defaultdict(dict)
    for tile in tiles:
        for user, path in loop.consumers(tile):
            if user.kind is simt.share:
                following[tile.defined_by(ops.if_)].update(dict.fromkeys([*path, user]))
    moved = {op for some in following.values() for op in some}
    rest = (op for op in loop.body.ops if op not in moved)
    loop.body.ops = [*following[None], *(each for op in rest for each in (op, *following.get(op, ())))]
    loop.refresh()
    return {
        x: max(map(loop.positions.__getitem__, following[x.defined_by(ops.if_)]), default=0) for x in tiles
    }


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
