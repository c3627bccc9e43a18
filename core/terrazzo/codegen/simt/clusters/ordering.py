"""Where the blocks of a cluster must meet, for the program's accesses to take effect in its own order.

Any two arguments may overlap, so a barrier goes between any two accesses of which one writes. Only those that
the first block makes alone need none between them: its own barriers order those.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from terrazzo.codegen.simt.clusters.plan import Plan, is_once
from terrazzo.ir import Block, Op, ops
from terrazzo.passes import ACCESSES


class _Access(NamedTuple):
    #: A volatile load counts too, since it may be waiting for another program.
    writes: bool
    by_first_block: bool


def meetings(body: Block, plan: Plan) -> set[Op]:
    """The ops that need a cluster barrier before them."""
    found: set[Op] = set()

    def accesses(among: Iterable[Op]) -> set[_Access]:
        made = (op for op in among if op.kind in ACCESSES)
        return {_Access(is_once(op), is_once(op) and plan.own_axis(op) is None) for op in made}

    def meet(op: Op, pending: set[_Access], following: set[_Access]) -> set[_Access]:
        if any(itertools.starmap(_conflict, itertools.product(pending, following))):
            found.add(op)
            return following
        return pending | following

    def visit(block: Block, pending: set[_Access]) -> set[_Access]:
        for op in block.ops:
            if op.kind is ops.barrier:
                pending = set()
            elif op.kind is ops.if_:
                pending = set().union(*(visit(region, pending) for region in op.regions))
            elif op.kind in ops.LOOPS:
                # All of the loop's accesses count as pending at its start, which covers the last trip's.
                pending = meet(op, pending, accesses(x for region in op.regions for x in region.walk()))
                for region in op.regions:
                    visit(region, pending)
            else:
                pending = meet(op, pending, accesses([op]))
        return pending

    visit(body, set())
    return found


def _conflict(earlier: _Access, later: _Access) -> bool:
    return (earlier.writes or later.writes) and not (earlier.by_first_block and later.by_first_block)
