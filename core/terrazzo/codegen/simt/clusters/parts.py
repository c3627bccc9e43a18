"""Which parts of its operands an op needs, to give a part of its results.

To divide a tile along an axis is to cut it into equal stretches, one for each block in the order of their
ranks. A block's *part* is its stretch. Here, the axis None stands for the whole tile.
"""

from __future__ import annotations

import math

from terrazzo.codegen.simt import ops as simt
from terrazzo.ir import Op, Shape, ops
from terrazzo.passes import ACCESSES

Axis = int | None

#: Beside the elementwise ops, those whose tiles all have one shape, and meet element by element.
_POINTWISE = {*ACCESSES, ops.hint, ops.guarded, ops.map_, ops.extern, ops.inline_asm, simt.window}
#: These make tiles from scalars, and `division` moves them to the start of a part.
_GENERATORS = {ops.iota, ops.interval, ops.strided}
#: Matrix instructions have these many rows and columns. A dot that fills one is not cut below that.
_DOT_SIDES = {-2: (16, 64), -1: (8,)}


def part_shape(shape: Shape, axis: Axis, blocks: int) -> Shape:
    return tuple(size // blocks if k == axis else size for k, size in enumerate(shape))


def operand_axes(op: Op, axis: int, blocks: int) -> list[Axis] | None:
    """For parts along `axis`, how each operand is divided. None if only whole results can be computed."""
    kind, shape = op.kind, (op.results or op.operands)[0].shape
    if kind.elementwise or kind in _POINTWISE or kind in _GENERATORS:
        return [axis if x.shape else None for x in op.operands]
    if kind is ops.broadcast:
        source = op.operands[0].shape
        return [axis if source and source[axis] > 1 else None]
    if kind is ops.permute:
        return [op.attrs["order"][axis]]
    if kind is ops.reshape:
        return _reshaped(op.operands[0].shape, math.prod(shape[:axis]), blocks)
    if kind is ops.reduce:
        return [axis + (axis >= op.attrs["axis"])] * len(op.operands)
    if kind in (ops.scan, ops.slice_, ops.concat):
        return None if axis == op.attrs["axis"] else [axis] * len(op.operands)
    if kind is ops.gather:
        return [None if axis == op.attrs["axis"] else axis, axis]
    if kind is ops.dot:
        side, size = axis - len(shape), shape[axis]
        if any(size // blocks < least <= size for least in _DOT_SIDES.get(side, ())):
            return None
        return [None if side == -1 else axis, None if side == -2 else axis, axis]
    return None


def _reshaped(source: Shape, stretches: int, blocks: int) -> list[Axis] | None:
    """Two axes cut a tile alike if the axes before them hold as many elements: 4 x 8 x 2 and 4 x 16."""
    axes = (k for k, size in enumerate(source) if size % blocks == 0 and math.prod(source[:k]) == stretches)
    return None if (axis := next(axes, None)) is None else [axis]
