"""Reductions, scans and histograms: in registers, then across lanes, then across warps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.conversion import ScanBits, aligned
from terrazzo.codegen.simt.layouts.layout import axis_bits
from terrazzo.codegen.simt.layouts.swizzle import row_major
from terrazzo.codegen.simt.layouts.views import closing_up
from terrazzo.ir import Op, OpKind, ops
from terrazzo.ir.types import i1, i32, u32, u64
from terrazzo.passes import single_combiner

#: One element of each of an op's tiles.
_Item = list[Reg]


class _Combiner:
    def __init__(self, context: Context, op: Op) -> None:
        self.context = context
        self.w = context.w
        self.region = op.regions[0]
        self.binary = single_combiner(op)
        self.layout = context.layout(op.operands[0])
        self.items = {k: [tile[k] for tile in context.operands(op)] for k in self.layout.offsets}

    def __call__(self, earlier: _Item, later: _Item) -> _Item:
        return self.context.call(self.region, [*earlier, *later])

    def select(self, condition: Reg, if_true: _Item, if_false: _Item) -> _Item:
        return [self.w.op(ops.select, condition, a, b) for a, b in zip(if_true, if_false, strict=True)]

    def partner(self, item: _Item, bit: int) -> _Item:
        """The item of the lane that differs in this index bit."""
        mask = 1 << self.layout.lanes.index(bit)
        return [self.context.shuffled([x], lambda word: self.w.exchange_lanes(word, mask))[0] for x in item]

    def with_partner(self, own: _Item, other: _Item, bit: int) -> _Item:
        """Both lanes must get the same result, even from a combiner that minds the order of its operands."""
        if self.binary:
            return self(own, other)
        lower = self.context.lacks(self.layout, bit)
        return self(self.select(lower, own, other), self.select(lower, other, own))

    def divide(self, first: _Item, second: _Item, bit: int) -> _Item:
        """Of two lanes that differ in this index bit, the lower folds the `first`s, the upper the rest."""
        lower = self.context.lacks(self.layout, bit)
        other = self.partner(self.select(lower, second, first), bit)
        return self.with_partner(self.select(lower, first, second), other, bit)

    def across_lanes(self, item: _Item, bits: int) -> _Item:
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


def _as_tiles(items: dict[int, _Item], op: Op) -> list[Tile]:
    return [{k: item[n] for k, item in items.items()} for n in range(len(op.results))]


def _pairs(offsets: Sequence[int]) -> Iterator[tuple[int, int]]:
    return zip(offsets[::2], offsets[1::2], strict=True)


def _fold(context: Context, op: Op) -> Sequence[Tile]:
    combine, bits = _Combiner(context, op), op.attrs["bits"]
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
    return _as_tiles(
        {gf2.apply(matrix, k): combine.across_lanes(item, bits) for k, item in items.items()}, op
    )


class _Scan(_Combiner):
    """A *stretch* is a thread's run of neighbours. Each is scanned, and then given all that precedes it."""

    def __init__(self, context: Context, op: Op) -> None:
        super().__init__(context, op)
        bits = ScanBits.of(self.layout, axis_bits(op.operands[0].shape, op.attrs["axis"]))
        assert bits is not None
        self.op, self.bits = op, bits

    def run(self) -> list[Tile]:
        items, bits, layout = self.items, self.bits, self.layout
        within = gf2.span(bits.inner)
        stretches = gf2.span(gf2.bits(layout.register_mask & ~sum(bits.inner)))
        befores, totals = {}, {}
        for first in stretches:
            for previous, k in itertools.pairwise(within):
                items[first | k] = self(items[first | previous], items[first | k])
            befores[first], totals[first] = self._scan_lanes(items[first | within[-1]])
        carries = self._scan_warps(totals)
        first_lane, first_warp = (self.context.lacks(layout, sum(x)) for x in (bits.lanes, bits.warps))
        for first in stretches:
            before, alone = befores[first], first_lane
            if (carry := carries[first]) is not None:
                no_carry = constant(False, i1) if first & sum(bits.outer) else first_warp
                joined = carry if before is None else self.select(first_lane, carry, self(carry, before))
                before = joined if before is None else self.select(no_carry, before, joined)
                alone = self.w.op(ops.and_, first_lane, no_carry)
            if before is not None:
                for k in within:
                    items[first | k] = self.select(alone, items[first | k], self(before, items[first | k]))
        return _as_tiles(items, self.op)

    def _scan_lanes(self, total: _Item) -> tuple[_Item | None, _Item]:
        """What the earlier lanes hold, which means nothing in the first, and what they all hold."""
        before, passed = None, 0
        for bit in self.bits.lanes:
            other = self.partner(total, bit)
            if before is None:
                before = other
            else:
                longer = self.select(self.context.lacks(self.layout, passed), other, self(other, before))
                before = self.select(self.context.lacks(self.layout, bit), before, longer)
            total, passed = self.with_partner(total, other, bit), passed | bit
        return before, total

    def _scan_warps(self, totals: dict[int, _Item]) -> dict[int, _Item | None]:
        """For each stretch, what earlier warps and registers hold. In the very first it means nothing."""
        bits, layout, carries = self.bits, self.layout, {}
        if bits.warps:
            totals = self._share_totals(totals)
        for row in gf2.span(gf2.bits(layout.register_mask & ~sum(bits.inner + bits.outer))):
            running: _Item | None = None
            for outer in gf2.span(bits.outer):
                choices = []
                for warp in gf2.span(bits.warps):
                    total = totals[row | outer | warp]
                    choices.append(running or total)
                    running = total if running is None else self(running, total)
                picked = [self.context.pick(layout, bits.warps, each) for each in zip(*choices, strict=True)]
                carries[row | outer] = picked if outer or bits.warps else None
        return carries

    def _share_totals(self, totals: dict[int, _Item]) -> dict[int, _Item]:
        context, start, buffers = self.context, self.op.notes["offset"], []
        writer, reader, registers = self.bits.exchange(self.layout)
        for value, tile in zip(self.op.results, _as_tiles(totals, self.op), strict=True):
            shared = self.bits.totals(self.layout, value.dtype.bytes, context.hardware)
            buffers.append(Buffer(context, shared, value.dtype, start))
            buffers[-1].write(tile, writer, registers[len(self.bits.warps) :])
            start += aligned(shared.size * value.dtype.bytes)
        self.w.barrier()
        tiles = [buffer.read(reader, registers) for buffer in buffers]
        return {k: [tile[k] for tile in tiles] for k in tiles[0]}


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
    ops.scan: lambda context, op: _Scan(context, op).run(),
    ops.histogram: _histogram,
}
