"""Output memory busy in every nest, by asking for what a later row or program is likely to touch.

A kernel that reads a row, works on it and then writes it leaves memory idle between, and the hardware does
not look beyond a page. A wrong guess costs nothing but the fetch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Op, ops
from terrazzo.passes import Strided

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.emit.context import Coord, Index
from terrazzo_cpu.emit.evaluate import Evaluator
from terrazzo_cpu.schedule.lane_strides import lane_stride

if TYPE_CHECKING:
    from terrazzo_cpu.emit.nest import NestEmitter

_LEAD_BYTES = 2048


def rows_ahead(loops: NestEmitter, row: Index) -> list[Reg]:
    """The rows that the fast body should fetch as it goes along `row`: the address of each one's column 0."""
    nest, schedule = loops.nest, loops.context.schedule

    def moving(accesses: Iterable[Op]) -> list[Op]:
        return [op for op in accesses if lane_stride(op.operands[0], schedule.recomputed) == 1 and _moves(op)]

    addresses = [_ahead_of_store(loops, op, row) for op in moving(store.op for store in nest.stores)]
    addresses += [_next_looked_up(loops, op, row) for op in moving(nest.loads)]
    addresses += [_after_row(loops, op) for op in moving(schedule.read_earlier.get(nest, ()))]
    return [address for address in addresses if address]


def fetch(loops: NestEmitter, rows: list[Reg], column: Reg) -> None:
    for row in rows:
        assert row.dtype.pointee is not None
        for lane in range(0, loops.fast_lanes, max(CACHE_LINE // row.dtype.pointee.bytes, 1)):
            loops.w.prefetch(loops.w.offset(loops.w.offset(row, column), lane), level=1)


def _moves(access: Op) -> bool:
    """An argument that is read from its start, as weights are, is the same in every program."""
    strided = Strided.of(access.operands[0])
    return strided is None or strided.base.op is not None


def _ahead_of_store(loops: NestEmitter, store: Op, row: Index) -> Reg | None:
    """Further along a long row, or else some rows down."""
    w, scalars, strided = loops.w, loops.context.scalars, Strided.of(store.operands[0])
    if strided is None:
        return None
    address, lead = scalars[strided.base], _LEAD_BYTES // store.operands[1].dtype.bytes
    for coord, stride in zip(row, strided.strides, strict=True):
        address = w.offset(address, w.op(ops.mul, coord.first, scalars[stride]))
    if loops.axis == 0 or loops.size > lead:
        return w.offset(address, lead)
    return w.offset(
        address, w.op(ops.mul, scalars[strided.strides[loops.axis - 1]], math.ceil(lead / loops.size))
    )


def _next_looked_up(loops: NestEmitter, load: Op, row: Index) -> Reg | None:
    w, pointer, above = loops.w, load.operands[0], loops.axis - 1
    if Strided.of(pointer) or above < 0:
        return None
    lead = math.ceil(_LEAD_BYTES / (loops.size * load.result.dtype.bytes))
    following = w.op(ops.minimum, w.op(ops.add, row[above].first, lead), pointer.shape[above] - 1)
    return Evaluator(loops.context).get(pointer, (*row[:above], Coord(following), *row[above + 1 :]))


def _after_row(loops: NestEmitter, load: Op) -> Reg | None:
    strided = Strided.of(load.operands[0])
    return loops.w.offset(loops.context.scalars[strided.base], loops.extent) if strided else None
