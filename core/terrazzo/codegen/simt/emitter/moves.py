"""Ops that move elements between threads: conversions, shared buffers, gathers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.conversion import staging_of, stays_within
from terrazzo.codegen.simt.layouts.layout import Layout, axis_bits, axis_stride
from terrazzo.ir import Op, OpKind, ops
from terrazzo.ir.types import i32, u32, u64


def _convert(context: Context, op: Op) -> Sequence[Tile]:
    (tile,), dtype, flip = context.operands(op), op.result.dtype, op.attrs["flip"]
    source, target = context.layout(op.operands[0]), context.layout(op.result)
    shared = staging_of(op, context.program)
    tile = {k: tile[k ^ flip & source.register_mask] for k in source.offsets}
    flip &= ~source.register_mask
    if shared is None:
        return [_shuffle(context, tile, source, target, flip)]
    if flip & sum(shared.vector):
        shared = dataclasses.replace(shared, vector=shared.vector[: source.held_run(shared.vector)])
    buffer, result = Buffer(context, shared, dtype, op.notes["offset"]), Tile()
    rounds = [1 << k for k, position in enumerate(shared.positions) if not position]
    written, read = (gf2.bits(layout.register_mask & ~sum(rounds)) for layout in (source, target))
    for first in gf2.span(rounds):
        if first:
            context.w.barrier()
        buffer.write(tile, source, written, first)
        context.w.barrier()
        result.update((first | k, reg) for k, reg in buffer.read(target, read, flip).items())
    return [result]


def _shuffle(context: Context, tile: Tile, source: Layout, target: Layout, flip: int) -> Tile:
    """Within a warp. Where lanes want different registers of their sources, each gets all and picks one."""
    w, unit = context.w, tile[0].dtype.bytes
    choices = gf2.bits(source.register_mask & ~target.register_mask)
    packed = gf2.bits(source.register_mask & target.register_mask)[: gf2.log2(max(4 // unit, 1))]
    within, stays = gf2.span(packed), stays_within(source.threads, target.threads, flip)

    def lane_of(index: int) -> int:
        return sum(1 << k for k, bit in enumerate(source.lanes) if bit & index)

    def get(offset: int, lane: int) -> list[Reg]:
        elements = [tile[offset | k] for k in within]
        if stays:
            return elements
        base = context.of_thread([lane_of(bit) for bit in target.threads])
        number = w.remember((base, lane), lambda: w.op(ops.xor, base, lane))
        return context.shuffled(elements, lambda word: w.read_lane(word, number))

    result = Tile()
    for first in gf2.span(gf2.bits(target.register_mask & ~sum(packed))):
        found = [
            get(first & source.register_mask | choice, lane_of(first ^ flip)) for choice in gf2.span(choices)
        ]
        if choices:
            words = [context.pick(target, choices, each) for each in zip(*map(w.pack, found), strict=True)]
            found = [w.unpack(words, tile[0].dtype)]
        result.update(zip([first | k for k in within], found[0], strict=True))
    return result


def _share(context: Context, op: Op) -> Sequence[Tile]:
    layout = context.layout(op.operands[0])
    Buffer.of(context, op.result).write(context.operands(op)[0], layout, gf2.bits(layout.register_mask))
    return [{}]


def _slot(context: Context, op: Op) -> Sequence[Tile]:
    size = simt.buffer_layout(op.result).size * op.result.dtype.bytes
    return [{0: context.w.op(ops.mul, context.operands(op)[1][0], size)}]


def _fetch(context: Context, op: Op) -> Sequence[Tile]:
    return [Buffer.of(context, op.operands[0]).read(context.layout(op.result), op.attrs["order"])]


def _gather(context: Context, op: Op) -> Sequence[Tile]:
    """From a buffer in row-major order."""
    w, (source, indices), axis = context.w, op.operands, op.attrs["axis"]
    start, layout, dtype = Buffer.of(context, source).start, context.layout(op.result), source.dtype
    steps = [0] * gf2.log2(layout.size)
    for other in set(range(len(source.shape))) - {axis}:
        for bit, source_bit in zip(
            axis_bits(indices.shape, other), axis_bits(source.shape, other), strict=True
        ):
            steps[gf2.log2(bit)] = source_bit * dtype.bytes
    base = context.of_thread([gf2.apply(steps, bit) for bit in layout.threads])
    result = Tile()
    for k in context.offsets(op.result):
        index = w.cast(context.tiles[indices][k], u64 if indices.dtype.bits == 64 else u32)
        inside = w.op(ops.lt, index, source.shape[axis])
        position = w.cast(w.op(ops.and_, index, source.shape[axis] - 1), i32)
        offset = w.op(ops.add, base, w.op(ops.mul, position, axis_stride(source.shape, axis) * dtype.bytes))
        (element,) = w.unpack(
            w.load_shared(w.shared_address(offset, start + gf2.apply(steps, k)), dtype.bytes), dtype
        )
        result[k] = w.op(ops.select, inside, element, constant(0, dtype))
    return [result]


EMITTERS: dict[OpKind, Emitter] = {
    simt.convert: _convert,
    simt.share: _share,
    simt.ring: lambda context, op: [{}],
    simt.slot: _slot,
    simt.fetch: _fetch,
    ops.gather: _gather,
}
