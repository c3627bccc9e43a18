"""Adding ops to a program that already has its layouts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout
from terrazzo.codegen.simt.layouts.views import after_views
from terrazzo.codegen.simt.program import Program
from terrazzo.errors import Span
from terrazzo.ir import Block, DType, Op, OpKind, Type, Value, ops
from terrazzo.ir.types import i32


class Editor:
    """Collects new `ops`, and places their results."""

    def __init__(self, program: Program, span: Span | None) -> None:
        self.program = program
        self.span = span
        self.ops: list[Op] = []

    def add(
        self,
        kind: OpKind,
        operands: Iterable[Value],
        layout: Layout | None = None,
        /,
        notes: Mapping[str, Any] | None = None,
        **attrs: Any,
    ) -> Op:
        """An op whose result, if it has one, is in `layout` or is a scalar."""
        placements = [layout.placement()] if layout else []
        self.ops.append(
            Op(kind, tuple(operands), kind.complete(attrs), (), self.span, placements, notes or {})
        )
        return self.ops[-1]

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
        return self.add(ops.broadcast, [scalar], self.program.layout(like), shape=like.shape).result

    def masked(self, mask: Value, condition: Value) -> Value:
        return self.add(ops.and_, [mask, self.spread(condition, mask)], self.program.layout(mask)).result

    def buffer(self, kind: OpKind, operands: Iterable[Value], shared: SharedLayout, /, **attrs: Any) -> Value:
        """An op whose result is in shared memory."""
        self.ops.append(Op(kind, tuple(operands), kind.complete(attrs), (), self.span, [shared]))
        return self.ops[-1].result

    def ring(self, tile: Type, shared: SharedLayout, slots: int) -> Value:
        return self.buffer(simt.ring, (), shared, dtype=tile.dtype, shape=tile.shape, slots=slots)

    def slot(self, ring: Value, number: Value) -> Value:
        return self.buffer(simt.slot, [ring, number], simt.buffer_layout(ring))

    def viewed(self, buffer: Value, path: Iterable[Op]) -> Value:
        """A new name for `buffer`, as these reshapes and permutations of its tile would give it."""
        for view in path:
            shared = after_views(simt.buffer_layout(buffer), [view])
            buffer = self.buffer(view.kind, [buffer], shared, **view.attrs)
        return self.buffer(ops.reshape, [buffer], simt.buffer_layout(buffer), shape=buffer.shape)

    def fetch(self, buffer: Value, layout: Layout, packed: Iterable[int] = ()) -> Value:
        """The tile in registers, with the index bits `packed` together."""
        order = tuple(dict.fromkeys([*packed, *gf2.bits(layout.register_mask)]))
        return self.add(simt.fetch, [buffer], layout, order=order).result

    def redefine(self, old: Value, new: Value) -> None:
        """Make the op that gives `new`, which nothing uses yet, give `old` instead."""
        assert new.op is not None
        old.type, old.op, new.op.results = new.type, new.op, (old,)

    def clone(self, op: Op, operands: Iterable[Value], copies: dict[Value, Value]) -> Op:
        """A copy of `op` with other operands. Its regions use `copies` of the values around them."""
        self.ops.append(copy_of(op, operands, (copy_region(region, copies) for region in op.regions)))
        return self.ops[-1]


def copy_region(old: Block, copies: dict[Value, Value]) -> Block:
    """A copy of a region, which uses `copies` of the values around it, and adds its own values to them."""
    block = Block(arg.type for arg in old.args)
    copies.update(zip(old.args, block.args, strict=True))
    for op in old.ops:
        operands = [copies.get(value, value) for value in op.operands]
        block.ops.append(copy_of(op, operands, (copy_region(region, copies) for region in op.regions)))
        copies.update(zip(op.results, block.ops[-1].results, strict=True))
    block.results = [copies.get(value, value) for value in old.results]
    return block


def copy_of(op: Op, operands: Iterable[Value], regions: Iterable[Block] = ()) -> Op:
    """An op like `op`, with its layouts and notes, which is in no block yet."""
    placements = [value.type.placement for value in op.results]
    return Op(op.kind, tuple(operands), op.attrs, tuple(regions), op.span, placements, op.notes)
