"""Nests of many short rows, which take each row in one step: that is sooner done than planning its steps."""

from __future__ import annotations

import math

from terrazzo.ir.types import f32

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.schedule.steps import Nest, lane_axis

#: In ops. A longer body is not worth writing once more.
SHORT_BODY = 24
_MANY_ROWS, _MOST_VECTORS = 16, 4


def has_short_rows(nest: Nest, chip: Chip) -> bool:
    size = nest.shape[lane_axis(nest.shape)] if nest.shape else 1
    is_short = 1 < size <= _MOST_VECTORS * chip.vector_bytes // f32.bytes and size.bit_count() == 1
    has_many = math.prod(nest.shape) >= _MANY_ROWS * size
    # A tile that is all there is borrowed, and then its nest does not run.
    is_borrowed = any(output.buffer.borrowed for output in nest.outputs)
    return is_short and has_many and len(nest.computed) <= SHORT_BODY and not is_borrowed


def masks_short_rows(nest: Nest, chip: Chip) -> bool:
    """Whether that step applies the mask of the columns, where other nests would stop at its bound."""
    loads = all(0 < chip.masked_bits <= load.result.dtype.bits for load in nest.loads)
    return has_short_rows(nest, chip) and loads and (chip.has_mask_registers or not nest.stores)
