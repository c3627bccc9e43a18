"""Where both operands of a product are padded with zeros along the summed axis, the sum can stop."""

from __future__ import annotations

import math

from terrazzo.ir import Op, Value, constant_of, ops
from terrazzo.passes import Bound, MaskBounds

from terrazzo_cpu.schedule.steps import Extent

_LONGEST_CHAIN = 12


def depth_extent(dot: Op) -> Extent:
    """One operand's zeros are not enough, since the other may have an infinity there."""
    left, right, _ = dot.operands
    ours, its = _zeros_from(left, len(left.shape) - 1), _zeros_from(right, len(right.shape) - 2)
    return (ours, its) if dot.kind is ops.dot and ours and its else None


def _zeros_from(tile: Value, axis: int) -> Bound | None:
    """The bound along `axis` of the load that `tile` is made from, if it is zero beyond that."""
    for _ in range(_LONGEST_CHAIN):
        if (op := tile.op) is None:
            break
        if op.kind is ops.load:
            _, other, mask = op.operands
            bounds = (bound for bound in MaskBounds.of(mask).bounds if bound.axis == axis)
            return next(bounds, None) if _has_no_bit_set(constant_of(other)) else None
        if op.kind is ops.permute:
            axis = op.attrs["order"][axis]
        elif op.kind not in (ops.cast, ops.bitcast, ops.shl):
            break
        tile = op.operands[0]
    return None


def _has_no_bit_set(number: float | None) -> bool:
    return number == 0 and math.copysign(1, number) > 0
