"""The matrix product: which of the ways to compute it runs, by its operands and the rows that are wanted."""

from __future__ import annotations

import contextlib

from terrazzo.ir import ops

from terrazzo_cpu.emit.amx import fits_tiles, multiply_tiles
from terrazzo_cpu.emit.context import Context, Coord, Index
from terrazzo_cpu.emit.denormals import may_meet_denormals
from terrazzo_cpu.emit.dot_prefetch import Prefetcher, Prefetchers
from terrazzo_cpu.emit.micro_kernel import MicroKernel
from terrazzo_cpu.emit.thin_dot import emit_thin_dot
from terrazzo_cpu.emit.transpose import TransposeEmitter
from terrazzo_cpu.products import PACKED_PRODUCTS, THIN_ROWS
from terrazzo_cpu.schedule.steps import Dot, Transpose


def emit_dot(context: Context, dot: Dot, prefetchers: Prefetchers) -> None:
    w, shape = context.w, dot.op.result.shape
    with contextlib.ExitStack() as branch:
        if dot.may_be_thin:
            if shape[0] <= THIN_ROWS:
                return emit_thin_dot(context, dot, prefetchers.right)
            otherwise = branch.enter_context(w.when(w.op(ops.le, context.extents(dot, shape)[0], THIN_ROWS)))
            emit_thin_dot(context, dot, prefetchers.right)
            otherwise()
        if isinstance(dot.packing, Transpose):
            TransposeEmitter(context, dot.packing).emit()
        matrix = tuple(Coord(branch.enter_context(w.count(0, size))) for size in shape[:-2])
        _multiply_panels(context, dot, matrix, [*prefetchers.right, *prefetchers.left])


def _multiply_panels(context: Context, dot: Dot, matrix: Index, prefetchers: list[Prefetcher]) -> None:
    w, packed = context.w, PACKED_PRODUCTS.get(dot.op.attrs.get("instruction", ""))
    with contextlib.ExitStack() as branch:
        if packed and packed.flushes:
            otherwise = branch.enter_context(w.when(may_meet_denormals(context, dot, matrix), likely=False))
            MicroKernel(context, dot, matrix, packed, widens=True).emit(())
            otherwise()
        if packed and packed.tile_instruction and w.chip.has_amx and fits_tiles(dot):
            multiply_tiles(context, dot, matrix, packed, prefetchers)
        else:
            MicroKernel(context, dot, matrix, packed).emit(prefetchers)
