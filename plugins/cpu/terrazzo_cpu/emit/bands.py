"""Read a band of rows side by side: memory serves distant rows together nearly twice as fast as in turn."""

from __future__ import annotations

from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import constant_of, ops
from terrazzo.passes import Strided

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.emit.context import ORIGIN, Coord
from terrazzo_cpu.schedule.steps import Nest

if TYPE_CHECKING:
    from terrazzo_cpu.emit.nest import NestEmitter

#: The rows in a band, by the most ops that the body may then have.
_HEIGHTS = ((6, 8), (12, 4))
_SHORTEST_ROW_LINES = 4
_DISTANT_BYTES = 2048


def band_height(loops: NestEmitter) -> int:
    """1 if the nest should take one row at a time."""
    nest, strided = loops.nest, [Strided.of(load.operands[0]) for load in loops.nest.loads]
    if len(nest.shape) != 2 or loops.axis != 1 or loops.run_strides:
        return 1
    if not all(action.takes_bands for action in loops.actions) or any(k.buffer.panel for k in nest.outputs):
        return 1
    along = all(each and constant_of(each.strides[1]) == 1 for each in strided)
    apart = any(each and constant_of(each.strides[0]) not in (0, loops.size) for each in strided)
    from_start = all(constant_of(bound.start) == 0 for bound in loops.bounds if bound.axis == 1)
    if not (along and apart and from_start) or loops.size < _SHORTEST_ROW_LINES * _line_lanes(nest):
        return 1
    most = next((height for limit, height in _HEIGHTS if len(nest.computed) <= limit), 1)
    return min(most, nest.shape[0] & -nest.shape[0])


def emit_band(loops: NestEmitter, first: Reg, height: int) -> Reg:
    """Take these rows for as long as all are fast, and return how many columns that was."""
    w, lanes = loops.w, loops.lanes
    rows = [(Coord(w.plus(first, k)), ORIGIN) for k in range(height)]
    stop = w.op(ops.minimum, loops.fast_range(rows[0])[1], loops.fast_range(rows[-1])[1])
    pitch = w.greatest(
        w.op(ops.mul, w.op(ops.abs_, loops.context.scalars[strided.strides[0]]), load.result.dtype.bytes)
        for load in loops.nest.loads
        if (strided := Strided.of(load.operands[0]))
    )
    stop = w.op(ops.select, w.op(ops.le, _DISTANT_BYTES, pitch), w.op(ops.and_, stop, -loops.fast_lanes), 0)
    # A whole line at a time, since rows a power of two apart push one another out of the cache.
    step = max(min(_line_lanes(loops.nest), loops.fast_lanes), lanes)
    for action in loops.actions:
        action.begin_band(height)
    with w.count(0, stop, step) as column:
        columns = [w.plus(column, lane) for lane in range(0, step, lanes)]
        for k, row in enumerate(rows):
            for action in loops.actions:
                action.turn_to(k)
            for each in columns:
                loops.fast_body(loops.at(row, each, lanes), lanes, {})
    for action in loops.actions:
        action.end_band()
    return stop


def _line_lanes(nest: Nest) -> int:
    return CACHE_LINE // min(load.result.dtype.bytes for load in nest.loads)
