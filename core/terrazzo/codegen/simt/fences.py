"""Fences, wherever an engine might touch shared memory that threads have touched. See `engines`."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from terrazzo.codegen.simt import forms
from terrazzo.codegen.simt.allocation import shared_bytes
from terrazzo.ir import Block, Op, OpKind, Trait, define, ops
from terrazzo.ir.nodes import all_blocks

#: The ops by which an engine starts on their buffers, and whether it writes them.
ENGINES: dict[OpKind, bool] = {}
#: The other ops whose threads leave the contents of their buffers alone.
BYSTANDERS: set[OpKind] = {forms.ring, forms.slot, forms.copy, ops.reshape, ops.permute}


@define(lambda op: (), Trait.WRITES, name="simt.fence")
def fence() -> None:
    """Order this thread's accesses to shared memory so far before those that engines start later."""


class _Access(NamedTuple):
    start: int
    end: int
    writes: bool
    #: When it happens: by threads, when its outermost loop begins, and by an engine, at its op.
    time: int


def insert_fences(program: forms.Program) -> None:
    """Each goes right after the threads' access, and so before the barrier that makes it known to all."""
    body = program.function.body
    if not any(op.kind in ENGINES for op in body.walk()):
        return
    by_threads: dict[Op, list[_Access]] = {}
    by_engines: list[_Access] = []
    clock = itertools.count()

    def accesses(op: Op, writes: bool, time: int) -> list[_Access]:
        owners = [forms.owner(x) for x in op.operands if x in program.buffers]
        own = [op] if op in program.offsets else []
        starts = [(x, program.offsets[x]) for x in own + owners]
        return [
            _Access(start, start + shared_bytes(x, program), writes or x is op, time) for x, start in starts
        ]

    def visit(block: Block, loop_time: int | None) -> None:
        for op in block.ops:
            now = next(clock)
            since = now if loop_time is None else loop_time
            if op.kind in ENGINES:
                by_engines.extend(accesses(op, ENGINES[op.kind], now))
            elif op.kind not in BYSTANDERS:
                by_threads[op] = accesses(op, "write" in forms.ROLES.get(op.kind, ()), since)
            for region in op.regions:
                visit(region, since if op.kind in (ops.for_, ops.while_) else loop_time)

    visit(body, None)
    fenced = {
        op
        for op, touched in by_threads.items()
        for old, new in itertools.product(touched, by_engines)
        if (old.writes or new.writes) and old.start < new.end and new.start < old.end and old.time < new.time
    }
    for block in all_blocks(body):
        block.ops = _with_fences(block.ops, fenced, program)


def _with_fences(original: list[Op], fenced: set[Op], program: forms.Program) -> list[Op]:
    """One fence serves all the accesses since the last barrier."""
    result: list[Op] = []
    covered = False
    for op in reversed(original):
        if op in fenced and not covered:
            result.append(Op(fence, (), {}, (), op.span))
            covered = True
        has_barrier = op.kind is ops.barrier or (op in program.offsets and op.kind is not forms.share)
        covered = covered and not (has_barrier or op.regions or op.kind in ENGINES)
        result.append(op)
    return result[::-1]
