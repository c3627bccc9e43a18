"""Copies by the engine, the signals that tell of them, and the producer's queues."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.boxes import forms, producer
from terrazzo.codegen.simt.emitter import detours
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.emitter.groups import engines, warp_number
from terrazzo.codegen.simt.engines import EngineWriter, MapShape
from terrazzo.codegen.simt.forms import Program, slot_type
from terrazzo.ir import Op, OpKind, Type, Value, ops
from terrazzo.ir.types import i32, i64
from terrazzo.passes import find_users

_SIGNAL_BYTES = 8


def _address(context: Context, value: Value, plus: int = 0, moved: Reg | None = None) -> str:
    buffer = Buffer.of(context, value)
    return context.w.shared_address(moved or buffer.moved or context.w.zero(), buffer.start + plus)


def _scalars(context: Context, values: Sequence[Value]) -> list[Reg]:
    return [context.tiles[value][0] for value in values]


def _in_leading_warp(context: Context) -> Reg:
    return context.w.op(ops.eq, warp_number(context), context.leading_warp)


def _as_leader(context: Context, *conditions: Reg) -> AbstractContextManager[object]:
    """For one thread, which is always the same."""
    chosen = engines(context).elect()
    return context.w.when(context.all_of([_in_leading_warp(context), *conditions, chosen]))


def _corners(context: Context, corner: Sequence[Value], tile: Type) -> list[tuple[int, list[Reg]]]:
    """For each copy of a box, its first byte and its corner."""
    w, first = context.w, _scalars(context, corner)
    return [
        (offset, [w.op(ops.add, x, step) if step else x for x, step in zip(first, steps, strict=True)])
        for offset, steps in forms.Box.of(tile).pieces
    ]


def _map_shape(op: Op) -> MapShape:
    dtype = op.result.dtype.pointee
    assert dtype is not None
    box = forms.Box.of(Type(dtype, op.attrs["block"]))
    return MapShape(dtype, box.shape, box.panels.row_bytes)


def configure(writer: EngineWriter, program: Program) -> None:
    users = find_users(program.function.body) if program.given_maps else {}
    writer.given_maps = {
        position: _map_shape(op)._replace(with_address=len(users[op.operands[0]]) > 1)
        for position, op in program.given_maps.items()
    }
    writer.extra_warps = program.extra_warps


def take_maps(context: Context, arguments: list[Reg]) -> None:
    """Give the ops of the given maps their results, and the arguments that they displaced their values."""
    for position, op in context.program.given_maps.items():
        context.tiles[op.result], shape = {0: arguments[position]}, engines(context).given_maps[position]
        if shape.with_address:
            last_stride = position + 2 * len(shape.box)
            arguments[position] = context.w.op(ops.bitcast, arguments[last_stride], dtype=op.result.dtype)
            arguments[last_stride] = constant(1, i64)


def _build_map(context: Context, op: Op) -> Sequence[Tile]:
    w, shape, (base, pads, *rest) = engines(context), _map_shape(op), _scalars(context, op.operands[1:])
    sizes, steps = forms.halves(rest)
    # A stride can be out of range only if the map goes unused.
    strides = [
        w.op(ops.and_, w.op(ops.mul, x, shape.dtype.bytes), forms.STRIDE_LIMIT - 1) for x in steps[:-1]
    ]
    map = w.own_map(op.attrs["number"], context.program.built_maps, op.result.dtype)
    sizes = [w.op(ops.select, w.op(ops.lt, 0, size), size, constant(1, i32)) for size in sizes]
    with w.when(_in_leading_warp(context)):
        w.build_map(map, Buffer.of(context, op.operands[0]).start, shape, base, pads, sizes, strides)
    return [{0: map}]


def _open_signals(context: Context, op: Op) -> Sequence[Tile]:
    with _as_leader(context):
        for slot in range(op.operands[0].shape[0]):
            address = _address(context, op.operands[0], slot * _SIGNAL_BYTES)
            engines(context).open_signal(address, op.attrs["arrivals"])
    return ()


def _close_signals(context: Context, op: Op) -> Sequence[Tile]:
    with _as_leader(context):
        for slot in range(op.operands[0].shape[0]):
            engines(context).close_signal(_address(context, op.operands[0], slot * _SIGNAL_BYTES))
    return ()


def _bytes(tile: Type) -> int:
    return tile.size * tile.dtype.bytes


class _Load(NamedTuple):
    buffer: Buffer
    tile: Type
    #: Those of its `load_box`.
    operands: Sequence[Value]


def _load(context: Context, loads: Sequence[_Load], signal: str) -> None:
    """For the leading warp. What takes a detour is there before the signal's one arrival."""
    w, expected = engines(context), context.w.zero()
    for buffer, tile, (_, detour, *_) in loads:
        detours.load(context, detour, buffer)
        size = w.op(ops.select, context.tiles[detour][0], w.zero(), constant(_bytes(tile), i32))
        expected = w.op(ops.add, expected, size)
    with w.when(w.elect()):
        w.arrive(signal, expected)
        for buffer, tile, (map, detour, *corner) in loads:
            with w.when(w.op(ops.xor, context.tiles[detour][0], True)):
                for offset, at in _corners(context, corner, tile):
                    address = w.shared_address(buffer.moved or w.zero(), buffer.start + offset)
                    w.load_box(address, context.tiles[map][0], at, signal)


