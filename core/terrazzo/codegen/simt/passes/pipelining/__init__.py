"""Software pipelining: a loop's loads run some trips ahead of the work that uses them."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.simt.analysis.aliasing import Origins
from terrazzo.codegen.simt.hooks import AsyncCopy, DotPlan
from terrazzo.codegen.simt.passes.pipelining.loops import Loop
from terrazzo.codegen.simt.passes.pipelining.registers import prefetch
from terrazzo.codegen.simt.passes.pipelining.rings import feed_through_rings, find_feeds
from terrazzo.codegen.simt.passes.pipelining.thread_copy import ThreadCopy
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Op, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.passes.dce import sweep_dead_code

#: How many loads deep an indirect access is still run ahead, each a trip before the next.
_MOST_INDIRECTIONS = 3


def pipeline_loops(program: Program) -> None:
    """Pipeline the innermost loops: the loads that feed dots, or all if the loop has its own `num_stages`.

    The first `AsyncCopy` that accepts a load puts it in a ring of `num_stages - 1` slots, and more for
    readers that stay in flight. Other loads run one trip ahead, into registers.
    """
    body, stages = program.function.body, program.num_stages
    loops = [(block, op) for block in all_blocks(body) for op in block.ops if _stages_of(op, stages) > 1]
    if not loops:
        return
    origins, hardware = Origins(program.function), program.hardware
    copies = (hardware.thread_copy or ThreadCopy(), *hardware.bulk_copies)
    for block, op in loops:
        _pipeline_loop(Loop(program, origins, block, op), _stages_of(op, stages), copies)
    sweep_dead_code(body)


def _stages_of(op: Op, default: int) -> int:
    return dict(op.attrs["hints"]).get("num_stages", default) if op.kind is ops.for_ else 0


def _pipeline_loop(loop: Loop, stages: int, copies: Sequence[AsyncCopy]) -> None:
    feeding = loop.feeding_products()
    asked = "num_stages" in dict(loop.op.attrs["hints"])
    loads = loop.outermost([op for op in loop.body.ops if (asked or op in feeding) and loop.can_advance(op)])
    loop.guard(loads)
    feeds = find_feeds(loop, loads, feeding, copies)
    loads = [op for op in loads if op not in {feed.load for feed in feeds}]
    if feeds:
        plans = (reader.notes.get("plan") for feed in feeds for reader in feed.readers)
        spare = max((plan.trips_in_flight for plan in plans if isinstance(plan, DotPlan)), default=0)
        loads += feed_through_rings(loop, feeds, stages + max(feed.copy.extra_slots for feed in feeds), spare)
    for _ in range(_MOST_INDIRECTIONS):
        if loads := loop.outermost([op for op in loads if op.kind is ops.load and loop.can_advance(op)]):
            loads = prefetch(loop, loads)
