"""Ops that only rename elements, as maps between the bits of indices. All sizes are powers of two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import SharedLayout, axis_bits, axis_stride
from terrazzo.ir import Op, Shape, Value, ops

VIEWS = frozenset({ops.broadcast, ops.reshape, ops.permute, ops.slice_, ops.concat})
#: The views that keep each element once, and so apply to buffers too.
RENAMINGS = frozenset({ops.permute, ops.reshape})


class View(NamedTuple):
    """Element `i` of the result is element `apply(matrix, i) | start` of an operand.

    To transpose a 2 x 4 tile, the matrix is (4, 1, 2): the result's column bit is the operand's row bit.
    In a `concat`, the bits `choice` of `i` spell the number of that operand.
    """

    matrix: tuple[int, ...]
    start: int = 0
    choice: tuple[int, ...] = ()

    def inverse(self, operand_size: int) -> list[int]:
        """For each bit of the operand's index, the bit of the result's that it becomes, or zero."""
        results = {source: 1 << k for k, source in enumerate(self.matrix)}
        return [results.get(bit, 0) for bit in gf2.bits(operand_size - 1)]


def view_of(op: Op) -> View:
    source, shape = op.operands[0].shape, op.result.shape
    if op.kind is ops.reshape:
        return View(tuple(gf2.bits(op.result.type.size - 1)))
    if not source:
        return View((0,) * gf2.log2(op.result.type.size))
    axes = [axis_bits(source, axis) for axis in op.attrs.get("order", range(len(source)))]
    start, choice = 0, tuple[int, ...]()
    if op.kind is ops.slice_:
        axis = op.attrs["axis"]
        axes[axis] = axes[axis][gf2.log2(op.attrs["step"]) :]
        start = op.attrs["start"] * axis_stride(source, axis)
    elif op.kind is ops.concat:
        choice = tuple(axis_bits(shape, op.attrs["axis"])[len(axes[op.attrs["axis"]]) :])
    return View(_joined(axes, shape), start, choice)


def renamed_from(tile: Value) -> tuple[Value, tuple[Op, ...]]:
    """The value that `tile` is a reshape or a permutation of, and the ops that lead from there to it."""
    path: tuple[Op, ...] = ()
    while (view := tile.op) is not None and view.kind in RENAMINGS:
        tile, path = view.operands[0], (view, *path)
    return tile, path


def after_views(shared: SharedLayout, path: Sequence[Op]) -> SharedLayout:
    """The same memory as `shared`, for the tile that these `RENAMINGS` end in."""
    for view in path:
        shared = shared.renamed(view_of(view).matrix)
    return shared


def before_views(shared: SharedLayout, path: Sequence[Op]) -> SharedLayout:
    """The same memory as `shared`, for the tile that these `RENAMINGS` start from."""
    for view in reversed(path):
        shared = shared.renamed(view_of(view).inverse(view.result.type.size))
    return shared


def _joined(axes: list[list[int]], shape: Shape) -> tuple[int, ...]:
    """Cut or extend with zeros the bits of each axis to fit `shape`, and list them lowest first."""
    fitted = [
        (bits + [0] * size.bit_length())[: gf2.log2(size)] for bits, size in zip(axes, shape, strict=True)
    ]
    return tuple(bit for bits in reversed(fitted) for bit in bits)


def closing_up(size: int, dropped: int) -> list[int]:
    """The matrix that takes the bits `dropped` out of an index: `closing_up(16, 2)` is [1, 0, 2, 4]."""
    return [0 if bit & dropped else bit >> (dropped & bit - 1).bit_count() for bit in gf2.bits(size - 1)]
