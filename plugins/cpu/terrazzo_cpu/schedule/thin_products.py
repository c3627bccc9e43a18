"""Which products get a second way to run, for when few of their rows are wanted: see `emit/thin_dot.py`.

It pays only where the right operand streams from memory, a tile in each trip of a loop.
"""

from __future__ import annotations

from collections.abc import Iterable

from terrazzo.ir import Op, Value, ops, unbroadcast
from terrazzo.ir.nodes import reachable

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.products import THIN_ROWS
from terrazzo_cpu.schedule.views import VIEWS

#: The most ops between a load and a product that count as a mere conversion.
_LONGEST_CONVERSION = 4


def may_be_thin(dot: Op, chip: Chip, has_bounded_rows: bool) -> bool:
    *batch, rows, columns = dot.result.shape
    is_plain = dot.kind is ops.dot and not batch and columns * dot.result.dtype.bytes % chip.vector_bytes == 0
    return is_plain and (rows <= THIN_ROWS or has_bounded_rows)


def is_loaded(matrix: Value) -> bool:
    """Whether it is made from a loaded tile of its own size, with no product or loop between."""

    def sources(value: Value) -> Iterable[Value]:
        op = value.op
        return op.operands if op and value.shape and (op.kind.elementwise or op.kind in VIEWS) else ()

    tiles = reachable([matrix], sources)
    return any(tile.defined_by(ops.load) and tile.type.size == matrix.type.size for tile in tiles)


def converted_load(value: Value) -> Op | None:
    """The load that `value` comes from, by a few ops that use no other tile."""
    for _ in range(_LONGEST_CONVERSION + 1):
        if value.op is None or not value.op.kind.elementwise or value.op.kind is ops.load:
            break
        value, *others = value.op.operands
        if any(unbroadcast(other).shape for other in others):
            return None
    return value.defined_by(ops.load)
