"""The PTX of TMA's loads and stores, `cp.async.bulk.tensor`, and of the waits that order them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter
from terrazzo.ir import Op, OpKind, Type, Value, ops
from terrazzo.ir.types import i1, i32

from terrazzo_nvidia.assembly import as_leader, operand_list, writer_of
from terrazzo_nvidia.chips import WARP_SIZE
from terrazzo_nvidia.tma import mbarrier, rows
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.fallback import emit_flush, emit_loads, emit_store

if TYPE_CHECKING:
    from terrazzo_nvidia.writer import PTXWriter

#: The barriers below this one are for the whole block, and for all its warps but the producer's.
_PRODUCER_BARRIER = 2


def _corners(
    context: Context, map: Value, corner: Sequence[Value], tile: Type
) -> list[tuple[int, list[Reg]]]:
    """For each copy of a box, its first byte and its corner."""
    w, first = context.w, context.scalars(corner)
    return [
        (offset, [w.op(ops.add, x, step) if step else x for x, step in zip(first, steps, strict=True)])
        for offset, steps in tma.Box.through(map, tile).pieces
    ]


class Load(NamedTuple):
    buffer: Buffer
    tile: Type
    #: The operands of its `tma.load`.
    operands: Sequence[Value]
    #: Whether every block of the cluster makes this same load, and so one can make it for all.
    is_multicast: bool = False


def issue_loads(context: Context, loads: Sequence[Load], arrival: str) -> None:
    """For the leading warp. A box that falls back is in place before the one arrival at the mbarrier.

    Gathers are only expected here.
    """
    w, expected = writer_of(context), context.w.zero()
    emit_loads(context, [(load.operands[1], load.buffer) for load in loads])
    for _, tile, (_, fallback, *_), _ in loads:
        size = w.op(ops.select, context.tiles[fallback][0], w.zero(), constant(tile.bytes, i32))
        expected = w.op(ops.add, expected, size)
    with w.when(w.elect()):
        mbarrier.arrive_expecting(w, arrival, expected)
        senders = itertools.cycle(range(w.cluster_size))
        for buffer, tile, (map, fallback, *corner), is_multicast in (
            x for x in loads if not tma.is_by_rows(x.operands)
        ):
            with w.when(w.op(ops.xor, context.tiles[fallback][0], True)):
                for offset, at in _corners(context, map, corner, tile):
                    sender = next(senders) if is_multicast else None
                    _read_box(w, buffer.address(offset), context.tiles[map][0], at, arrival, sender)


def _start_loads(context: Context, op: Op) -> None:
    arrival, live, *boxes = op.operands
    loads = [
        Load(Buffer.of(context, slot), slot.type, rest, number in op.notes.get("multicast", ()))
        for number, (slot, *rest) in enumerate(tma.boxes_in(boxes))
    ]
    with context.w.when(context.all_of([writer_of(context).in_leading_warp(), context.tiles[live][0]])):
        issue_loads(context, loads, Buffer.of(context, arrival).address())
    for buffer, tile, (map, _, *corner), _ in (x for x in loads if tma.is_by_rows(x.operands)):
        with context.w.when(context.all_of([rows.is_copier(context, corner[0]), context.tiles[live][0]])):
            rows.gather(
                context, buffer, tile, context.tiles[map][0], corner, Buffer.of(context, arrival).address()
            )


def _store(context: Context, op: Op) -> None:
    w, (map, buffer, fallback, *corner), update = writer_of(context), op.operands, op.attrs["update"]
    if tma.is_by_rows(op.operands):
        with w.when(rows.is_copier(context, corner[0])):
            rows.scatter(context, Buffer.of(context, buffer), buffer.type, context.tiles[map][0], corner)
            _end_store(w, op)
        return
    with w.when(w.in_leading_warp()):
        emit_store(context, fallback, Buffer.of(context, buffer), update)
    with as_leader(context, w.op(ops.xor, context.tiles[fallback][0], True)):
        for offset, at in _corners(context, map, corner, buffer.type):
            # TMA clips a box at the end of an axis, but faults on one before its start.
            with w.when(context.all_of(w.op(ops.le, 0, x) for x in at)):
                _write_box(w, Buffer.of(context, buffer).address(offset), context.tiles[map][0], at, update)
        _end_store(w, op)


def _end_store(w: PTXWriter, op: Op) -> None:
    if "deferred" in op.notes:
        w.perform("cp.async.bulk.commit_group;")
    else:
        await_stores(w, complete=False)


def _order(context: Context, op: Op) -> None:
    w = writer_of(context)
    with w.when(context.tiles[op.operands[0]][0]):
        if op.attrs["threads"]:
            emit_flush(w)
        else:
            await_stores(w, complete=True)
        if op.attrs["loads"] and context.program.roles:
            w.named_barrier(_PRODUCER_BARRIER, context.hardware.threads + WARP_SIZE)
        elif op.attrs["threads"] or op.attrs["warps"]:
            w.barrier()


def _read_box(
    w: PTXWriter, address: str, map: Reg, corner: Sequence[Reg], arrival: str, sender: int | None
) -> None:
    """With a `sender`, the block of that rank reads the box for all."""
    # For sm_120, ptxas 12.9 adds a function call to each copy whose destination is `shared::cluster`.
    space = "cluster" if w.chip.is_hopper or sender is not None else "cta"
    name = f"cp.async.bulk.tensor.{len(corner)}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    operands, is_own = f"[$0], [$1, {operand_list(3, len(corner))}], [$2]", constant(True, i1)
    if sender is not None:
        name, operands = f"{name}.multicast::cluster", f"{operands}, {(1 << w.cluster_size) - 1}"
        is_own = w.op(ops.eq, w.block_rank(), sender)
    with w.when(is_own):
        w.perform(f"{name} {operands};", "r,l,r" + ",r" * len(corner), address, map, arrival, *corner[::-1])


def _write_box(w: PTXWriter, address: str, map: Reg, corner: Sequence[Reg], update: str) -> None:
    copy, action = ("cp.reduce", f".{update}") if update else ("cp", "")
    name = f"{copy}.async.bulk.tensor.{len(corner)}d.global.shared::cta{action}.bulk_group"
    text = f"{name} [$1, {operand_list(2, len(corner))}], [$0];"
    w.perform(text, "r,l" + ",r" * len(corner), address, map, *corner[::-1])


def await_stores(w: PTXWriter, complete: bool) -> None:
    """Wait until this thread's TMA stores have read their buffers, or else are `complete`."""
    w.perform("cp.async.bulk.commit_group;")
    w.perform(f"cp.async.bulk.wait_group{'' if complete else '.read'} 0;")


EMITTERS: dict[OpKind, Emitter] = {
    tma.start_loads: _start_loads,
    tma.store: _store,
    tma.fallback: lambda context, op: context.operands(op),
    tma.order: _order,
    tma.flush: lambda context, op: emit_flush(writer_of(context)),
}
