"""Ping-pong: two warpgroups take turns to start their products, so that one's run under the other's softmax.

Each warpgroup waits at a named barrier of its own, at which the other arrives once it has had its turn. Both
run the same loops, so the turns alternate throughout the kernel, and the first is given only once.
"""

from __future__ import annotations

import itertools

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.context import Context, Emitter
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, OpKind, Trait, define, ops
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import i32

from terrazzo_nvidia.assembly import writer_of
from terrazzo_nvidia.producer_queues import fork
from terrazzo_nvidia.wgmma.plan import WARPGROUP_WARPS
from terrazzo_nvidia.wgmma.waits import mma_async, wait_group

#: The first warpgroup's barrier. Those below it are the block's, the consumers' and the producer's.
_FIRST_BARRIER = 3


@define(no_results, Trait.WRITES, name="nvidia.first_turn")
def first_turn() -> None:
    """The second warpgroup gives the first its turn."""


@define(no_results, Trait.WRITES, name="nvidia.await_turn")
def await_turn() -> None:
    """Wait until the other warpgroup has passed the turn."""


@define(no_results, Trait.WRITES, name="nvidia.pass_turn")
def pass_turn() -> None:
    """Let the other warpgroup go on, and do not wait for it."""


def take_turns(program: Program) -> None:
    """In each skewed loop that has no barrier, a turn spans the products that start before the first wait."""
    body = program.function.body
    trips = [op.regions[0] for op in body.walk() if "skewed" in op.notes and _runs_apart(op.regions[0])]
    if not trips or not program.roles or program.hardware.num_warps != 2 * WARPGROUP_WARPS:
        return
    for trip in trips:
        first = next(k for k, op in enumerate(trip.ops) if op.kind is mma_async)
        before_wait = itertools.takewhile(lambda op: op.kind is not wait_group, trip.ops[first:])
        last = max(k for k, op in enumerate(before_wait, first) if op.kind is mma_async)
        trip.ops.insert(last + 1, Op(pass_turn, (), {}, (), trip.ops[last].span))
        trip.ops.insert(first, Op(await_turn, (), {}, (), trip.ops[first].span))
    position = next(k for k, op in enumerate(body.ops) if op.kind is fork)
    body.ops.insert(position + 1, Op(first_turn, (), {}))
    program.mark_applied("pingpong")


def _runs_apart(trip: Block) -> bool:
    """At a barrier, the warpgroup that has the turn would wait for the one that lacks it.

    An op that has shared memory of its own, and so an `offset`, may have a barrier within it.
    """
    return not any(op.kind is ops.barrier or "offset" in op.notes for op in trip.walk())


def _warpgroup(context: Context) -> Reg:
    w = writer_of(context)
    return w.instruction("lshr", w.warp_number(), constant(WARPGROUP_WARPS.bit_length() - 1, i32))


def _at_barrier(context: Context, action: str, name: Reg) -> None:
    threads = constant(context.hardware.threads, i32)
    context.w.call_void(f"llvm.nvvm.barrier.cta.{action}.aligned.count", name, threads)


def _await_turn(context: Context, op: Op) -> None:
    _at_barrier(context, "sync", context.w.op(ops.add, _warpgroup(context), _FIRST_BARRIER))


def _pass_turn(context: Context, op: Op) -> None:
    _at_barrier(context, "arrive", context.w.op(ops.sub, _FIRST_BARRIER + 1, _warpgroup(context)))


def _first_turn(context: Context, op: Op) -> None:
    with context.w.when(context.w.op(ops.eq, _warpgroup(context), 1)):
        _pass_turn(context, op)


EMITTERS: dict[OpKind, Emitter] = {first_turn: _first_turn, await_turn: _await_turn, pass_turn: _pass_turn}
