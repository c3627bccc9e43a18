"""Ops whose every element is made by one thread from what it holds."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.views import VIEWS, view_of
from terrazzo.ir import Op, OpKind, ops
from terrazzo.ir.types import i1


def each_element(context: Context, op: Op) -> Sequence[Tile]:
    w, operands, varying = context.w, context.operands(op), ~op.notes.get("repeats", 0)
    if not (op.kind.elementwise and len(op.results) == 1 and w.supports(op.kind)):
        values = op.results or op.operands
        offsets = context.offsets(values[0]) if values else [0]
        elements = {
            k: w.emit_op(op, [tile.get(k & varying) or tile[0] for tile in operands]) for k in offsets
        }
        return [{k: regs[n] for k, regs in elements.items()} for n in range(len(op.results))]
    offsets = context.offsets(op.result)
    # Elements that are known to be equal are worked on once.
    inputs = list(zip(*([tile[k & varying] for k in offsets] for tile in operands), strict=True))
    distinct = list(dict.fromkeys(inputs))
    results: dict[tuple[Reg, ...], Reg] = {}
    if len(distinct) > 1 and w.op_on_pairs(op):
        for pair in zip(distinct[::2], distinct[1::2], strict=False):
            results.update(zip(pair, w.emit_pair(op, list(zip(*pair, strict=True))), strict=True))
    if "scattered" in op.notes:
        results = {regs: w.offset_pointer(*regs) for regs in distinct}
    for regs in distinct:
        if regs not in results:
            results[regs] = w.op(op.kind, *regs, **op.attrs)
    return [{k: results[regs] for k, regs in zip(offsets, inputs, strict=True)}]


def _iota(context: Context, op: Op) -> Sequence[Tile]:
    first = context.of_thread(context.layout(op.result).threads)
    return [{k: context.w.op(ops.add, first, k) for k in context.offsets(op.result)}]


def _view(context: Context, op: Op) -> Sequence[Tile]:
    if simt.is_buffer(op.result):
        return context.operands(op)
    view, layout, operands = view_of(op), context.layout(op.result), context.operands(op)
    if op.kind is not ops.concat:
        return [{k: operands[0][gf2.apply(view.matrix, k) | view.start] for k in context.offsets(op.result)}]
    by_thread = [bit for bit in view.choice if not bit & layout.register_mask]
    result = {}
    for k in context.offsets(op.result):
        pieces = [
            operands[(k | extra) // min(view.choice, default=1) % len(operands)]
            for extra in gf2.span(by_thread)
        ]
        result[k] = context.pick(layout, by_thread, [piece[gf2.apply(view.matrix, k)] for piece in pieces])
    return [result]


def _patch(context: Context, op: Op) -> Sequence[Tile]:
    """One loop serves all of a thread's elements, so that the long path is written once."""
    w, (values, needed, *inputs), offsets = context.w, context.operands(op), context.offsets(op.result)
    count = len(offsets)

    def mend_first(state: list[Reg]) -> list[Reg]:
        flags, olds = state[:count], state[count:]
        args = [tile[offsets[-1]] for tile in inputs]
        for flag, k in zip(flags[-2::-1], offsets[-2::-1], strict=True):
            args = [w.op(ops.select, flag, tile[k], arg) for tile, arg in zip(inputs, args, strict=True)]
        (mended,) = context.call(op.regions[0], args)
        found = constant(False, i1)
        for n, flag in enumerate(state[:count]):
            flags[n] = w.op(ops.and_, flag, found)
            olds[n] = w.op(ops.select, w.op(ops.xor, flag, flags[n]), mended, olds[n])
            found = w.op(ops.or_, found, flag)
        return flags + olds

    initial = [tile[k] for tile in (needed, values) for k in offsets]
    final = w.loop(initial, lambda state: context.any_of(state[:count]), mend_first, rolled=True)
    return [dict(zip(offsets, final[count:], strict=True))]


EMITTERS: dict[OpKind, Emitter] = {
    ops.const: lambda context, op: [{0: constant(op.attrs["value"], op.result.dtype)}],
    ops.program_id: lambda context, op: [{0: context.w.program_id(op.attrs["axis"])}],
    ops.num_programs: lambda context, op: [{0: context.w.num_programs(op.attrs["axis"])}],
    ops.iota: _iota,
    ops.patch: _patch,
    **dict.fromkeys(VIEWS, _view),
}
