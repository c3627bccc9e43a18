"""The matrix product, as a micro-kernel that keeps a block of the result in registers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from functools import partial

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.ir import ops
from terrazzo.ir.types import i32

from terrazzo_cpu.emit.amx import fits_tiles, multiply_tiles
from terrazzo_cpu.emit.context import ORIGIN, Context, Coord, Index
from terrazzo_cpu.emit.denormals import may_meet_denormals, multiply_widened
from terrazzo_cpu.emit.dot_prefetch import Prefetcher, Prefetchers, share_out
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.nest import NestEmitter
from terrazzo_cpu.emit.thin_dot import emit_thin_dot
from terrazzo_cpu.emit.transpose import TransposeEmitter
from terrazzo_cpu.emit.vectors import TRUE, as_pointer_to, index
from terrazzo_cpu.products import PACKED_PRODUCTS, THIN_ROWS, PackedProduct, RegisterBlock
from terrazzo_cpu.schedule.steps import Dot, Nest

#: The most products in one trip of the innermost loop.
_UNROLLED_PRODUCTS = 48
_MOST_LINES_AT_ONCE = 8


def emit_dot(context: Context, dot: Dot, prefetchers: Prefetchers) -> None:
    w, shape = context.w, dot.op.result.shape
    with contextlib.ExitStack() as branch:
        if dot.may_be_thin:
            if shape[0] <= THIN_ROWS:
                return emit_thin_dot(context, dot, prefetchers.right)
            otherwise = branch.enter_context(w.when(w.op(ops.le, context.extents(dot, shape)[0], THIN_ROWS)))
            emit_thin_dot(context, dot, prefetchers.right)
            otherwise()
        if isinstance(dot.packing, Nest):
            NestEmitter(context, dot.packing).emit()
        elif dot.packing:
            TransposeEmitter(context, dot.packing).emit()
        matrix = tuple(Coord(branch.enter_context(w.count(0, size))) for size in shape[:-2])
        _multiply_panels(context, dot, matrix, [*prefetchers.left, *prefetchers.right])


def _multiply_panels(context: Context, dot: Dot, matrix: Index, prefetchers: list[Prefetcher]) -> None:
    w, packed = context.w, _packed_product(dot)
    with contextlib.ExitStack() as branch:
        if packed and packed.flushes:
            otherwise = branch.enter_context(w.when(may_meet_denormals(context, dot, matrix), likely=False))
            with w.count(0, context.extents(dot, dot.op.result.shape)[-2]) as row:
                _multiply_strip(context, dot, matrix, row, 1, lambda: None, widens=True)
            otherwise()
        if packed and packed.tile_instruction and w.chip.has_amx and fits_tiles(dot):
            multiply_tiles(context, dot, matrix, packed, prefetchers)
        else:
            _multiply_strips(context, dot, matrix, prefetchers)


def _multiply_strips(context: Context, dot: Dot, matrix: Index, prefetchers: list[Prefetcher]) -> None:
    w, shape = context.w, dot.op.result.shape
    block, wanted_rows = RegisterBlock.choose(w.chip, dot.op.result.type), context.extents(dot, shape)[-2]
    # A very thin strip has too few sums to hide the latency of an FMA, so all have one of two heights.
    strips = math.ceil(shape[-2] / block.rows)
    short, tall_ones = divmod(shape[-2], strips)
    fetch = share_out(prefetchers, strips * math.ceil(shape[-1] / block.columns), _MOST_LINES_AT_ONCE)
    with w.count(0, strips) as strip, contextlib.ExitStack() as branches:
        row = w.op(ops.add, w.op(ops.mul, strip, short), w.op(ops.minimum, strip, tall_ones))
        if wanted_rows.known is None:
            branches.enter_context(w.when(w.op(ops.lt, row, wanted_rows)))
        if tall_ones:
            otherwise = branches.enter_context(w.when(w.op(ops.lt, strip, tall_ones)))
            _multiply_strip(context, dot, matrix, row, short + 1, fetch)
            otherwise()
        _multiply_strip(context, dot, matrix, row, short, fetch)


def _multiply_strip(
    context: Context,
    dot: Dot,
    matrix: Index,
    row: Reg,
    height: int,
    fetch: Callable[[], None],
    widens: bool = False,
) -> None:
    w, shape = context.w, dot.op.result.shape
    block, wanted = RegisterBlock.choose(w.chip, dot.op.result.type), context.extents(dot, shape)[-1]
    whole = shape[-1] - shape[-1] % block.columns
    for start, stop, width in ((0, whole, block.columns), (whole, shape[-1], shape[-1] - whole)):
        if start < stop:
            with w.count(start, w.op(ops.minimum, wanted, stop), width) as column:
                fetch()
                _multiply_block(context, dot, matrix, row, column, (height, width), block.lanes, widens)


def _packed_product(dot: Dot) -> PackedProduct | None:
    return PACKED_PRODUCTS.get(dot.op.attrs.get("instruction", ""))


def _multiply_block(
    context: Context,
    dot: Dot,
    matrix: Index,
    row: Reg,
    column: Reg,
    shape: tuple[int, int],
    lanes: int,
    widens: bool,
) -> None:
    """With `widens`, packed operands are multiplied without their instruction."""
    w, (_, right, acc), dtype = context.w, dot.op.operands, dot.op.result.dtype
    (height, width), packed = shape, _packed_product(dot)
    offsets = range(0, width, lanes)
    valid = {j: TRUE if j + lanes <= width else w.below(index(j), index(width), lanes) for j in offsets}
    rows = [Coord(w.plus(row, i)) for i in range(height)]
    columns = {j: Coord(w.plus(column, j), 1) for j in offsets}
    at = {(i, j): (*matrix, rows[i], columns[j]) for i in range(height) for j in offsets}

    def accumulator(i: int, j: int) -> Reg:
        return Evaluator(context, lanes, dot.computed, valid[j]).get(acc, at[i, j])

    # An instruction that flushes must not see the accumulator, which may be denormal.
    adds_last = packed is not None and packed.flushes
    sums = {
        key: w.variable(dtype, lanes, constant(-0.0, dtype) if adds_last else accumulator(*key)) for key in at
    }

    start, strides = context.left_layout(dot)
    lines = [context.locate(start, strides, (*matrix, each, ORIGIN)).pointer for each in rows]
    panel = context.place(dot.panels, (*matrix, ORIGIN, Coord(column))).pointer
    depth_stride = packed.terms if packed else strides[-1]
    multiply: Callable[[Reg, Reg, Reg], Reg] = w.multiply_add
    if packed:
        multiply = partial(multiply_widened, w) if widens else partial(w.multiply_packed, packed)

    def add_products(k: Coord, right_row: Reg) -> None:
        rights = {j: w.op(ops.select, valid[j], w.load(w.offset(right_row, j), lanes), 0) for j in offsets}
        for i in range(height):
            address = context.locate(lines[i], [depth_stride], (k,)).pointer
            element = w.splat(w.load(as_pointer_to(address, i32) if packed else address), lanes)
            for j in offsets:
                sums[i, j].set(multiply(element, w.splat(rights[j], lanes), sums[i, j].get()))

    # LLVM regroups a chain of integer additions, and then runs out of registers.
    most = _UNROLLED_PRODUCTS // len(sums) if (packed.accumulates if packed else dtype.is_float) else 1
    unrolling = 1 if widens else math.gcd(right.shape[-2], 1 << max(most, 1).bit_length() - 1)
    with w.count(0, right.shape[-2], unrolling) as k:
        right_row = w.offset(panel, w.op(ops.mul, k, dot.panels.panel))
        for step in range(unrolling):
            add_products(Coord(w.plus(k, step)), w.offset(right_row, step * dot.panels.panel))

    for key in at if adds_last else ():
        sums[key].set(w.op(ops.add, accumulator(*key), sums[key].get()))
    for i, j in at:
        context.write(context.place(dot.result, at[i, j]), sums[i, j].get(), lanes, valid[j])
