"""Reductions and histograms: in registers, then across lanes, then across warps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.swizzle import row_major
from terrazzo.codegen.simt.layouts.views import closing_up
from terrazzo.ir import Op, OpKind, ops
from terrazzo.ir.types import i32, u32, u64
from terrazzo.passes import single_combiner

#: One element of each of an op's tiles.
Item = list[Reg]


class Combiner:
    """The region of a reduction or a scan, and the items that a thread holds."""

    def __init__(self, context: Context, op: Op) -> None:
        self.context = context
        self.w = context.w
        self.region = op.regions[0]
        self.binary = single_combiner(op)
        self.layout = context.layout(op.operands[0])
        self.items = {k: [tile[k] for tile in context.operands(op)] for k in self.layout.offsets}

    def __call__(self, earlier: Item, later: Item) -> Item:
        return self.context.call(self.region, [*earlier, *later])

    def select(self, condition: Reg, if_true: Item, if_false: Item) -> Item:
        return [self.w.op(ops.select, condition, a, b) for a, b in zip(if_true, if_false, strict=True)]

    def partner(self, item: Item, bit: int) -> Item:
        """The item of the lane that differs in this index bit."""
        mask = 1 << self.layout.lanes.index(bit)
        return [self.context.shuffled([x], lambda word: self.w.exchange_lanes(word, mask))[0] for x in item]

    def with_partner(self, own: Item, other: Item, bit: int) -> Item:
        """Both lanes must get the same result, even from a combiner that minds the order of its operands."""
        if self.binary:
            return self(own, other)
        lower = self.context.lacks(self.layout, bit)
        return self(self.select(lower, own, other), self.select(lower, other, own))

    def divide(self, first: Item, second: Item, bit: int) -> Item:
        """Of two lanes that differ in this index bit, the lower folds the `first`s, the upper the rest."""
        lower = self.context.lacks(self.layout, bit)
        other = self.partner(self.select(lower, second, first), bit)
        return self.with_partner(self.select(lower, first, second), other, bit)

    def across_lanes(self, item: Item, bits: int) -> Item:
        lanes = sum(1 << k for k, bit in enumerate(self.layout.lanes) if bit & bits)
        plain = self.binary if self.binary and not self.binary.attrs.get("propagate_nan") else None
        if lanes and plain and (folded := self.w.reduce_lanes(plain.kind, item[0], lanes)):
            return [folded]
        for bit in gf2.bits(bits & sum(self.layout.lanes)):
            item = self(item, self.partner(item, bit))
        if self.binary or not lanes:
            return item
        # The combiner may mind the order of its operands, which only the first lane had right in each step.
        first = self.w.op(ops.and_, self.context.thread, self.context.hardware.warp_size - 1 & ~lanes)
        return [self.context.shuffled([x], lambda word: self.w.read_lane(word, first))[0] for x in item]


def as_tiles(items: dict[int, Item], op: Op) -> list[Tile]:
    return [{k: item[n] for k, item in items.items()} for n in range(len(op.results))]


def _pairs(offsets: Sequence[int]) -> Iterator[tuple[int, int]]:
    return zip(offsets[::2], offsets[1::2], strict=True)


def _fold(context: Context, op: Op) -> Sequence[Tile]:
    combine, bits = Combiner(context, op), op.attrs["bits"]
    items, matrix = combine.items, closing_up(combine.layout.size, bits)
    held = gf2.bits(bits & combine.layout.register_mask)
    in_pairs = combine.binary is not None and context.w.op_on_pairs(combine.binary)
    for bit in reversed(held) if in_pairs else held:
        firsts = [k for k in items if not k & bit]
        if combine.binary is not None and in_pairs and len(firsts) > 1:
            sides = ([[items[k | side][0] for k in pair] for side in (0, bit)] for pair in _pairs(firsts))
            sums = (x for operands in sides for x in context.w.emit_pair(combine.binary, operands))
            items = {k: [x] for k, x in zip(firsts, sums, strict=True)}
        else:
            items = {k: combine(items[k], items[k | bit]) for k in firsts}
    takes = dict(zip(combine.layout.lanes, context.layout(op.results[0]).lanes, strict=True))
    for bit in gf2.bits(bits & sum(combine.layout.lanes)):
        if takes[bit]:
            half = 1 << matrix.index(takes[bit])
            items = {
                k: combine.divide(item, items[k | half], bit) for k, item in items.items() if not k & half
            }
            bits ^= bit
    return as_tiles({gf2.apply(matrix, k): combine.across_lanes(item, bits) for k, item in items.items()}, op)


def _histogram(context: Context, op: Op) -> Sequence[Tile]:
    w, (values, masks), bins = context.w, context.operands(op), op.attrs["bins"]
    source, layout = context.layout(op.operands[0]), context.layout(op.result)
    counts = Buffer(context, row_major(bins, 4, context.hardware), i32, op.notes["offset"])
    counts.write(dict.fromkeys(layout.offsets, constant(0, i32)), layout, gf2.bits(layout.register_mask))
    w.barrier()
    for k in source.offsets:
        value = w.cast(values[k], u64 if values[k].dtype.bits == 64 else u32)
        conditions = masks[k], w.op(ops.lt, value, bins), context.is_first(source.copy_mask)
        with w.when(context.all_of(conditions)):
            w.add_shared(
                w.shared_address(w.op(ops.mul, w.cast(value, i32), 4), counts.start), constant(1, i32)
            )
    w.barrier()
    return [counts.read(layout, gf2.bits(layout.register_mask))]


EMITTERS: dict[OpKind, Emitter] = {
    simt.fold: _fold,
    ops.histogram: _histogram,
}
