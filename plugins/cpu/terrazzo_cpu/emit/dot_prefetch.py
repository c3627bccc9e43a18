"""While a product is computed, fetch the operands that it takes next into the cache.

The rows of an operand are short and far apart, which the hardware does not foresee. The next tile is taken
to lie as far from this one as this one does from the last; a wrong guess costs nothing but the fetch.
"""

from __future__ import annotations

import math

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.ir import Op, constant_of, ops
from terrazzo.ir.types import i64
from terrazzo.passes import Strided

from terrazzo_cpu.emit.context import Context
from terrazzo_cpu.emit.vectors import LINE, index
from terrazzo_cpu.schedule.steps import Dot, Nest, Schedule, Transpose

_MOST_LINES_AT_ONCE = 8


def operand_loads(schedule: Schedule, dot: Dot) -> list[Op]:
    """The loads of row-major matrices, in the block of `dot`, that go straight into its operands."""
    wanted, loads = (
        {dot.left, dot.panels, *(dot.left_nest.reads if dot.left_nest else ())},
        dot.left_nest.loads if dot.left_nest else [],
    )
    for step in reversed(schedule.steps[dot.block]):
        if step.position < dot.position and not wanted.isdisjoint(step.writes):
            if isinstance(step, Transpose) or (isinstance(step, Nest) and not step.actions):
                wanted.update(step.reads)
            if isinstance(step, Nest):
                loads += step.loads
            elif isinstance(step, Transpose) and step.load_nest:
                loads += step.load_nest.loads
    pointers = [(load, Strided.of(load.operands[0])) for load in loads if len(load.result.shape) == 2]
    return [load for load, pointer in pointers if pointer and constant_of(pointer.strides[1]) == 1]


class Prefetcher:
    """For one load. Make it at the start of the kernel."""

    def __init__(self, context: Context, dot: Dot, load: Op) -> None:
        self._context = context
        self._load = load
        #: Whether it is loaded a strip at a time. Then what comes next is a strip, and not a whole tile.
        self._in_strips = dot.left_nest is not None and load.result in dot.left_nest.computed
        self._previous = context.w.variable(i64, initial=constant(0, i64))

    def begin(self, strips: int, blocks: int) -> None:
        """Prepare for a call of `fetch` in each block of each strip."""
        w, pointer, tile = self._context.w, Strided.of(self._load.operands[0]), self._load.result
        assert pointer is not None
        base, previous = self._context.scalars[pointer.base], self._previous.get()
        self._previous.set(address := w.op(ops.bitcast, base, dtype=i64))
        self._this = address
        self._next = w.op(
            ops.add, address, w.op(ops.select, w.op(ops.eq, previous, 0), 0, w.op(ops.sub, address, previous))
        )
        self._stride = w.op(ops.mul, self._context.scalars[pointer.strides[0]], tile.dtype.bytes)
        self._row_lines = math.ceil(tile.shape[1] * tile.dtype.bytes / LINE)
        lines = math.ceil(tile.shape[0] / strips) * self._row_lines
        self._portion = min(math.ceil(lines / blocks), _MOST_LINES_AT_ONCE)
        #: Counts on from this tile's lines into the next one's.
        self._line = w.variable(i64, initial=index(tile.shape[0] * self._row_lines))

    def begin_strip(self, end_row: Reg) -> None:
        if self._in_strips:
            self._line.set(self._context.w.op(ops.mul, end_row, self._row_lines))

    def fetch(self) -> None:
        w, first, rows = self._context.w, self._line.get(), self._load.result.shape[0]
        with w.when(w.op(ops.lt, first, 2 * rows * self._row_lines)):
            for line in (w.op(ops.add, first, k) for k in range(self._portion)):
                row, column = (w.instruction(name, line, index(self._row_lines)) for name in ("udiv", "urem"))
                start = w.op(ops.sub, self._next, w.op(ops.mul, self._stride, rows))
                if self._in_strips:
                    start = w.op(ops.select, w.op(ops.lt, row, rows), self._this, start)
                offset = w.op(ops.add, w.op(ops.mul, row, self._stride), w.op(ops.mul, column, LINE))
                w.prefetch(
                    w.op(ops.bitcast, w.op(ops.add, start, offset), dtype=self._load.operands[0].dtype),
                    level=2,
                )
            self._line.set(w.op(ops.add, first, self._portion))
