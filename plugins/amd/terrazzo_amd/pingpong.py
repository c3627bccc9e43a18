"""The schedule `pingpong`: of two waves on a SIMD, one multiplies while the other moves data.

The wave that multiplies has priority, by `s_setprio`, so that the other's arithmetic does not stall its
MFMAs. With eight waves and a ring of three slots or more, barriers also make the two take turns. The last
four waves run one barrier behind the first:

    wait for trip 0; barrier; the last four take another barrier
    for i in ...:
        start the copies for trip i + 2; read the slot of trip i; wait for trip i + 1
        barrier
        multiply
        barrier
    the first four take another barrier

So two barriers stand wherever the loop had one, and no wave touches memory between them. That keeps every
order between accesses, whichever half is behind.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import cast

from terrazzo.codegen.llvm import constant
from terrazzo.codegen.simt import Program
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import copy_of
from terrazzo.codegen.simt.emitter.context import Context, Emitter
from terrazzo.codegen.simt.mma import MatrixPlan
from terrazzo.ir import Op, OpKind, Trait, Value, define, ops
from terrazzo.ir.nodes import all_blocks, used_values
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import i16
from terrazzo.passes.dce import must_run

from terrazzo_amd.memory import MemoryInstructions

#: A compute unit has so many SIMDs, and deals a program's waves to them in turn.
_SIMDS = 4
_RING_WORK = (simt.copy, simt.commit)


@define(no_results, Trait.WRITES, name="amd.priority")
def priority(*, level: int) -> None:
    """`s_setprio`. No instruction is scheduled across it."""


@define(no_results, Trait.WRITES, name="amd.stagger")
def stagger(*, half: int) -> None:
    """A barrier for only the first half of the waves, or the second. The rest meet it at their next."""


def take_turns(program: Program) -> None:
    """Runs once the barriers are placed."""
    for block in all_blocks(program.function.body):
        for loop in [op for op in block.ops if _is_loop_of_products(op)]:
            body, position = loop.regions[0], block.ops.index(loop)
            if program.hardware.num_warps == 2 * _SIMDS and (phases := _phases(body.ops)):
                (wait, barrier), (moving, multiplying) = _meeting(body.ops), phases
                before = [copy_of(wait, wait.operands), copy_of(barrier, ()), _op(stagger, loop, half=1)]
                block.ops[position : position + 1] = [*before, loop, _op(stagger, loop, half=0)]
                body.ops = [*moving, wait, barrier, *_with_priority(multiplying), copy_of(barrier, ())]
            else:
                runs = itertools.groupby(body.ops, _is_matrix_product)
                body.ops = [op for is_run, run in runs for op in (_with_priority([*run]) if is_run else run)]
            program.mark_applied("pingpong")


def _op(kind: OpKind, near: Op, **attrs: int) -> Op:
    return Op(kind, (), attrs, (), near.span)


def _with_priority(some: Sequence[Op]) -> list[Op]:
    return [_op(priority, some[0], level=1), *some, _op(priority, some[-1], level=0)]


def _is_matrix_product(op: Op) -> bool:
    return isinstance(op.notes.get("plan"), MatrixPlan)


def _is_loop_of_products(op: Op) -> bool:
    return op.kind is ops.for_ and any(map(_is_matrix_product, op.regions[0].ops))


def _within(op: Op) -> Iterator[Op]:
    return itertools.chain([op], *(region.walk() for region in op.regions))


def _touches_memory(op: Op) -> bool:
    return any(x.kind.reads or x.kind.writes or "offset" in x.notes or simt.owners(x) for x in _within(op))


def _names_slot(op: Op) -> bool:
    return any(map(simt.is_buffer, op.results))


def _meeting(body: Sequence[Op]) -> list[Op]:
    """The ops that have effects beside filling rings, or that use shared memory for a while."""
    return [
        x
        for op in body
        for x in _within(op)
        if "offset" in x.notes or (must_run(x) and x.kind not in _RING_WORK)
    ]


def _phases(body: Sequence[Op]) -> tuple[list[Op], list[Op]] | None:
    """The ops that move data, and those that follow from the products, without the wait and the barrier.

    None unless the trip starts with those two, leaves a later trip in flight, and has no other.
    """
    meeting = _meeting(body)
    if [op.kind for op in meeting] != [simt.wait, ops.barrier] or not set(meeting) <= set(body):
        return None
    early = (x for op in body[: body.index(meeting[1])] for x in _within(op) if x is not meeting[0])
    if not meeting[0].attrs["pending"] or any(_touches_memory(x) and not _names_slot(x) for x in early):
        return None
    made: set[Value] = set()
    moving, multiplying = list[Op](), list[Op]()
    for op in body:
        if _is_matrix_product(op) or not made.isdisjoint(used_values(op)):
            multiplying.append(op)
            made.update(op.results)
        elif op not in meeting:
            moving.append(op)
    return None if any(map(_touches_memory, multiplying)) else (moving, multiplying)


def _priority(context: Context, op: Op) -> None:
    context.w.call_void("llvm.amdgcn.sched.barrier", context.w.zero())
    context.w.call_void("llvm.amdgcn.s.setprio", constant(op.attrs["level"], i16))
    context.w.call_void("llvm.amdgcn.sched.barrier", context.w.zero())


def _stagger(context: Context, op: Op) -> None:
    w = cast(MemoryInstructions, context.w)
    with w.when(w.op(ops.eq, w.op(ops.div, w.wave, context.hardware.threads // 2), op.attrs["half"])):
        w.barrier()


EMITTERS: dict[OpKind, Emitter] = {priority: _priority, stagger: _stagger}
