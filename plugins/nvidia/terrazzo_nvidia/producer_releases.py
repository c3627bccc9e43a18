"""Where the consumers give each slot back to the producer, and how long the producer's memory is its own."""

from __future__ import annotations

from collections import defaultdict

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import all_blocks, used_values

from terrazzo_nvidia.producer_queues import fork, hold, mbarriers_of, peek, receive, release
from terrazzo_nvidia.tcgen05 import ops as tcgen05
from terrazzo_nvidia.wgmma.waits import wait_group

_WAITS = (wait_group, tcgen05.wait)
#: For each ring of `full` mbarriers, the queues that share it.
_Batches = dict[Value, tuple[Value, ...]]


def release_slots(program: Program) -> None:
    """Give each slot back to the producer where its last reader ends."""
    body = program.function.body
    if program.roles:
        batches = {mbarriers_of(op.operands[0]): op.operands for op in body.walk() if op.kind is receive}
        _release_in(body, None, batches)
        _hold_memory(body, batches)


def _hold_memory(body: Block, batches: _Batches) -> None:
    """The producer does not keep step with the consumers, so its shared memory is not free between uses.

    The tiles' rings are free after the last release, since by then all that it sends has arrived.
    """
    position = next(k for k, op in enumerate(body.ops) if op.kind is fork)
    (region,) = body.ops[position].regions
    own = [op for op in region.walk() if op.kind is simt.ring]
    for block in all_blocks(region):
        block.ops = [op for op in block.ops if op not in own]
    tiles = {simt.owner(queue) for batch in batches.values() for queue in batch}
    rest = [op.result for op in (*own, *body.ops[:position]) if op.kind is simt.ring and op not in tiles]
    body.ops = [*own, *body.ops, Op(hold, tuple(rest), {})]


def _release_in(block: Block, after: Op | None, batches: _Batches) -> list[Op]:
    """`after` is the op that follows the owner of `block`. Returns the releases that must follow it."""
    following, late = defaultdict[Op, list[Op]](list), []
    for op, successor in zip(block.ops, [*block.ops[1:], None], strict=False):
        for region in op.regions:
            following[successor or op] += _release_in(region, successor, batches)
    awaited_after = after.operands if after is not None and after.kind in _WAITS else ()
    for ticket, (queue, last) in _last_readers(block).items():
        batch = batches[mbarriers_of(queue)]
        rings = {simt.owner(each).result for each in batch}
        keep = int(ticket.op is None)  # a skewed loop carries the ticket, and has received the next slot
        if not rings.isdisjoint(awaited_after):
            # A product outlasts its trip, and frees its slot in the next, at the wait that names the ring.
            late.append(Op(release, batch, {"keep": keep}, (), last.span))
            position = max(k for k, op in enumerate(block.ops) if not rings.isdisjoint(op.operands))
            last = block.ops[position]
            keep += any(op.kind is receive and queue in op.operands for op in block.ops[:position])
        following[last].append(Op(release, batch, {"keep": keep}, (), last.span))
    block.ops = [each for op in block.ops for each in (op, *following[op])]
    return late


def _last_readers(block: Block) -> dict[Value, tuple[Value, Op]]:
    """For each ticket that ends in `block`, one of its queues and the last op to use its slot."""
    slots: dict[Value, Op] = {}
    found, passed_on = {}, set(block.results)
    for op in block.ops:
        if op.kind is peek:
            slots[op.result] = op
        elif op.kind is receive:
            found[op.result] = op.operands[0], op
        elif op.kind in ops.LOOPS:
            passed_on.update(op.operands)
        for value in used_values(op):
            if value in slots:
                queue, ticket = slots[value].operands
                found[ticket] = queue, op
                slots.update((view, slots[value]) for view in op.results if simt.is_buffer(view))
    return {ticket: use for ticket, use in found.items() if ticket not in passed_on}
