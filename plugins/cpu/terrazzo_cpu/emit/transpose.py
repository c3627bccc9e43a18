"""Transposition, in square blocks that are shuffled in registers.

Narrow elements move several at a time, as 32-bit words, which are taken apart afterwards.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import DType, ops, types
from terrazzo.ir.types import i1, u32

from terrazzo_cpu.emit.context import Context, Coord, Index
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.shuffles import transposed
from terrazzo_cpu.emit.vectors import VectorWriter, as_pointer_to, index
from terrazzo_cpu.schedule.steps import Transpose


class TransposeEmitter:
    def __init__(self, context: Context, step: Transpose) -> None:
        self._context, self._w, self._step = context, context.w, step
        assert step.moved.op is not None
        self._order: tuple[int, ...] = step.moved.op.attrs.get("order", (1, 0))
        shape, dtype = step.moved.shape, step.moved.dtype
        #: The axis of the result that is contiguous in the source.
        self._across = self._order.index(len(shape) - 1)
        self._word = dtype if dtype.bytes >= 4 else u32
        self._parts = self._word.bytes // dtype.bytes
        words, panel = shape[self._across] // self._parts, step.output.buffer.panel
        self._side = math.gcd(words, shape[-1], panel, self._w.native_lanes(self._word))

    @property
    def blocks(self) -> int:
        return self._step.moved.type.size // (self._side * self._side * self._parts)

    def emit(self, before_block: Callable[[], None] = lambda: None) -> None:
        w, step, side, across = self._w, self._step, self._side, self._across
        extents = self._context.extents(step, step.moved.shape)
        corner = [index(0)] * len(extents)
        with contextlib.ExitStack() as loops:
            for axis in map(self._order.index, range(len(corner))):  # in the source's order
                stride = {across: side * self._parts, len(corner) - 1: side}.get(axis, 1)
                corner[axis] = loops.enter_context(w.count(0, extents[axis], stride))
            before_block()
            rows = transposed(w, self._load(corner))
            if self._parts == 1 and not step.computed:
                for k, row in enumerate(rows):
                    self._write(corner, w.plus(corner[across], k), row)
                return
            # A loop keeps the code short.
            spilled = w.variable(self._word, max(side * side, 2)).address
            for k, row in enumerate(rows):
                w.store(w.offset(spilled, k * side), row)
            with w.count(0, side) as number:
                words = w.load(w.offset(spilled, w.op(ops.mul, number, side)), side)
                first = w.op(ops.add, corner[across], w.op(ops.mul, number, self._parts))
                for part in range(self._parts):
                    self._write(corner, w.plus(first, part), _part_of(w, words, part, step.moved.dtype))

    def _load(self, corner: list[Reg]) -> list[Reg]:
        context, w, source = self._context, self._w, self._step.source
        at = [corner[self._order.index(axis)] for axis in range(len(corner))]
        at[-1] = w.op(ops.mul, at[-1], self._step.moved.dtype.bytes // source.type.dtype.bytes)
        start, strides = context.layout_of(source)
        addresses = [context.locate(start, strides, tuple(map(Coord, at))).pointer]
        while len(addresses) < self._side:
            addresses.append(w.offset(addresses[-1], strides[self._order[-1]]))
        return [w.load(as_pointer_to(address, self._word), self._side) for address in addresses]

    def _write(self, corner: list[Reg], position: Reg, elements: Reg) -> None:
        context, (value, buffer, _) = self._context, self._step.output
        rows = (Coord(position if axis == self._across else first) for axis, first in enumerate(corner[:-1]))
        at: Index = (*rows, Coord(corner[-1], int(self._side > 1)))
        evaluator = Evaluator(context, self._side, self._step.computed)
        evaluator.define(self._step.moved, at, elements)
        context.write(context.place(buffer, at), evaluator.get(value, at), self._side)


def _part_of(w: VectorWriter, words: Reg, part: int, dtype: DType) -> Reg:
    if words.dtype is dtype:
        return words
    bits = w.cast(w.op(ops.shr, words, 8 * dtype.bytes * part), types.integer(8 * dtype.bytes))
    return w.cast(bits, i1) if dtype is i1 else w.op(ops.bitcast, bits, dtype=dtype)
