"""A product of packed panels, in which a block of the result stays in vector registers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.ir import ops
from terrazzo.ir.types import i32

from terrazzo_cpu.emit.context import ORIGIN, Context, Coord, Index, Place
from terrazzo_cpu.emit.denormals import multiply_widened
from terrazzo_cpu.emit.dot_prefetch import Prefetcher, Trickle
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.vectors import TRUE, as_pointer_to, index
from terrazzo_cpu.products import PackedProduct, RegisterBlock
from terrazzo_cpu.schedule.steps import Dot, Nest

#: The most instructions that multiply in one trip of the innermost loop. A large product gets twice that.
_UNROLLED_PRODUCTS = 48
#: In bytes of the result. The first-level cache does not keep that much from one product to the next.
_LARGE = 1 << 16


class MicroKernel:
    def __init__(
        self, context: Context, dot: Dot, matrix: Index, packed: PackedProduct | None, widens: bool = False
    ) -> None:
        """With `widens`, packed operands are multiplied without their instruction, in short and slow code."""
        self._context, self._w, self._dot, self._matrix = context, context.w, dot, matrix
        self._packed, self._widens = packed, widens
        result, self._depth = dot.op.result.type, dot.op.operands[1].shape[-2]
        block = RegisterBlock.choose(context.w.chip, result)
        self._block = block._replace(rows=1) if widens else block
        self._is_large = dot.result.bytes >= _LARGE
        # LLVM regroups a chain of integer additions, and then runs out of registers.
        unrolls = (packed.accumulates if packed else result.dtype.is_float) and not widens
        most = (_UNROLLED_PRODUCTS << self._is_large) // (min(block.rows, result.shape[-2]) * block.vectors)
        self._unrolling = math.gcd(self._depth, 1 << most.bit_length() - 1) if unrolls else 1

    def emit(self, prefetchers: Sequence[Prefetcher]) -> None:
        w, shape, block = self._w, self._dot.op.result.shape, self._block
        *_, self._rows, self._columns = self._context.extents(self._dot, shape)
        self._live_depth = self._context.extent(self._dot.depth, self._depth, self._unrolling)
        strips = math.ceil(shape[-2] / block.rows)
        blocks = strips * math.ceil(shape[-1] / block.columns)
        self._trickle = Trickle(w, prefetchers, blocks, self._depth // self._unrolling)
        if isinstance(self._dot.packing, Nest):
            self._pack_and_multiply(first_height=shape[-2] - (strips - 1) * block.rows)
        else:
            self._multiply_evenly(strips)

    def _pack_and_multiply(self, first_height: int) -> None:
        """The first strip fills the panels as it goes, which hides the copying behind its arithmetic."""
        self._multiply_strip(index(0), first_height, is_rare=True, packs=True)
        if first_height < self._dot.op.result.shape[-2]:
            with self._w.count(first_height, self._rows, self._block.rows) as row:
                self._multiply_strip(row, self._block.rows, is_rare=False)

    def _multiply_evenly(self, strips: int) -> None:
        """A very thin strip has too few sums to hide the latency of an FMA, so there are just two heights."""
        w, (short, tall_ones) = self._w, divmod(self._dot.op.result.shape[-2], strips)
        with w.count(0, strips) as strip, contextlib.ExitStack() as branches:
            row = w.op(ops.add, w.op(ops.mul, strip, short), w.op(ops.minimum, strip, tall_ones))
            if self._rows.known is None:
                branches.enter_context(w.when(w.op(ops.lt, row, self._rows)))
            if tall_ones:
                otherwise = branches.enter_context(w.when(w.op(ops.lt, strip, tall_ones)))
                self._multiply_strip(row, short + 1, is_rare=2 * tall_ones < strips)
                otherwise()
            self._multiply_strip(row, short, is_rare=2 * tall_ones >= strips)

    def _multiply_strip(self, row: Reg, height: int, is_rare: bool, packs: bool = False) -> None:
        """The rarer height is hardly unrolled, which saves much of the time to compile."""
        unrolling = math.ceil(self._unrolling / 4) if is_rare else self._unrolling
        w, size, panel = self._w, self._dot.op.result.shape[-1], self._block.columns
        whole = size - size % panel
        for start, stop, width in ((0, whole, panel), (whole, size, size - whole)):
            if start < stop:
                with w.count(start, w.op(ops.minimum, self._columns, stop), width) as column:
                    self._multiply_block(row, column, height, width, unrolling, packs)

    def _multiply_block(
        self, row: Reg, column: Reg, height: int, width: int, unrolling: int, packs: bool
    ) -> None:
        context, w, dot, lanes, packed = self._context, self._w, self._dot, self._block.lanes, self._packed
        dtype, offsets = dot.op.result.dtype, range(0, width, lanes)
        valid = {j: TRUE if j + lanes <= width else w.below(index(j), index(width), lanes) for j in offsets}
        rows = [(*self._matrix, Coord(w.plus(row, i))) for i in range(height + 1)]
        columns = {j: Coord(w.plus(column, j), 1) for j in offsets}
        at = {(i, j): (*rows[i], columns[j]) for i in range(height) for j in offsets}

        def accumulator(i: int, j: int) -> Reg:
            return Evaluator(context, lanes, dot.computed, valid[j]).get(dot.op.operands[2], at[i, j])

        # An instruction that flushes must not see the accumulator, which may be denormal.
        adds_last = packed is not None and packed.flushes
        zero = constant(-0.0, dtype) if adds_last else None
        sums = {key: w.variable(dtype, lanes, zero or accumulator(*key)) for key in at}

        start, strides = context.left_layout(dot)
        lines = [
            context.locate(start, strides, (*self._wanted(each), ORIGIN)).pointer for each in rows[:height]
        ]
        panel = context.place(dot.panels, (*self._matrix, ORIGIN, Coord(column))).pointer
        # The blocks of a strip share out the fetching of the next strip's sums.
        next_sums = w.offset(
            context.place(dot.result, (*rows[height], ORIGIN)).pointer, w.op(ops.mul, column, height)
        )

        def add_products(k: Coord) -> None:
            right_row = context.locate(panel, [dot.panels.panel], (k,)).pointer
            rights = {}
            for j in offsets:
                if packs:
                    right = right_operand(context, dot, (*self._matrix, k, columns[j]), lanes, valid[j])
                    w.store(w.offset(right_row, j), right)
                else:
                    right = w.load(w.offset(right_row, j), lanes)
                rights[j] = w.op(ops.select, valid[j], right, 0)
            for i, line in enumerate(lines):
                address = context.locate(line, [packed.terms if packed else strides[-1]], (k,)).pointer
                element = w.splat(w.load(as_pointer_to(address, i32) if packed else address), lanes)
                for j in offsets:
                    sums[i, j].set(self._multiply_add(element, w.splat(rights[j], lanes), sums[i, j].get()))

        self._trickle.begin_run()
        with w.count(0, self._live_depth, unrolling) as k:
            self._trickle.fetch()
            if self._is_large:
                w.prefetch(
                    w.offset(next_sums, w.op(ops.mul, k, math.ceil(height * width / self._depth))), level=1
                )
            for step in range(unrolling):
                add_products(Coord(w.plus(k, step)))

        for key in at if adds_last else ():
            sums[key].set(w.op(ops.add, accumulator(*key), sums[key].get()))
        corner, pitch = context.place(dot.result, at[0, 0]).pointer, dot.op.result.shape[-1]
        for i, j in at:
            context.write(Place(w.offset(corner, i * pitch + j), 1), sums[i, j].get(), lanes, valid[j])

    def _wanted(self, row: Index) -> Index:
        """Or else the last row that is. The others hold rubbish, and its denormals would be very slow."""
        w, (*matrix, (first, _)) = self._w, row
        last = w.op(ops.maximum, w.op(ops.sub, self._rows, 1), 0)
        return row if self._rows.known else (*matrix, Coord(w.op(ops.minimum, first, last)))

    def _multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        if self._packed is None:
            return self._w.multiply_add(left, right, total)
        if self._widens:
            return multiply_widened(self._w, left, right, total)
        return self._w.multiply_packed(self._packed, left, right, total)


def right_operand(context: Context, dot: Dot, at: Index, lanes: int, valid: Reg = TRUE) -> Reg:
    """A vector of it, from where it would be packed if the product does that itself."""
    if not isinstance(dot.packing, Nest):
        return context.w.load(context.place(dot.panels, at).pointer, lanes)
    evaluator = Evaluator(context, lanes, dot.packing.computed, valid)
    return context.w.splat(evaluator.get(dot.op.operands[1], at), lanes)
