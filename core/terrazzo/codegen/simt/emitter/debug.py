"""Printing, assertions, and calls out of the language."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen import printing
from terrazzo.codegen.llvm import constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import axis_stride
from terrazzo.ir import Op, OpKind, ops
from terrazzo.ir.types import i32


def _print(context: Context, op: Op) -> None:
    w = context.w
    program = [w.program_id(axis) for axis in range(3)]
    if not op.operands:
        with w.when(context.is_first(context.hardware.threads - 1)):
            w.print_line(printing.bare_line(op), program)
    shapes = op.attrs.get("shapes") or [value.shape for value in op.operands]
    for position, (value, shape) in enumerate(zip(op.operands, shapes, strict=True)):
        layout = context.layout(value)
        for k in layout.offsets:
            index, live = (
                w.op(ops.add, context.of_thread(layout.threads), k),
                context.is_first(layout.copy_mask),
            )
            coordinates = []
            for axis, size in enumerate(shape):
                shifted = w.instruction(
                    "lshr", index, constant(gf2.log2(axis_stride(value.shape, axis)), i32)
                )
                coordinates.append(w.op(ops.and_, shifted, value.shape[axis] - 1))
                live = w.op(ops.and_, live, w.op(ops.lt, coordinates[-1], size))
            with w.when(live):
                format, argument = printing.element_line(w, op, position, shape, context.tiles[value][k])
                w.print_line(format, [*program, *coordinates, argument])


def _assert(context: Context, op: Op) -> None:
    w, layout = context.w, context.layout(op.operands[0])
    holds = context.all_of(context.operands(op)[0].values())
    with w.when(w.op(ops.and_, w.op(ops.xor, holds, True), context.is_first(layout.copy_mask)), likely=False):
        w.fail(op.attrs["message"])
    w.barrier()  # so that no thread goes on to do what the assertion guards against


def _offsets(context: Context, op: Op) -> list[int]:
    values = op.operands or op.results
    return context.layout(values[0]).offsets if values else [0]


def _extern(context: Context, op: Op) -> Sequence[Tile]:
    operands = context.operands(op)
    calls = {k: context.w.call_extern(op, [tile[k] for tile in operands]) for k in _offsets(context, op)}
    return [{k: regs[n] for k, regs in calls.items()} for n in range(len(op.results))]


def _inline_asm(context: Context, op: Op) -> Sequence[Tile]:
    """A thread with too few elements for a group fills it up with its last one."""
    offsets, pack = _offsets(context, op), op.attrs["pack"]
    results = [Tile() for _ in op.results]
    for start in range(0, len(offsets), pack):
        group = offsets[start : start + pack]
        filled = group + group[-1:] * (pack - len(group))
        outputs = context.w.inline_asm(op, [[tile[k] for k in filled] for tile in context.operands(op)])
        for tile, elements in zip(results, outputs, strict=True):
            tile.update(zip(group, elements, strict=False))
    return results


EMITTERS: dict[OpKind, Emitter] = {
    ops.print_: _print,
    simt.print_corner: _print,
    ops.assert_: _assert,
    ops.extern: _extern,
    ops.inline_asm: _inline_asm,
}
