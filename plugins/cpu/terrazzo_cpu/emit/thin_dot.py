"""A product of few rows, which is bound by reading its right operand.

That operand is read once, along its rows, and is not packed. A block of it stays in registers while the rows
of the result go by. Each element is summed in the same order as in `matrix`, so that a row's result does not
depend on how many others there are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg

from terrazzo_cpu.emit.context import Context, Coord
from terrazzo_cpu.emit.dot_prefetch import Bursts, Prefetcher
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.micro_kernel import right_operand
from terrazzo_cpu.emit.transpose import TransposeEmitter
from terrazzo_cpu.schedule.steps import Dot, Transpose

#: The vectors across a block. Each is a chain of dependent additions.
_VECTORS = 2


def emit_thin_dot(context: Context, dot: Dot, prefetchers: Sequence[Prefetcher]) -> None:
    w, (depth, width) = context.w, dot.op.operands[1].shape
    lanes = w.native_lanes(dot.op.result.dtype)
    vectors = math.gcd(width // lanes, _VECTORS)
    height = math.gcd(depth, w.chip.vector_registers // (2 * _VECTORS))
    rows, columns = context.extents(dot, dot.op.result.shape)
    transposer = TransposeEmitter(context, dot.packing) if isinstance(dot.packing, Transpose) else None
    blocks = depth * width // (height * vectors * lanes) + (transposer.blocks if transposer else 0)
    fetch = Bursts(w, prefetchers, blocks).fetch
    if transposer:
        transposer.emit(fetch)
    _start_sums(context, dot, rows, columns)
    with (
        w.count(0, context.extent(dot.depth, depth), height) as first,
        w.count(0, columns, vectors * lanes) as column,
    ):
        fetch()
        down = [Coord(w.plus(first, k)) for k in range(height)]
        across = [Coord(w.plus(column, j * lanes), 1) for j in range(vectors)]
        block = {at: right_operand(context, dot, at, lanes) for at in itertools.product(down, across)}
        with w.count(0, rows) as row:
            places = {j: context.place(dot.result, (Coord(row), j)) for j in across}
            sums = {j: w.load(place.pointer, lanes) for j, place in places.items()}
            for k in down:
                factor = w.splat(
                    w.load(context.locate(*context.left_layout(dot), (Coord(row), k)).pointer), lanes
                )
                sums = {j: w.multiply_add(factor, block[k, j], total) for j, total in sums.items()}
            for j, total in sums.items():
                w.store(places[j].pointer, total)


def _start_sums(context: Context, dot: Dot, rows: Reg, columns: Reg) -> None:
    w, start, lanes = context.w, dot.op.operands[2], context.w.native_lanes(dot.op.result.dtype)
    if (buffer := context.schedule.buffers.get(start)) and buffer.root is dot.result.root:
        return
    with w.count(0, rows) as row, w.count(0, columns, lanes) as column:
        at = Coord(row), Coord(column, 1)
        context.write(
            context.place(dot.result, at), Evaluator(context, lanes, dot.computed).get(start, at), lanes
        )
