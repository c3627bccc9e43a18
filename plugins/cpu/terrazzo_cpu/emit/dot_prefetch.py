"""While a product is computed, fetch the operands of the loop's next iteration into the cache.

The rows of an operand are short and far apart, which the hardware does not foresee. The next tile is taken
to lie as far from this one as this one does from the last; a wrong guess costs nothing but the fetch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.ir import Op, constant_of, ops
from terrazzo.ir.types import i64, pointer_to, u8, u64
from terrazzo.passes import Strided

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.emit.context import SCRATCH, Context
from terrazzo_cpu.emit.vectors import VectorWriter, index
from terrazzo_cpu.schedule.steps import Buffer, Dot, Nest, Schedule, Transpose

_LONGEST_BURST = 16
_MOST_LINES_IN_A_TRIP = 8
_DIVMOD = "udiv", "urem"


class Prefetchers(NamedTuple):
    """Those of a product's two operands."""

    left: Sequence[Prefetcher]
    right: Sequence[Prefetcher]

    @staticmethod
    def of(context: Context, dot: Dot) -> Prefetchers:
        operands = {dot.left}, set(dot.packing.reads if dot.packing else [dot.panels])
        left, right = (_loads_into(context.schedule, dot, buffers) for buffers in operands)
        left = [load for load in left if load not in right]
        return Prefetchers(*([Prefetcher(context, load) for load in loads] for loads in (left, right)))


def _loads_into(schedule: Schedule, dot: Dot, buffers: set[Buffer]) -> list[Op]:
    """The loads of row-major matrices, in the block of `dot`, that go straight into these buffers."""
    loads = []
    for step in reversed(schedule.steps[dot.block]):
        if step.position < dot.position and not buffers.isdisjoint(step.writes):
            if isinstance(step, Transpose) or (isinstance(step, Nest) and not step.actions):
                buffers.update(step.reads)
            if isinstance(step, Nest):
                loads += step.loads
    pointers = [(load, Strided.of(load.operands[0])) for load in loads if len(load.result.shape) == 2]
    return [load for load, pointer in pointers if pointer and constant_of(pointer.strides[1]) == 1]


class Prefetcher:
    """For one load. Make it at the start of the kernel."""

    def __init__(self, context: Context, load: Op) -> None:
        self._context = context
        self._load = load
        self._previous = context.w.variable(i64, initial=constant(0, i64))

    def next_tile(self) -> _Tile:
        w, pointer, tile = self._context.w, Strided.of(self._load.operands[0]), self._load.result
        assert pointer is not None
        base, previous = self._context.scalars[pointer.base], self._previous.get()
        self._previous.set(address := w.op(ops.bitcast, base, dtype=i64))
        ahead = w.op(ops.select, w.op(ops.eq, previous, 0), 0, w.op(ops.sub, address, previous))
        pitch = w.op(ops.mul, self._context.scalars[pointer.strides[0]], tile.dtype.bytes)
        lines = math.ceil(tile.shape[1] * tile.dtype.bytes / CACHE_LINE)
        return _Tile(w.op(ops.add, address, ahead), pitch, tile.shape[0], lines)


class _Tile(NamedTuple):
    """Rows of cache lines. The address and the pitch are integers."""

    address: Reg
    pitch: Reg
    rows: int
    lines: int

    def piece(self, w: VectorWriter, number: Reg, rows: int, lines: int) -> Reg:
        """Where one starts, if the tile is cut into pieces of that size, which are numbered row by row."""
        down, across = (w.instruction(name, number, index(math.ceil(self.lines / lines))) for name in _DIVMOD)
        offsets = (
            w.op(ops.mul, w.op(ops.mul, down, rows), self.pitch),
            w.op(ops.mul, across, lines * CACHE_LINE),
        )
        return w.op(ops.add, self.address, w.op(ops.add, *offsets))


def _fetch_lines(w: VectorWriter, address: Reg, lines: int) -> None:
    for line in range(lines):
        w.prefetch(w.offset(w.op(ops.bitcast, address, dtype=pointer_to(u8)), line * CACHE_LINE), level=2)


def _power_of_two_from(number: float) -> int:
    return 1 << (math.ceil(number) - 1).bit_length()


class Bursts:
    """Fetches the next tiles row by row, in equal shares, for code that has no long inner loop."""

    def __init__(self, w: VectorWriter, prefetchers: Sequence[Prefetcher], calls: int) -> None:
        self._w, self._calls = w, calls
        self._tiles = {each.next_tile(): w.variable(i64, initial=index(0)) for each in prefetchers}

    def fetch(self) -> None:
        w = self._w
        for tile, done in self._tiles.items():
            share = min(_power_of_two_from(tile.rows * tile.lines / self._calls), _LONGEST_BURST)
            lines, first = math.gcd(tile.lines, share), done.get()
            with w.when(w.op(ops.lt, first, tile.rows * tile.lines // lines)):
                for number in range(share // lines):
                    _fetch_lines(w, tile.piece(w, w.op(ops.add, first, number), 1, lines), lines)
                done.set(w.op(ops.add, first, share // lines))


class Trickle:
    """Fetches the next tiles from within an inner loop, a line or a few in each trip.

    A burst would take the buffers that the loop's own loads need. Each run of the loop goes down one column.
    """

    def __init__(self, w: VectorWriter, prefetchers: Sequence[Prefetcher], runs: int, trips: int) -> None:
        self._w, self._trips = w, trips
        self._tiles = [each.next_tile() for each in prefetchers]
        if self._tiles:
            self._run, self._address = self._w.variable(i64, initial=index(0)), self._w.variable(i64)
            share = self._tiles[0].rows * self._tiles[0].lines / (runs * trips)
            self._lines = math.gcd(
                self._tiles[0].lines, min(_power_of_two_from(share), _MOST_LINES_IN_A_TRIP)
            )

    def begin_run(self) -> None:
        if not self._tiles:
            return
        w, number = self._w, self._run.get()
        self._run.set(w.op(ops.add, number, 1))
        # With nothing left to fetch, it asks again and again for a line that is at hand.
        address, self._pitch = w.op(ops.bitcast, SCRATCH, dtype=i64), index(0)
        for tile in self._tiles:
            pieces = math.ceil(tile.rows / self._trips) * math.ceil(tile.lines / self._lines)
            is_its_turn = w.op(ops.lt, w.cast(number, u64), pieces)
            address = w.op(ops.select, is_its_turn, tile.piece(w, number, self._trips, self._lines), address)
            self._pitch, number = (
                w.op(ops.select, is_its_turn, tile.pitch, self._pitch),
                w.op(ops.sub, number, pieces),
            )
        self._address.set(address)

    def fetch(self) -> None:
        if self._tiles:
            _fetch_lines(self._w, address := self._address.get(), self._lines)
            self._address.set(self._w.op(ops.add, address, self._pitch))
