"""The fallback of a TMA copy: where TMA cannot make it, the leading warp does, element by element.

It follows the access's own pointers and mask, so it is right whatever the strides and offsets are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context
from terrazzo.ir import Builder, Expr, Op, OpKind, Shape, Type, Value, constant_of, ops
from terrazzo.ir.types import i32, i64

from terrazzo_nvidia.assembly import writer_of
from terrazzo_nvidia.tma import ops as tma

if TYPE_CHECKING:
    from terrazzo_nvidia.writer import PTXWriter

_Index = tuple[Value, ...]


def build_fallback(needed: Expr, pointers: Value, other: Value, mask: Value, in_tensor: bool) -> Value:
    """The tiles must be made from scalars by access recovery's ops, or by those that it sees through."""
    if constant_of(needed.value) is False:
        return needed.value
    b, shape = needed.b, pointers.shape

    def operands(number: Value) -> list[Value]:
        elements, index = _Elements(b), _unravelled(Expr(b, number), shape)
        return [elements.at(tile, index) for tile in (pointers, other, mask)]

    region = b.region([Type(i32)], operands)
    return b.create(tma.fallback, [needed.value], [region], shape=shape, in_tensor=in_tensor)[0]


def _unravelled(number: Expr, shape: Shape) -> _Index:
    return tuple((number / math.prod(shape[k + 1 :]) % size).value for k, size in enumerate(shape))


class _Elements:
    """Computes single elements of tiles."""

    def __init__(self, b: Builder) -> None:
        self._b, self._known = b, dict[tuple[Value, _Index], Value]()

    def at(self, tile: Value, index: _Index) -> Value:
        if not tile.shape:
            return tile
        if (tile, index) not in self._known:
            self._known[tile, index] = self._computed(tile, index)
        return self._known[tile, index]

    def _computed(self, tile: Value, index: _Index) -> Value:
        b, op = self._b, tile.op
        assert op is not None
        position = [Expr(b, x) for x in index]
        if op.kind is ops.iota:
            return position[0].cast(tile.dtype).value
        if op.kind is ops.interval:
            return ((position[0] >= op.operands[0]) & (position[0] < op.operands[1])).value
        if op.kind is ops.strided:
            offset = _sum([x.cast(i64) * step for x, step in zip(position, op.operands[1:], strict=True)])
            return b.emit(ops.addptr, op.operands[0], offset.value)
        if op.kind is ops.guarded:
            return self.at(op.operands[2], index)
        if op.kind.elementwise:
            return b.emit(op.kind, *(self.at(x, index) for x in op.operands), **op.attrs)
        source = op.operands[0]
        if op.kind is ops.broadcast:
            sizes = zip(index, source.shape, strict=False)
            index = tuple(x if size > 1 else b.const(0, i32) for x, size in sizes)
        elif op.kind is ops.reshape:
            number = _sum([x * math.prod(tile.shape[k + 1 :]) for k, x in enumerate(position)])
            index = _unravelled(number, source.shape)
        elif op.kind is ops.permute:
            index = tuple(index[op.attrs["order"].index(axis)] for axis in range(len(index)))
        elif op.kind is ops.slice_:
            axis = op.attrs["axis"]
            moved = position[axis] * op.attrs["step"] + op.attrs["start"]
            index = (*index[:axis], moved.value, *index[axis + 1 :])
        else:
            assert op.kind is ops.hint
        return self.at(source, index)


def _sum(terms: Sequence[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


#: Takes the access that it is to make, an element's address in shared memory, and the operands of a `load`.
_Copy = Callable[[Op, str, Reg, Reg, Reg], object]


def emit_load(context: Context, fallback: Value, buffer: Buffer) -> None:
    w = context.w

    def copy(access: Op, address: str, pointer: Reg, other: Reg, mask: Reg) -> None:
        w.store_shared(address, w.load_global(access, pointer, mask, w.pack([other])))

    _each_element(context, fallback, buffer, copy, ops.load)


def emit_store(context: Context, fallback: Value, buffer: Buffer, update: str) -> None:
    w, dtype = context.w, buffer.dtype

    def write(access: Op, address: str, pointer: Reg, _: Reg, mask: Reg) -> None:
        w.store_global(access, pointer, mask, w.load_shared(address, dtype.bytes))

    def combine(access: Op, address: str, pointer: Reg, _: Reg, mask: Reg) -> None:
        w.atomic_rmw(access, pointer, mask, w.unpack(w.load_shared(address, dtype.bytes), dtype))

    if update:
        _each_element(context, fallback, buffer, combine, ops.atomic_rmw, update=update, ordering="relaxed")
    else:
        _each_element(context, fallback, buffer, write, ops.store)


def _each_element(
    context: Context, fallback: Value, buffer: Buffer, copy: _Copy, kind: OpKind, **attrs: str
) -> None:
    """The loop stands between two fences, so it is ordered with other accesses as a TMA copy would be."""
    if (op := fallback.defined_by(tma.fallback)) is None:
        return
    w, (region,), lanes = context.w, op.regions, context.hardware.warp_size
    access = Op(kind, tuple(region.results), kind.complete(attrs))
    steps = [position * buffer.dtype.bytes for position in buffer.shared.positions]

    def trip(state: list[Reg]) -> list[Reg]:
        offset = w.op(ops.add, context.linear(steps, state[0]), buffer.moved or w.zero())
        copy(access, w.shared_address(offset, buffer.start), *context.call(region, state))
        return [w.op(ops.add, state[0], lanes)]

    with w.when(context.tiles[fallback][0], likely=False):
        _fence(context)
        lane = w.op(ops.and_, context.thread, lanes - 1)
        w.loop([lane], lambda state: w.op(ops.lt, state[0], buffer.shared.size), trip, rolled=True)
        _fence(context)


def _fence(context: Context) -> None:
    emit_flush(writer_of(context))
    writer_of(context).sync_warp()


def emit_flush(w: PTXWriter) -> None:
    """Complete this thread's TMA stores, and order its accesses to global memory with TMA's."""
    w.perform("cp.async.bulk.wait_group 0;")
    w.perform("fence.proxy.async;")
