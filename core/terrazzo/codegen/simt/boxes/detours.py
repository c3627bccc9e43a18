"""The general path of a box: where the engine cannot make a copy, its warp does, element by element.

It follows the access's own pointers and mask, so it is right whatever the strides and offsets are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from terrazzo.codegen.simt.boxes import forms
from terrazzo.ir import Builder, Expr, Shape, Type, Value, constant_of, ops
from terrazzo.ir.types import i32, i64

_Index = tuple[Value, ...]


def detour(needed: Expr, pointers: Value, other: Value, mask: Value, in_tensor: bool) -> Value:
    """The tiles must be made from scalars by access recovery's ops, or by those that it sees through."""
    if constant_of(needed.value) is False:
        return needed.value
    b, shape = needed.b, pointers.shape

    def operands(number: Value) -> list[Value]:
        elements, index = _Elements(b), _unravelled(Expr(b, number), shape)
        return [elements.at(tile, index) for tile in (pointers, other, mask)]

    region = b.region([Type(i32)], operands)
    return b.create(forms.detour, [needed.value], [region], shape=shape, in_tensor=in_tensor)[0]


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
