"""The queues through which a producer warp hands tiles to the consumers: their ops, and their PTX."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.hardware import WarpRole
from terrazzo.ir import Machine, Op, OpKind, Trait, Value, define, ops
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import i32

from terrazzo_nvidia.assembly import writer_of
from terrazzo_nvidia.proxy_fences import AsyncEffect
from terrazzo_nvidia.tma import mbarrier
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.emitter import Load, issue_loads


@define(simt.first_type, Trait.READS, name="nvidia.queue", buffers=AsyncEffect())
def queue(ring: Array, full: Array, empty: Array) -> Any:
    """A ring with its two rings of mbarriers. Producer and consumers each keep their own place in it."""
    return deque[Array]()


@define(no_results, Trait.READS | Trait.WRITES, name="nvidia.send", buffers=AsyncEffect())
def send(queue: Any, *operands: Array, op: Op, machine: Machine) -> None:
    """Wait for the next slot to be empty, and start a `tma.load` into it."""
    queue.append(tma.load.meaning(*operands, tile=simt.slot_type(op), machine=machine))


@define(no_results, Trait.WRITES, name="nvidia.drain", buffers=AsyncEffect())
def drain(queue: Any) -> None:
    """Wait until all that was sent has arrived, and so no longer needs its map."""


@define(simt.slot_type, Trait.READS | Trait.WRITES, name="nvidia.receive", buffers=AsyncEffect())
def receive(queue: Any) -> Array:
    """The next slot, once it is full."""
    return queue.popleft()


@define(no_results, Trait.WRITES, name="nvidia.release", buffers=AsyncEffect(proxy="write"))
def release(queue: Any, *, keep: int) -> None:
    """Give the oldest slot back, if more than `keep` are held. TMA may then refill it."""


@define(no_results, Trait.WRITES, name="nvidia.fork", regions=1)
def fork(*, role: WarpRole, op: Op, machine: Machine) -> None:
    """The warps of `role` run the region and end, and the others go on. The interpreter runs it first."""
    machine.run(op.regions[0], ())


@define(no_results, Trait.WRITES, name="nvidia.hold", buffers=AsyncEffect())
def hold(*rings: Array) -> None:
    """Keep `rings` alive up to here, so that the allocator gives their memory to nothing else."""


def _queue(context: Context, op: Op) -> Sequence[Tile]:
    """Each side counts the slot and the phase that it is at, and what it has yet to release."""
    for name in ("slot", "phase", "oldest", "held"):
        writer_of(context).queue_state[op.result, name] = context.w.variable(i32, initial=context.w.zero())
    return [{}]


def _turn(context: Context, queue: Value, name: str) -> tuple[Reg, Reg]:
    """Move a variable on to the next slot. Returns the slot that it was at, and whether that was the last."""
    w = writer_of(context)
    variable = w.queue_state[queue, name]
    slot = variable.get()
    wraps = w.op(ops.eq, slot, queue.shape[0] - 1)
    variable.set(w.op(ops.select, wraps, w.zero(), w.op(ops.add, slot, 1)))
    return slot, wraps


def _next_slot(context: Context, queue: Value) -> tuple[Reg, Reg]:
    w, (slot, wraps) = writer_of(context), _turn(context, queue, "slot")
    variable = w.queue_state[queue, "phase"]
    phase = variable.get()
    variable.set(w.op(ops.xor, phase, w.cast(wraps, i32)))
    return slot, phase


def _mbarrier(context: Context, queue: Value, which: str, slot: Reg) -> str:
    assert queue.op is not None
    ring = Buffer.of(context, queue.op.operands[queue.op.kind.operand_names.index(which)])
    return ring._replace(moved=context.w.op(ops.mul, slot, mbarrier.MBARRIER_BYTES)).address()


def _send(context: Context, op: Op) -> None:
    """A new mbarrier counts as having ended the phase before its first."""
    w, (queue, *operands) = writer_of(context), op.operands
    tile, (slot, phase) = simt.slot_type(op), _next_slot(context, queue)
    mbarrier.await_phase(w, _mbarrier(context, queue, "empty", slot), w.op(ops.xor, phase, 1))
    buffer = Buffer.of(context, queue)._replace(moved=w.op(ops.mul, slot, tile.bytes))
    issue_loads(context, [Load(buffer, tile, operands)], _mbarrier(context, queue, "full", slot))


def _drain(context: Context, op: Op) -> None:
    w, (queue,) = writer_of(context), op.operands
    following, phase = (w.queue_state[queue, name].get() for name in ("slot", "phase"))
    for slot in range(queue.shape[0]):
        last = w.op(ops.select, w.op(ops.lt, slot, following), phase, w.op(ops.xor, phase, 1))
        mbarrier.await_phase(w, _mbarrier(context, queue, "full", constant(slot, i32)), last)


def _receive(context: Context, op: Op) -> Sequence[Tile]:
    w, (queue,) = writer_of(context), op.operands
    held, (slot, phase) = w.queue_state[queue, "held"], _next_slot(context, queue)
    mbarrier.await_phase(w, _mbarrier(context, queue, "full", slot), phase)
    held.set(w.op(ops.add, held.get(), 1))
    return [{0: w.op(ops.mul, slot, op.result.type.bytes)}]


def _release(context: Context, op: Op) -> None:
    w, (queue,) = writer_of(context), op.operands
    held = w.queue_state[queue, "held"]
    with w.when(w.op(ops.lt, op.attrs["keep"], held.get())):
        mbarrier.arrive_as_warp(w, _mbarrier(context, queue, "empty", _turn(context, queue, "oldest")[0]))
    held.set(constant(op.attrs["keep"], i32))


def _fork(context: Context, op: Op) -> None:
    w, first = writer_of(context), context.hardware.num_warps
    w.barrier()
    with w.when(w.op(ops.lt, first - 1, w.warp_number())):
        w.take_role(op.attrs["role"])
        with w.when(w.in_leading_warp()):
            context.run(op.regions[0], ())
        w.end_thread()
    w.take_role(None)


EMITTERS: dict[OpKind, Emitter] = {
    queue: _queue,
    send: _send,
    drain: _drain,
    receive: _receive,
    release: _release,
    fork: _fork,
    hold: lambda context, op: None,
}
