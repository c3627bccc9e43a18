"""The copies that a warp makes in the engine's place. See `boxes.detours`."""

from __future__ import annotations

from collections.abc import Callable

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt.boxes import forms
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context
from terrazzo.codegen.simt.emitter.groups import engines
from terrazzo.ir import Op, OpKind, Value, ops

#: Takes the access that it is to make, an element's address in shared memory, and the operands of a `load`.
_Copy = Callable[[Op, str, Reg, Reg, Reg], object]


def load(context: Context, detour: Value, buffer: Buffer) -> None:
    w = context.w

    def copy(access: Op, address: str, pointer: Reg, other: Reg, mask: Reg) -> None:
        w.store_shared(address, w.load_global(access, pointer, mask, w.pack([other])))

    _each_element(context, detour, buffer, copy, ops.load)


def store(context: Context, detour: Value, buffer: Buffer, update: str) -> None:
    w, dtype = context.w, buffer.dtype

    def write(access: Op, address: str, pointer: Reg, _: Reg, mask: Reg) -> None:
        w.store_global(access, pointer, mask, w.load_shared(address, dtype.bytes))

    def combine(access: Op, address: str, pointer: Reg, _: Reg, mask: Reg) -> None:
        w.atomic_rmw(access, pointer, mask, w.unpack(w.load_shared(address, dtype.bytes), dtype))

    if update:
        _each_element(context, detour, buffer, combine, ops.atomic_rmw, update=update, ordering="relaxed")
    else:
        _each_element(context, detour, buffer, write, ops.store)


def _each_element(
    context: Context, detour: Value, buffer: Buffer, copy: _Copy, kind: OpKind, **attrs: str
) -> None:
    """Between two fences, so that to all the rest it is as if the engine had made the copy."""
    if (op := detour.defined_by(forms.detour)) is None:
        return
    w, (region,), lanes = engines(context), op.regions, context.hardware.warp_size
    access = Op(kind, tuple(region.results), kind.complete(attrs))
    steps = [position * buffer.dtype.bytes for position in buffer.shared.positions]

    def trip(state: list[Reg]) -> list[Reg]:
        offset = w.op(ops.add, context.linear(steps, state[0]), buffer.moved or w.zero())
        copy(access, w.shared_address(offset, buffer.start), *context.call(region, state))
        return [w.op(ops.add, state[0], lanes)]

    with w.when(context.tiles[detour][0], likely=False):
        _fence(context)
        lane = w.op(ops.and_, context.thread, lanes - 1)
        w.loop([lane], lambda state: w.op(ops.lt, state[0], buffer.shared.size), trip, rolled=True)
        _fence(context)


def _fence(context: Context) -> None:
    engines(context).flush()
    engines(context).join_lanes()
