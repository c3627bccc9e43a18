"""Proxy fences, wherever `wgmma` or TMA might touch shared memory that threads have touched.

Those two work through the *async proxy*, and threads through the generic one. A barrier does not order
accesses to the same bytes through different proxies: only `fence.proxy.async` does.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.context import Context, Emitter
from terrazzo.codegen.simt.passes.allocation import shared_bytes
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, BufferEffect, Op, OpKind, Trait, define, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.ir.ops.rules import no_results

from terrazzo_nvidia.assembly import writer_of


@dataclass(frozen=True)
class AsyncEffect(BufferEffect):
    """The effect of an op whose threads leave the contents of its buffers alone."""

    #: What the op lets the async proxy start to do to them: "read", "write" or "".
    proxy: str = ""


@define(no_results, Trait.WRITES, name="nvidia.proxy_fence")
def fence() -> None:
    """Order this thread's accesses to shared memory so far before those that the async proxy starts later."""


def _proxy_access(op: Op) -> str:
    return op.kind.buffers.proxy if isinstance(op.kind.buffers, AsyncEffect) else ""


def _thread_access(op: Op) -> str:
    """A `cp.async` counts at its `wait`, where the data has arrived."""
    effect = op.kind.buffers
    if effect is None:
        return "read"
    return "" if isinstance(effect, AsyncEffect) or op.kind is simt.copy else effect.starts or effect.ends


class _Access(NamedTuple):
    owner: Op
    start: int
    end: int
    writes: bool
    #: When it happens: for threads, when its outermost loop begins, and for the async proxy, at its op.
    time: int


def _conflict(old: _Access, new: _Access) -> bool:
    """The async proxy never reads what an earlier owner of the bytes left: its own has overwritten that."""
    is_ordered = new.writes or (old.writes and old.owner is new.owner)
    return is_ordered and old.start < new.end and new.start < old.end and old.time < new.time


def insert_proxy_fences(program: Program) -> None:
    """Each fence goes right after the threads' access, before the barrier that makes it known to all."""
    body = program.function.body
    if not any(map(_proxy_access, body.walk())):
        return
    by_threads: dict[Op, list[_Access]] = {}
    by_proxy: list[_Access] = []
    clock = itertools.count()

    def accesses(op: Op, writes: bool, time: int) -> list[_Access]:
        own = [op] if "offset" in op.notes else []
        starts = [(x, x.notes["offset"]) for x in own + simt.owners(op)]
        return [
            _Access(x, start, start + shared_bytes(x, program), writes or x is op, time)
            for x, start in starts
        ]

    def visit(block: Block, loop_time: int | None) -> None:
        for op in block.ops:
            now = next(clock)
            since = now if loop_time is None else loop_time
            if access := _proxy_access(op):
                by_proxy.extend(accesses(op, access == "write", now))
            elif access := _thread_access(op):
                by_threads[op] = accesses(op, access == "write", since)
            for region in op.regions:
                visit(region, since if op.kind in ops.LOOPS else loop_time)

    visit(body, None)
    fenced = {
        op
        for op, touched in by_threads.items()
        for old, new in itertools.product(touched, by_proxy)
        if _conflict(old, new)
    }
    for block in all_blocks(body):
        block.ops = _with_fences(block.ops, fenced)


def _with_fences(original: list[Op], fenced: set[Op]) -> list[Op]:
    """One fence serves all the accesses since the last barrier."""
    result: list[Op] = []
    covered = False
    for op in reversed(original):
        if op in fenced and not covered:
            result.append(Op(fence, (), {}, (), op.span))
            covered = True
        has_barrier = op.kind is ops.barrier or ("offset" in op.notes and op.kind is not simt.share)
        covered = covered and not (has_barrier or op.regions or _proxy_access(op))
        result.append(op)
    return result[::-1]


def _fence(context: Context, op: Op) -> None:
    """In a cluster, threads and TMA touch other blocks' shared memory too."""
    space = "cluster" if context.program.cluster_size > 1 else "cta"
    writer_of(context).perform(f"fence.proxy.async.shared::{space};")


EMITTERS: dict[OpKind, Emitter] = {fence: _fence}
