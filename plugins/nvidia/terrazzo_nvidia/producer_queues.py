"""The queues through which a producer warp hands tiles to the consumers: their ops, and their PTX."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from terrazzo.codegen.llvm import Reg, Variable, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.hardware import WarpRole
from terrazzo.ir import Machine, Op, OpKind, Shape, Trait, Type, Value, define, ops
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import i32

from terrazzo_nvidia.assembly import writer_of
from terrazzo_nvidia.proxy_fences import AsyncEffect
from terrazzo_nvidia.tma import mbarrier
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.emitter import Load, issue_loads


@dataclass
class _Sent:
    """A queue, to the interpreter."""

    shape: Shape
    tiles: list[Array] = field(default_factory=list)
    received: int = 0


@define(simt.first_type, Trait.READS, name="nvidia.queue", buffers=AsyncEffect())
def queue(ring: Array, full: Array, empty: Array) -> Any:
    """A ring with its two rings of mbarriers. Producer and consumers each keep their own place in it.

    Queues that share their mbarriers move together: a `send`, `receive` or `release` names them all.
    """
    return _Sent(ring.shape)


def _boxes(operands: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """For each box of a `send`, its queue and the operands of its `tma.load`."""
    return tma.boxes_in(operands, leading_axes=1)


@define(no_results, Trait.READS | Trait.WRITES, name="nvidia.send", buffers=AsyncEffect())
def send(*boxes: Any, op: Op, machine: Machine) -> None:
    """Wait for the next slot to be empty, and start a `tma.load` into that slot of each queue."""
    for (queue, *operands), (value, *_) in zip(_boxes(boxes), _boxes(op.operands), strict=True):
        queue.tiles.append(tma.load.meaning(*operands, tile=_tile_of(value), machine=machine))


@define(no_results, Trait.WRITES, name="nvidia.drain", buffers=AsyncEffect())
def drain(queue: Any) -> None:
    """Wait until all that was sent has arrived, and so no longer needs its map."""


@define(lambda op: Type(i32), Trait.READS | Trait.WRITES, name="nvidia.receive", buffers=AsyncEffect())
def receive(*queues: Any) -> Array:
    """Wait for the next slot to be full. Returns a *ticket* for it, which only `peek` understands."""
    queues[0].received += 1
    return np.array(queues[0].received - 1, np.int32)


@define(simt.slot_type, Trait.READS, name="nvidia.peek", buffers=AsyncEffect())
def peek(queue: Any, ticket: Array) -> Array:
    """A slot that has been received and not yet released, as a buffer."""
    return queue.tiles[int(ticket)]


@define(no_results, Trait.WRITES, name="nvidia.release", buffers=AsyncEffect(proxy="write"))
def release(*queues: Any, keep: int) -> None:
    """Give the oldest slot back, if more than `keep` are held. TMA may then refill it."""


@define(no_results, Trait.WRITES, name="nvidia.fork", regions=1)
def fork(*, role: WarpRole, op: Op, machine: Machine) -> None:
    """The warps of `role` run the region and end, and the others go on. The interpreter runs it first."""
    machine.run(op.regions[0], ())


@define(no_results, Trait.WRITES, name="nvidia.hold", buffers=AsyncEffect())
def hold(*rings: Array) -> None:
    """Keep `rings` alive up to here, so that the allocator gives their memory to nothing else."""


def _tile_of(queue: Value) -> Type:
    return Type(queue.dtype, queue.shape[1:])


def mbarriers_of(queue: Value, which: str = "full") -> Value:
    assert queue.op is not None
    return queue.op.operands[queue.op.kind.operand_names.index(which)]


def _queue(context: Context, op: Op) -> Sequence[Tile]:
    """Each side counts the slot and the phase that it is at, and what it has yet to release."""
    w, full = writer_of(context), mbarriers_of(op.result)
    if full not in w.queue_state:
        names = "slot", "phase", "oldest", "held"
        w.queue_state[full] = {name: w.variable(i32, initial=w.zero()) for name in names}
    return [{}]


def _counter(context: Context, queue: Value, name: str) -> Variable:
    return writer_of(context).queue_state[mbarriers_of(queue)][name]


def _turn(context: Context, queue: Value, name: str) -> tuple[Reg, Reg]:
    """Move a counter on to the next slot. Returns the slot that it was at, and whether that was the last."""
    w, counter = context.w, _counter(context, queue, name)
    slot = counter.get()
    wraps = w.op(ops.eq, slot, queue.shape[0] - 1)
    counter.set(w.op(ops.select, wraps, w.zero(), w.op(ops.add, slot, 1)))
    return slot, wraps


def _next_slot(context: Context, queue: Value) -> tuple[Reg, Reg]:
    w, (slot, wraps), counter = context.w, _turn(context, queue, "slot"), _counter(context, queue, "phase")
    phase = counter.get()
    counter.set(w.op(ops.xor, phase, w.cast(wraps, i32)))
    return slot, phase


def _mbarrier(context: Context, queue: Value, which: str, slot: Reg) -> str:
    ring = Buffer.of(context, mbarriers_of(queue, which))
    return ring._replace(moved=context.w.op(ops.mul, slot, mbarrier.MBARRIER_BYTES)).address()


def _send(context: Context, op: Op) -> None:
    """A new mbarrier counts as having ended the phase before its first."""
    w, first = writer_of(context), op.operands[0]
    slot, phase = _next_slot(context, first)
    mbarrier.await_phase(w, _mbarrier(context, first, "empty", slot), w.op(ops.xor, phase, 1))
    loads = []
    for queue, *operands in _boxes(op.operands):
        buffer, tile = Buffer.of(context, queue), _tile_of(queue)
        loads.append(Load(buffer._replace(moved=w.op(ops.mul, slot, tile.bytes)), tile, operands))
    issue_loads(context, loads, _mbarrier(context, first, "full", slot))


def _drain(context: Context, op: Op) -> None:
    w, (queue,) = writer_of(context), op.operands
    following, phase = (_counter(context, queue, name).get() for name in ("slot", "phase"))
    for slot in range(queue.shape[0]):
        last = w.op(ops.select, w.op(ops.lt, slot, following), phase, w.op(ops.xor, phase, 1))
        mbarrier.await_phase(w, _mbarrier(context, queue, "full", constant(slot, i32)), last)


def _receive(context: Context, op: Op) -> Sequence[Tile]:
    w, queue = writer_of(context), op.operands[0]
    held, (slot, phase) = _counter(context, queue, "held"), _next_slot(context, queue)
    mbarrier.await_phase(w, _mbarrier(context, queue, "full", slot), phase)
    held.set(w.op(ops.add, held.get(), 1))
    return [{0: slot}]


def _peek(context: Context, op: Op) -> Sequence[Tile]:
    return [{0: context.w.op(ops.mul, context.tiles[op.operands[1]][0], op.result.type.bytes)}]


def _release(context: Context, op: Op) -> None:
    w, queue = writer_of(context), op.operands[0]
    held = _counter(context, queue, "held")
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
    peek: _peek,
    release: _release,
    fork: _fork,
    hold: lambda context, op: None,
}
