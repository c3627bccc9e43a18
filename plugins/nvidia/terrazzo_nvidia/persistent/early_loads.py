"""In a loop around a pipelined one, the next tile's first loads start before this tile's epilogue.

for tile in ...:
    if not early: start the first loads of `tile`        # the prologue, where the pipeliner put it
    for k in ...: ...
    early = there is a next tile, and the epilogue writes nothing that its first loads read
    if early: start those loads
    the epilogue, with its stores
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.aliasing import Origins
from terrazzo.codegen.simt.editor import copy_region
from terrazzo.codegen.simt.passes.pipelining.loops import Lookahead, Loop, is_fence
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import all_blocks, used_values
from terrazzo.ir.types import i1
from terrazzo.passes.dce import sweep_dead_code

from terrazzo_nvidia.persistent.overlap_tests import block_of, emit_apart, writes_in
from terrazzo_nvidia.tma import ops as tma

#: The attributes of a function whose rings outlive their loops, and of one that has no room for that.
KEEPS_RINGS, NO_ROOM = "keeps_rings", "no_early_loads"


class _Parts(NamedTuple):
    """The body of an outer loop, as the first pipelined loop in it divides it."""

    rings: list[Op]
    #: The ops that open the rings and start to fill them.
    prologue: list[Op]
    #: All up to the closing of the rings, and the rest.
    head: list[Op]
    epilogue: list[Op]


def start_loads_early(program: Program) -> None:
    """The blocks of a cluster are left alone, since they may fill each other's rings."""
    body = program.function.body
    if program.cluster_size > 1 or NO_ROOM in program.function.attrs:
        return
    origins = Origins(program.function)
    loops = [(block, op) for block in all_blocks(body) for op in block.ops if op.kind is ops.for_]
    for block, op in loops:
        if parts := _parts(op.regions[0]):
            loop = Loop(program, origins, block, op)
            if _may_overtake(loop, parts) and _rotate(loop, parts, origins):
                program.set_attrs(**{KEEPS_RINGS: True})
                program.mark_applied("persistent")
    sweep_dead_code(body)


def _parts(body: Block) -> _Parts | None:
    owned = [op for op in body.ops if op.kind is simt.ring]
    used = {op: {simt.owner(x) for x in used_values(op) if simt.is_buffer(x)} for op in body.ops if owned}
    inner = next((op for op in used if op.regions and not used[op].isdisjoint(owned)), None)
    if inner is None:
        return None
    rings = [ring for ring in owned if ring in used[inner]]
    users = [op for op in body.ops if op.kind is simt.commit or not used[op].isdisjoint(rings)]
    end = 1 + max(body.ops.index(op) for op in users if op.kind is not simt.commit)
    return _Parts(rings, users[: users.index(inner)], body.ops[:end], body.ops[end:])


def _loads(starts: Iterable[Op]) -> Iterator[Op]:
    """The loads whose work those ops start. They are in no block."""
    for op in starts:
        if op.kind is simt.copy:
            pointers, slot, mask = op.operands
            yield Op(ops.load, (pointers, Value(slot.type.tile), mask), ops.load.complete({}))
        elif op.kind is tma.start_loads:
            for slot, *operands in tma.boxes_in(op.operands[2:]):
                yield Op(tma.load, tuple(operands), {"tile": slot.type.tile})


def _inputs(prologue: Sequence[Op]) -> list[Value]:
    return [value for op in prologue for value in op.operands if not simt.is_buffer(value)]


def _may_overtake(loop: Loop, parts: _Parts) -> bool:
    """Whether only the epilogue's writes stand in the way of the next prologue.

    A `tma.order` does not: any that it passes is for a write of that epilogue, or has run in an earlier trip.
    """
    if any(map(is_fence, loop.body.walk())) or writes_in(parts.head, loop.program):
        return False
    return all(map(_only_computes, block_of(loop.sources(_inputs(parts.prologue))[0]).walk()))


def _only_computes(op: Op) -> bool:
    """A tensor map has one place in memory, which cannot hold those of two tiles."""
    has_effects = op.kind.reads or op.kind.writes or op.kind in (*simt.PRODUCTS, tma.tensor_map, *ops.LOOPS)
    return not has_effects and not any(map(simt.is_buffer, (*op.operands, *op.results)))


def _rotate(loop: Loop, parts: _Parts, origins: Origins) -> bool:
    """Declines if no test can tell the epilogue's writes from the next tile's loads."""
    ahead = Lookahead(loop, parts.prologue, 1)
    e, _ = ahead.inside, list(ahead.first_trips())
    trip, inputs = ahead.later_trip(), _inputs(parts.prologue)
    trip.next_state()
    count = len(e.ops)  # what follows is needed only in the branch
    copies = dict(zip(inputs, trip.values(inputs), strict=True))
    e.ops, starts = e.ops[:count], [*e.ops[count:], *copy_region(block_of(parts.prologue), copies).ops]
    if (apart := emit_apart(e, origins, list(_loads(starts)), [*starts, *parts.epilogue])) is None:
        return False

    never, early = ahead.before.const(False, i1), e.scalar(ops.and_, trip.live, apart)
    was_early = loop.argument(never)
    late_start = Op(ops.if_, (was_early,), {}, (Block(), block_of(parts.prologue)), e.span)
    early_start = Op(ops.if_, (early,), {}, (block_of(starts), Block()), e.span)
    head = (late_start if op is parts.prologue[-1] else op for op in parts.head)
    moved = {*parts.rings, *parts.prologue}
    e.ops = [*(op for op in head if op not in moved), *e.ops, early_start, *parts.epilogue]
    ahead.before.ops += parts.rings
    loop.carry(never, was_early, early)
    ahead.finish(trip)
    return True
