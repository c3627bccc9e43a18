"""Checks the layouts of a function, and refuses what the types can say but no pass supports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, Packed
from terrazzo.codegen.simt.layouts.views import RENAMINGS, after_views
from terrazzo.codegen.simt.program import Program
from terrazzo.errors import IRError
from terrazzo.ir import Op, Value, ops, require
from terrazzo.passes import ACCESSES


def verify(program: Program) -> None:
    """Raise `IRError` at the first fault. `ir.verify` checks the rest."""
    if not program.function.attrs.get("distributed"):
        return
    if unknown := [role for role in program.roles if role not in program.hardware.roles]:
        raise IRError(f"this target has no pass for the warp role {unknown[0]}")
    for op in program.function.body.walk():
        for value in (*op.results, *(arg for region in op.regions for arg in region.args)):
            problem = _placement_problem(program, value)
            require(op, problem is None, f"gives a {value.type.tile} that {problem}")
        if op.kind in RENAMINGS and simt.is_buffer(op.result):
            renamed = after_views(simt.buffer_layout(op.operands[0]), [op])
            require(op, simt.buffer_layout(op.result) == renamed, "gives a buffer another layout than it has")
        for values in _laid_out_alike(op):
            layouts = {program.layout(value) for value in values if not simt.is_buffer(value)}
            require(op, len(layouts) <= 1, "mixes layouts with no `simt.convert` between them")


def _placement_problem(program: Program, value: Value) -> str | None:
    placement, hardware = value.type.placement, program.hardware
    if placement is None:
        return "has no layout" if value.type.size > 1 else None
    if simt.is_buffer(value) or placement.space in hardware.memory_spaces:
        return None
    if not isinstance(placement, Layout | Packed):
        return f"is in the memory space {placement.space!r}, which no pass supports"
    layout = program.layout(value)
    if layout.blocks:
        return "is spread over a cluster of blocks, which no pass supports"
    if (len(layout.lanes), len(layout.warps)) != (hardware.lane_bits, hardware.warp_bits):
        return "is laid out for another number of lanes or warps"
    bits = sorted(filter(None, layout.threads))
    if layout.size != value.type.size or bits != gf2.bits(sum(bits) & layout.size - 1):
        return "has a layout that does not give threads distinct bits of its index"
    return None


def _laid_out_alike(op: Op) -> Iterator[Sequence[Value]]:
    if op.kind.elementwise or op.kind in ACCESSES:
        yield (*op.operands, *op.results)
    elif op.kind is ops.if_:
        yield from zip(op.results, *(region.results for region in op.regions), strict=True)
    elif op.kind in ops.LOOPS:
        carried = op.results, op.operands, op.regions[-1].results, *(region.args for region in op.regions)
        yield from zip(*map(reversed, carried), strict=False)
