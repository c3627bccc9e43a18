"""A producer runs on past a store through pointers, if a test finds that it misses the tensors it loads."""

from __future__ import annotations

import itertools

from terrazzo.codegen.simt.analysis.aliasing import Origins
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Op, ops
from terrazzo.ir.nodes import all_blocks

from terrazzo_nvidia.persistent.overlap_tests import emit_apart, writes_in
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.ordering import Timeline
from terrazzo_nvidia.tma.pointer_walks import asks_for_producer


def meet_on_overlap(program: Program) -> None:
    """Give a condition to each `tma.order` in a region that puts threads' writes before TMA's loads."""
    body = program.function.body
    if not program.hardware.roles or not any(map(asks_for_producer, body.walk())):
        return
    timeline, origins = Timeline(body), Origins(program.function)
    loads = [op for op in body.walk() if op.kind is tma.load]
    for block, order in [(x, op) for x in all_blocks(body)[1:] for op in x.ops if _is_untested(op)]:
        later = [load for load in loads if timeline.may_precede(order, load)]
        made = {op for op in body.ops if timeline.times[op] < timeline.times[order]}
        if not all(load.operands[0].op in made for load in later):
            continue
        # It follows its writes in their block. They may be several, if they were in a loop that was unrolled.
        e, position = Editor(program, order.span), block.ops.index(order)
        code = list(itertools.dropwhile(lambda op: not writes_in([op], program), block.ops[:position]))
        if apart := emit_apart(e, origins, later, code):
            e.add(tma.order, [e.scalar(ops.xor, apart, True)], **order.attrs)
            block.ops[position : position + 1] = e.ops
            program.mark_applied("persistent")


def _is_untested(op: Op) -> bool:
    """One between descriptors has compared their extents since it was made."""
    return op.kind is tma.order and op.attrs["threads"] and op.attrs["loads"]
