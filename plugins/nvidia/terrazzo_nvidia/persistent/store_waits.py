"""A TMA store in a loop is not awaited until its buffer's memory is needed again, or the program ends."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.context import Emitter
from terrazzo.codegen.simt.passes.allocation import overlap, shared_bytes
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, OpKind, Trait, define, ops
from terrazzo.ir.nodes import all_blocks, all_ops
from terrazzo.ir.ops.rules import no_results

from terrazzo_nvidia.assembly import writer_of
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.ordering import Conflict, Timeline


@define(no_results, Trait.WRITES, name="nvidia.tma_store_wait")
def wait() -> None:
    """Wait until this thread's `deferred` stores have read their buffers."""


def defer_store_waits(program: Program) -> None:
    """Not for a slot of a ring, which is refilled, nor in a cluster, where other blocks may write here."""
    body = program.function.body
    inside = (op for loop in body.walk() if loop.kind in ops.LOOPS for op in loop.regions[-1].walk())
    stores = {op for op in inside if op.kind is tma.store and _buffer(op).kind is simt.share}
    if not stores or program.cluster_size > 1:
        return
    pairs = itertools.product(stores, body.walk())
    sites = Timeline(body).before(x for x in pairs if _takes_buffer(*x, program) or _rebuilds_map(*x))
    for block in all_blocks(body):
        block.ops = _with_waits(block, sites, stores)
    body.ops.append(Op(wait, (), {}))
    program.mark_applied("persistent")


def _buffer(store: Op) -> Op:
    return simt.owner(store.operands[1])


def _takes_buffer(store: Op, op: Op, program: Program) -> bool:
    """Whether `op` is allocated some of the bytes that `store` reads. Every write follows such an op."""
    if "offset" not in op.notes:
        return False
    buffer = _buffer(store)
    return overlap(
        op.notes["offset"], shared_bytes(op, program), buffer.notes["offset"], shared_bytes(buffer, program)
    )


def _rebuilds_map(store: Op, op: Op) -> bool:
    return op is store.operands[0].defined_by(tma.build_tensor_map)


def _with_waits(block: Block, sites: Mapping[Op, list[Conflict]], stores: Collection[Op]) -> list[Op]:
    """One thread makes the stores, so the others learn of their end from a barrier."""
    result, awaited = [], set[Op]()
    for op in block.ops:
        if not awaited.issuperset(store for store, _ in sites.get(op, ())):
            result += [Op(kind, (), {}, (), op.span) for kind in (wait, ops.barrier)]
            awaited = set(stores)
        awaited.difference_update(all_ops([op]))
        result.append(op.noted(deferred=True) if op in stores else op)
    return result


EMITTERS: dict[OpKind, Emitter] = {
    wait: lambda context, op: writer_of(context).perform("cp.async.bulk.wait_group.read 0;")
}
