"""The matrix product, as a micro-kernel that keeps a block of the result in registers; and transposition."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Type, ops

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.emit.context import ORIGIN, Context, Coord, Index
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.prefetch import Prefetcher
from terrazzo_cpu.emit.vectors import TRUE, index
from terrazzo_cpu.paired_dot import paired_dot
from terrazzo_cpu.schedule.steps import Dot, Transpose


class RegisterBlock(NamedTuple):
    """The part of a product that is summed at once: `rows` by `vectors` registers of `lanes` elements."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @staticmethod
    def choose(chip: Chip, result: Type) -> RegisterBlock:
        """Leaves registers for a row of the right operand, an element of the left, and a product."""
        lanes = chip.vector_bytes // result.dtype.bytes
        vectors = chip.vector_registers // 8
        while vectors > 1 and (vectors // 2) * lanes >= result.shape[-1]:
            vectors //= 2
        return RegisterBlock(min((chip.vector_registers - vectors - 2) // vectors, 8), vectors, lanes)


def emit_dot(context: Context, dot: Dot, prefetchers: Sequence[Prefetcher]) -> None:
    w, (*batch, rows, columns) = context.w, dot.op.result.shape
    block = RegisterBlock.choose(w.chip, dot.op.result.type)
    for prefetcher in prefetchers:
        prefetcher.begin(math.ceil(rows / block.rows) * math.ceil(columns / block.columns))
    with contextlib.ExitStack() as loops:
        matrix = tuple(Coord(loops.enter_context(w.count(0, size))) for size in batch)
        for first_row, row_end, height in _strips(rows, block.rows, rebalance=True):
            with w.count(first_row, row_end, height) as row:
                for first_column, column_end, width in _strips(columns, block.columns, rebalance=False):
                    with w.count(first_column, column_end, width) as column:
                        for prefetcher in prefetchers:
                            prefetcher.fetch()
                        _multiply_block(context, dot, matrix, row, column, height, width, block.lanes)


def _strips(size: int, most: int, rebalance: bool) -> list[tuple[int, int, int]]:
    """Cut `size` into strips of at most two widths, as `(start, stop, width)`.

    A very thin strip has too few sums to hide the latency of an FMA, so `rebalance` shares the rest out.
    """
    count, width = -(-size // most), most
    whole = size // most * most
    narrow = size - whole
    if rebalance and narrow:
        narrow = size // count
        width, whole = narrow + 1, size % count * (narrow + 1)
    return [strip for strip in ((0, whole, width), (whole, size, narrow)) if strip[0] < strip[1]]


def _multiply_block(
    context: Context, dot: Dot, matrix: Index, row: Reg, column: Reg, height: int, width: int, lanes: int
) -> None:
    w, (left, _, acc), dtype = context.w, dot.op.operands, dot.op.result.dtype
    offsets = range(0, width, lanes)
    valid = {j: TRUE if j + lanes <= width else w.below(index(j), index(width), lanes) for j in offsets}
    at = {
        (i, j): (*matrix, Coord(w.op(ops.add, row, i)), Coord(w.op(ops.add, column, j), 1))
        for i in range(height)
        for j in offsets
    }
    sums = {
        (i, j): w.variable(dtype, lanes, Evaluator(context, lanes, valid=valid[j]).get(acc, at[i, j]))
        for i, j in at
    }

    strip = context.locate(
        context.start_of(dot.left), dot.left_strides, (*matrix, Coord(row), ORIGIN)
    ).pointer
    panel = context.place(dot.panels, (*matrix, ORIGIN, Coord(column))).pointer
    row_stride, depth_stride = dot.left_strides[-2:]
    with w.count(0, left.shape[-1]) as k:
        right_row = w.offset(panel, w.op(ops.mul, k, dot.panels.panel))
        left_column = w.offset(strip, w.op(ops.mul, k, depth_stride))
        rights = {j: w.op(ops.select, valid[j], w.load(w.offset(right_row, j), lanes), 0) for j in offsets}
        for i in range(height):
            element = w.splat(w.load(w.offset(left_column, i * row_stride)), lanes)
            for j in offsets:
                sums[i, j].set(_multiply_add(context, dot, element, rights[j], sums[i, j].get()))

    result = context.schedule.buffers[dot.op.result]
    for i, j in at:
        context.write(context.place(result, at[i, j]), sums[i, j].get(), lanes, valid[j])


def _multiply_add(context: Context, dot: Dot, left: Reg, right: Reg, total: Reg) -> Reg:
    w = context.w
    if total.dtype.is_float:
        return w.intrinsic("fmuladd", left, right, total)
    product = w.multiply_pairs(left, right) if dot.op.kind is paired_dot else w.op(ops.mul, left, right)
    return w.op(ops.add, total, product)


def emit_transpose(context: Context, step: Transpose) -> None:
    """In square blocks, each loaded as rows, shuffled in registers, and stored as rows."""
    w, shape = context.w, step.value.shape
    assert step.value.op is not None
    order = step.value.op.attrs["order"]
    # `across` is the axis of the result that is contiguous in the source.
    across, last = order.index(len(shape) - 1), len(shape) - 1
    sizes = shape[across] | shape[last] | step.target.panel
    side = min(sizes & -sizes, 8, max(w.native_lanes(step.value.dtype), 2))

    def shifted(at: list[Reg], axis: int, by: int) -> list[Coord]:
        return [Coord(w.op(ops.add, first, by) if k == axis else first) for k, first in enumerate(at)]

    with contextlib.ExitStack() as loops:
        corner = [index(0)] * len(shape)
        for axis in _order_of_loops(order):
            corner[axis] = loops.enter_context(w.count(0, shape[axis], side if axis in (across, last) else 1))
        rows = []
        for k in range(side):
            at = shifted(corner, last, k)
            source = tuple(at[order.index(axis)] for axis in range(len(shape)))
            rows.append(w.load(context.place(step.source, source).pointer, side))
        for k, transposed in enumerate(_transposed(context, rows)):
            w.store(context.place(step.target, tuple(shifted(corner, across, k))).pointer, transposed)


def _order_of_loops(order: tuple[int, ...]) -> list[int]:
    """The result's axes, in the order that the source has them."""
    return [order.index(axis) for axis in range(len(order))]


def _transposed(context: Context, rows: list[Reg]) -> list[Reg]:
    """Each round swaps one bit of the row number with the same bit of the lane number."""
    side, bit = len(rows), 1
    while bit < side:
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        high = [side + lane if lane & bit else lane + bit for lane in range(side)]
        rows = [
            context.w.shuffle(rows[k & ~bit], high if k & bit else low, rows[k | bit]) for k in range(side)
        ]
        bit *= 2
    return rows
