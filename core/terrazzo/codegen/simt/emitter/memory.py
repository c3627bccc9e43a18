"""Loads, stores and atomics on global memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt import gf2
from terrazzo.codegen.simt.coalescing import acts_once
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.ir import Op, OpKind, ops, types


def _groups(context: Context, op: Op, most: int = 16) -> Iterator[tuple[Reg, Reg, list[int]]]:
    """The address, the mask and the offsets of each instruction, which covers up to `most` elements."""
    pointers, *_, masks = context.operands(op)
    layout, vector = context.layout(op.operands[0]), context.program.vectors[op][: gf2.log2(most)]
    acting = context.is_first(layout.copy_mask if acts_once(op) else 0)
    within = gf2.span(vector)
    for first in gf2.span(gf2.bits(layout.register_mask & ~sum(vector))):
        yield pointers[first], context.w.op(ops.and_, masks[first], acting), [first | k for k in within]


def _load(context: Context, op: Op) -> Sequence[Tile]:
    w, others, result = context.w, context.tiles[op.operands[1]], Tile()
    seen: dict[tuple[Reg, ...], list[Reg]] = {}
    for pointer, mask, offsets in _groups(context, op):
        other = [others[k] for k in offsets]
        if (key := (pointer, mask, *other)) not in seen:
            seen[key] = w.unpack(w.load_global(op, pointer, mask, w.pack(other)), op.result.dtype)
        result.update(zip(offsets, seen[key], strict=True))
    return [result]


def _store(context: Context, op: Op) -> Sequence[Tile]:
    w, values = context.w, context.tiles[op.operands[1]]
    for pointer, mask, offsets in _groups(context, op):
        w.store_global(op, pointer, mask, w.pack([values[k] for k in offsets]))
    return ()


def _atomic_rmw(context: Context, op: Op) -> Sequence[Tile]:
    w, values, result = context.w, context.tiles[op.operands[1]], Tile()
    for pointer, mask, offsets in _groups(context, op, w.atomic_width(op)):
        result.update(
            zip(offsets, w.atomic_rmw(op, pointer, mask, [values[k] for k in offsets]), strict=True)
        )
    return [result]


def _atomic_cas(context: Context, op: Op) -> Sequence[Tile]:
    w, dtype, result = context.w, op.result.dtype, Tile()
    bits = types.integer(dtype.bits)
    for pointer, mask, (k,) in _groups(context, op, 1):
        expected, value = (w.op(ops.bitcast, tile[k], dtype=bits) for tile in context.operands(op)[1:3])
        result[k] = w.op(ops.bitcast, w.atomic_cas(op, pointer, mask, expected, value), dtype=dtype)
    return [result]


EMITTERS: dict[OpKind, Emitter] = {
    ops.load: _load,
    ops.store: _store,
    ops.atomic_rmw: _atomic_rmw,
    ops.atomic_cas: _atomic_cas,
}
