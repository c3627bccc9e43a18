"""Transposition, in square blocks that are shuffled in registers."""

from __future__ import annotations

import contextlib

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import ops

from terrazzo_cpu.emit.context import Context, Coord
from terrazzo_cpu.emit.vectors import index
from terrazzo_cpu.schedule.steps import Transpose


def emit_transpose(context: Context, step: Transpose) -> None:
    w, shape = context.w, step.value.shape
    assert step.value.op is not None
    order = step.value.op.attrs["order"]
    # `across` is the axis of the result that is contiguous in the source.
    across, last = order.index(len(shape) - 1), len(shape) - 1
    sizes = shape[across] | shape[last] | step.target.panel
    side = min(sizes & -sizes, 8, max(w.native_lanes(step.value.dtype), 2))

    def shifted(at: list[Reg], axis: int, by: int) -> list[Coord]:
        return [Coord(w.op(ops.add, first, by) if k == axis else first) for k, first in enumerate(at)]

    with contextlib.ExitStack() as loops:
        corner = [index(0)] * len(shape)
        for axis in _order_of_loops(order):
            corner[axis] = loops.enter_context(w.count(0, shape[axis], side if axis in (across, last) else 1))
        rows = []
        for k in range(side):
            at = shifted(corner, last, k)
            source = tuple(at[order.index(axis)] for axis in range(len(shape)))
            rows.append(w.load(context.place(step.source, source).pointer, side))
        for k, transposed in enumerate(_transposed(context, rows)):
            w.store(context.place(step.target, tuple(shifted(corner, across, k))).pointer, transposed)


def _order_of_loops(order: tuple[int, ...]) -> list[int]:
    """The result's axes, in the order that the source has them."""
    return [order.index(axis) for axis in range(len(order))]


def _transposed(context: Context, rows: list[Reg]) -> list[Reg]:
    """Each round swaps one bit of the row number with the same bit of the lane number."""
    side, bit = len(rows), 1
    while bit < side:
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        high = [side + lane if lane & bit else lane + bit for lane in range(side)]
        rows = [
            context.w.shuffle(rows[k & ~bit], high if k & bit else low, rows[k | bit]) for k in range(side)
        ]
        bit *= 2
    return rows
