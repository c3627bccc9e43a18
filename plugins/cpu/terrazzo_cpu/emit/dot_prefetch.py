"""While a product is computed, fetch the operands of the loop's next iteration into the cache.

The rows of an operand are short and far apart, which the hardware does not foresee. The next tile is taken
to lie as far from this one as this one does from the last; a wrong guess costs nothing but the fetch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from terrazzo.codegen.llvm import constant
from terrazzo.ir import Op, constant_of, ops
from terrazzo.ir.types import i64, pointer_to, u8
from terrazzo.passes import Strided

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.emit.context import Context
from terrazzo_cpu.emit.vectors import index
from terrazzo_cpu.schedule.steps import Buffer, Dot, Nest, Schedule, Transpose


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


def share_out(prefetchers: Sequence[Prefetcher], calls: int, most_lines: int) -> Callable[[], None]:
    """A function that writes a fetch, of which this many get the next tiles, if `most_lines` at once do."""
    for prefetcher in prefetchers:
        prefetcher.begin(calls, most_lines)

    def fetch() -> None:
        for prefetcher in prefetchers:
            prefetcher.fetch()

    return fetch


class Prefetcher:
    """For one load. Make it at the start of the kernel."""

    def __init__(self, context: Context, load: Op) -> None:
        self._context = context
        self._load = load
        self._previous = context.w.variable(i64, initial=constant(0, i64))

    def begin(self, portions: int, most_lines: int) -> None:
        w, pointer, tile = self._context.w, Strided.of(self._load.operands[0]), self._load.result
        assert pointer is not None
        base, previous = self._context.scalars[pointer.base], self._previous.get()
        self._previous.set(address := w.op(ops.bitcast, base, dtype=i64))
        ahead = w.op(ops.select, w.op(ops.eq, previous, 0), 0, w.op(ops.sub, address, previous))
        self._stride = w.op(ops.mul, self._context.scalars[pointer.strides[0]], tile.dtype.bytes)
        self._start = w.op(ops.add, address, ahead)
        self._row_lines = math.ceil(tile.shape[1] * tile.dtype.bytes / CACHE_LINE)
        self._lines = tile.shape[0] * self._row_lines
        wanted = min(math.ceil(self._lines / portions), most_lines)
        #: A portion is some pieces, each of which lies within one row.
        self._piece = math.gcd(self._row_lines, 1 << (wanted - 1).bit_length())
        self._portion = math.ceil(wanted / self._piece) * self._piece
        self._done = w.variable(i64, initial=index(0))

    def fetch(self) -> None:
        w, done = self._context.w, self._done.get()
        with w.when(w.op(ops.lt, done, self._lines)):
            for line in (w.op(ops.add, done, k) for k in range(0, self._portion, self._piece)):
                row, column = (w.instruction(name, line, index(self._row_lines)) for name in ("udiv", "urem"))
                offset = w.op(ops.add, w.op(ops.mul, row, self._stride), w.op(ops.mul, column, CACHE_LINE))
                piece = w.op(ops.bitcast, w.op(ops.add, self._start, offset), dtype=pointer_to(u8))
                for k in range(self._piece):
                    w.prefetch(w.offset(piece, k * CACHE_LINE), level=2)
            self._done.set(w.op(ops.add, done, self._portion))
