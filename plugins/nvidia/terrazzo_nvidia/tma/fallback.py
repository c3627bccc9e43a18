"""The fallback of a TMA copy: where TMA cannot make it, the leading warp does, element by element.

It is right whatever the address, the strides and the offsets are. Each copy has its own, so it is kept short.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context
from terrazzo.ir import Block, Builder, Expr, Op, OpKind, Shape, Type, Value, constant_of, ops
from terrazzo.ir.types import i32, i64, u32

from terrazzo_nvidia.assembly import writer_of
from terrazzo_nvidia.tma import ops as tma

if TYPE_CHECKING:
    from terrazzo_nvidia.writer import PTXWriter

_Index = tuple[Value, ...]


def box_fallback(
    needed: Expr, fields: Sequence[Value], corner: Sequence[Value], other: Value, shape: Shape
) -> Value:
    """For a box of the tensor whose `tensor_map` has these operands."""
    b, (base, _, *rest) = needed.b, fields

    def operands(index: _Index) -> list[Value]:
        offsets, inside = [], []
        for first, step, size, stride in zip(corner, index, *tma.halves(rest), strict=True):
            position = (Expr(b, first) + step).cast(u32)  # a negative one lies beyond any size
            offsets.append(position.cast(i64) * stride)
            inside.append(position < Expr(b, size).maximum(0).cast(u32))
        pointer, mask = b.emit(ops.addptr, base, _sum(offsets).value), functools.reduce(operator.and_, inside)
        return [pointer, _Elements(b).at(other, index), mask.value]

    return _fallback(needed, shape, operands, in_tensor=True)


def pointer_fallback(needed: Expr, *tiles: Value) -> Value:
    """For a load with these operands, which access recovery's ops make, or those that it sees through."""

    def operands(index: _Index) -> list[Value]:
        elements = _Elements(needed.b)
        return [elements.at(tile, index) for tile in tiles]

    return _fallback(needed, tiles[0].shape, operands, in_tensor=False)


def _fallback(
    needed: Expr, shape: Shape, operands: Callable[[_Index], list[Value]], in_tensor: bool
) -> Value:
    if constant_of(needed.value) is False:
        return needed.value
    b = needed.b
    region = b.region([Type(i32)], lambda number: operands(_unravelled(Expr(b, number), shape)))
    return b.create(tma.fallback, [needed.value], [region], shape=shape, in_tensor=in_tensor)[0]


def _unravelled(number: Expr, shape: Shape) -> _Index:
    steps = (number.cast(u32) / math.prod(shape[k + 1 :]) % size for k, size in enumerate(shape))
    return tuple(step.cast(i32).value for step in steps)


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


def emit_loads(context: Context, boxes: Sequence[tuple[Value, Buffer]]) -> None:
    """Each box is its fallback and its buffer."""
    w = context.w

    def copy(access: Op, address: str, pointer: Reg, other: Reg, mask: Reg) -> None:
        w.store_shared(address, w.load_global(access, pointer, mask, w.pack([other])))

    _each_element(context, boxes, copy, ops.load)


def emit_store(context: Context, fallback: Value, buffer: Buffer, update: str) -> None:
    w, dtype, boxes = context.w, buffer.dtype, [(fallback, buffer)]

    def write(access: Op, address: str, pointer: Reg, _: Reg, mask: Reg) -> None:
        w.store_global(access, pointer, mask, w.load_shared(address, dtype.bytes))

    def combine(access: Op, address: str, pointer: Reg, _: Reg, mask: Reg) -> None:
        w.atomic_rmw(access, pointer, mask, w.unpack(w.load_shared(address, dtype.bytes), dtype))

    if update:
        _each_element(context, boxes, combine, ops.atomic_rmw, update=update, ordering="relaxed")
    else:
        _each_element(context, boxes, write, ops.store)


def _each_element(
    context: Context, boxes: Sequence[tuple[Value, Buffer]], copy: _Copy, kind: OpKind, **attrs: str
) -> None:
    """The loops stand between two fences, so they are ordered with other accesses as TMA copies would be."""
    w, lanes = context.w, context.hardware.warp_size
    doubtful = [(op, buffer) for fallback, buffer in boxes if (op := fallback.defined_by(tma.fallback))]
    if not doubtful:
        return

    def write_loop(region: Block, buffer: Buffer) -> None:
        access = Op(kind, tuple(region.results), kind.complete(attrs))
        steps = [position * buffer.dtype.bytes for position in buffer.shared.positions]

        def trip(state: list[Reg]) -> list[Reg]:
            offset = w.op(ops.add, context.linear(steps, state[0]), buffer.moved or w.zero())
            copy(access, w.shared_address(offset, buffer.start), *context.call(region, state))
            return [w.op(ops.add, state[0], lanes)]

        lane = w.op(ops.and_, context.thread, lanes - 1)
        w.loop([lane], lambda state: w.op(ops.lt, state[0], buffer.shared.size), trip, rolled=True)

    needs = context.scalars(op.result for op, _ in doubtful)
    with w.when(context.any_of(needs), likely=False):
        _fence(context, after_stores=True)
        for (op, buffer), needed in zip(doubtful, needs, strict=True):
            with w.when(needed):
                write_loop(op.regions[0], buffer)
        _fence(context, after_stores=False)


def _fence(context: Context, after_stores: bool) -> None:
    emit_flush(writer_of(context), after_stores)
    writer_of(context).sync_warp()


def emit_flush(w: PTXWriter, after_stores: bool = True) -> None:
    """Complete this thread's TMA stores, and order its accesses to global memory with TMA's."""
    if after_stores:
        w.perform("cp.async.bulk.wait_group 0;")
    w.perform("fence.proxy.async;")
