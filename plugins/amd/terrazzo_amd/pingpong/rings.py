"""Turns for a loop whose factors come through rings. A trip's wait moves up into the trip before:

start the copies for trip i + 2; read the slot of trip i; wait for trip i + 1
turn: multiply
"""

from __future__ import annotations

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import copy_of
from terrazzo.ir import Op, Value, ops
from terrazzo.ir.nodes import all_ops, used_values
from terrazzo.passes.dce import must_run

from terrazzo_amd.pingpong.turns import is_matrix_product, staggered, touches_memory, turn


def with_one_turn(loop: Op) -> list[Op] | None:
    """What replaces the loop, if it starts with its only wait and barrier, and leaves a trip in flight."""
    (body,) = loop.regions
    effects = (op for op in body.walk() if must_run(op) or "offset" in op.notes)
    meeting = [op for op in effects if op.kind not in (simt.copy, simt.commit)]
    if [op.kind for op in meeting] != [simt.wait, ops.barrier] or not set(meeting) <= set(body.ops):
        return None
    wait, barrier = meeting
    made: set[Value] = set()
    moving, multiplying = list[Op](), list[Op]()
    for op in body.ops:
        if is_matrix_product(op) or not made.isdisjoint(used_values(op)):
            multiplying.append(op)
            made.update(op.results)
        elif op not in meeting:
            moving.append(op)
    early = [op for op in body.ops[: body.ops.index(barrier)] if op is not wait]
    if not wait.attrs["pending"] or any(map(touches_memory, all_ops(early + multiplying))):
        return None
    body.ops = [*moving, wait, *turn(multiplying)]
    return [copy_of(wait, wait.operands), *staggered(loop)]
