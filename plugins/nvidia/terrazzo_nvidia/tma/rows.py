"""Blackwell's gathers and scatters, in which one TMA copy moves any four rows of a matrix, one panel wide.

Such copies are many, so each warp starts some, and all its lanes hold the numbers of those rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout
from terrazzo.ir import Type, Value, ops
from terrazzo.ir.types import i32

from terrazzo_nvidia.assembly import operand_list, writer_of
from terrazzo_nvidia.swizzle_modes import PERIOD
from terrazzo_nvidia.tma import ops as tma

_ROWS = 4
#: A copy's place in shared memory is a multiple of this.
_COPY_ALIGNMENT = 128
#: Each row that a warp copies takes a register.
_MOST_ROWS_A_WARP = 64
#: No tensor has this row.
_LAST_ROW = constant(2**31 - 1, i32)


def can_copy(tile: Type, hardware: Hardware) -> bool:
    rows, width = tile.shape
    is_aligned = _ROWS * width * tile.dtype.bytes >= _COPY_ALIGNMENT
    return is_aligned and PERIOD <= rows <= _MOST_ROWS_A_WARP * hardware.num_warps


def index_layout(count: int, hardware: Hardware) -> Layout:
    order = [*[0] * hardware.lane_bits, *gf2.bits(count - _ROWS)]
    return Layout.dealt(count, order, hardware.lane_bits, hardware.warp_bits)


def is_copier(context: Context, rows: Value) -> Reg:
    """True in one thread of each warp that has rows of its own."""
    w = writer_of(context)
    return context.all_of([w.op(ops.lt, w.warp_number(), rows.shape[0] // _ROWS), w.elect()])


def _copies(
    context: Context, buffer: Buffer, tile: Type, corner: Sequence[Value]
) -> Iterator[tuple[str, Reg, list[Reg]]]:
    """For each of the warp's copies, its address in shared memory, its first column and its rows."""
    w, (rows, column), width = writer_of(context), corner, tile.shape[1]
    panels, layout = tma.Box.of(tile).panels, context.layout(rows)
    own = context.linear([panels.offset(row * width) for row in layout.warps], w.warp_number())
    buffer = buffer._replace(moved=w.op(ops.add, buffer.moved or w.zero(), own))
    for step in range(0, width, 1 << len(panels.row)):
        first = w.op(ops.add, context.tiles[column][0], step)
        for row in layout.offsets[::_ROWS]:
            numbers = [context.tiles[rows][row + k] for k in range(_ROWS)]
            yield buffer.address(panels.offset(row * width + step)), first, numbers


def gather(
    context: Context, buffer: Buffer, tile: Type, map: Reg, corner: Sequence[Value], arrival: str
) -> None:
    """For the threads that `is_copier` picks. The leading warp tells the mbarrier what to expect."""
    name = "cp.async.bulk.tensor.2d.tile::gather4.shared::cta.global.mbarrier::complete_tx::bytes"
    text = f"{name} [$0], [$1, {operand_list(3, 1 + _ROWS)}], [$2];"
    for address, column, rows in _copies(context, buffer, tile, corner):
        writer_of(context).perform(text, "r,l,r,r" + ",r" * _ROWS, address, map, arrival, column, *rows)


def scatter(context: Context, buffer: Buffer, tile: Type, map: Reg, corner: Sequence[Value]) -> None:
    """For the same threads. TMA drops what is beyond the tensor, but faults on a negative row or column."""
    w, name = writer_of(context), "cp.async.bulk.tensor.2d.tile::scatter4.global.shared::cta.bulk_group"
    text = f"{name} [$1, {operand_list(2, 1 + _ROWS)}], [$0];"
    for address, column, rows in _copies(context, buffer, tile, corner):
        rows = [w.op(ops.select, w.op(ops.le, 0, row), row, _LAST_ROW) for row in rows]
        with w.when(w.op(ops.le, 0, column)):
            w.perform(text, "r,l,r" + ",r" * _ROWS, address, map, column, *rows)
