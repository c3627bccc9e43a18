"""Scans: in registers, then across lanes, then across warps."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.collective import Combiner, Item, as_tiles
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.conversion import ScanBits, aligned
from terrazzo.codegen.simt.layouts.layout import axis_bits
from terrazzo.ir import Op, OpKind, ops
from terrazzo.ir.types import i1

#: From eight warps on, lanes scan the warps' totals sooner than each thread does by itself.
_MANY_WARP_BITS = 3


class _Scan(Combiner):
    """A *stretch* is a thread's run of neighbours. Each is scanned, and then given all that precedes it."""

    def __init__(self, context: Context, op: Op) -> None:
        super().__init__(context, op)
        bits = ScanBits.of(self.layout, axis_bits(op.operands[0].shape, op.attrs["axis"]))
        assert bits is not None
        self.op, self.bits = op, bits
        #: The bits of a lane's number that run along the axis, if `shift_lanes` can follow them.
        self.run_of_lanes = [1 << self.layout.lanes.index(bit) for bit in bits.lanes]
        if not context.hardware.shifts_lanes or any(
            b != 2 * a for a, b in itertools.pairwise(self.run_of_lanes)
        ):
            self.run_of_lanes = []

    def run(self) -> list[Tile]:
        items, bits, layout = self.items, self.bits, self.layout
        within = gf2.span(bits.inner)
        stretches = gf2.span(gf2.bits(layout.register_mask & ~sum(bits.inner)))
        befores, totals = dict[int, Item | None](), dict[int, Item]()
        for first in stretches:
            for previous, k in itertools.pairwise(within):
                items[first | k] = self(items[first | previous], items[first | k])
            last = first | within[-1]
            if not self.run_of_lanes:
                befores[first], totals[first] = self._by_exchanges(items[last])
                continue
            totals[first] = self._by_shifts(items[last], self.run_of_lanes)
            if bits.inner:
                befores[first] = self._shifted(totals[first], self.run_of_lanes[0])
            else:
                befores[first], items[last] = None, totals[first]
        carries = self._scan_warps(totals)
        first_warp = self.context.lacks(layout, sum(bits.warps))
        first_lane = self.context.lacks(layout, sum(bits.lanes) if befores[0] else 0)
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
        return as_tiles(items, self.op)

    def _moved(self, item: Item, move: Callable[[Reg], Reg]) -> Item:
        return [self.context.shuffled([x], move)[0] for x in item]

    def _shifted(self, item: Item, distance: int) -> Item:
        return self._moved(item, lambda word: self.w.shift_lanes(word, distance))

    def _of_lane(self, item: Item, run: Sequence[int], place: Reg | int) -> Item:
        """The item of the lane whose number has `place` in the bits of `run`, and is otherwise this one's."""
        others = self.w.op(ops.and_, self.context.thread, self.context.hardware.warp_size - 1 - sum(run))
        return self._moved(item, functools.partial(self.w.read_lane, lane=self.w.op(ops.or_, others, place)))

    def _by_shifts(self, item: Item, run: Sequence[int]) -> Item:
        """Kogge and Stone's scan: what this lane and the earlier ones hold, so the last has the total."""
        place = self.w.op(ops.and_, self.context.thread, sum(run))
        for distance in run:
            longer = self(self._shifted(item, distance), item)
            item = self.select(self.w.op(ops.lt, place, distance), item, longer)
        return item

    def _by_exchanges(self, total: Item) -> tuple[Item | None, Item]:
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

    def _scan_warps(self, totals: dict[int, Item]) -> dict[int, Item | None]:
        """For each stretch, what earlier warps and registers hold. In the very first it means nothing."""
        bits, layout, carries = self.bits, self.layout, {}
        if _MANY_WARP_BITS <= len(bits.warps) <= len(self.run_of_lanes):
            return self._scan_warps_in_lanes(totals)
        if bits.warps:
            totals = self._share_totals(totals)
        elif self.run_of_lanes and bits.outer:
            run, last = self.run_of_lanes, sum(bits.outer)
            totals = {
                k: x if k & last == last else self._of_lane(x, run, sum(run)) for k, x in totals.items()
            }
        for row in gf2.span(gf2.bits(layout.register_mask & ~sum(bits.inner + bits.outer))):
            running: Item | None = None
            for outer in gf2.span(bits.outer):
                choices = []
                for warp in gf2.span(bits.warps):
                    total = totals[row | outer | warp]
                    choices.append(running or total)
                    running = total if running is None else self(running, total)
                picked = [self.context.pick(layout, bits.warps, each) for each in zip(*choices, strict=True)]
                carries[row | outer] = picked if outer or bits.warps else None
        return carries

    def _scan_warps_in_lanes(self, totals: dict[int, Item]) -> dict[int, Item | None]:
        """Each lane takes the total of one warp."""
        w, bits, carries = self.w, self.bits, dict[int, Item | None]()
        run, outer = self.run_of_lanes[: len(bits.warps)], sum(bits.outer)
        place_of = dict(zip(bits.warps, run, strict=True))
        own = self.context.of_thread([place_of.get(bit, 0) for bit in self.layout.threads])
        previous, is_first = w.op(ops.and_, w.op(ops.sub, own, run[0]), sum(run)), w.op(ops.eq, own, 0)
        running: dict[int, Item] = {}
        for first, total in sorted(self._share_totals(totals, run).items()):
            through, earlier = self._by_shifts(total, run), running.get(first & ~outer)
            through = self(earlier, through) if earlier else through
            carry = self._of_lane(through, run, previous)
            carries[first] = self.select(is_first, earlier, carry) if earlier else carry
            if first & outer != outer:
                running[first & ~outer] = self._of_lane(through, run, sum(run))
        return carries

    def _share_totals(self, totals: dict[int, Item], run: Sequence[int] = ()) -> dict[int, Item]:
        """The totals of all warps: in each thread's registers, or else along this `run` of lanes."""
        context, start, buffers = self.context, self.op.notes["offset"], []
        writer, reader, registers = self.bits.exchange(self.layout)
        stretches = registers[len(self.bits.warps) :]
        if run:
            taken = dict(zip(run, self.bits.warps, strict=True))
            lanes = tuple(taken.get(1 << k, bit) for k, bit in enumerate(reader.lanes))
            reader, registers = dataclasses.replace(reader, lanes=lanes), stretches
        for value, tile in zip(self.op.results, as_tiles(totals, self.op), strict=True):
            shared = self.bits.totals(self.layout, value.dtype.bytes, context.hardware)
            buffers.append(Buffer(context, shared, value.dtype, start))
            buffers[-1].write(tile, writer, stretches, copy=sum(self.run_of_lanes))
            start += aligned(shared.size * value.dtype.bytes)
        self.w.barrier()
        tiles = [buffer.read(reader, registers) for buffer in buffers]
        return {k: [tile[k] for tile in tiles] for k in tiles[0]}


EMITTERS: dict[OpKind, Emitter] = {ops.scan: lambda context, op: _Scan(context, op).run()}
