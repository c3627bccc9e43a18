"""Multicast: a box that all the blocks of a cluster load is read once, and TMA delivers it to each of them.

Every block still expects all the bytes at its own mbarrier, and they take turns to start the copies. A copy
now fills the others' slots too, so the blocks meet before each start. The last trip of a loop has such a
meeting too, after its wait, so no copy is in flight when a block goes on.
"""

from __future__ import annotations

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.clusters.exchanges import varying_by_block
from terrazzo.codegen.simt.clusters.ops import cluster_barrier
from terrazzo.codegen.simt.emitter.context import Context, Emitter
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, OpKind, Trait, Value, define, is_pure
from terrazzo.ir.nodes import all_blocks
from terrazzo.ir.ops.rules import no_results

from terrazzo_nvidia.assembly import writer_of
from terrazzo_nvidia.tma import ops as tma


@define(no_results, Trait.WRITES, name="nvidia.free_slots")
def free_slots() -> None:
    """Wait until all blocks have ended their reads of shared memory. It orders none of their writes."""


def multicast_loads(program: Program) -> None:
    """Only the loads of pipelined loops, since any other would pay two cluster barriers for one copy."""
    if program.cluster_size == 1:
        return
    body = program.function.body
    varying = varying_by_block(body)
    common = {
        op: boxes for op in body.walk() if op.kind is tma.start_loads and (boxes := _common(op, varying))
    }
    pipelined = {
        _mbarriers(op)
        for block in all_blocks(body)
        for op in block.ops
        if op in common and _mbarriers(op) not in block.ops
    }
    common = {op: boxes for op, boxes in common.items() if _mbarriers(op) in pipelined}
    for block in all_blocks(body) if common else ():
        block.ops = _with_meetings(block, common)
        program.mark_applied("multicast")


def _mbarriers(op: Op) -> Op:
    return simt.owner(op.operands[0])


def _common(start: Op, varying: set[Value | Op]) -> tuple[int, ...]:
    """The numbers of the boxes that are the same in all blocks."""
    if not varying.isdisjoint([start, *start.operands[:2]]):
        return ()
    boxes = enumerate(tma.boxes_in(start.operands[2:]))
    return tuple(k for k, box in boxes if varying.isdisjoint(box) and not tma.is_by_rows(box[1:]))


def _with_meetings(block: Block, common: dict[Op, tuple[int, ...]]) -> list[Op]:
    result: list[Op] = []
    has_met = False
    for op in block.ops:
        if op in common and not has_met:
            # Before the loop, the others must also see the new mbarriers.
            is_first = _mbarriers(op) in block.ops
            result.append(cluster_barrier(op.span) if is_first else Op(free_slots, (), {}, (), op.span))
        has_met = op in common or (has_met and (is_pure(op) or op.kind in (simt.slot, tma.start_loads)))
        result.append(op.noted(multicast=common[op]) if op in common else op)
    return result


def _free_slots(context: Context, op: Op) -> None:
    writer_of(context).meet_cluster(is_relaxed=True)


EMITTERS: dict[OpKind, Emitter] = {free_slots: _free_slots}