def _start_boxes(context: Context, op: Op) -> Sequence[Tile]:
    signal, live, *boxes = op.operands
    loads = [_Load(Buffer.of(context, slot), slot.type, rest) for slot, *rest in forms.boxes_in(boxes)]
    with context.w.when(context.all_of([_in_leading_warp(context), context.tiles[live][0]])):
        _load(context, loads, _address(context, signal))
    return ()


def _await_signal(context: Context, op: Op) -> Sequence[Tile]:
    engines(context).await_signal(_address(context, op.operands[0]), context.tiles[op.operands[1]][0])
    return ()


def _store_box(context: Context, op: Op) -> Sequence[Tile]:
    w, (map, buffer, detour, *corner), update = engines(context), op.operands, op.attrs["update"]
    with w.when(_in_leading_warp(context)):
        detours.store(context, detour, Buffer.of(context, buffer), update)
    with _as_leader(context, w.op(ops.xor, context.tiles[detour][0], True)):
        for offset, at in _corners(context, corner, buffer.type):
            # The engine clips a box at the end of an axis, but faults on one before its start.
            with w.when(context.all_of(w.op(ops.le, 0, x) for x in at)):
                w.store_box(_address(context, buffer, offset), context.tiles[map][0], at, update)
        w.await_stores(complete=False)
    return ()


def _order(context: Context, op: Op) -> Sequence[Tile]:
    w = engines(context)
    with w.when(context.tiles[op.operands[0]][0]):
        if op.attrs["threads"]:
            w.flush()
        else:
            w.await_stores(complete=True)
        if op.attrs["loads"] and context.program.extra_warps:
            w.meet_producer()
        elif op.attrs["threads"]:
            w.barrier()
    return ()


def _flush(context: Context, op: Op) -> Sequence[Tile]:
    engines(context).flush()
    return ()


def _queue(context: Context, op: Op) -> Sequence[Tile]:
    """Each side counts the slot and the phase that it is at, and what it has yet to release."""
    for name in ("slot", "phase", "oldest", "held"):
        context.variables[op.result, name] = context.w.variable(i32, initial=context.w.zero())
    return [{}]


def _turn(context: Context, queue: Value, name: str) -> tuple[Reg, Reg]:
    """Move a variable on to the next slot. Returns the slot that it was at, and whether that was the last."""
    w, variable = context.w, context.variables[queue, name]
    slot = variable.get()
    wraps = w.op(ops.eq, slot, queue.shape[0] - 1)
    variable.set(w.op(ops.select, wraps, w.zero(), w.op(ops.add, slot, 1)))
    return slot, wraps


