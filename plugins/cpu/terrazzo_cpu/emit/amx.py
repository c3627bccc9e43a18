"""Products of packed operands in AMX's eight tile registers.

Four hold a block of sums, and two each a piece of the left and the right operand. The panels are those of
the vector instruction that has the same meaning. The sums start from zero and are added to the accumulator
afterwards, since `tdpbf16ps` would flush a denormal in that.
"""

from __future__ import annotations

import itertools
import math
import struct

from terrazzo.codegen.llvm import Reg, constant, constants
from terrazzo.ir import ops
from terrazzo.ir.types import i8, u8

from terrazzo_cpu.emit.context import Context, Coord, Index
from terrazzo_cpu.emit.dot_prefetch import Bursts, Prefetcher
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.emit.vectors import VectorWriter, index
from terrazzo_cpu.products import PackedProduct
from terrazzo_cpu.schedule.steps import Dot

#: The most rows of a tile register, and the most 32-bit words in a row.
_SIDE = 16
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)


def fits_tiles(dot: Dot) -> bool:
    rows, columns = dot.op.result.shape[-2:]
    return rows % _SIDE == columns % _SIDE == 0


def multiply_tiles(
    context: Context, dot: Dot, matrix: Index, product: PackedProduct, prefetchers: list[Prefetcher]
) -> None:
    w, shape, words = context.w, dot.op.result.shape, dot.op.operands[1].shape[-2]
    height, width, depth = (
        math.gcd(*pair) for pair in zip((*shape[-2:], words), (32, 32, _SIDE), strict=True)
    )
    down, across = range(height // _SIDE), range(width // _SIDE)
    *_, rows, columns = context.extents(dot, shape)
    start, strides = context.left_layout(dot)
    left_pitch = w.op(ops.mul, index(product.left.bytes), strides[-2])
    sums = w.variable(dot.op.result.dtype, height * width).address
    fetch = Bursts(w, prefetchers, shape[-2] * shape[-1] // (height * width) * (words // depth)).fetch

    # Other libraries configure the registers too, and may have run on this thread since the last product.
    _call(w, "ldtilecfg", w.spill(constants(_configuration(depth), u8)).address)
    with w.count(0, rows, height) as row, w.count(0, columns, width) as column:
        for i, j in itertools.product(down, across):
            _call(w, "tilezero", _SUMS[i][j])
        with w.count(0, words, depth) as k:
            fetch()
            for i in down:
                at = (*matrix, Coord(w.plus(row, i * _SIDE)), Coord(w.op(ops.mul, k, product.terms)))
                _call(w, "tileloadd64", _LEFT[i], context.locate(start, strides, at).pointer, left_pitch)
            for j in across:
                piece = context.place(dot.panels, (*matrix, Coord(k), Coord(w.plus(column, j * _SIDE))))
                _call(w, "tileloadd64", _RIGHT[j], piece.pointer, index(4 * dot.panels.panel))
                for i in down:
                    _call(w, product.tile_instruction, _SUMS[i][j], _LEFT[i], _RIGHT[j])
        for i, j in itertools.product(down, across):
            _call(w, "tilestored64", _SUMS[i][j], w.offset(sums, (i * width + j) * _SIDE), index(4 * width))
        with w.count(0, height) as line:
            for j in across:
                at = (*matrix, Coord(w.op(ops.add, row, line)), Coord(w.plus(column, j * _SIDE), 1))
                added = w.load(
                    context.locate(sums, (width, 1), (Coord(line), Coord(index(j * _SIDE)))).pointer, _SIDE
                )
                total = w.op(
                    ops.add, Evaluator(context, _SIDE, dot.computed).get(dot.op.operands[2], at), added
                )
                context.write(context.place(dot.result, at), total, _SIDE)
    _call(w, "tilerelease")


def _configuration(depth: int) -> bytes:
    """Palette 1, then the bytes in each register's row, then each register's rows."""
    words, rows = [_SIDE] * 4 + [depth] * 2 + [_SIDE] * 2, [_SIDE] * 6 + [depth] * 2
    return struct.pack("<B15x8H16x8B8x", 1, *(4 * each for each in words), *rows)


def _call(w: VectorWriter, instruction: str, *operands: Reg | int) -> None:
    """A number names a tile register."""
    w.call_void(f"llvm.x86.{instruction}", *(constant(x, i8) if isinstance(x, int) else x for x in operands))
