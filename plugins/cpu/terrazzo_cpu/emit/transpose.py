"""Transposition, in square blocks that are shuffled in registers."""

from __future__ import annotations

import contextlib

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import ops
from terrazzo.passes import MaskBounds, Strided

from terrazzo_cpu.emit.context import Context, Coord
from terrazzo_cpu.emit.nest import NestEmitter
from terrazzo_cpu.emit.vectors import index
from terrazzo_cpu.schedule.steps import Transpose, dense_strides


def emit_transpose(context: Context, step: Transpose) -> None:
    w, shape = context.w, step.value.shape
    assert step.value.op is not None
    order = step.value.op.attrs["order"]
    # `across` is the axis of the result that is contiguous in the source.
    across, last = order.index(len(shape) - 1), len(shape) - 1
    sizes = shape[across] | shape[last] | step.target.panel
    side = min(sizes & -sizes, 8, max(w.native_lanes(step.value.dtype), 2))

    start, strides = _source(context, step)

    def shifted(at: list[Reg], axis: int, by: int) -> list[Coord]:
        return [Coord(w.op(ops.add, first, by) if k == axis else first) for k, first in enumerate(at)]

    with contextlib.ExitStack() as loops:
        corner = [index(0)] * len(shape)
        for axis in _order_of_loops(order):
            corner[axis] = loops.enter_context(w.count(0, shape[axis], side if axis in (across, last) else 1))
        rows = []
        for k in range(side):
            at, address = shifted(corner, last, k), start
            for axis, stride in enumerate(strides):
                address = w.offset(address, w.op(ops.mul, at[order.index(axis)].first, stride))
            rows.append(w.load(address, side))
        for k, transposed in enumerate(_transposed(context, rows)):
            w.store(context.place(step.target, tuple(shifted(corner, across, k))).pointer, transposed)


def _source(context: Context, step: Transpose) -> tuple[Reg, list[Reg]]:
    """Where the tile starts, and its strides. One that is loaded whole is read where it lies."""
    w, scalars, shape = context.w, context.scalars, step.source.type.shape
    start, strides = context.start_of(step.source), list(map(index, dense_strides(shape)))
    if step.load_nest is None:
        return start, strides
    (load,) = step.load_nest.loads
    pointer, mask = Strided.of(load.operands[0]), MaskBounds.of(load.operands[2])
    assert pointer is not None
    guards = (pointer.guard, *mask.conditions, *(bound.guard for bound in mask.bounds))
    whole = w.both(*(scalars[guard] for guard in guards if guard))
    for bound in mask.bounds:
        whole = w.both(
            whole, w.op(ops.eq, scalars[bound.start], 0), w.op(ops.eq, scalars[bound.stop], shape[bound.axis])
        )
    if not whole.known:
        with w.when(w.op(ops.xor, whole, True)):
            NestEmitter(context, step.load_nest).emit()
    pairs = zip(pointer.strides[:-1], strides, strict=False)
    strides = [*(w.op(ops.select, whole, scalars[stride], dense) for stride, dense in pairs), index(1)]
    return w.op(ops.select, whole, scalars[pointer.base], start), strides


def _order_of_loops(order: tuple[int, ...]) -> list[int]:
    """The result's axes, in the order that the source has them."""
    return [order.index(axis) for axis in range(len(order))]


def _transposed(context: Context, rows: list[Reg]) -> list[Reg]:
    """Each round swaps one bit of the row number with the same bit of the lane number.

    The rows `abcd efgh ijkl mnop` become `aecg bfdh imko jnlp`, and then `aeim bfjn cgko dhlp`.
    """
    side, bit = len(rows), 1
    while bit < side:
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        high = [side + lane if lane & bit else lane + bit for lane in range(side)]
        rows = [
            context.w.shuffle(rows[k & ~bit], high if k & bit else low, rows[k | bit]) for k in range(side)
        ]
        bit *= 2
    return rows