def _next_slot(context: Context, queue: Value) -> tuple[Reg, Reg]:
    w, variable, (slot, wraps) = context.w, context.variables[queue, "phase"], _turn(context, queue, "slot")
    phase = variable.get()
    variable.set(w.op(ops.xor, phase, w.cast(wraps, i32)))
    return slot, phase


def _signal(context: Context, queue: Value, which: str, slot: Reg) -> str:
    assert queue.op is not None
    signals = queue.op.operands[queue.op.kind.operand_names.index(which)]
    return _address(context, signals, moved=context.w.op(ops.mul, slot, _SIGNAL_BYTES))


def _send(context: Context, op: Op) -> Sequence[Tile]:
    """A signal that is new counts as having ended the phase before its first."""
    w, (queue, *operands) = engines(context), op.operands
    tile, (slot, phase) = slot_type(op), _next_slot(context, queue)
    w.await_signal(_signal(context, queue, "empty", slot), w.op(ops.xor, phase, 1))
    buffer = Buffer.of(context, queue)._replace(moved=w.op(ops.mul, slot, _bytes(tile)))
    _load(context, [_Load(buffer, tile, operands)], _signal(context, queue, "full", slot))
    return ()


def _drain(context: Context, op: Op) -> Sequence[Tile]:
    w, (queue,) = engines(context), op.operands
    following, phase = (context.variables[queue, name].get() for name in ("slot", "phase"))
    for slot in range(queue.shape[0]):
        last = w.op(ops.select, w.op(ops.lt, slot, following), phase, w.op(ops.xor, phase, 1))
        w.await_signal(_signal(context, queue, "full", constant(slot, i32)), last)
    return ()


def _receive(context: Context, op: Op) -> Sequence[Tile]:
    w, (queue,) = engines(context), op.operands
    held, (slot, phase) = context.variables[queue, "held"], _next_slot(context, queue)
    w.await_signal(_signal(context, queue, "full", slot), phase)
    held.set(w.op(ops.add, held.get(), 1))
    return [{0: w.op(ops.mul, slot, _bytes(op.result.type))}]


def _release(context: Context, op: Op) -> Sequence[Tile]:
    w, (queue,) = engines(context), op.operands
    held = context.variables[queue, "held"]
    with w.when(w.op(ops.lt, op.attrs["keep"], held.get())):
        w.arrive_as_warp(_signal(context, queue, "empty", _turn(context, queue, "oldest")[0]))
    held.set(constant(op.attrs["keep"], i32))
    return ()


def _fork(context: Context, op: Op) -> Sequence[Tile]:
    w, first = engines(context), context.hardware.num_warps
    w.barrier()
    with w.when(w.op(ops.lt, first - 1, warp_number(context))):
        w.take_role(producer=True)
        context.leading_warp = first
        with w.when(_in_leading_warp(context)):
            context.run(op.regions[0], ())
        context.leading_warp = 0
        w.end_thread()
    w.take_role(producer=False)
    return ()


EMITTERS: dict[OpKind, Emitter] = {
    forms.tensor_map: lambda context, op: [context.tiles[op.result]],
    forms.build_map: _build_map,
    forms.open_signals: _open_signals,
    forms.close_signals: _close_signals,
    forms.start_boxes: _start_boxes,
    forms.await_signal: _await_signal,
    forms.store_box: _store_box,
    forms.detour: lambda context, op: context.operands(op),
    forms.order: _order,
    forms.flush: _flush,
    producer.queue: _queue,
    producer.send: _send,
    producer.drain: _drain,
    producer.receive: _receive,
    producer.release: _release,
    producer.fork: _fork,
    producer.hold: lambda context, op: (),
}
