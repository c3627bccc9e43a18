"""What a pipelined loop does if it may write what it reads, which only a test before the loop can tell.

If that test fails, nothing is read ahead. Each trip then fetches its own tiles, in a branch that follows
the last write before their loads. So the rest of the body is compiled once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.passes.pipelining.loops import Loop, Trip
from terrazzo.ir import Block, Op, Placement, Value, ops
from terrazzo.ir.types import i1


def refetch_sites(loop: Loop, loads: Iterable[Op]) -> dict[int, list[Op]]:
    """The loads that need a refetch, by the first position in the body that they can be moved up to."""
    due = {load for load in loads if loop.apart is not None and "unwritten" not in load.notes}
    sites, start = defaultdict(list), 0
    for position, op in enumerate(loop.body.ops):
        if op in loop.effects:
            start = position + 1
        elif op in due:
            sites[start].append(op)
    return dict(sites)


def refetch(
    loop: Loop,
    site: int,
    fetch: Callable[[Editor, Trip], Sequence[Value] | None],
    prefetched: Sequence[Value] = (),
    placements: Sequence[Placement | None] = (),
) -> Op:
    """The branch for a site. It gives `prefetched` if the test has passed, and else what `fetch` returns.

    It works out its addresses for itself, so that the usual path has none of that work.
    """
    e, usual, overlapping = loop.editor(), Block(), Block()
    looked_up = {op.result: op.result for op in loop.body.ops[:site] if op.kind is ops.load}
    e.add(ops.barrier, ())
    fetched = fetch(e, Trip(loop, e, loop.body.args[0], e.const(True, i1), looked_up))
    e.add(ops.barrier, ())
    usual.results, overlapping.ops, overlapping.results = list(prefetched), e.ops, list(fetched or ())
    assert loop.apart is not None
    return Op(ops.if_, (loop.apart,), {}, (usual, overlapping), loop.op.span, placements)
