"""Adding ops to a program that already has its layouts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from terrazzo.codegen.simt import forms
from terrazzo.codegen.simt.layout import Layout, SharedLayout
from terrazzo.errors import Span
from terrazzo.ir import Block, DType, Op, OpKind, Type, Value, ops
from terrazzo.ir.types import i32


class Editor:
    """Collects new `ops`, and enters each in the program's tables."""

    def __init__(self, program: forms.Program, span: Span | None) -> None:
        self.program = program
        self.span = span
        self.ops: list[Op] = []
        self.scalar_layout = Layout.dealt(1, (), program.hardware.lane_bits, program.hardware.warp_bits)

    def add(
        self, kind: OpKind, operands: Iterable[Value], layout: Layout | None = None, /, **attrs: Any
    ) -> Op:
        """An op whose results are in `layout`, or are scalars."""
        op = Op(kind, tuple(operands), kind.complete(attrs), (), self.span)
        self.ops.append(op)
        self.program.layouts.update(dict.fromkeys(op.results, layout or self.scalar_layout))
        return op

    def const(self, number: int, dtype: DType = i32) -> Value:
        return self.add(ops.const, (), value=number, dtype=dtype).result

    def scalar(self, kind: OpKind, *operands: Value | int, **attrs: Any) -> Value:
        """Arithmetic on scalars. A number takes the type of the last operand that has one."""
        dtype = [x.dtype for x in operands if isinstance(x, Value)][-1]
        values = [x if isinstance(x, Value) else self.const(x, dtype) for x in operands]
        return self.add(kind, values, **attrs).result

    def spread(self, scalar: Value, like: Value) -> Value:
        """`scalar` in every element of a tile with the shape and the layout of `like`."""
        if not like.shape:
            return scalar
        return self.add(ops.broadcast, [scalar], self.program.layouts[like], shape=like.shape).result

    def masked(self, mask: Value, condition: Value) -> Value:
        return self.add(ops.and_, [mask, self.spread(condition, mask)], self.program.layouts[mask]).result

    def buffer(self, kind: OpKind, operands: Iterable[Value], shared: SharedLayout, /, **attrs: Any) -> Value:
        """An op whose result is in shared memory."""
        result = self.add(kind, operands, **attrs).result
        del self.program.layouts[result]
        self.program.buffers[result] = shared
        return result

    def ring(self, tile: Type, shared: SharedLayout, slots: int) -> Value:
        return self.buffer(forms.ring, (), shared, dtype=tile.dtype, shape=tile.shape, slots=slots)

    def slot(self, ring: Value, number: Value) -> Value:
        return self.buffer(forms.slot, [ring, number], self.program.buffers[ring])

    def inherit(self, new: Op, old: Op) -> None:
        """What was decided about `old` holds of `new`."""
        program = self.program
        tables: list[dict[Op, Any]] = [program.vectors, program.repeats, program.plans]
        for table in tables:
            if old in table:
                table[new] = table[old]
        for members in (
            program.ragged,
            program.speculative,
            program.presumed,
            program.distinct,
            program.scattered,
        ):
            if old in members:
                members.add(new)
        self._place_like(new.results, old.results)

    def redefine(self, old: Value, new: Value) -> None:
        """Make the op that gives `new`, which nothing uses yet, give `old` instead."""
        assert new.op is not None
        old.op, new.op.results = new.op, (old,)
        self._place_like([old], [new])

    def clone(self, op: Op, operands: Iterable[Value], copies: dict[Value, Value]) -> Op:
        """A copy of `op` with other operands. Its regions use `copies` of the values around them."""
        regions = tuple(self._clone_region(region, copies) for region in op.regions)
        new = Op(op.kind, tuple(operands), op.attrs, regions, op.span)
        self.ops.append(new)
        self.inherit(new, op)
        return new

    def _clone_region(self, old: Block, copies: dict[Value, Value]) -> Block:
        block = Block(arg.type for arg in old.args)
        self._place_like(block.args, old.args)
        copies.update(zip(old.args, block.args, strict=True))
        outer, self.ops = self.ops, block.ops
        for op in old.ops:
            new = self.clone(op, [copies.get(value, value) for value in op.operands], copies)
            copies.update(zip(op.results, new.results, strict=True))
        self.ops = outer
        block.results = [copies.get(value, value) for value in old.results]
        return block

    def _place_like(self, news: Sequence[Value], olds: Sequence[Value]) -> None:
        for new, old in zip(news, olds, strict=False):
            if old in self.program.buffers:
                self.program.buffers[new] = self.program.buffers[old]
            else:
                self.program.layouts[new] = self.program.layouts[old]
            if old in self.program.packings:
                self.program.packings[new] = self.program.packings[old]
