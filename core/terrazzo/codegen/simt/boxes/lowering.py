"""From `load_box` and `tensor_map` to signals and rings, in a program that has its layouts.

There each `load_box` is followed by a `share` in the layout of its box, which is its only user.
"""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.simt import forms as core
from terrazzo.codegen.simt import gf2
from terrazzo.codegen.simt.boxes import forms
from terrazzo.codegen.simt.boxes.choice import is_argument
from terrazzo.codegen.simt.layout import SharedLayout
from terrazzo.codegen.simt.pipelining.editor import Editor
from terrazzo.codegen.simt.pipelining.transports import Channel, Transport
from terrazzo.ir import Block, Op, Type, Value
from terrazzo.ir.nodes import all_blocks
from terrazzo.ir.types import i1, u8, u64
from terrazzo.passes import find_users

_Users = dict[Value, list[Op | None]]


def signals(e: Editor, slots: int, arrivals: int) -> Value:
    ring = e.ring(Type(u64), SharedLayout(()), slots)
    e.add(forms.open_signals, [ring], arrivals=arrivals)
    return ring


def start_loads(e: Editor, loads: Sequence[Op], channel: Channel, slot: Value, live: Value) -> Op:
    pairs = zip(loads, channel.rings, strict=True)
    boxes = [value for load, ring in pairs for value in (e.slot(ring, slot), *load.operands)]
    return e.add(forms.start_boxes, [e.slot(channel.state[0], slot), live, *boxes])


class BoxCopies(Transport):
    """One thread starts the engine, and all wait for the slot's signal."""

    def accepts(self, program: core.Program, load: Op, shared: SharedLayout) -> bool:
        return load.kind is forms.load_box and shared == forms.Box.of(load.result.type).panels.shared

    def open(self, e: Editor, channel: Channel) -> None:
        channel.state.append(signals(e, channel.slots, 1))

    def start(self, e: Editor, channel: Channel, loads: Sequence[Op], slot: Value, live: Value) -> None:
        e.span = loads[0].span
        start_loads(e, loads, channel, slot, live)

    def wait(self, e: Editor, channel: Channel, slot: Value, phase: Value, pending: int) -> None:
        e.add(forms.await_signal, [e.slot(channel.state[0], slot), phase, *channel.rings])

    def close(self, e: Editor, channel: Channel) -> None:
        e.add(forms.close_signals, channel.state)


def lower_boxes(program: core.Program) -> None:
    """Make the loads that are in no pipeline where they stand, and build the maps that are not given."""
    body = program.function.body
    users = find_users(body)
    for block in all_blocks(body):
        if any(op.kind in (forms.load_box, forms.tensor_map) for op in block.ops):
            _lower(program, block, users)


def _lower(program: core.Program, block: Block, users: _Users) -> None:
    e, transport = Editor(program, None), BoxCopies()
    for op in block.ops:
        e.span = op.span
        if op.kind is forms.tensor_map:
            _provide_map(e, op, users)
        elif op.kind is core.share and (load := op.operands[0].defined_by(forms.load_box)):
            channel, zero = Channel([e.ring(op.result.type, program.buffers[op.result], 1)], 1), e.const(0)
            transport.open(e, channel)
            transport.start(e, channel, [load], zero, e.const(True, i1))
            transport.wait(e, channel, zero, zero, 0)
            transport.close(e, channel)
            e.redefine(op.result, e.slot(channel.rings[0], zero))
        elif op.kind is not forms.load_box:
            e.ops.append(op)
    block.ops = e.ops


def _provide_map(e: Editor, op: Op, users: _Users) -> None:
    """The launcher passes a map in place of a descriptor's padding, if nothing else needs that."""
    program, (base, pads, *_) = e.program, op.operands
    args = program.function.body.args
    if is_argument(program.function, op.operands) and len(users[pads]) == 1:
        program.given_maps[args.index(base)] = op
        e.ops.append(op)
        return
    staging = e.ring(Type(u8, (forms.MAP_BYTES,)), SharedLayout(tuple(gf2.bits(forms.MAP_BYTES - 1))), 1)
    built = e.add(forms.build_map, [staging, *op.operands], **op.attrs, number=program.built_maps)
    program.built_maps += 1
    e.redefine(op.result, built.result)
