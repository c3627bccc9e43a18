"""From TMA's `load` and `tensor_map` to rings and mbarriers, in a program that has its layouts.

There each `load` is followed by a `share` in the layout of its box, which is its only user.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.hooks import BulkCopy, Channel
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Builder, Expr, Op, Type, Value
from terrazzo.ir.nodes import all_blocks
from terrazzo.ir.types import i1, u8
from terrazzo.passes import find_users

from terrazzo_nvidia.tensor_maps import MAP_BYTES
from terrazzo_nvidia.tma import mbarrier, ordering, rows
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.selection import is_argument

_Users = dict[Value, list[Op | None]]


@dataclass(frozen=True)
class TMACopy(BulkCopy):
    """One thread starts the copies, and all wait at the slot's mbarrier."""

    load, store = tma.load, tma.store

    def buffer_layout(self, access: Op) -> SharedLayout:
        tile = access.result if access.kind is tma.load else access.operands[1]
        return tma.Box.through(access.operands[0], tile.type).panels.shared

    def index_layout(self, indices: Type, hardware: Hardware) -> Layout:
        return rows.index_layout(indices.size, hardware)

    def extent(self, b: Builder, access: Op) -> tuple[Expr, Expr, Expr] | None:
        return ordering.reach_of(b, access)

    def open(self, e: Editor, channel: Channel) -> None:
        channel.state.append(mbarrier.new_ring(e, channel.slots, 1))

    def start(self, e: Editor, channel: Channel, loads: Sequence[Op], slot: Value, live: Value) -> None:
        e.span, pairs = loads[0].span, zip(loads, channel.rings, strict=True)
        boxes = [value for load, ring in pairs for value in (e.slot(ring, slot), *load.operands)]
        e.add(tma.start_loads, [e.slot(channel.state[0], slot), live, *boxes])

    def wait(self, e: Editor, channel: Channel, slot: Value, phase: Value, pending: int) -> None:
        e.add(mbarrier.wait, [e.slot(channel.state[0], slot), phase, *channel.rings])

    def close(self, e: Editor, channel: Channel) -> None:
        e.add(mbarrier.invalidate, channel.state)


def lower_copies(program: Program) -> None:
    """Make the loads that are in no pipeline where they stand, and build the maps that are not passed."""
    body = program.function.body
    if blocks := [x for x in all_blocks(body) if any(op.kind in (tma.load, tma.tensor_map) for op in x.ops)]:
        users = find_users(body)
        for block in blocks:
            _lower(program, block, users)


def _lower(program: Program, block: Block, users: _Users) -> None:
    e, copy = Editor(program, None), TMACopy()
    for op in block.ops:
        e.span = op.span
        if op.kind is tma.tensor_map:
            _provide_map(e, op, users)
        elif op.kind is simt.share and (load := op.operands[0].defined_by(tma.load)):
            channel, zero = Channel([e.ring(op.result.type, simt.buffer_layout(op.result), 1)], 1), e.const(0)
            copy.open(e, channel)
            copy.start(e, channel, [load], zero, e.const(True, i1))
            copy.wait(e, channel, zero, zero, 0)
            copy.close(e, channel)
            e.redefine(op.result, e.slot(channel.rings[0], zero))
        elif op.kind is not tma.load:
            e.ops.append(op)
    block.ops = e.ops


def _provide_map(e: Editor, op: Op, users: _Users) -> None:
    """The launcher passes a descriptor's map in place of its padding, if nothing else needs that."""
    program, pads = e.program, op.operands[1]
    if "formulas" in op.notes or (is_argument(program.function, op.operands) and len(users[pads]) == 1):
        e.ops.append(op)
        return
    staging = e.ring(Type(u8, (MAP_BYTES,)), SharedLayout(tuple(gf2.bits(MAP_BYTES - 1))), 1)
    number = program.function.attrs.get("built_maps", 0)
    built = e.add(tma.build_tensor_map, [staging, *op.operands], **op.attrs, number=number)
    program.set_attrs(built_maps=number + 1)
    e.redefine(op.result, built.result)
